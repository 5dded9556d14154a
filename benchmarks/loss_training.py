"""The training that time_to_loss.py counts and times: a recipe, and the methods that run it.

A method is named by a call, such as `powersgd(rank=4)` or `gm.optim.Auto(optimizer)`.
"""

import contextlib
import gc
import os
from datetime import timedelta
from functools import partial
from urllib.parse import urlsplit

import contenders
import links
import torch
import torch.distributed as dist
from loss_workload import Model
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import post_localSGD_hook, powerSGD_hook
from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
from torch.optim.lr_scheduler import LambdaLR

import gossip_mpi as gm

WARM_UP_STEPS = 20
# Otherwise torchft prints a page for each exchange.
os.environ.setdefault("RUST_LOG", "error")


class Training:
    """One run on this rank. Leaving its `with` block frees what the method holds."""

    def __init__(self, call, text, setup, rate, seed, pause=0):
        torch.manual_seed(seed)
        self.model = self.forward = Model(setup["width"], setup["depth"], pause).to(gm.device())
        self.rate, self.cleanup = rate, contextlib.ExitStack()
        generator = torch.Generator().manual_seed(1000 * seed + gm.rank())
        self.loss = partial(text.loss, batch=setup["batch"], generator=generator)
        self.optimizer = self.adamw(self.model.parameters())
        names = {name: partial(peer, self) for name, peer in PEERS.items()}
        self.optimizer = eval(call, names | {"gm": gm, "torch": torch, "optimizer": self.optimizer})
        self.scheduler = self.optimizer and warm_up(self.optimizer)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        if not any(error):
            gm.barrier()
        self.cleanup.close()
        vars(self).clear()
        gc.collect()

    def adamw(self, params):
        return torch.optim.AdamW(params, self.rate, fused=True)

    def advance(self, steps):
        for _ in range(steps):
            self.loss(self.forward).backward()
            if self.optimizer:
                self.optimizer.step()
                self.optimizer.zero_grad()
                self.scheduler.step()


def warm_up(optimizer):
    # The rate is then constant, so that a run's loss at a step needs no planned end.
    return LambdaLR(optimizer, lambda step: min(1, (step + 1) / WARM_UP_STEPS))


# Each peer returns the optimizer to step, and may replace the run's `forward`.


def compute(run):
    return run.optimizer


def ddp16(run, **settings):
    run.forward = contenders.wrap_ddp(run.model, True, gradient_as_bucket_view=True, **settings)
    return run.optimizer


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


def decent_dp(run, accum_iter=None):
    from decent_dp.optim import AccumAdamW

    own = partial(AccumAdamW, lr=run.rate, weight_decay=0.01, accum_iter=accum_iter)
    optimizer = own if accum_iter else run.adamw
    run.forward = contenders.wrap_decent_dp(run.model, optimizer, lr_scheduler_fn=warm_up)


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
        raise RuntimeError("torchft listens on every interface: start it only through links.job")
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


PEERS = {
    peer.__name__: peer
    for peer in (compute, ddp16, powersgd, post_local_sgd, decent_dp, torchft_diloco)
}
