"""Changes to Lightning's loops, for which it has no hooks."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch

from gossip_mpi._ops import everyone
from gossip_mpi._ops.objects import allgather_object
from gossip_mpi.lightning._loader import Loader


def adapt(trainer: Any) -> None:
    loop, logger = trainer.fit_loop.epoch_loop, trainer._logger_connector
    # Metrics are logged in an epoch's steps, and in the hooks at its end.
    _before(logger, "epoch_end_reached", functools.partial(_merge_metrics, trainer))
    _before(logger, "on_epoch_end", functools.partial(_merge_metrics, trainer))
    _before(loop, "on_run_start", functools.partial(_resume_loaders, trainer))
    loop._get_monitor_value = functools.partial(_monitored, trainer)
    # Lightning's SIGTERM handling would make each step wait for all ranks, and would communicate
    # inside a signal handler.
    loop._broadcast_sigterm_tensor = lambda: None
    signals = trainer._signal_connector
    signals._sigterm_notifier_fn = lambda *_: setattr(signals, "received_sigterm", True)
    # Neither warning applies: loaders resume in mid-epoch, and epoch metrics cover all ranks.
    warnings.filterwarnings("ignore", "You're resuming from a checkpoint that ended before")
    warnings.filterwarnings("ignore", r"It is recommended to use `self.log\(.*sync_dist=True")


def _before(owner: Any, name: str, action: Callable[[], None]) -> None:
    def method(*args: Any) -> Any:
        action()
        return getattr(type(owner), name)(owner, *args)

    setattr(owner, name, method)


def _merge_metrics(trainer: Any) -> None:
    """Makes an epoch's metrics cover all ranks, by name, since some may be logged on one alone."""
    metrics = {
        name: metric
        for name, metric in trainer._results.items()
        if metric.is_tensor and metric.meta.on_epoch and not metric.has_reset
        if not (metric.meta.sync.should or metric.meta.sync.rank_zero_only)
    }
    own = {
        name: (metric.value.tolist(), float(getattr(metric, "cumulated_batch_size", 0)))
        for name, metric in metrics.items()
    }
    everyones = allgather_object(own)
    for name, metric in metrics.items():
        pairs = [theirs[name] for theirs in everyones if name in theirs]
        values, samples = torch.tensor(pairs, dtype=torch.float64).unbind(1)
        mean = metric.meta.is_mean_reduction
        merged = values.sum() / samples.sum() if mean else metric.meta.reduce_fx(values)
        metric._computed = merged.to(metric.value)


def _monitored(trainer: Any, key: str) -> float | None:
    """The ranks' mean of a plateau scheduler's metric, since a per-step one differs by rank."""
    value = trainer.callback_metrics.get(key)
    return None if value is None else everyone.allreduce(float(value), op="mean")


def _resume_loaders(trainer: Any) -> None:
    """Restarts the loaders at the saved batch. Lightning starts them before it restores that."""
    fit = trainer.fit_loop
    if fit.is_resuming:
        for loader in fit._combined_loader.flattened:
            if isinstance(loader, Loader):
                loader.resume(fit.epoch_loop.batch_progress.current.ready)
        iter(fit._data_fetcher)
