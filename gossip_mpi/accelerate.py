"""Hugging Face's Accelerate, with gossip in place of DistributedDataParallel."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import logging
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate import Accelerator
from accelerate.data_loader import SeedableRandomSampler, get_sampler, prepare_data_loader
from torch import nn
from torch.utils.data import DistributedSampler

from gossip_mpi import checkpoint
from gossip_mpi._adapters import group, models
from gossip_mpi._job import runtime
from gossip_mpi._ops.objects import broadcast_object
from gossip_mpi.data import ShardSampler
from gossip_mpi.optim import Auto

__all__ = ["GossipAccelerator"]

_log = logging.getLogger(__name__)
# The folder in a checkpoint that holds each rank's own state.
_RANKS = "ranks"


class GossipAccelerator(Accelerator):
    """An `Accelerator` whose ranks gossip. Every rank builds it. See docs/frameworks.md.

    Args:
        gossip: Wraps each optimizer that `prepare` is given, unless it is one of `gm.optim`.
        args, kwargs: Those of `Accelerator`.
    """

    def __init__(self, *args: Any, gossip: models.Gossip = Auto, **kwargs: Any) -> None:
        group.start_for_accelerate()
        super().__init__(*args, **kwargs)
        self._start(gossip, "GossipAccelerator")

    def _start(self, gossip: models.Gossip, what: str) -> None:
        if self.distributed_type not in ("MULTI_CPU", "MULTI_GPU") or self.parallelism_config:
            raise ValueError(
                f"{what} needs a whole model on each rank, but Accelerate is set up for "
                f"{self.parallelism_config or self.distributed_type}. Leave out DeepSpeed, FSDP "
                f"and parallelism_config, and build no other Accelerator before {what}."
            )
        self._new_replica = functools.partial(models.Replica, gossip, what)
        self._replica = self._new_replica()
        self._prepared: list[nn.Module] = []
        self._watching = contextlib.ExitStack()
        # With this, an epoch's order follows from its number, which a checkpoint can hold.
        seed = self.dataloader_config.data_seed
        self._seed: int = broadcast_object(torch.initial_seed() % 2**32 if seed is None else seed)
        self.dataloader_config: Any = dataclasses.replace(
            self.dataloader_config, use_seedable_sampler=True, data_seed=self._seed
        )

    def prepare(self, *args: Any, device_placement: Any = None) -> Any:
        # An optimizer is wrapped once its parameters are on their device.
        order = sorted(range(len(args)), key=lambda i: not isinstance(args[i], nn.Module))
        placement = device_placement and [device_placement[i] for i in order]
        done = super().prepare(*(args[i] for i in order), device_placement=placement)
        return tuple(done[order.index(i)] for i in range(len(args))) if len(args) > 1 else done

    def prepare_model(
        self, model: nn.Module, device_placement: bool | None = None, evaluation_mode: bool = False
    ) -> Any:
        # The mode does nothing but leave DistributedDataParallel out.
        prepared = super().prepare_model(model, device_placement, evaluation_mode=True)
        self._train()
        self._replica.add(getattr(model, "_orig_mod", model))
        self._prepared.append(prepared)
        return prepared

    def prepare_optimizer(self, optimizer: Any, device_placement: bool | None = None) -> Any:
        known = getattr(optimizer, "_is_accelerate_prepared", False)
        wrapper = self._replica.wrap(optimizer.optimizer if known else optimizer)
        wrapper.register_step_pre_hook(self._before_step)
        return super().prepare_optimizer(optimizer if known else wrapper, device_placement)

    def prepare_data_loader(
        self, data_loader: Any, device_placement: bool | None = None, *args: Any, **kwargs: Any
    ) -> Any:
        if getattr(data_loader, "_is_accelerate_prepared", False):
            return super().prepare_data_loader(data_loader)
        sampler, seeds = get_sampler(data_loader), _Seeds()
        if isinstance(sampler, ShardSampler | DistributedSampler):
            # Accelerate would split this rank's share once more.
            moves = self.device_placement if device_placement is None else device_placement
            prepared = prepare_data_loader(data_loader, self.device, 1, 0, put_on_device=moves)
            self._dataloaders.append(prepared)
        else:
            if hasattr(sampler, "generator"):
                sampler.generator = seeds.order
            prepared = super().prepare_data_loader(data_loader, device_placement, *args, **kwargs)
        prepared.base_dataloader.generator = seeds.workers
        return self._watch(prepared, seeds)

    def skip_first_batches(self, dataloader: Any, num_batches: int = 0) -> Any:
        rest = super().skip_first_batches(dataloader, num_batches)
        if not hasattr(dataloader, "seeds"):
            return rest
        # The copy shares the sampler, but would neither tell it the epoch nor count its own pass.
        dataloader.set_epoch(dataloader.iteration)
        dataloader.iteration += 1
        return self._watch(rest, dataloader.seeds)

    @contextlib.contextmanager
    def no_sync(self, model: nn.Module) -> Iterator[None]:
        with self._replica.no_sync():
            yield

    def print(self, *args: Any, **kwargs: Any) -> None:
        """Prints on rank 0 alone, since the launcher joins the output of all hosts."""
        if self.is_main_process:
            super().print(*args, **kwargs)

    def wait_for_everyone(self) -> None:
        """Also makes the models the mean until training goes on, so that one rank can save them."""
        self._hold_mean()
        super().wait_for_everyone()

    def get_state_dict(self, model: nn.Module, unwrap: bool = True) -> Any:
        """That of the mean model. Every rank calls it, or one after `wait_for_everyone`."""
        with self._replica.mean():
            return super().get_state_dict(model, unwrap)

    def save_state(self, *args: Any, **kwargs: Any) -> Any:
        """Saves the mean model, and each rank's own state beside it. Every rank calls it."""
        with self._replica.mean():
            folder = super().save_state(*args, **kwargs)
        loaders = enumerate(self._dataloaders)
        self._save_ranks(
            folder,
            seed=self._seed,
            epochs=[loader.iteration for loader in self._dataloaders],
            loaders={i: each.state_dict() for i, each in loaders if _is_stateful(each)},
            objects=[each.state_dict() for each in self._custom_objects],
        )
        return folder

    def load_state(self, *args: Any, **kwargs: Any) -> None:
        self._train()
        folders: list[str] = []
        with self.register_load_state_pre_hook(lambda _, folder: folders.append(folder)):
            super().load_state(*args, **kwargs)
        if not (saved := self._load_ranks(*folders)):
            return
        self._seed = self.dataloader_config.data_seed = saved["seed"]
        for loader, epoch in zip(self._dataloaders, saved["epochs"], strict=False):
            loader.set_epoch(epoch)
            if isinstance(sampler := loader.get_sampler(), SeedableRandomSampler):
                sampler.initial_seed = self._seed
        if saved["size"] == runtime.size():
            for i, state in saved["loaders"].items():
                self._dataloaders[i].load_state_dict(state)
            for each, state in zip(self._custom_objects, saved["objects"], strict=True):
                each.load_state_dict(state)

    def end_training(self) -> None:
        self._replica.settle()
        super().end_training()

    def free_memory(self, *objects: Any) -> Any:
        self._replica.settle()
        self._train()
        self._replica, self._prepared = self._new_replica(), []
        return super().free_memory(*objects)

    def _save_ranks(self, folder: str | Path, **values: Any) -> None:
        values |= {"size": runtime.size(), "models": self._replica.own_states()}
        checkpoint.save(Path(folder, _RANKS), self._stepped() | values, keep=1)

    def _load_ranks(self, folder: str | Path) -> dict[str, Any] | None:
        """On another number of ranks, the models stay the mean that the framework has loaded."""
        saved = checkpoint.load(Path(folder, _RANKS), self._stepped(), missing_ok=True)
        if saved and saved["size"] == runtime.size():
            self._replica.load_own_states(saved["models"])
        elif saved is None and self.is_main_process:
            _log.warning("%s has no folder %r, so all ranks resume from one state", folder, _RANKS)
        return saved

    def _stepped(self) -> dict[str, Any]:
        found = {f"optimizer {i}": each for i, each in enumerate(self._replica.optimizers)}
        return found | ({"scaler": self.scaler} if self.scaler else {})

    def _before_step(self, *_: object) -> None:
        self._train()
        if (loader := self.gradient_state.active_dataloader) is not None:
            loader.trains = True
        self._replica.apart = True

    def _watch(self, loader: Any, seeds: _Seeds) -> Any:
        """Makes a pass that begins in eval mode, over data that is not trained on, see the mean."""
        begin, end, entered = loader.begin, loader.end, False

        def on_begin() -> None:
            nonlocal entered
            seeds.set(self._seed, loader.iteration)
            trained = [m for m in self._replica.models if _has_trained_parameters(m)]
            evaluates = not (hasattr(loader, "trains") or all(m.training for m in trained))
            entered = evaluates and self._hold_mean()
            begin()

        def on_end() -> None:
            end()
            if entered:
                self._train()

        loader.begin, loader.end, loader.seeds = on_begin, on_end, seeds
        return loader

    def _hold_mean(self) -> bool:
        """Enters the mean until the next step, or the next forward pass that trains."""
        if entered := self._replica.enter_mean():
            self._watching.callback(self._replica.leave_mean)
            for model in self._prepared:
                hook = model.register_forward_pre_hook(_WhenTrained(self._train))
                self._watching.enter_context(hook)
        return entered

    def _train(self) -> None:
        self._watching.close()


@dataclasses.dataclass
class _WhenTrained:
    action: Callable[[], None]

    def __call__(self, model: nn.Module, _: object) -> None:
        if model.training and torch.is_grad_enabled():
            self.action()

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or pickle of the model gets a hook that hands its inputs back."""
        return functools.partial, (dict.get, {})


class _Seeds:
    """A loader's random numbers, which follow from the epoch.

    From torch's own generator, ranks could shuffle differently, and starting a pass in mid-epoch
    would shift the dropout of a resumed run.
    """

    def __init__(self) -> None:
        self.order, self.workers = torch.Generator(), torch.Generator()

    def set(self, seed: int, epoch: int) -> None:
        for generator, owner in [(self.order, 0), (self.workers, 1 + runtime.rank())]:
            key = np.random.SeedSequence([seed, epoch, owner])
            generator.manual_seed(int(key.generate_state(1)[0]))


def _is_stateful(loader: Any) -> bool:
    return getattr(loader, "use_stateful_dataloader", False)


def _has_trained_parameters(model: nn.Module) -> bool:
    return any(param.requires_grad for param in model.parameters())
