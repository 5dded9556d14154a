"""Training on a device, against the dense recursions on the CPU."""

import contextlib
import copy
import math

import pytest
import torch

import gossip_mpi as gm
from gossip_mpi._engine import layout, tensor_codecs
from gossip_mpi._engine.exchange import Exchange
from gossip_mpi._step import meeting
from gossip_mpi._transport import library, streams
from tests.optim.table import (
    ONE_OF_EACH,
    SYNCHRONOUS,
    assert_close,
    batch,
    graph,
    loss_of,
    mlp,
    ours,
    reference,
    train,
)

pytestmark = [pytest.mark.mpi, pytest.mark.ranks(2)]

STEPS = range(4)


def check(device, name, topology=None, shared_memory=True, **options):
    model, expected, steps = mlp().to(device), mlp(), range(7) if "stream" in name else STEPS
    ways = {"overlap": "force", "shared_memory": shared_memory}
    train(model, ours(name, model.parameters(), topology, **ways, **options), steps)
    train(expected, reference(name, expected.parameters(), topology, **options), steps)
    assert_close(model.cpu(), expected)


def check_with_the_cpu(device, name, topology=None, **options):
    model, expected = mlp().to(device), mlp()
    for each in model, expected:
        train(each, ours(name, each.parameters(), topology, overlap="force", **options), range(2))
    assert_close(model.cpu(), expected)


@pytest.mark.parametrize("name", SYNCHRONOUS)
def test_every_optimizer(device, name):
    check(device, name)


def test_accumulated_gradients(device):
    check_with_the_cpu(device, "AverageGradients", fragments=2, delay=1)


@pytest.mark.parametrize("name", ["DmSGD", "PmSGD", "AdaptWithCombine"])
def test_on_the_users_own_stream(device, name):
    with torch.Stream(device):
        check(device, name)


@pytest.mark.parametrize("name", ["DmSGD", "PmSGD", "AdaptWithCombine"])
def test_with_an_mpi_that_reads_device_memory(device, name, monkeypatch):
    if device.type != "standin" and not library.takes_device_memory():
        pytest.skip("set GOSSIP_MPI_STAGING=0 if this MPI can")
    monkeypatch.setenv("GOSSIP_MPI_STAGING", "0")
    check(device, name)


@pytest.mark.parametrize("name", ["DmSGD", "AdaptWithCombine"])
def test_local_steps_and_exact_averages(device, name):
    check(device, name, mix_every=2, average_every=4)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("DmSGD", {"wire_dtype": torch.bfloat16}),
        ("PmSGD", {"wire_dtype": torch.float16}),
        ("DmSGD", {"compression": "int8"}),
        ("AdaptWithCombine", {"compression": "int4"}),
        ("DiLoCo", {"compression": "top-k"}),
        ("DiLoCo-isotropic-streamed", {"compression": "int2"}),
        ("DiLoCo-isotropic-streamed", {"compression": "int1"}),
        ("AverageGradients", {"directions": 2, "delay": 1, "compression": "int4"}),
        ("DSGRMS", {"sigma": 0.5, "key": 1}),
        ("AdaptWithCombine", {"match_rate": True, "nonfinite": "skip"}),
    ],
    ids=str,
)
def test_codecs_and_options_give_what_they_do_on_the_cpu(device, name, options):
    check_with_the_cpu(device, name, **options)


@pytest.mark.parametrize("within_a_host", ["NCCL"], indirect=True)
@pytest.mark.parametrize("name", ["AverageGradients", "DiLoCo-streamed"])
def test_the_exact_mean_between_gpus(device, name, within_a_host):
    check(device, name, **within_a_host)


@pytest.mark.ranks(4)
@pytest.mark.parametrize("name", ["DecentLaM-stabilized", "AdaptWithCombine", "PmSGD"])
def test_blocks(device, name, within_a_host):
    check(device, name, None if name == "PmSGD" else graph("hierarchical"), **within_a_host)


@pytest.mark.ranks(4)
@pytest.mark.parametrize("compression", ["int2", "int4"])
def test_the_compressed_mean_and_the_means_in_the_background(device, compression, monkeypatch):
    monkeypatch.setattr("gossip_mpi._step.drift._SHORTEST", 1)
    options = {
        "compression": compression,
        "correct_drift": True,
        "match_rate": True,
        "fragments": 2,
    }
    model, expected = mlp().to(device), mlp()
    for each in model, expected:
        train(each, ours("DiLoCo-isotropic-streamed", each.parameters(), **options), range(7))
    assert_close(model.cpu(), expected, 1e-6)


