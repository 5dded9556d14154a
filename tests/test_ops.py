"""The operations, against what each rank can work out alone from the seeds."""

import numpy as np
import pytest
import torch

import gossip_mpi as gm

pytestmark = pytest.mark.mpi

DTYPES = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
SHAPES = [(), (0, 3), (7, 3), (40_001,)]


def value(rank, shape=(7, 3), dtype=torch.float64):
    return torch.randn(shape, generator=torch.Generator().manual_seed(rank)).to(dtype)


def everyone(*arguments):
    return torch.stack([value(rank, *arguments) for rank in range(gm.size())]).double()


def assert_rounded(result, exact, dtype):
    assert result.dtype == dtype
    # One rounding of the result, and a little for sums that are kept in float32.
    slack = 1e-12 if dtype == torch.float64 else 2e-6
    torch.testing.assert_close(result.double(), exact, rtol=torch.finfo(dtype).eps, atol=slack)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("dtype", DTYPES)
def test_every_operation(dtype, shape):
    x, stack = value(gm.rank(), shape, dtype), everyone(shape, dtype)
    for op, reduce in {
        "sum": torch.sum,
        "mean": torch.mean,
        "min": torch.amin,
        "max": torch.amax,
    }.items():
        assert_rounded(gm.allreduce(x, op=op), reduce(stack, 0), dtype)
    root = gm.size() - 1
    assert_rounded(gm.broadcast(x, root), stack[root], dtype)
    assert_rounded(torch.stack(gm.allgather(x)), stack, dtype)
    w = torch.from_numpy(gm.topology.get("mesh", gm.size()).matrix())
    assert_rounded(gm.neighbor_allreduce(x, "mesh"), torch.tensordot(w[gm.rank()], stack, 1), dtype)
    assert torch.equal(x, value(gm.rank(), shape, dtype))


@pytest.mark.parametrize("name", gm.topology.names())
def test_every_topology(name):
    if "hypercube" in name and gm.size() == 3:
        with pytest.raises(ValueError, match="power of two"):
            gm.neighbor_allreduce(1.0, name, 0)
        return
    for step in range(3):
        row = gm.topology.get(name, gm.size()).matrix(step)[gm.rank()]
        mixed = gm.neighbor_allreduce(np.eye(gm.size())[gm.rank()], name, step)
        np.testing.assert_allclose(mixed, row, atol=1e-15, rtol=0)
        sources = [peer for peer in np.flatnonzero(row) if peer != gm.rank()]
        gathered = gm.neighbor_allgather(torch.full((gm.rank(), 2), gm.rank()), name, step)
        assert [part.tolist() for part in gathered] == [[[peer] * 2] * peer for peer in sources]


@pytest.mark.parametrize(
    "make",
    [
        lambda x: x.T,
        lambda x: x[::2, 1],
        lambda x: x[:1].expand(4, 3),
        lambda x: x.clone().requires_grad_(),
        lambda x: torch.complex(x, x).conj(),
        lambda x: x.numpy()[::-1, ::2],
        lambda x: np.asfortranarray(x.numpy().astype(">f4")),
        lambda x: np.broadcast_to(x.numpy().astype(np.float16), (2, 7, 3)),
        lambda x: x.numpy()[0, 0, ...],
        lambda x: x.numpy()[0, 0],
        lambda x: x[0, 0].item(),
        lambda x: int(x[0, 0] * 2**60),
        lambda x: x > 0,
    ],
)
def test_any_kind_and_layout_comes_back_as_it_went(make):
    x, expected = make(value(gm.rank())), make(value(0))
    result = gm.broadcast(x)
    assert type(result) is type(expected)
    assert np.all(np.asarray(result == expected))


def test_integers_and_booleans():
    n = gm.size()
    assert gm.allreduce(2**55 + 1, op="sum") == n * (2**55 + 1)
    assert gm.allreduce(gm.rank(), op="mean") == (n - 1) / 2
    assert gm.allreduce(True, op="sum") == n
    assert gm.allreduce(gm.rank() == 0, op="max") is True
    assert gm.allgather(gm.rank()) == list(range(n))


