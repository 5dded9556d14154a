"""The training that final_loss.py measures, and the methods that run it.

A method is named by a call, such as `post_local_sgd(period=32)` or `gm.optim.Auto(optimizer)`.
"""

import contextlib
import gc
import os
import time
from datetime import timedelta
from functools import partial
from unittest import mock
from urllib.parse import urlsplit

import contenders
import links
import torch
import torch.distributed as dist
from sparse_loco import SparseLoCo
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import post_localSGD_hook, powerSGD_hook
from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
from torch.optim.lr_scheduler import LambdaLR

import gossip_mpi as gm
from gossip_mpi._job.runtime import world
from gossip_mpi._ops.ring import Hop
from gossip_mpi.optim import _measuring
from gossip_mpi.optim._trend import Trend

# Otherwise torchft prints a page for each exchange.
os.environ.setdefault("RUST_LOG", "error")


class Training:
    """One run on this rank. Leaving its `with` block frees what the method holds."""

    def __init__(self, recipe, call, rate, seed, pause=0):
        torch.manual_seed(seed)
        self.model = self.forward = recipe.model().to(gm.device())
        # The ranks draw the same batches and share them out, but each has its own dropout.
        self.batches = torch.Generator().manual_seed(seed)
        torch.manual_seed(1000 * seed + gm.rank())
        self.recipe, self.rate, self.pause = recipe, rate, pause
        self.cleanup = contextlib.ExitStack()
        # A method that clips the gradient by itself turns this off.
        self.clips = "max_grad_norm" not in call
        self.optimizer = recipe.optimizer(self.model.parameters(), rate)
        names = {name: partial(method, self) for name, method in METHODS.items()}
        self.optimizer = eval(call, names | {"gm": gm, "torch": torch, "optimizer": self.optimizer})
        self.scheduler = self.optimizer and self.scheduled(self.optimizer)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        if not any(error):
            gm.barrier()
        self.cleanup.close()
        vars(self).clear()
        gc.collect()

    def scheduled(self, optimizer):
        return LambdaLR(optimizer, self.recipe.schedule)

    def advance(self, steps):
        """A step also sleeps for `pause` seconds, as if it waited for a device."""
        for _ in range(steps):
            loss = self.recipe.loss(self.forward, *self.recipe.draw(self.batches))
            if self.pause:
                time.sleep(self.pause)
            loss.backward()
            if self.optimizer:
                if self.clips:
                    nn.utils.clip_grad_norm_(self.model.parameters(), self.recipe.max_norm)
                self.optimizer.step()
                self.optimizer.zero_grad()
                self.scheduler.step()

    def evaluate(self):
        with gm.averaged(self.model):
            return self.recipe.evaluate(self.model)


# Each method returns the optimizer to step, and may replace the run's `forward`.


def alone(run):
    return run.optimizer


def auto(run, link=None):
    """With `link`, Auto is told that T is so many C, and that its outer step takes a quarter C."""
    measure = _measuring.measure

    def on_that_link(*arguments, **options):
        found = measure(*arguments, **options)
        hops = [Hop(round_trip=0.0, bandwidth=found.nbytes / link)] * gm.size()
        return found._replace(seconds=1.0, hops=hops, outer_seconds=0.25)

    if link:
        for patch in (
            mock.patch.object(world(), "local_ranks", [gm.rank()]),
            mock.patch.object(_measuring, "measure", on_that_link),
            # So that the real timings do not make it choose again.
            mock.patch.object(Trend, "direction", return_value=None),
        ):
            run.cleanup.enter_context(patch)
    run.clips = False
    return gm.optim.Auto(run.optimizer, max_grad_norm=run.recipe.max_norm)


def ddp(run, half=False):
    run.forward = contenders.wrap_ddp(run.model, half, gradient_as_bucket_view=True)
    return run.optimizer


def all_reduce(run):
    """The same steps as `ddp`, through shared memory, which is quicker on one host."""
    run.clips = False
    return gm.optim.AverageGradients(run.optimizer, max_grad_norm=run.recipe.max_norm)


