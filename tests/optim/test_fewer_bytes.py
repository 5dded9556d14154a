"""Compression, fragments, delay and the matched rate."""

import copy
import importlib

import numpy as np
import pytest
import torch
from torch import nn

import gossip_mpi as gm
from gossip_mpi._engine import layout
from gossip_mpi._step import rate, references
from gossip_mpi._transport.channel import Channel
from tests.optim.dense import gather
from tests.optim.table import EARLY, SYNCHRONOUS, TABLE, graph, mlp, ours, reference, takes, train
from tests.optim.test_recursions import SCHEDULE, quadratic

pytestmark = [pytest.mark.mpi, pytest.mark.ranks(3)]

WHOLE = [name for name in SYNCHRONOUS if "streamed" not in name]
# These have dense references that round as they do.
ROUND_OTHER_THINGS = "ChocoSGD-sign", "ChocoSGD-top-k", "AverageGradients"


def sgd(params):
    return torch.optim.SGD(params, lr=1.0)


def rounded(x, bits):
    """Rows of whole blocks, as docs/optimizers.md describes the format."""
    blocks = x.reshape(-1, 64).astype(np.float32)
    peaks = np.abs(blocks).max(1, keepdims=True) / np.float32(2 ** (bits - 1) - 1)
    scales = torch.from_numpy(np.maximum(peaks, 2.0**-100)).bfloat16().float().numpy()
    return (np.round(blocks / scales) * scales).reshape(x.shape).astype(np.float64)


def pushes(step):
    return np.random.default_rng(step).normal(size=(gm.size(), 128)) * 1e-3


def walk(make, steps=6):
    """A parameter at 1, which each rank pushes about by a thousandth."""
    x = nn.Parameter(torch.ones(128, dtype=torch.float64))
    opt = make([x])
    for step in range(steps):
        x.grad = -torch.from_numpy(pushes(step)[gm.rank()])
        opt.step()
    return x.detach().numpy()


@pytest.mark.parametrize(
    ("name", "options"),
    [(n, {"fragments": 3}) for n in WHOLE if takes(n, "fragments") and takes(n, "mix_every")]
    + [
        ("DSGD", {"fragments": 2, "mix_every": 2, "average_every": 5}),
        ("AdaptWithCombine", {"fragments": 2, "delay": 0}),
        ("AdaptWithCombine", {"fragments": 3, "delay": 3}),
        ("AdaptWithCombine", {"fragments": 2, "mix_every": 2, "delay": 3}),
        ("AdaptWithCombine", {"fragments": 500, "delay": 1}),
        ("AdaptWithCombine", {"mix_every": 3, "delay": 1}),
        ("DiLoCo", {"sync_every": 4, "fragments": 2, "delay": 4}),
    ],
)
def test_fragments_and_delays_follow_the_dense_recursion(name, options):
    x = quadratic(name, None, SCHEDULE[:5] * 2, **EARLY, **options)
    expected = quadratic(name, None, SCHEDULE[:5] * 2, reference, **options)
    np.testing.assert_allclose(x, expected, atol=1e-10, rtol=0)


@pytest.mark.parametrize("bits", [8, 4])
def test_ranks_mix_their_rounded_distances_from_the_start(bits):
    topology, x = graph("one-peer-exponential"), np.ones((gm.size(), 128))
    for step in range(6):
        sent = rounded(x - 1, bits)
        x = x + pushes(step) + topology.matrix(step) @ sent - sent
    found = walk(lambda p: ours("AdaptWithCombine", p, topology, sgd, compression=f"int{bits}"))
    np.testing.assert_allclose(found, x[gm.rank()], atol=1e-12, rtol=0)


def ternary(x):
    """Rows of whole blocks, as docs/optimizers.md describes the format."""
    blocks = x.reshape(-1, 64).astype(np.float32)
    peaks = np.abs(blocks).max(1, keepdims=True)
    sizes = np.round(np.abs(blocks) / peaks * 256)
    kept = sizes > 0.75 * sizes.mean(1, keepdims=True)
    total, count = (kept * sizes).sum(1, keepdims=True), kept.sum(1, keepdims=True)
    scales = np.minimum(np.square(sizes).sum(1, keepdims=True) / total, 1.5 * total / count)
    scales = torch.from_numpy(scales * peaks / 256).bfloat16().double().numpy()
    return (np.sign(blocks) * kept * scales).reshape(x.shape)