def test_many_in_flight_waited_for_in_any_order():
    handles = []
    with torch.inference_mode():
        x = torch.zeros(3)
        for i in range(300):
            x.fill_(i + gm.rank())
            call = [
                lambda: gm.allreduce(x, op="max", async_op=True),
                lambda: gm.broadcast(x, gm.size() - 1, async_op=True),
                lambda: gm.neighbor_allreduce(x - gm.rank() + gm.size() - 1, "ring", async_op=True),
            ][i % 3]
            handles.append((i, call()))
    assert gm.barrier(async_op=True).wait() is None
    for i, handle in handles[:: 1 if gm.rank() % 2 else -1]:
        assert handle.wait().tolist() == [i + gm.size() - 1] * 3
        assert handle.done()


def test_the_users_own_messages_are_safe():
    from mpi4py import MPI

    request = MPI.COMM_WORLD.irecv()
    gm.neighbor_allreduce(1.0, "complete")
    assert not request.Get_status()
    gm.barrier()
    MPI.COMM_WORLD.send("mine", (gm.rank() + 1) % gm.size())
    assert request.wait() == "mine"


@pytest.mark.ranks(2, 3, 8)
@pytest.mark.parametrize(
    ("odd", "message"),
    [
        (torch.zeros(4, 2), r"shape \((4|any), 2\)"),
        (torch.zeros(2, 4, dtype=torch.int32), "int32"),
        (torch.zeros(2, 100_000), "100000"),
    ],
)
@pytest.mark.parametrize(
    "call",
    [
        lambda x: gm.allreduce(x, op="sum"),
        gm.broadcast,
        gm.allgather,
        lambda x: gm.neighbor_allreduce(x, "complete"),
        lambda x: gm.neighbor_allgather(x, "complete"),
    ],
)
def test_ranks_that_disagree_all_raise_and_can_go_on(call, odd, message):
    with pytest.raises(gm.GossipError, match=f"rank 1 is in [^.]*{message}"):
        call(odd if gm.rank() == 1 else torch.zeros(2, 4))
    assert gm.allreduce(1, op="sum") == gm.size()


@pytest.mark.ranks(3)
def test_ranks_in_different_collectives():
    with pytest.raises(gm.GossipError, match=r"rank 0 is in .*barrier, but rank \d is in .*max"):
        gm.allreduce(1, op="max") if gm.rank() else gm.barrier()


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: gm.allreduce(1, op="avg"), "use 'sum', 'mean'"),
        (lambda: gm.allreduce([1], op="sum"), "got a list"),
        (lambda: gm.allreduce(np.array(["a"]), op="sum"), "dtype <U1"),
        (lambda: gm.allgather(torch.eye(2).to_sparse()), "to_dense"),
        (lambda: gm.broadcast(1, root=7), "root is 7"),
        (lambda: gm.neighbor_allreduce(1.0, "random-match"), "pass step="),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


@pytest.mark.ranks(2)
def test_a_tensor_past_2_gib():
    # A pattern whose length is prime shows a part that lands in the wrong place.
    pattern = torch.arange(1009.0)
    x = (pattern + 2 * gm.rank()).repeat(545_100, 1)
    assert x.nbytes > 2.2e9
    mixed = gm.neighbor_allreduce(x, "ring")
    del x
    assert torch.equal(mixed.amin(0), pattern + 1) and torch.equal(mixed.amax(0), pattern + 1)


@pytest.mark.parametrize("name", [f"{u}int{bits}" for u in ("", "u") for bits in (8, 16, 32, 64)])
def test_integers_are_exact_up_to_their_limits_and_refused_beyond(name):
    size, limits = gm.size(), np.iinfo(name)
    # Each column's sum is at a limit, or passes one on the way and comes back.
    rows = [[limits.max - size + 1, limits.min, limits.max]] + [[1, 0, 0]] * (size - 1)
    if limits.min and size > 2:
        rows[1:3] = [1, 0, -limits.max], [1, 0, limits.max]
    mine = np.array(rows[gm.rank()], name)
    for op, reduce in {"sum": sum, "min": min, "max": max}.items():
        expected = [reduce(column) for column in zip(*rows, strict=True)]
        for x in (mine, torch.from_numpy(mine), mine[:0]):
            result = gm.allreduce(x, op=op)
            assert (result.dtype, result.tolist()) == (x.dtype, expected[: len(x)])
        assert gm.allreduce(mine[0], op=op) == expected[0]
    assert gm.allreduce(mine, op="mean")[0] == pytest.approx(limits.max / size, rel=1e-15, abs=0)
    assert [part.tolist() for part in gm.allgather(mine)] == rows
    for limit in filter(None, (limits.min, limits.max)) if size > 1 else ():
        with pytest.raises(OverflowError, match=f"does not fit {name}"):
            gm.allreduce(np.array([0, limit], name), op="sum")