@pytest.mark.parametrize("resumes", [False, True])
@pytest.mark.parametrize("at", [2, 3])
@pytest.mark.parametrize("name", ["DiLoCo", "DiLoCo-streamed"])
def test_a_write_under_outer_weights_stands(device, name, at, resumes):
    model = mlp().to(device)
    opt = ours(name, model.parameters(), inner=lambda p: torch.optim.SGD(p, 0.1))
    for step in range(9):
        if step == at:
            model[0].weight.data.fill_(10)
        opt.step()
        if step == at and resumes:
            opt.load_state_dict(opt.state_dict())
    assert model[0].weight.cpu().eq(10).all()


@pytest.mark.parametrize("at", [2, 3])
def test_one_ranks_write_goes_into_the_mean_once(device, at):
    x = torch.zeros(4, device=device, requires_grad=True)
    opt = gm.optim.DiLoCo(torch.optim.SGD([x], 0.1), sync_every=2, delay=1)
    for step in range(12):
        if (step, gm.rank()) == (at, 1):
            x.data.fill_(gm.size())
        opt.step()
    assert x.tolist() == pytest.approx([1] * 4)


def test_top_k_of_long_tensors_among_short_ones(device, monkeypatch):
    monkeypatch.setattr(tensor_codecs, "_LONG", 20)
    lengths = 7, 30, 1, 19, 20, 4
    flat, codec = batch(0, sum(lengths)), tensor_codecs.TopK(0.3)
    found = codec.decode_all(codec.encode_all(flat.to(device), lengths), lengths).cpu()
    for sent, x in zip(found.split(lengths), flat.split(lengths), strict=True):
        least = x.abs().sort().values[-math.ceil(0.3 * len(x))]
        assert sent.equal(x * (x.abs() >= least))


@pytest.mark.parametrize("name", ["DmSGD", "AverageGradients"])
def test_channels_last(device, name, monkeypatch):
    monkeypatch.setattr(layout, "DEVICE_BUCKET_BYTES", (1 << 20, 1 << 20))

    def run(make, where):
        torch.manual_seed(0)
        model = torch.nn.Sequential(*(torch.nn.Conv2d(2 + i, 3 + i, 2) for i in range(4)))
        model.double().to(where, memory_format=torch.channels_last)
        opt = make(name, model.parameters())
        for step in range(2):
            for place, param in enumerate(model.parameters()):
                grad = batch(10 * step + place, *param.shape).to(where)
                param.grad = torch.empty_like(param).copy_(grad)
            opt.step()
        return model.cpu()

    assert_close(run(ours, device), run(reference, "cpu"))


@pytest.mark.parametrize("name", ["DmSGD", "AverageGradients", "AdaptWithCombine"])
def test_forward_and_backward_in_a_cuda_graph(device, name, monkeypatch):
    """The stand-in has no graphs. There this shows that hooks send nothing during a capture."""
    model, expected = mlp().to(device), mlp()
    opt = ours(name, model.parameters(), overlap="force", shared_memory=False)
    plain, inputs = reference(name, expected.parameters()), batch(0).to(device)

    def backward():
        (model(inputs) - gm.rank() / 4).square().mean().backward()

    train(model, opt, range(2)).zero_grad()
    if device.type == "cuda":
        with torch.cuda.graph(captured := torch.cuda.CUDAGraph()), opt.no_sync():
            backward()
    for step in range(2, 4):
        inputs.copy_(batch(step))
        if device.type == "cuda":
            captured.replay()
        else:
            opt.zero_grad()
            exact = opt.no_sync() if name == "AverageGradients" else contextlib.nullcontext()
            with monkeypatch.context() as patch, exact:
                patch.setattr(streams, "is_capturing", lambda: True)
                patch.setattr(Exchange, "send_early", None)
                patch.setattr(meeting, "say", None)
                backward()
        opt.step()
    assert_close(model.cpu(), train(expected, plain, range(4)))


@pytest.mark.ranks(4)
def test_blocks_with_a_codec(device, within_a_host):
    check_with_the_cpu(device, "DSGD", graph("hierarchical"), compression="int8", **within_a_host)


@pytest.mark.ranks(4)
@pytest.mark.parametrize("topology", ["mesh", "directed"])
def test_several_neighbors_and_one_way_edges(device, topology):
    check(device, "AdaptWithCombine", graph(topology))


@pytest.mark.parametrize("name", ["DmSGD", "PmSGD"])
def test_gradients_that_are_late_and_change_after_backward(device, name, make_late):
    def clipped(model, opt):
        for step in STEPS:
            opt.zero_grad()
            loss = loss_of(model, step)
            make_late()
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            opt.step()
        return model.cpu()

    model, expected = mlp().to(device), mlp()
    assert_close(
        clipped(model, ours(name, model.parameters(), overlap="force")),
        clipped(expected, reference(name, expected.parameters())),
    )


