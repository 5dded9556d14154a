"""The models that are timed, each with its inputs, its loss and its usual optimizer."""

import random
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import nn
from torch.nn import functional as F

import gossip_mpi as gm

CONTEXT = 64
SGD = {"lr": 0.01, "momentum": 0.9}


class Workload(NamedTuple):
    model: Callable
    # Makes a batch of inputs of the given size.
    inputs: Callable
    # The arguments of SGD, or None for AdamW.
    sgd: dict | None = SGD

    def optimizer(self, params):
        if self.sgd:
            return torch.optim.SGD(params, **self.sgd, fused=True)
        return torch.optim.AdamW(params, 1e-3, fused=True)


def mlp(width, depth):
    return nn.Sequential(*[m for _ in range(depth) for m in (nn.Linear(width, width), nn.ReLU())])


class Residual(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        stride = outputs // inputs
        self.body = nn.Sequential(
            *normed(inputs, outputs, 3, stride), nn.ReLU(), *normed(outputs, outputs, 3, 1)
        )
        self.skip = nn.Sequential(*normed(inputs, outputs, 1, stride) if stride > 1 else ())

    def forward(self, x):
        return F.relu(self.body(x) + self.skip(x))


def normed(inputs, outputs, kernel, stride):
    convolution = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
    return convolution, nn.BatchNorm2d(outputs)


def resnet():
    """ResNet-18 for 32×32 images at half the usual width: 2.8M parameters."""
    widths = [32, 32, 32, 64, 64, 128, 128, 256, 256]
    blocks = map(Residual, widths, widths[1:])
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(256, 10)
    return nn.Sequential(*normed(3, 32, 3, 1), nn.ReLU(), *blocks, *head)


class Transformer(nn.Module):
    """Predicts the next byte."""

    def __init__(self, width=192, depth=4):
        super().__init__()
        self.tokens = nn.Embedding(256, width)
        self.positions = nn.Parameter(torch.randn(CONTEXT, width))
        options = {"dropout": 0, "batch_first": True, "norm_first": True}
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 4, 4 * width, **options) for _ in range(depth)
        )
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 256))

    def forward(self, tokens):
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT, tokens.device)
        x = self.tokens(tokens) + self.positions
        for layer in self.layers:
            x = layer(x, mask, is_causal=True)
        return self.head(x)


class Straggler(nn.Linear):
    """Sleeps for as many milliseconds as the batch is long; one random rank, three times that."""

    def __init__(self):
        super().__init__(256, 256)

    def forward(self, x):
        slow = random.randrange(gm.size()) == gm.rank()
        time.sleep(len(x) / 1000 * (3 if slow else 1))
        return super().forward(x)


class _ReadyGradient(torch.autograd.Function):
    @staticmethod
    def forward(context, x, weight, gradient):
        context.gradient = gradient
        return x.clone()

    @staticmethod
    def backward(context, of_x):
        # Autograd takes a new view for `.grad` without copying it.
        return of_x, context.gradient.detach(), None


class Hollow(nn.Module):
    """A layer with no arithmetic. As on a GPU, its gradient costs no core and no fresh memory."""

    def __init__(self, inputs, outputs):
        super().__init__()
        self.weight = nn.Parameter(torch.rand(outputs, inputs))
        gradient = self.weight.detach() / (1000 + gm.rank())
        self.register_buffer("gradient", gradient, persistent=False)

    def forward(self, x):
        return _ReadyGradient.apply(x, self.weight, self.gradient)


class Sleeper(nn.Module):
    """The MLP, on an accelerator of sorts: it takes as many ms as the batch is long, and no core.

    A third of that is spent in forward, and the rest in backward, layer by layer.
    """

    def __init__(self, width=512, layer=nn.Linear):
        super().__init__()
        self.layers = nn.ModuleList(layer(width, width) for _ in range(8))

    def forward(self, x):
        third, x = len(x) / 3000, x[:1]
        time.sleep(third)
        for layer in self.layers:
            x = layer(x).relu()
            x.register_hook(lambda _: time.sleep(2 * third / len(self.layers)))
        return x


def normal(*shape):
    return lambda batch: torch.randn(batch, *shape)


WORKLOADS = {
    "mlp": Workload(partial(mlp, 512, 8), normal(512)),
    "mlp-asleep": Workload(Sleeper, normal(512)),
    # As many bytes as ResNet-50 has.
    "100-mb-asleep": Workload(partial(Sleeper, 1768, Hollow), normal(1768)),
    "resnet": Workload(resnet, normal(3, 32, 32)),
    "transformer": Workload(Transformer, lambda batch: torch.randint(256, (batch, CONTEXT)), None),
    "wide": Workload(partial(mlp, 2048, 6), normal(2048)),
    "many": Workload(partial(mlp, 16, 500), normal(16)),
    "straggler": Workload(Straggler, normal(256)),
}
