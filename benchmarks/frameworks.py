"""Times the LoRA or the Lightning example beside DistributedDataParallel, and counts its bytes.

Each contender takes the same steps on the same batches. The clock runs from the first step to the
model that the user keeps, so it includes the final mean. Until then the links are not limited.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

import psutil
import testbed
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook

import gossip_mpi as gm

sys.path.append(str(Path(__file__).resolve().parent.parent / "examples"))
CONTENDERS = ["gossip", "ddp", "ddp-fp16"]
UNLIMITED = 100_000
# Small buckets let DistributedDataParallel send during backward, where these models fit in one.
BUCKET_MB = 0.25


class Meter:
    def __init__(self, mbit):
        self._mbit = mbit
        testbed.shape(mbit and UNLIMITED)
        self._built = self._sent()

    def start(self):
        testbed.shape(self._mbit)
        self._started, self._clock = self._sent(), testbed.now()

    def stop(self):
        gm.barrier()
        return {
            "seconds": testbed.now() - self._clock,
            "MB at the start": (self._started - self._built) / 1e6,
            "MB in training": (self._sent() - self._started) / 1e6,
        }

    def _sent(self):
        """By this host, on its shaped link."""
        return psutil.net_io_counters(pernic=True)["eth0"].bytes_sent if self._mbit else 0


def lora(contender, meter, arguments, folder):
    from lora import GossipTrainer, ingredients
    from transformers import Trainer, TrainerCallback

    class Start(TrainerCallback):
        def on_train_begin(self, *_, **__):
            if contender == "ddp-fp16":
                trainer.model_wrapped.register_comm_hook(None, fp16_compress_hook)
            meter.start()

    tuned = {"ddp_bucket_cap_mb": BUCKET_MB, "ddp_find_unused_parameters": False}
    tuned |= {"ddp_broadcast_buffers": False, "average_tokens_across_devices": False}
    quiet = {"save_strategy": "no", "logging_strategy": "no", "disable_tqdm": True}
    given = ingredients(arguments.model, arguments.steps, folder, **tuned, **quiet)
    trainer = (GossipTrainer if contender == "gossip" else Trainer)(**given, callbacks=[Start()])
    trainer.train()
    return meter.stop() | {"held-out loss": trainer.evaluate()["eval_loss"]}


def classifier(contender, meter, arguments, folder):
    import lightning
    from lightning.pytorch.strategies import DDPStrategy
    from lightning_classifier import GossipStrategy, ingredients

    class Start(lightning.Callback):
        def on_train_start(self, *_):
            meter.start()

    strategy = GossipStrategy()
    if contender != "gossip":
        hook = fp16_compress_hook if contender == "ddp-fp16" else None
        place = {"cluster_environment": strategy.cluster_environment}
        strategy = DDPStrategy(**place, bucket_cap_mb=BUCKET_MB, broadcast_buffers=False)
        # Lightning itself installs a hook only on a GPU.
        strategy._register_ddp_hooks = lambda: (
            hook and strategy.model.register_comm_hook(None, hook)
        )
    trainer = lightning.Trainer(
        strategy=strategy,
        devices=gm.local_size(),
        num_nodes=gm.size() // gm.local_size(),
        max_epochs=arguments.epochs,
        callbacks=[Start()],
        num_sanity_val_steps=0,
        **dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar"], False),
    )
    trainer.fit(*ingredients())
    return meter.stop() | {"accuracy": trainer.callback_metrics["accuracy"].item()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("example", choices=["lora", "classifier"])
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=CONTENDERS)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--steps", type=int, default=30, help="of lora")
    parser.add_argument("--epochs", type=int, default=6, help="of classifier")
    testbed.add_arguments(parser, "frameworks")
    arguments = parser.parse_args()
    testbed.enter(arguments)

    example, rows = {"lora": lora, "classifier": classifier}[arguments.example], []
    for mbit in arguments.mbit or [None]:
        for contender in arguments.contenders:
            with tempfile.TemporaryDirectory() as folder:
                row = example(contender, Meter(mbit), arguments, folder)
            rows.append({"contender": contender, "mbit": mbit} | row)
            if gm.rank() == 0:
                print(json.dumps(rows[-1]), flush=True)
    if gm.rank() == 0:
        arguments.out.parent.mkdir(parents=True, exist_ok=True)
        result = {"setting": testbed.describe(), "rows": rows}
        arguments.out.with_suffix(".json").write_text(json.dumps(result, indent=1))


if __name__ == "__main__":
    main()