@pytest.mark.parametrize(("level", "sends"), [("SERIALIZED", True), ("FUNNELED", False)])
def test_hooks_on_autograds_thread_call_mpi_only_if_they_may(device, monkeypatch, level, sends):
    model, mpi = mlp().to(device), library.MPI
    opt = ours("DSGD", model.parameters(), overlap="force")
    monkeypatch.setattr(mpi, "Query_thread", lambda: getattr(mpi, f"THREAD_{level}"))
    loss_of(model, 0).backward()
    assert bool(opt._stepper.wiring.connection.exchanges[0].sent) == sends
    opt.step()


def test_auto_chooses_and_goes_on(device):
    model = mlp().to(device)
    train(model, opt := ours("Auto", model.parameters()), range(10))
    assert "AverageGradients" in opt.choice and gm.consensus_distance(model) == 0


@pytest.mark.parametrize("name", ["DecentLaM-stabilized", "AdaptWithCombine"])
def test_a_scaler_with_an_overflow_on_one_rank(device, name):
    model, expected = mlp(torch.float32).to(device), mlp(torch.float32)
    scaler = torch.amp.GradScaler(device.type, init_scale=256)
    opt = ours(name, model.parameters(), grad_scaler=scaler, overlap="force")
    plain = reference(name, expected.parameters())
    for step in STEPS:
        overflows = (step, gm.rank()) == (2, 1)
        opt.zero_grad()
        scaler.scale(loss_of(model, step) * (1e38 if overflows else 1)).backward()
        scaler.step(opt)
        scaler.update()
        plain.zero_grad()
        if not overflows:
            loss_of(expected, step).backward()
        plain.step()
    assert scaler.get_scale() == (128 if gm.rank() == 1 else 256)
    assert_close(model.cpu(), expected, 1e-5)


@pytest.mark.parametrize("name", [*ONE_OF_EACH, "ChocoSGD-sign", "DiLoCo-streamed"])
def test_a_message_that_is_not_finite_is_never_mixed_in(device, name):
    model = mlp().to(device)
    opt = ours(name, model.parameters(), overlap="force")
    with pytest.raises(gm.GossipError, match=r"rank 1 has .* not finite"):
        for step in range(6):
            opt.zero_grad()
            (loss_of(model, step) * (math.nan if (step, gm.rank()) == (1, 1) else 1)).backward()
            opt.step()
    assert gm.rank() == 1 or all(param.isfinite().all() for param in model.parameters())


@pytest.mark.parametrize("name", ["EDSGRMS", "AdaptWithCombine", "DiLoCo-streamed"])
def test_resuming_from_a_checkpoint(device, name, shared_path):
    model, resumed = mlp().to(device), mlp().to(device)
    train(model, opt := ours(name, model.parameters()), range(2))
    gm.checkpoint.save(shared_path, {"model": model, "optimizer": opt})
    train(model, opt, range(2, 4))
    opt = ours(name, resumed.parameters())
    gm.checkpoint.load(shared_path, {"model": resumed, "optimizer": opt})
    assert_close(train(resumed, opt, range(2, 4)).cpu(), model.cpu(), 0)


def test_asynchronous_training_keeps_the_mean(device):
    model = mlp().to(device)
    mean = {name: gm.allreduce(x, op="mean") for name, x in mlp().state_dict().items()}
    inner = torch.optim.SGD(model.parameters(), lr=0)
    opt = gm.optim.AsyncPushSum(inner, topology="ring", broadcast_parameters=False)
    with opt.join():
        train(model, opt, STEPS)
    weight = opt._stepper.way._average.weight
    for name, x in model.state_dict().items():
        found = gm.allreduce(x.cpu() * weight, op="mean")
        torch.testing.assert_close(found, mean[name], atol=1e-12, rtol=0)
    assert not torch.equal(model[0].weight.cpu(), mlp()[0].weight)


def test_the_mean_model(device, any_stream):
    own = torch.nn.Sequential(*mlp(), torch.nn.BatchNorm1d(3).double())
    model = copy.deepcopy(own).to(device)
    for each in model, own:
        loss_of(each, 0)
    with gm.averaged(model), gm.averaged(own):
        assert_close(copy.deepcopy(model).cpu(), own)
    assert gm.consensus_distance(model) == pytest.approx(gm.consensus_distance(own), 1e-9, 0)
    assert_close(model.cpu(), own)
