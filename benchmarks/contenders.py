"""The ways to train that are compared. Each builder returns a `Trainer` for a fresh model."""

import time
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.nn.parallel import DistributedDataParallel

import gossip_mpi as gm
from gossip_mpi._job.runtime import world
from gossip_mpi._transport.library import MPI

TOPOLOGY = "one-peer-exponential"


class Trainer(NamedTuple):
    forward: Any
    # None where the update happens inside backward.
    optimizer: Any
    # Whether its steps depend on other ranks.
    waits: bool = True
    close: Callable = lambda: None


class Contender(NamedTuple):
    build: Callable
    # The benchmark tries each of these settings, and keeps the fastest.
    settings: tuple = ({},)
    needs_sgd: bool = False


def wrap_ddp(model, half=False, **settings):
    # Its successor is missing from the older versions of torch that we support.
    warnings.filterwarnings("ignore", "`broadcast_buffers` is deprecated")
    wrapped = DistributedDataParallel(model, broadcast_buffers=False, **settings)
    if half:
        wrapped.register_comm_hook(None, fp16_compress_hook)
    return wrapped


def ddp(model, workload, **settings):
    return Trainer(wrap_ddp(model, **settings), workload.optimizer(model.parameters()))


def wrap_decent_dp(model, optimizer, **settings):
    from decent_dp.ddp import DecentralizedDataParallel
    from loguru import logger

    logger.disable("decent_dp")

    def of_bucket(named):
        return optimizer([param for _, param in named])

    return DecentralizedDataParallel(model, of_bucket, topology="one-peer-exp", **settings)


def close_decent_dp(wrapped):
    # Each group has a thread that wakes 100 times a second, which would slow all contenders.
    for work in filter(None, wrapped._comm_ops):
        work.wait()
    gm.barrier()
    for group in wrapped._topo._registry.values():
        torch.distributed.destroy_process_group(group)
    del wrapped._topo, wrapped._comm_ops


def decent_dp(model, workload, **settings):
    wrapped = wrap_decent_dp(model, workload.optimizer, **settings)
    return Trainer(wrapped, None, close=partial(close_decent_dp, wrapped))


def decentlam(model, workload, **options):
    options = workload.sgd | {"topology": TOPOLOGY} | options
    return Trainer(model, gm.optim.DecentLaM(model.parameters(), **options))


def wrapped(kind, model, workload, **options):
    inner = workload.optimizer(model.parameters())
    # Each rank repeats one batch, which would turn the drift correction on.
    return Trainer(model, kind(inner, **{"topology": TOPOLOGY, "correct_drift": False} | options))


def average_gradients(model, workload):
    return Trainer(model, gm.optim.AverageGradients(workload.optimizer(model.parameters())))


def by_hosts(build, model, workload, **options):
    """The exact average inside each host, and gossip between hosts."""
    topology = gm.topology.hierarchical(TOPOLOGY, gm.size(), gm.local_size())
    return build(model, workload, topology=topology, **options)


def alone(model, workload):
    """The optimizer that DDP and the wrappers step, with no exchange."""
    return Trainer(model, workload.optimizer(model.parameters()), waits=False)


class NoUpdate:
    def __init__(self, model):
        self.zero_grad = model.zero_grad

    def step(self):
        pass


class Exchange:
    """Plain MPI swapping one model's bytes with one peer, in parts, and nothing else."""

    def __init__(self, model, itemsize):
        count = sum(param.numel() for param in model.parameters()) * itemsize
        self.parts = [torch.ones(count, dtype=torch.uint8).chunk(8) for _ in range(2)]
        self.topology = gm.topology.get(TOPOLOGY, gm.size())
        self.steps = 0

    def step(self):
        _, sources, destinations = self.topology.neighbors(gm.rank(), self.steps)
        self.steps += 1
        comm, (inbox, outbox) = MPI.COMM_WORLD, self.parts
        requests = [comm.Isend(part.numpy(), peer) for peer in destinations for part in outbox]
        requests += [comm.Irecv(part.numpy(), peer) for peer in sources for part in inbox]
        remote, began = len(world().local_ranks) < gm.size(), time.perf_counter()
        while not MPI.Request.Testall(requests):
            # The kernel needs the cores too, so it sleeps after a call that found nothing to move.
            if remote and time.perf_counter() - began < 20e-6:
                time.sleep(0.001)
            began = time.perf_counter()


DDP_SETTINGS = tuple(
    {"bucket_cap_mb": size, "gradient_as_bucket_view": view}
    for size, view in [(1, True), (1, False), (4, True), (25, True)]
)
HALF = {"wire_dtype": torch.bfloat16}
with_combine = partial(wrapped, gm.optim.AdaptWithCombine)

CONTENDERS = {
    "compute": Contender(lambda model, _: Trainer(model, NoUpdate(model), waits=False)),
    "exchange": Contender(lambda model, _: Trainer(None, Exchange(model, 4))),
    "exchange-16": Contender(lambda model, _: Trainer(None, Exchange(model, 2))),
    "alone": Contender(alone),
    "ddp": Contender(ddp, DDP_SETTINGS),
    "ddp-16": Contender(partial(ddp, half=True), DDP_SETTINGS),
    "decent-dp": Contender(decent_dp, tuple({"bucket_size_in_mb": size} for size in (1, 2, 4, 25))),
    "decentlam": Contender(decentlam, needs_sgd=True),
    "decentlam-16": Contender(partial(decentlam, **HALF), needs_sgd=True),
    "decentlam-no-overlap": Contender(partial(decentlam, overlap=False), needs_sgd=True),
    "decentlam-messages": Contender(partial(decentlam, shared_memory=False), needs_sgd=True),
    "decentlam-hosts": Contender(partial(by_hosts, decentlam), needs_sgd=True),
    "average-gradients": Contender(average_gradients),
    "then-combine": Contender(partial(wrapped, gm.optim.AdaptThenCombine)),
    "with-combine": Contender(with_combine),
    # On the very graph that Decent-DP uses.
    "with-combine-pairs": Contender(partial(with_combine, topology="one-peer-hypercube")),
    "with-combine-hosts": Contender(partial(by_hosts, with_combine)),
    "with-combine-16": Contender(partial(with_combine, **HALF)),
}
