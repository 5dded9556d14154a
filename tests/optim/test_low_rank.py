"""`AverageGradients(directions=…)`, which sends a few directions of each matrix."""

import numpy as np
import pytest
import torch
from torch import nn

import gossip_mpi as gm
from tests.optim.test_fewer_bytes import rounded, sgd

pytestmark = [pytest.mark.mpi, pytest.mark.ranks(3)]

ROWS, COLUMNS, DIRECTIONS = 24, 40, 2


def gradients(step):
    return np.random.default_rng(step).normal(size=(gm.size(), ROWS, COLUMNS))


def basis(columns):
    """As docs/optimizers.md describes it."""
    draw = torch.Generator().manual_seed(0)
    stir = torch.randint(-1024, 1025, columns.T.shape, generator=draw).numpy().T / 1024
    size = np.linalg.norm(columns) or 1
    q, r = np.linalg.qr(columns / size + 1e-3 * stir / len(columns) ** 0.5)
    return torch.from_numpy(q * np.sign(r.diagonal())).bfloat16().double().numpy()


@pytest.mark.ranks(3, 2)
@pytest.mark.parametrize("delay", [0, 1])
@pytest.mark.parametrize("compression", [None, "int4"])
def test_it_follows_the_dense_recursion(compression, delay):
    def on_the_wire(factors):
        flat = factors.swapaxes(-1, -2)
        return (rounded(flat, 4) if compression else flat).swapaxes(-1, -2)

    def matrix(factors):
        return factors[..., :ROWS, :] @ v.T + u @ factors[..., ROWS:, :].swapaxes(-1, -2)

    u, v = basis(np.zeros((ROWS, DIRECTIONS))), basis(np.zeros((COLUMNS, DIRECTIONS)))
    x, unsent, coming = 0, 0, {}
    for step in range(6):
        unsent = unsent + gradients(step)
        along = unsent @ v
        sent = on_the_wire(np.hstack([along - u @ u.T @ along, unsent.swapaxes(1, 2) @ u]))
        # An owner works in float32, and a mean of rounded numbers often lies at a tie.
        again = compression and gm.size() > 2
        mean = on_the_wire(sum(sent.astype(np.float32)) / gm.size()) if again else sent.mean(0)
        unsent, coming[step + delay] = unsent - matrix(sent), matrix(mean)
        u, v = basis(mean[:ROWS] + u @ mean[ROWS:].T @ v), basis(mean[ROWS:])
        x = x - (last := coming.get(step, 0))

    found = nn.Parameter(torch.zeros(ROWS, COLUMNS, dtype=torch.float64))
    options = {"directions": DIRECTIONS, "delay": delay, "compression": compression}
    opt = gm.optim.AverageGradients(sgd([found]), **options)
    for step in range(6):
        found.grad = torch.from_numpy(gradients(step)[gm.rank()])
        opt.step()
    np.testing.assert_allclose(found.detach(), x - (2 + delay) * last, atol=1e-9, rtol=0)


@pytest.mark.parametrize("options", [{}, {"delay": 1}, {"fragments": 2, "delay": 2}], ids=str)
def test_every_gradient_arrives_in_the_end_whatever_the_parameters_and_loops(options):
    """The first steps have only zeros to take directions from."""
    shapes = (9, 3, 2, 2), (12, 7), (2, 2), (5,), (), (0, 3), (6, 6), (7, 8)
    dtypes = [torch.float64] * 5 + [torch.float32, torch.complex64, torch.float32]
    params = [nn.Parameter(torch.zeros(s, dtype=d)) for s, d in zip(shapes, dtypes, strict=True)]
    params[0].data = params[0].data.contiguous(memory_format=torch.channels_last)
    weight, draw = (0.5, 0.5, 2)[gm.rank()], torch.Generator().manual_seed(gm.rank())
    opt = gm.optim.AverageGradients(
        sgd(params), directions=2, data_weight=weight, nonfinite="skip", **options
    )
    totals = [torch.zeros_like(param) for param in params]
    with opt.join():
        for step in range(6 + gm.rank()):
            for param, total in zip(params, totals, strict=True):
                param.grad = torch.randn(param.shape, generator=draw, dtype=param.dtype) * (
                    step > 1
                )
                total.sub_(param.grad * (step != 3 + gm.rank()))
            if step == 3 + gm.rank():
                params[1].grad[0, 0] = torch.nan
            opt.step()
    for _ in range(80):
        opt.zero_grad()
        opt.step()
    for param, total in zip(params, totals, strict=True):
        expected = gm.allreduce(total * weight, op="mean")
        torch.testing.assert_close(param.detach(), expected, atol=1e-3, rtol=0)
    assert gm.consensus_distance(nn.ParameterList(params)) == 0


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_it_finds_the_direction_of_the_mean_beneath_larger_ones_that_cancel(dtype):
    draw = torch.Generator().manual_seed(0)
    shared, own = (
        torch.randn(30, 1, generator=draw) @ torch.randn(1, 50, generator=draw) for _ in "12"
    )
    x, scaler = nn.Parameter(torch.zeros(30, 50, dtype=dtype)), torch.amp.GradScaler("cpu", 4.0)
    opt = gm.optim.AverageGradients(sgd([x]), directions=1, delay=1, compression="int8")
    for _ in range(8):
        opt.zero_grad()
        scaler.scale((x * (shared + 3 * (gm.rank() - 1) * own)).sum()).backward()
        with torch.autocast("cpu"):
            scaler.step(opt), scaler.update()
    assert (x.grad - shared).norm() < 0.2 * shared.norm()


def test_it_sends_only_the_factors_and_all_of_them_at_once():
    params = [nn.Parameter(torch.zeros(256, 768)) for _ in range(8)]
    opt = gm.optim.AverageGradients(sgd(params), directions=4, compression="int4")
    opt.step()
    gm.barrier()
    before = opt.metrics()["bytes_sent"]
    opt.step()
    message = 8 * 4 * (256 + 768) * 34 / 64
    assert (opt.metrics()["bytes_sent"] - before) / message == pytest.approx(4 / 3, abs=0.02)