@pytest.mark.ranks(3, 2, 8)
@pytest.mark.parametrize("compression", ["int4", "int2", "top-k"])
def test_diloco_feeds_back_what_it_could_not_send(compression):
    outer, m, error, owners_error = np.ones(128), 0, 0, 0
    quantized = ternary if compression == "int2" else lambda x: rounded(x, 4)
    for step in range(0, 6, 2):
        change = error - pushes(step) - pushes(step + 1)
        least = np.sort(np.abs(change))[:, -64:][:, :1] * (compression == "top-k")
        kept, sent = np.abs(change) >= least, 0 * change
        sent[kept] = quantized(change[kept])
        error, mean = change - sent, sent.mean(0)
        if compression != "top-k" and gm.size() > 2:
            mean, exact = quantized(mean + owners_error), mean + owners_error
            owners_error = (exact - mean) * (compression == "int4")
        m = 0.6 * m + mean
        outer = outer - 0.7 * (mean + 0.6 * m)
    found = walk(lambda p: ours("DiLoCo", p, inner=sgd, compression=compression, fraction=0.5))
    np.testing.assert_allclose(found, outer - error[gm.rank()], atol=1e-9, rtol=0)


def signs(x):
    """Rows of whole blocks, as docs/optimizers.md describes the format."""
    blocks = x.reshape(-1, 64).astype(np.float32)
    peaks = np.abs(blocks).max(1, keepdims=True)
    sizes = np.round(np.abs(blocks) / peaks * 256)
    total, count = sizes.sum(1, keepdims=True), (blocks != 0).sum(1, keepdims=True)
    scales = np.minimum(np.square(sizes).sum(1, keepdims=True) / total, 1.5 * total / count)
    scales = torch.from_numpy(scales * peaks / 256).bfloat16().double().numpy()
    return np.copysign(scales, blocks).reshape(x.shape)


@pytest.mark.ranks(3, 2)
def test_with_signs_a_quarter_of_the_error_is_fed_back():
    outer, m, error = np.ones(128), 0, 0
    for step in range(0, 6, 2):
        change = error - pushes(step) - pushes(step + 1)
        error, mean = (change - signs(change)) / 4, signs(change).mean(0)
        mean = signs(mean) if gm.size() > 2 else mean
        m = 0.6 * m + mean
        outer = outer - mean - 0.7 * 0.6 * m
    found = walk(lambda p: ours("DiLoCo", p, inner=sgd, compression="int1", isotropic=True))
    np.testing.assert_allclose(found, outer - error[gm.rank()], atol=1e-9, rtol=0)


def test_signs_do_not_carry_off_a_weight_that_has_no_gradient():
    x, draw = nn.Parameter(torch.zeros(64)), torch.Generator().manual_seed(gm.rank())
    opt = gm.optim.DiLoCo(sgd([x]), sync_every=1, isotropic=True, compression="int1")
    for _ in range(300):
        x.grad = torch.randn(64, generator=draw) * (torch.arange(64) >= 8)
        opt.step()
    assert x[:8].abs().max() < x[8:].std()


