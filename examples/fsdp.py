"""Trains a small transformer with FSDP2 inside each host, and gossip between the hosts.

    gossip-mpi run --hosts a:2,b:2 python examples/fsdp.py
    gossip-mpi run -n 4 python examples/fsdp.py --replica-size 2      # the same on one machine

The text is the language reference that comes with Python.
"""

import argparse
from pydoc_data.topics import topics

import torch
from torch import nn
from torch.distributed.fsdp import fully_shard

import gossip_mpi as gm

LENGTH, BATCH, WIDTH, RATE = 32, 16, 96, 3e-3


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.bytes, self.places = nn.Embedding(128, WIDTH), nn.Embedding(LENGTH, WIDTH)
        options = {"dropout": 0.0, "batch_first": True, "norm_first": True}
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, **options) for _ in range(2)
        )
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 128))

    def forward(self, texts):
        """The loss of predicting each byte from those before it."""
        mask = nn.Transformer.generate_square_subsequent_mask(LENGTH, texts.device)
        hidden = self.bytes(texts[:, :-1]) + self.places.weight
        for block in self.blocks:
            hidden = block(hidden, mask, is_causal=True)
        return nn.functional.cross_entropy(self.head(hidden).flatten(0, 1), texts[:, 1:].flatten())


def sharded(mesh):
    torch.manual_seed(0)
    model = Transformer().to(gm.device())
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh)
    return model


def load_texts():
    """Those to train on, and those that are held out."""
    text = " ".join(" ".join(topics.values()).split()).encode("ascii", "ignore")
    texts = torch.tensor(list(text), device=gm.device()).unfold(0, LENGTH + 1, LENGTH)
    return texts[: -len(texts) // 20], texts[-len(texts) // 20 :: 4]


def train(model, optimizer, texts, steps):
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, RATE, total_steps=steps, cycle_momentum=False
    )
    draw = torch.Generator().manual_seed(gm.rank())
    for _ in range(steps):
        optimizer.zero_grad()
        model(texts[torch.randint(len(texts), [BATCH], generator=draw)]).backward()
        optimizer.step()
        schedule.step()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--replica-size", type=int, help="by default the ranks of a host")
    parser.add_argument("--save", help="a file for the mean model's state_dict")
    args = parser.parse_args()

    gm.init()
    model = sharded(gm.replica_mesh(args.replica_size))
    optimizer = gm.optim.Auto(torch.optim.AdamW(model.parameters(), RATE))
    texts, held_out = load_texts()
    train(model, optimizer, texts, args.steps)

    # FSDP's forward pass takes all ranks of a replica.
    with gm.averaged(model), torch.no_grad():
        loss = model(held_out).item()
    if gm.rank() == 0:
        print(f"Held-out loss: {loss:.3f}")
    if args.save:
        gm.checkpoint.export(model, args.save)


if __name__ == "__main__":
    main()
