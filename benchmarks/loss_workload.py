"""A transformer that is small enough for hundreds of runs on a laptop, and the text it learns."""

import time
from pydoc_data.topics import topics

import torch
from torch import nn
from torch.nn import functional as F

import gossip_mpi as gm

CONTEXT, HEADS = 32, 2


class Block(nn.Module):
    """On so few tokens, torch's TransformerEncoderLayer takes half as long again."""

    def __init__(self, width):
        super().__init__()
        self.before = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width, bias=False))
        self.after = nn.Linear(width, width, bias=False)
        up, down = nn.Linear(width, 4 * width, bias=False), nn.Linear(4 * width, width, bias=False)
        self.mlp = nn.Sequential(nn.LayerNorm(width), up, nn.ReLU(), down)

    def forward(self, x):
        q, k, v = self.before(x).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        heads = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.after(heads.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Model(nn.Module):
    """Predicts the next byte. A step also sleeps for `pause` seconds, as if on a slower device."""

    def __init__(self, width, depth, pause=0):
        super().__init__()
        self.tokens = nn.Embedding(256, width)
        self.positions = nn.Parameter(torch.randn(CONTEXT, width))
        head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 256))
        self.layers = nn.ModuleList([*(Block(width) for _ in range(depth)), head])
        self.pause = pause

    def forward(self, tokens):
        x = self.tokens(tokens) + self.positions
        if self.pause:
            time.sleep(self.pause / 3)
        for layer in self.layers:
            x = layer(x)
            if self.pause:
                x.register_hook(lambda _: time.sleep(2 / 3 * self.pause / len(self.layers)))
        return x


def paragraphs():
    """The language reference that comes with Python, without what it repeats."""
    return "\n\n".join(dict.fromkeys("\n\n".join(topics.values()).split("\n\n")))


class Text:
    """Every twentieth stretch is for validation.

    With `skewed` the rest is dealt out by its share of small letters: the first rank gets tables,
    grammar and code, and the last one gets plain prose.
    """

    def __init__(self, tokens=None, context=CONTEXT, skewed=False):
        data = torch.tensor(tokens or list(paragraphs().encode()))
        stretches = data[: len(data) // 512 * 512].view(-1, 512)
        held_out = torch.arange(len(stretches)) % 20 == 0
        self.windows = stretches[~held_out].flatten().unfold(0, context + 1, 1)
        order = torch.arange(len(self.windows)).chunk(2 * len(stretches))
        self.own = torch.cat(order[gm.rank() :: gm.size()])
        if skewed:
            letters = ((self.windows >= ord("a")) & (self.windows <= ord("z"))).sum(1)
            self.own = letters.argsort(stable=True).chunk(gm.size())[gm.rank()]
        self.test = stretches[held_out].unfold(1, context + 1, context).flatten(0, 1)

    def loss(self, model, batch, generator):
        chosen = self.own[torch.randint(len(self.own), (batch,), generator=generator)]
        return _loss(model, self.windows[chosen])

    def evaluate(self, model):
        own = self.test[gm.rank() :: gm.size()]
        return gm.allreduce(_loss(model, own).item() * len(own), op="sum") / len(self.test)


def _loss(model, windows):
    windows = windows.to(gm.device())
    return F.cross_entropy(model(windows[:, :-1]).flatten(0, 1), windows[:, 1:].flatten())