@pytest.mark.parametrize("delay", [0, 1, 2])
@pytest.mark.parametrize("compression", [None, "int4"])
@pytest.mark.parametrize("fragments", [1, 2])
def test_accumulated_gradients_follow_the_dense_recursion(fragments, compression, delay):
    delay, places = min(delay, fragments), np.arange(128) * fragments // 128
    x, momentum, unsent, error, coming = np.ones(128), 0, 0, 0, {}
    for step in range(12):
        unsent, turn = unsent - pushes(step), places == (step + delay) % fragments
        sent = turn * (rounded(unsent, 4) if compression else unsent)
        # An owner works in float32, and a mean of rounded numbers often lies at a tie.
        precision, unsent = np.float32 if compression else float, unsent - sent
        exact = sum(sent.astype(precision)) / gm.size() + (turn * error).astype(precision)
        coming[step + delay] = rounded(exact, 4) if compression else exact
        error = np.where(turn, exact - coming[step + delay], error)
        momentum = 0.5 * momentum + coming.get(step, 0)
        x = x - momentum
    options = {"fragments": fragments, "delay": delay, "compression": compression}
    options["inner"] = lambda params: torch.optim.SGD(params, 1.0, momentum=0.5)
    found = walk(lambda p: ours("AverageGradients", p, **options, **EARLY), 12)
    ahead = (fragments - 1) / 2 + delay
    np.testing.assert_allclose(found, x - ahead * momentum, atol=1e-9, rtol=0)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_accumulated_gradients_all_count_with_weights_a_scaler_and_uneven_loops(dtype):
    x, scaler = nn.Parameter(torch.zeros(6, dtype=dtype)), torch.amp.GradScaler("cpu", 4.0)
    weights = 0.5, 0.5, 2
    options = {"fragments": 3, "delay": 1, "data_weight": weights[gm.rank()]}
    opt = gm.optim.AverageGradients(sgd([x]), **options)
    with opt.join():
        for _ in range(4 + gm.rank()):
            opt.zero_grad()
            scaler.scale(3 * x.sum()).backward()
            scaler.step(opt), scaler.update()
    for _ in range(5):
        opt.zero_grad()
        opt.step()
    assert x.tolist() == pytest.approx([-np.dot(weights, [4, 5, 6])] * 6, rel=0.02)
    assert gm.consensus_distance(nn.ParameterList([x])) == 0


@pytest.mark.ranks(8)
def test_a_compressed_mean_costs_under_two_messages(monkeypatch):
    monkeypatch.setattr(layout, "BUCKET_BYTES", (1 << 20, 1 << 20))
    x = nn.Parameter(torch.zeros(256, 1024))
    opt = ours("DiLoCo", [x], sync_every=1, compression="int2")
    opt.step()
    gm.barrier()
    before = opt.metrics()["bytes_sent"]
    opt.step()
    assert (opt.metrics()["bytes_sent"] - before) / (x.numel() * 18 / 64) == pytest.approx(
        1.75, abs=0.02
    )


@pytest.mark.parametrize(
    ("name", "options"),
    [("AdaptWithCombine", {}), ("DSGD", {}), ("DiLoCo", {"topology": "ring", "outer_lr": 1})],
)
def test_the_error_of_four_bits_vanishes_as_ranks_settle(name, options, monkeypatch):
    """One weight of the block moves far from the first reference, and would swamp the others."""
    monkeypatch.setattr(references, "_ROUNDS", 2)
    options |= {"lr": 1.0, "weight_decay": 0} if name == "DSGD" else {"inner": sgd}
    options |= {"outer_momentum": 0, "delay": 2, "fragments": 2} if name == "DiLoCo" else {}
    x = nn.Parameter(torch.zeros(128, dtype=torch.float64))
    opt = ours(name, [x], compression="int4", **options)
    x.grad = -torch.from_numpy(pushes(0)[gm.rank()] + 20 * (np.arange(128) % 64 == 0))
    expected = -gm.allreduce(x.grad, op="mean")
    for _ in range(60):
        opt.step()
        x.grad = torch.zeros_like(x)
    torch.testing.assert_close(x.detach(), expected, atol=1e-5, rtol=0)


@pytest.mark.ranks(4)
@pytest.mark.parametrize("topology", ["one-peer-exponential", "hierarchical"])
def test_four_bits_keep_the_mean_and_mix_a_model_that_hardly_moves(topology):
    def run(**options):
        def make(params):
            return ours("AdaptThenCombine", params, graph(topology), sgd, **options)

        return np.array(gather(walk(make, 40)))

    x, unmixed = run(compression="int4"), run(mix_every=99)
    np.testing.assert_allclose(x.mean(0), unmixed.mean(0), atol=1e-8, rtol=0)
    assert x.std(0).mean() < 0.15 * unmixed.std(0).mean()


@pytest.mark.parametrize(
    "name", [n for n in WHOLE if takes(n, "compression") and n not in ROUND_OTHER_THINGS]
)
def test_eight_bits_are_close_to_the_recursion_with_the_same_bits_on_every_path(name):
    x = quadratic(name, None, SCHEDULE[:5], compression="int8", **EARLY)
    np.testing.assert_allclose(x, quadratic(name, None, SCHEDULE[:5], reference), atol=0.01)
    later = quadratic(name, None, SCHEDULE[:5], compression="int8", overlap=False)
    np.testing.assert_array_equal(x, later)


