"""The norms that a pass finds as it writes are those of a later look, and torch's."""

import pytest
import torch

from gossip_mpi._engine import native, norms
from gossip_mpi._engine.kernels import Flags, Pass, Shaped
from gossip_mpi._engine.layout import Entry, Layout


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_norms(dtype, threads, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    monkeypatch.setattr(native, "_NUMBERS_PER_THREAD", 8)
    torch.manual_seed(0)
    params = [torch.randn(shape, dtype=dtype) for shape in [(), (0,), (17,), (900, 301), (5, 7)]]
    params[-1] = params[-1].T
    for param in params:
        param.grad = torch.zeros_like(param)
    columns = {"x": Shaped(lambda p: p, dtype), "g": Shaped(lambda p: p.grad, dtype)}.__getitem__

    def double(frame):
        frame.store("g", g := frame.read("g").copy_(frame.read("x") * 2))
        frame.measure("g", g)

    flags = Flags()
    for bucket in Layout([Entry(param, 0) for param in params], whole=False).buckets:
        Pass(double, bucket, columns).run(bucket, bucket.pieces, columns, flags)
    params.append(torch.ones(3, dtype=dtype))

    written = norms.of_gradients(params, flags.squares)
    expected = [2 * float(param.double().norm()) for param in params[:-1]] + [0]
    assert written.tolist() == pytest.approx(expected, rel=1e-4 if dtype.itemsize == 2 else 1e-6)
    assert all(norms.unchanged(norms.of_gradients(params), written))
    params[3].grad.data[450, 150] += 2
    assert norms.unchanged(norms.of_gradients(params), written) == [i != 3 for i in range(6)]
