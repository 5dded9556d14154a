"""Hugging Face's `Trainer`, with gossip in place of DistributedDataParallel.

Importing this joins the job, because `TrainingArguments` looks for the other ranks as it is built.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from transformers import PrinterCallback, Trainer

from gossip_mpi._adapters import group, models
from gossip_mpi.accelerate import GossipAccelerator
from gossip_mpi.optim import Auto

__all__ = ["GossipTrainer"]

group.start_for_accelerate()


class GossipTrainer(Trainer):
    """A `Trainer` whose ranks gossip. Every rank builds it. See docs/frameworks.md.

    To combine it with another subclass, name it first: `class Mine(GossipTrainer, SFTTrainer)`.

    Args:
        gossip: Wraps the optimizer, unless it is one of `gm.optim`.
        args, kwargs: Those of the other parent.
    """

    accelerator: GossipAccelerator

    def __init__(self, *args: Any, gossip: models.Gossip = Auto, **kwargs: Any) -> None:
        self._gossip = gossip
        super().__init__(*args, **kwargs)
        if self.args.disable_tqdm and not self.is_world_process_zero():
            # It prints on each host, and the launcher joins their output.
            self.remove_callback(PrinterCallback)

    def create_accelerator_and_postprocess(self) -> None:
        if self.args.distributed_state.distributed_type == "NO":
            raise ValueError(
                "these TrainingArguments were built before gossip_mpi.transformers was imported, "
                "and know of no other rank; import it at the top of the script"
            )
        if self.args.auto_find_batch_size:
            raise ValueError(
                "auto_find_batch_size would restart only the rank that runs out of memory; set "
                "per_device_train_batch_size instead"
            )
        # Counting all ranks' tokens would make each step wait for every rank.
        self.args.average_tokens_across_devices = False
        self.args.log_on_each_node = False
        super().create_accelerator_and_postprocess()
        # Trainer offers no way to choose the class.
        self.accelerator.__class__ = GossipAccelerator
        self.accelerator._start(self._gossip, "GossipTrainer")

    def evaluate(self, *args: Any, **kwargs: Any) -> Any:
        with self._mean():
            return super().evaluate(*args, **kwargs)

    def predict(self, *args: Any, **kwargs: Any) -> Any:
        with self._mean():
            return super().predict(*args, **kwargs)

    def save_model(self, *args: Any, **kwargs: Any) -> None:
        with self._mean():
            super().save_model(*args, **kwargs)

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        dataloader.set_epoch(int(self.state.epoch))
        return self.accelerator.skip_first_batches(dataloader, num_batches)

    def _init_training_state(self, max_steps: int, *args: Any) -> tuple[int, int]:
        place = super()._init_training_state(max_steps, *args)
        if hasattr(self.train_dataset, "__len__") or self.args.ignore_data_skip or not any(place):
            return place
        # Trainer would skip all batches since the start in a stream's first pass.
        epoch, part = divmod(self.state.epoch, 1)
        return int(epoch), round(part * max_steps * self.args.gradient_accumulation_steps)

    def _maybe_log_save_evaluate(self, *args: Any, **kwargs: Any) -> None:
        # One mean serves the evaluation, the checkpoint and their callbacks.
        due = self.control.should_evaluate or self.control.should_save
        with self._mean() if due else contextlib.nullcontext():
            super()._maybe_log_save_evaluate(*args, **kwargs)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        super()._save_optimizer_and_scheduler(output_dir)
        self.accelerator._save_ranks(output_dir)

    def _load_scaler(self, checkpoint: str) -> None:
        # It is the last of rank 0's state that Trainer loads.
        super()._load_scaler(checkpoint)
        self.accelerator._load_ranks(checkpoint)

    def _finalize_training(self, *args: Any, **kwargs: Any) -> Any:
        with self._mean():
            self.accelerator._replica.settle()
        result = super()._finalize_training(*args, **kwargs)
        if self.args.load_best_model_at_end:
            # Hosts that do not share rank 0's disk have not found it.
            self.accelerator._replica.equalize(self.model)
        return result

    @contextlib.contextmanager
    def _mean(self) -> Iterator[None]:
        if self.optimizer is not None and hasattr(self.optimizer, "eval"):
            # A schedule-free optimizer moves the weights here, and back before the next step.
            self.optimizer.eval()
        with self.accelerator._replica.mean():
            yield