def powersgd(run, rank):
    # On Gloo its hook needs the whole model in one bucket.
    run.forward = contenders.wrap_ddp(run.model, bucket_cap_mb=1 << 20)
    options = {"start_powerSGD_iter": 2, "batch_tensors_with_same_shape": True}
    state = powerSGD_hook.PowerSGDState(None, rank, **options)
    run.forward.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    return run.optimizer


def post_local_sgd(run, period):
    """With no first phase of exact steps, which would take most of the time on a slow link."""
    run.forward = contenders.wrap_ddp(run.model, gradient_as_bucket_view=True)
    state = post_localSGD_hook.PostLocalSGDState(None, None, 0, post_local_gradient_allreduce=False)
    run.forward.register_comm_hook(state, post_localSGD_hook.post_localSGD_hook)
    averager = PeriodicModelAverager(period)
    run.optimizer.register_step_post_hook(
        lambda optimizer, *_: averager.average_parameters(optimizer.param_groups)
    )
    return run.optimizer


def decent_dp(run):
    def optimizer(params):
        return run.recipe.optimizer(params, run.rate)

    settings = {"lr_scheduler_fn": run.scheduled, "grad_clip_norm": run.recipe.max_norm}
    run.forward = contenders.wrap_decent_dp(run.model, optimizer, **settings)
    run.cleanup.callback(contenders.close_decent_dp, run.forward)


def sparse_loco(run, period, kept=128, lr=1.0, decay=0.95):
    rule = SparseLoCo(kept, lr, decay)
    return gm.optim.FromRule(run.optimizer, topology="complete", rule=rule, mix_every=period)


def torchft_diloco(run, sync_every, fragments=1, delay=0, alpha=0.0, lr=0.7, momentum=0.9):
    from torchft.local_sgd import DiLoCo

    params = list(run.model.parameters())
    sizes = torch.tensor([param.numel() for param in params])
    places = (sizes.cumsum(0) - sizes / 2) * fragments // sizes.sum()
    parts = [
        nn.ParameterList(param for param, place in zip(params, places, strict=True) if place == i)
        for i in range(fragments)
    ]
    outer = [torch.optim.SGD(part, lr, momentum, nesterov=momentum > 0) for part in parts]
    options = {"fragment_sync_delay": delay, "fragment_update_alpha": alpha}
    manager = _torchft_manager(run.cleanup)
    run.cleanup.enter_context(
        DiLoCo(manager, parts, run.optimizer, outer, sync_every, use_bucketization=True, **options)
    )
    return run.optimizer


def _torchft_manager(cleanup):
    import torchft
    from torchft.coordination import LighthouseServer

    if "BENCHMARK_SHAPED" not in os.environ:
        raise RuntimeError("torchft listens on every interface: give --isolated")
    port = 0
    if gm.rank() == 0:
        lighthouse = LighthouseServer("[::]:0", gm.size())
        cleanup.callback(lighthouse.shutdown)
        port = urlsplit(lighthouse.address()).port
    address = links.address(gm.rank() // gm.local_size())
    store = dist.TCPStore(address, 0, is_master=True, wait_for_workers=False)
    timeout = timedelta(minutes=5)
    manager = torchft.Manager(
        torchft.ProcessGroupGloo(timeout),
        load_state_dict=None,
        state_dict=None,
        min_replica_size=gm.size(),
        use_async_quorum=False,
        timeout=timeout,
        rank=0,
        world_size=1,
        store_addr=address,
        store_port=store.port,
        lighthouse_addr=f"http://{links.address(0)}:{gm.broadcast(port)}",
        replica_id=str(gm.rank()),
        hostname=address,
        # Its usual ten heartbeats a second would be a load on the slowest links.
        heartbeat_interval=timedelta(seconds=1),
        init_sync=False,
    )
    # The callback also keeps the store alive.
    cleanup.callback(lambda _: manager.shutdown(), store)
    return manager


PEERS = powersgd, post_local_sgd, decent_dp, sparse_loco, torchft_diloco
METHODS = {method.__name__: method for method in (alone, auto, ddp, all_reduce, *PEERS)}
