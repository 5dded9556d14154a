"""Times fine-tuning distilgpt2 on a slow link, with the recipe of examples/finetune_ddp.py.

DistributedDataParallel sets the target, on a fast link and once for each --out. Then the given call
trains on the slow link until it has that loss. Loading and evaluation are not timed. It needs root.
"""

import argparse
import gc
import json
import math
import os
import sys
from pathlib import Path

import contenders
import report
import testbed
import torch
from loss_results import AUTO, steps_to
from loss_workload import Text, paragraphs
from time_to_loss import FAST_MBIT, sent
from transformers import AutoModelForCausalLM, AutoTokenizer

import gossip_mpi as gm

BATCH, CONTEXT, RATE, HELD_OUT = 2, 64, 5e-5, 32


class Training:
    def __init__(self, name, call="optimizer"):
        tokens = AutoTokenizer.from_pretrained(name)(paragraphs(), verbose=False).input_ids
        self.text = Text(tokens, CONTEXT)
        self.text.test = self.text.test[:: len(self.text.test) // HELD_OUT][:HELD_OUT]
        self.model = self.forward = AutoModelForCausalLM.from_pretrained(name).to(gm.device())
        optimizer = torch.optim.AdamW(self.model.parameters(), RATE, fused=True)
        self.optimizer = eval(call, {"gm": gm, "torch": torch, "optimizer": optimizer})
        self.generator = torch.manual_seed(gm.rank())

    def logits(self, tokens):
        return self.forward(tokens, use_cache=False).logits

    def advance(self, steps):
        """Returns the seconds that it took."""
        self.model.train()
        gm.barrier()
        began = testbed.now()
        for _ in range(steps):
            self.text.loss(self.logits, BATCH, self.generator).backward()
            torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
            self.optimizer.step()
            self.optimizer.zero_grad()
        testbed.drain()
        return gm.allreduce(testbed.now() - began, op="max")

    def evaluate(self):
        with gm.averaged(self.model.eval()), torch.no_grad():
            return self.text.evaluate(lambda tokens: self.model(tokens).logits)


def reference(arguments):
    training = Training(arguments.model)
    first = training.evaluate()
    training.forward = contenders.wrap_ddp(training.model, True, gradient_as_bucket_view=True)
    before = sent()
    training.advance(arguments.steps)
    nbytes = (sent() - before) / arguments.steps
    result = {"first": first, "target": training.evaluate(), "steps": arguments.steps}
    with training.forward.no_sync():
        training.advance(1)
        return result | {"bytes": nbytes, "compute_s": training.advance(4) / 4, "rows": []}


def race(arguments, ddp):
    training = Training(arguments.model, arguments.call)
    steps, seconds, curve = 0, 0, [(0, 0, ddp["first"])]
    while curve[-1][2] > ddp["target"] and steps < 2 * ddp["steps"]:
        more = ddp["steps"] // 4 if steps else ddp["steps"]
        testbed.shape(arguments.mbit, strict=True)
        steps, seconds = steps + more, seconds + training.advance(more)
        testbed.shape(FAST_MBIT)
        curve.append((steps, seconds, training.evaluate()))
        if gm.rank() == 0:
            print("step {}, {:.1f} s, loss {:.4f}".format(*curve[-1]), flush=True)
    choice = getattr(training.optimizer, "choice", arguments.call)
    return {"call": arguments.call, "choice": choice, "mbit": arguments.mbit, "curve": curve}


def cells(row, ddp):
    seconds = steps_to(ddp["target"], [point[1:] for point in row["curve"]])
    # Between the start and the first evaluation the loss is far from a straight line.
    seconds = max(seconds, row["curve"][1][1])
    wire = ddp["steps"] * ddp["bytes"] * 8e-6 / row["mbit"]
    ratios = seconds / (ddp["steps"] * ddp["compute_s"]), wire / seconds
    shown = (f"{ratio:.2f}" if seconds < math.inf else "" for ratio in ratios)
    return [row["choice"], row["mbit"], f"{seconds:.0f}", *shown]


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("call", nargs="?", help=f"such as '{AUTO}'; without it, only the target")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--ranks", type=int, default=4)
    parser.add_argument("--mbit", type=float, default=50)
    parser.add_argument("--steps", type=int, default=24, help="that DistributedDataParallel takes")
    parser.add_argument("--out", type=Path, default=Path("results/finetune_time"))
    arguments = parser.parse_args()
    if not testbed.launched():
        # The hosts of the test bed reach only each other.
        AutoTokenizer.from_pretrained(arguments.model)
        AutoModelForCausalLM.from_pretrained(arguments.model)
        os.environ["HF_HUB_OFFLINE"] = "1"
        sys.exit(testbed.launch(sys.argv, arguments.ranks, FAST_MBIT))
    testbed.start()
    path = arguments.out.with_name(f"{arguments.out.name}.json")
    results = json.loads(path.read_text()) if path.exists() else reference(arguments)
    gc.collect()
    if gm.rank() == 0:
        print(results, flush=True)
    results["rows"] += [race(arguments, results)] if arguments.call else []
    if gm.rank() == 0:
        head = "call", "Mbit/s", "seconds", "time / limit", "speed / DDP's bytes alone"
        lines = report.table(head, [cells(row, results) for row in results["rows"]])
        report.write(arguments.out, lines, results | {"run": testbed.describe()})


if __name__ == "__main__":
    main()
