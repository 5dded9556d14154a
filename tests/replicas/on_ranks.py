"""Two replicas of two ranks, against four whole models that the dense reference steps."""

import contextlib
import copy
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import gossip_mpi as gm
from gossip_mpi._ops import ring
from gossip_mpi.optim import _advice
from tests.checkpoint.test_export import double
from tests.optim.conftest import tiny_buckets  # noqa: F401
from tests.optim.dense import gather
from tests.optim.table import ADAMW, EARLY, SYNCHRONOUS, ours, reference
from tests.optim.test_auto import job

pytestmark = [pytest.mark.mpi, pytest.mark.ranks(4)]

# The others deal fragments, or choose the largest numbers, shard by shard.
SAME_AS_WHOLE = [n for n in SYNCHRONOUS if not any(s in n for s in ("streamed", "Choco", "RMS"))]


def network():
    """Its shards are uneven, and of the last layer one rank has nothing."""
    torch.manual_seed(gm.rank())
    layers = nn.Linear(6, 25), nn.Tanh(), nn.Linear(25, 21), nn.Tanh(), nn.Linear(21, 1)
    model = nn.Sequential(*layers).double()
    model.load_state_dict(gather(model.state_dict())[gm.rank() // 2 * 2])
    return model


def sharded():
    model, mesh = network(), gm.replica_mesh(2)
    for module in (*model[:3:2], model):
        fully_shard(module, mesh=mesh)
    return model


def copied():
    return nn.parallel.DistributedDataParallel(network(), device_mesh=gm.replica_mesh(2))


def split():
    plan = {"0": ColwiseParallel(use_local_output=False), "2": RowwiseParallel()}
    return parallelize_module(network(), gm.replica_mesh(2), plan)


def train(model, opt, steps, ranks=None):
    """On the batches of these ranks: this one's, by default."""
    for step in steps:
        opt.zero_grad()
        draws = [torch.Generator().manual_seed(1000 * r + step) for r in ranks or [gm.rank()]]
        inputs = torch.cat([torch.randn(5, 6, generator=draw).double() for draw in draws])
        (model(inputs) - gm.rank() // 2).square().mean().backward()
        opt.step()
    return model


def replica():
    return [gm.rank() // 2 * 2, gm.rank() // 2 * 2 + 1]


def flat(model):
    whole = (p.full_tensor() if isinstance(p, DTensor) else p for p in model.parameters())
    return torch.cat([p.detach().flatten() for p in whole])


def expected(name, steps=5):
    between = SimpleNamespace(matrix=lambda step: np.kron(np.full((2, 2), 0.5), np.eye(2)))
    model = network()
    return train(model, reference(name, model.parameters(), between), range(steps), replica())


def assert_close(found, wanted, tolerance=1e-10):
    torch.testing.assert_close(found, wanted, atol=tolerance, rtol=0)


def test_sizes_that_cannot_be():
    with pytest.raises(ValueError, match="divides the job's 4 ranks"):
        gm.replica_mesh(3)
    with pytest.raises(ValueError, match="give the same on all"):
        gm.replica_mesh(1 + gm.rank() % 2)
    assert gm.replica_mesh(2).get_local_rank() == gm.rank() % 2
    assert (gm.size(), gm.allreduce(1, op="sum")) == (4, 4)


@pytest.mark.parametrize("name", SAME_AS_WHOLE)
def test_fsdp(name):
    model = sharded()
    train(model, ours(name, model.parameters(), "complete"), range(5))
    assert_close(flat(model), flat(expected(name)))


@pytest.mark.parametrize("name", ["DecentLaM-stabilized", "AdaptWithCombine", "AverageGradients"])
@pytest.mark.parametrize("build", [copied, split])
def test_distributed_data_parallel_and_tensor_parallelism(build, name):
    model = build()
    opt = ours(name, model.parameters(), "complete", **EARLY)
    train(model, opt, range(5), replica() if build is split else None)
    assert_close(flat(model), flat(expected(name)))


def test_the_mean_model(shared_path):
    model, whole = sharded(), expected("AdaptWithCombine")
    train(model, ours("AdaptWithCombine", model.parameters(), "complete"), range(5))
    own, everyones = flat(model), torch.stack(gather(flat(whole)))
    distance = (everyones - everyones.mean(0)).square().sum(1).mean().sqrt().item()
    assert gm.consensus_distance(model) == pytest.approx(distance)
    nn.utils.vector_to_parameters(everyones.mean(0), whole.parameters())
    inputs = torch.ones(1, 6).double()
    with torch.no_grad():
        model(inputs)
        with gm.averaged(model):
            assert_close(model(inputs), whole(inputs))
    assert_close(flat(model), own, 0)
    gm.checkpoint.export(model, shared_path / "mean.pt")
    assert_close(dict(torch.load(shared_path / "mean.pt")), dict(whole.state_dict()))
    with torch.no_grad(), gm.averaged(model):
        model[0].weight.fill_(7)
    assert_close(flat(model), torch.cat([torch.full([150], 7.0), own[150:]]), 0)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("DecentLaM-stabilized", {"compression": "int8"}),
        ("DiLoCo-streamed", {"compression": "int4", "match_rate": True}),
        ("ChocoSGD-sign", {"topology": "ring"}),
        ("AverageGradients", {"directions": 2, "delay": 1, "compression": "int4"}),
        ("Auto", {}),
    ],
)
def test_resuming_gives_the_same_bits(name, options, shared_path, monkeypatch):
    slow = _advice.choose(job(25, 25))
    monkeypatch.setattr(_advice, "choose", lambda _: slow)

    def build():
        model = sharded()
        return {"model": model, "opt": ours(name, model.parameters(), **options)}

    state, fresh = build(), build()
    train(*state.values(), range(10))
    gm.checkpoint.save(shared_path, state)
    gm.checkpoint.load(shared_path, fresh)
    found, wanted = (flat(train(*each.values(), range(10, 13))) for each in (fresh, state))
    assert_close(found, wanted, 0)


def test_another_number_of_replicas_resumes_from_the_mean(shared_path):
    models = sharded(), sharded()
    state, fresh = ({"model": m, "opt": ours("DiLoCo", m.parameters())} for m in models)
    train(*state.values(), range(3))
    double(gm.checkpoint.save(shared_path, state))
    gm.checkpoint.load(shared_path, fresh)
    with gm.averaged(models[0]):
        assert_close(flat(models[1]), flat(models[0]))
    assert flat(train(*fresh.values(), range(3))).isfinite().all()


def test_auto_pools_the_shards_of_adams_state_and_weighs_replicas():
    model = sharded()
    opt = ours("Auto", model.parameters(), data_weight=1 + gm.rank() // 2)
    train(model, opt, range(10))
    assert opt.choice.startswith("gm.optim.AverageGradients")
    assert gm.consensus_distance(model) == 0
    with pytest.raises(ValueError, match="the same on all ranks of replica 0"):
        ours("DSGD", model.parameters(), data_weight=1 + gm.rank())


def test_the_ranks_of_a_replica_time_their_links_together():
    gm.replica_mesh(2)
    hops = ring.measuring_the_links()
    assert gather(hops) == [hops] * 4 and len(hops) == 2


def test_clipping_sees_the_whole_mean_gradient():
    model = sharded()
    inner = torch.optim.SGD(model.parameters(), 1.0)
    opt = gm.optim.AverageGradients(inner, max_grad_norm=0.01, nonfinite="skip")
    before = copy.copy(flat(model))
    assert (flat(train(model, opt, range(1))) - before).norm() == pytest.approx(0.01, rel=1e-4)


def loss(model, ranks, step, part=0):
    draws = [torch.Generator().manual_seed(1000 * rank + 10 * step + part) for rank in ranks]
    inputs = torch.cat([torch.randn(5, 6, generator=draw).double() for draw in draws])
    return (model(inputs) - 3 * (ranks[0] // 2)).square().mean()


def clip(model):
    """Torch's own cannot take DTensors beside plain tensors, which `split` has."""
    if len({type(param) for param in model.parameters()}) == 1:
        return nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    grads = [param.grad for param in model.parameters() if param.grad is not None]
    squares = [(g.full_tensor() if isinstance(g, DTensor) else g).square().sum() for g in grads]
    norm = torch.stack(squares).sum().sqrt()
    for grad in grads:
        grad.mul_(min(1, 0.1 / (norm.item() + 1e-6)))
    return norm


def exact_pair(build, name="AverageGradients", **options):
    model, whole = build(), network()
    opt = ours(name, model.parameters(), **options)
    whole.load_state_dict(gather(whole.state_dict())[0])
    return model, opt, whole, ADAMW(whole.parameters())


def step_on_all(whole, plain, step, parts, weights=(1, 1)):
    """One process takes each replica's number of batches, and clips. Returns the norm."""
    plain.zero_grad()
    for number, (count, weight) in enumerate(zip(parts, weights, strict=True)):
        for part in range(count):
            ranks = [2 * number, 2 * number + 1]
            (loss(whole, ranks, step, part) * weight / sum(weights)).backward()
    norm = clip(whole)
    plain.step()
    return norm


@pytest.mark.parametrize(
    ("name", "parts", "no_sync", "weights"),
    [
        ("Auto", (1, 1), False, (1, 1)),
        ("AverageGradients", (2, 2), True, (1, 1)),
        ("AverageGradients", (1, 3), False, (3, 1)),
    ],
)
@pytest.mark.parametrize("build", [sharded, copied, split])
def test_a_loop_that_clips_sees_the_mean_of_all_replicas(build, name, parts, no_sync, weights):
    model, opt, whole, plain = exact_pair(build, name, data_weight=weights[gm.rank() // 2])
    count, ranks = parts[gm.rank() // 2], replica() if build is split else [gm.rank()]
    for step in range(3):
        opt.zero_grad()
        for part in range(count):
            with opt.no_sync() if no_sync and part < count - 1 else contextlib.nullcontext():
                loss(model, ranks, step, part).backward()
        norm = clip(model)
        norm = norm.full_tensor() if isinstance(norm, DTensor) else norm
        opt.step()
        of_the_mean = step_on_all(whole, plain, step, parts, weights)
        if count == max(parts):
            assert_close(norm, of_the_mean)
    assert_close(flat(model), flat(whole))


@pytest.mark.parametrize("zeroes", [False, True])
def test_a_replica_throws_a_pass_away_drops_a_batch_and_runs_out_of_data(zeroes):
    model, opt, whole, plain = exact_pair(sharded, max_grad_norm=0.1)
    second = gm.rank() // 2
    with opt.join():
        for step in range(3 if second else 4):
            if second and step == 0:
                loss(model, [gm.rank()], 99).backward()
            opt.zero_grad(set_to_none=not zeroes)
            loss(model, [gm.rank()], step).backward()
            if second and step == 1:
                opt.zero_grad(set_to_none=not zeroes)
            opt.step()
    for step, parts in enumerate([(1, 1), (1, 0), (1, 1), (1, 0)]):
        step_on_all(whole, plain, step, parts)
    assert_close(flat(model), flat(whole))


@pytest.mark.parametrize("name", ["DSGRMS", "AsyncPushSum"])
def test_optimizers_that_cannot_work_on_shards_say_so(name):
    with pytest.raises(TypeError, match="Auto"):
        ours(name, sharded().parameters())


def test_batch_norm_inside_a_replica_has_the_statistics_of_all_ranks():
    draw = torch.Generator().manual_seed(0)
    data = torch.randn(4, 500, 2, generator=draw) + 10 * torch.arange(4.0).view(4, 1, 1)
    model = fully_shard(nn.BatchNorm1d(2, momentum=None), mesh=gm.replica_mesh(2))
    ours("DSGD", model.parameters())
    model(data[gm.rank()])
    with gm.averaged(model):
        torch.testing.assert_close(model.running_mean, data.mean((0, 1)))
        torch.testing.assert_close(model.running_var, data.var((0, 1)), rtol=1e-3, atol=0)
    torch.testing.assert_close(model.running_mean, data[gm.rank()].mean(0))
