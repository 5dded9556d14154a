"""What a pass measures as it writes is what a later look finds, unless there was an edit."""

import pytest
import torch

from gossip_mpi._engine import layout, native, norms
from gossip_mpi._engine.flags import Flags
from gossip_mpi._engine.kernels import Pass, Shaped
from gossip_mpi._engine.layout import Entry, Layout


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_norms(dtype, threads, monkeypatch):
    monkeypatch.setattr(layout, "BUCKET_BYTES", (100_000, 100_000))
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

    written = norms.imprint(params, flags.measured)
    expected = [2 * float(param.double().norm()) for param in params[:-1]] + [0]
    for found in written.norms, norms.of_gradients(params):
        assert found.tolist() == pytest.approx(expected, rel=1e-4 if dtype.itemsize == 2 else 1e-6)
    params[2].grad = params[2].grad.clone()
    assert all(norms.imprint(params).same_as(written))
    params[3].grad.data[450, 150] += 2
    assert norms.imprint(params).same_as(written) == [i != 3 for i in range(6)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.complex64])
def test_the_negated_gradient_of_a_layer_with_two_classes(dtype):
    weight, row = torch.zeros(2, 3, dtype=dtype), torch.tensor([0, 1, -3], dtype=dtype)
    weight.grad = torch.stack([row, -row])
    before = norms.imprint([weight])
    weight.grad.data.neg_()
    assert norms.imprint([weight]).same_as(before) == [False]


def test_a_gradient_that_is_conjugated_lazily():
    weight = torch.zeros(3, dtype=torch.complex64)
    weight.grad = torch.tensor([1j, 2, 3j]).conj()
    before = norms.imprint([weight])
    weight.grad = weight.grad.resolve_conj()
    assert norms.imprint([weight]).same_as(before) == [True]


def test_inside_an_autocast_to_another_dtype():
    weight = torch.zeros(4, dtype=torch.float16)
    weight.grad = torch.ones_like(weight)
    with torch.autocast("cpu", torch.bfloat16):
        assert norms.imprint([weight]).norms.tolist() == [2]