def test_each_step_sends_its_share_of_the_bytes(monkeypatch):
    x, sent, send = nn.Parameter(torch.zeros(64, 1024)), [], Channel.send
    opt = ours("AdaptWithCombine", [x], compression="int4", fragments=16, delay=2, **EARLY)
    opt.step()
    monkeypatch.setattr(
        Channel, "send", lambda c, data, *a, **k: sent.append(data) or send(c, data, *a, **k)
    )
    for _ in range(16):
        opt.step()
    nbytes = sum(len(data) if isinstance(data, bytes) else data.nbytes for data in sent)
    assert 100 < x.nbytes * 16 / nbytes < 16 * 7.53


def test_freezing_with_fragments_in_flight_keeps_the_mean():
    model = mlp()
    opt = ours("AdaptWithCombine-streamed", model.parameters(), broadcast_parameters=False)
    before = gm.allreduce(nn.utils.parameters_to_vector(model.parameters()), op="mean")
    for step in range(30):
        model[2].requires_grad_(step not in (4, 5))
        opt.step()
    after = nn.utils.parameters_to_vector(model.parameters())
    torch.testing.assert_close(gm.allreduce(after, op="mean"), before, atol=1e-14, rtol=0)
    torch.testing.assert_close(after, before, atol=0.05, rtol=0)


@pytest.mark.parametrize(("noise", "factor"), [(1, 3**0.5), (0, 1)])
def test_the_matched_rate_takes_adam_as_far_as_on_the_mean_gradient(noise, factor):
    def distance(name, **options):
        x = nn.Parameter(torch.ones(4096))
        opt = ours(name, [x], inner=lambda p: torch.optim.Adam(p, 1e-3), **options)
        draw = torch.Generator().manual_seed(gm.rank())
        for _ in range(40):
            x.grad = 0.1 + noise * torch.randn(len(x), generator=draw)
            opt.step()
        assert opt.param_groups[0]["lr"] == 1e-3
        return gm.allreduce(1 - x.mean().item(), op="mean")

    exact = distance("AverageGradients")
    assert exact / distance("AdaptWithCombine") == pytest.approx(factor, rel=0.1)
    assert exact / distance("AdaptWithCombine", match_rate=True) == pytest.approx(1, rel=0.1)


def test_the_matched_rate_gives_way_where_ranks_stray():
    x, factors = nn.Parameter(torch.ones(400)), []
    opt = ours(
        "AdaptWithCombine",
        [x],
        inner=lambda p: torch.optim.Adam(p, 1e-3),
        match_rate=True,
        mix_every=4,
    )
    draw = torch.Generator().manual_seed(gm.rank())
    for step in range(33):
        opt.param_groups[0]["lr"] = 1e-3 if step < 8 else 0.2
        x.grad = torch.randn(len(x), generator=draw)
        opt.step()
        factors.append(opt.metrics()["rate_factor"])
    assert factors[8] > 1.5 and factors[-1] == 1 and opt.metrics()["distance"] > 0.1


def test_the_first_rounds_of_a_long_period_have_a_low_rate():
    x, factors = nn.Parameter(torch.ones(20, 20)), []
    opt = gm.optim.DiLoCo(
        torch.optim.Adam([x], 1e-5), sync_every=60, isotropic=True, match_rate=True
    )
    draw = torch.Generator().manual_seed(gm.rank())
    for _ in range(200):
        x.grad = torch.randn(20, 20, generator=draw)
        opt.step()
        factors.append(opt.metrics()["rate_factor"])
    assert [factors[step] for step in (8, 20, 170, 199)] == [1, 0.25, 0.25, 1]


def test_the_matched_rate_changes_neither_the_decay_nor_sgd():
    def run(inner, **options):
        model, unused = mlp(), nn.Parameter(torch.ones(1, dtype=torch.float64))
        unused.grad = torch.zeros_like(unused)
        opt = ours("AdaptWithCombine", [*model.parameters(), unused], inner=inner, **options)
        opt.zero_grad = model.zero_grad
        return train(model, opt, range(5))[0].weight, unused

    for inner in TABLE["AdaptWithCombine"].arguments["inner"], sgd:
        matched, plain = run(inner, match_rate=True), run(inner)
        assert torch.equal(matched[0], plain[0]) == (inner is sgd)
        torch.testing.assert_close(matched[1], plain[1], atol=1e-14, rtol=0)


@pytest.mark.ranks(1)
@pytest.mark.parametrize(
    ("kind", "scale_free", "decouples"),
    [
        ("torch.optim.AdamW", True, True),
        ("torch.optim.Adam", True, False),
        ("torch.optim.RAdam", True, False),
        ("torch.optim.RMSprop", True, False),
        ("torch.optim.Muon", True, True),
        ("torch.optim.Adafactor", True, True),
        ("torch.optim.SGD", False, True),
        ("torch.optim.LBFGS", False, False),
        ("pytorch_optimizer.Lion", True, True),
        ("pytorch_optimizer.Muon", True, True),
        ("pytorch_optimizer.AggMo", False, None),
        ("pytorch_optimizer.PNM", False, None),
        ("pytorch_optimizer.Adai", False, None),
        ("pytorch_optimizer.Prodigy", False, None),
        ("transformers.Adafactor", True, True),
    ],
)
def test_the_rate_is_matched_by_what_an_optimizer_does(kind, scale_free, decouples):
    module, _, name = kind.rpartition(".")
    x = nn.Parameter(torch.ones(3, 5))
    options = (
        {"lr": 0.0, "relative_step": False, "scale_parameter": False}
        if "transformers" in kind
        else {}
    )
    group = {"params": [x]} | ({"use_muon": True} if name == "Muon" else {})
    inner = getattr(importlib.import_module(module), name)([group], **options)
    before = copy.deepcopy(inner.state_dict()), torch.get_rng_state()
    found = rate._try_out(inner, inner.param_groups[0])
    assert found[0] == scale_free and decouples in (None, found[1])
    assert inner.state_dict() == before[0] and torch.get_rng_state().equal(before[1])
    assert x.eq(1).all()


@pytest.mark.parametrize("name", ["AdaptWithCombine", "DiLoCo", "AsyncPushSum"])
@pytest.mark.parametrize("closes", [False, True])
def test_a_wrapper_clips_what_its_optimizer_gets(name, closes):
    x = nn.Parameter(torch.zeros(2))
    opt = ours(
        name, [x], inner=sgd, max_grad_norm=0.5, **{"mix_every": 9} if name != "DiLoCo" else {}
    )
    backward = lambda: (x @ torch.tensor([3.0, 4.0]) * (1 + gm.rank())).backward()  # noqa: E731
    opt.step(torch.enable_grad()(backward)) if closes else (backward(), opt.step())
    torch.testing.assert_close(x.detach(), torch.tensor([-0.3, -0.4]))


def test_clipping_the_mean_gradient():
    x = nn.Parameter(torch.zeros(2))
    opt = gm.optim.AverageGradients(sgd([x]), max_grad_norm=0.5)
    x.grad = torch.tensor([3.0, 4.0]) * gm.rank() + torch.tensor([9.0, 0]) * (gm.rank() - 1)
    opt.step()
    torch.testing.assert_close(x.detach(), torch.tensor([-0.3, -0.4]))


@pytest.mark.ranks(1)
@pytest.mark.parametrize(
    ("name", "options", "cure"),
    [
        ("DSGD", {"compression": "fp4"}, "use one of None, 'int8', 'int4'"),
        ("DSGD", {"compression": "int8", "wire_dtype": torch.float16}, "give one of them"),
        ("DSGD", {"fragments": 0}, "at least 1"),
        ("DSGD", {"fragments": 5000}, "at most 1024"),
        ("AdaptWithCombine", {"fragments": 2, "delay": 3}, "use more fragments"),
        ("DiLoCo", {"sync_every": 5, "fragments": 2}, "multiple of 2"),
        ("AdaptWithCombine", {"compression": "int2"}, "trains worse"),
        ("AdaptWithCombine", {"correct_drift": "yes"}, "use one of 'auto'"),
        ("DiLoCo", {"compression": "int2", "topology": "ring"}, "needs topology='complete'"),
        ("DiLoCo", {"compression": "int1"}, "trains worse"),
        ("AverageGradients", {"directions": 0}, "at least 1"),
        ("DiLoCo", {"outer_lr": 0}, "above 0"),
        ("DiLoCo", {"compression": "top-k", "topology": "ring"}, "needs topology='complete'"),
    ],
)
def test_bad_options(name, options, cure):
    with pytest.raises(ValueError, match=cure):
        ours(name, mlp().parameters(), **options)
