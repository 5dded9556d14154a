"""BlueFog's conventions, against values that are worked out here."""

import networkx as nx
import numpy as np
import pytest
import torch

pytestmark = [pytest.mark.mpi, pytest.mark.ranks(1, 3, 4)]


def own(bf, dtype=torch.float64):
    return torch.full([2], bf.rank() + 1, dtype=dtype)


def test_collectives(bf):
    size, x = bf.size(), own(bf)
    assert bf.allreduce(x)[0] == (size + 1) / 2 and x[0] == bf.rank() + 1
    assert bf.allreduce(x, False)[0] == size * (size + 1) / 2
    whole = bf.allreduce(own(bf, torch.int32))
    assert whole.dtype == torch.int32 and whole[0] == (size + 1) // 2
    machine = [rank + 1 for rank in range(size) if rank // 2 == bf.machine_rank()]
    assert bf.allreduce(x, is_hierarchical_local=True)[0] == np.mean(machine)
    assert bf.allreduce(x.long(), False, True)[0] == sum(machine)
    assert (bf.local_size(), bf.is_homogeneous()) == (len(machine), size != 3)
    gathered = bf.allgather(torch.full([bf.rank(), 1], bf.rank()))
    assert gathered.flatten().tolist() == [rank for rank in range(size) for _ in range(rank)]
    assert bf.broadcast_(x, size - 1) is x and x[0] == size
    assert bf.allreduce_(x, average=False) is x and x[0] == size**2


def test_names_match_in_any_order_and_a_handle_is_used_once(bf):
    numbers = np.random.default_rng(bf.rank()).permutation(20).tolist()
    handles = {n: bf.allreduce_nonblocking(torch.ones(n), False, name=f"t{n}") for n in numbers}
    for number, handle in handles.items():
        while not bf.poll(handle):
            pass
        assert bf.wait(handle).tolist() == [bf.size()] * number
    with pytest.raises(ValueError, match="waited for already"):
        bf.synchronize(handle)


def test_a_graph_is_the_transpose_and_its_weights_count_only_if_asked(bf):
    matrix = np.triu(np.random.default_rng(0).uniform(size=(bf.size(), bf.size())))
    values, column = np.arange(1, bf.size() + 1), matrix[:, bf.rank()]
    assert bf.set_topology(nx.DiGraph(matrix), is_weighted=True)
    assert bf.neighbor_allreduce(own(bf))[0] == pytest.approx(column @ values, abs=1e-12, rel=0)
    bf.set_topology(nx.DiGraph(matrix))
    assert bf.neighbor_allreduce(own(bf))[0] == pytest.approx(
        values[: bf.rank() + 1].mean(), abs=1e-12, rel=0
    )
    assert bf.neighbor_allgather(own(bf))[::2].tolist() == values[: bf.rank()].tolist()
    first = dict.fromkeys(bf.in_neighbor_ranks()[:1], 10)
    mixed = bf.neighbor_allreduce(own(bf), self_weight=0, src_weights=first)
    assert mixed[0] == 10 * bool(bf.rank())
    bf.init()
    assert bf.IsTopologyEquivalent(bf.load_topology(), bf.ExponentialGraph(bf.size()))


def test_a_uniform_average_sums_and_then_divides(bf):
    values = 100 + torch.rand(bf.size(), 1000, generator=torch.Generator().manual_seed(0))
    bf.set_topology(bf.ExponentialTwoGraph(bf.size()))
    terms = [values[peer] for peer in (*bf.in_neighbor_ranks(), bf.rank())]
    assert torch.equal(bf.neighbor_allreduce(values[bf.rank()]), sum(terms) / len(terms))
    assert bf.neighbor_allreduce(torch.tensor(6e4).half()) == 6e4
    bf.win_create(mine := values[bf.rank()].clone(), "mean")
    bf.win_put(mine, "mean")
    bf.barrier()
    assert torch.equal(bf.win_update("mean"), sum(terms[:-1], terms[-1]) / len(terms))
    bf.win_free("mean")


@pytest.mark.ranks(4)
def test_neighbors_of_one_call(bf):
    ahead, across, behind = ((bf.rank() + offset) % 4 for offset in (1, 2, 3))
    given = {"self_weight": 1, "src_weights": {behind: 10}}
    mixed = bf.neighbor_allreduce(own(bf), **given, dst_weights={ahead: 0.5})
    assert mixed[0] == bf.rank() + 1 + 5 * (behind + 1)
    with pytest.raises(ValueError, match="does not"):
        bf.neighbor_allreduce(own(bf), **given, dst_weights=[across])
    gathered = bf.neighbor_allgather(own(bf), src_ranks=[behind, across], dst_ranks=[ahead, across])
    assert gathered[::2].tolist() == [behind + 1, across + 1]
    assert bf.InferSourceFromDestinationRanks([ahead]) == [behind]
    targets, matrix = bf.InferDestinationFromSourceRanks([0] if bf.rank() else [], True)
    assert targets == ([] if bf.rank() else [1, 2, 3])
    assert matrix[0].tolist() == [1, 0.5, 0.5, 0.5]

    with pytest.raises(ValueError, match="set_machine_topology"):
        bf.hierarchical_neighbor_allreduce(own(bf))
    bf.set_machine_topology(bf.RingGraph(2))
    assert bf.hierarchical_neighbor_allreduce(own(bf)).tolist() == [2.5, 2.5]
    swap = {"self_weight": 0, "src_machine_weights": {1 - bf.machine_rank(): 1}}
    assert bf.hierarchical_neighbor_allreduce(own(bf), **swap)[0] == [3.5, 1.5][bf.machine_rank()]


@pytest.mark.ranks(3)
def test_windows(bf):
    bf.set_topology(bf.RingGraph(3, 2))
    x, value, ahead, behind = own(bf), bf.rank() + 1, (bf.rank() + 1) % 3, (bf.rank() - 1) % 3
    assert bf.win_create(x, "x") and not bf.set_topology()
    assert bf.win_update("x") is x and x[0] == value
    bf.barrier()
    other = 10 * x
    assert bf.win_wait(bf.neighbor_win_put_nonblocking(other, "x", 0.5, {ahead: 2}))
    assert (other[0], bf.win_associated_p("x")) == (5 * value, 1)
    bf.barrier()
    assert bf.get_win_version("x") == {behind: 1}
    assert bf.win_update("x", 0, {behind: 1}, reset=True, clone=True)[0] == 20 * (behind + 1)
    assert bf.get_win_version("x") == {behind: 0} and bf.win_update_then_collect("x")[0] == value
    with bf.win_mutex("x", for_self=bf.rank() == 0):
        assert bf.win_get("x", {behind: 3})
    assert bf.win_update("x", 1, {behind: 1}, clone=True)[0] == value + 3 * (behind + 1)

    bf.turn_on_win_ops_with_associated_p()
    bf.win_create(ones := torch.ones(1), "ones", zero_init=True)
    bf.win_accumulate(ones, "ones", 0.25, {ahead: value})
    bf.barrier()
    assert bf.win_update_then_collect("ones") == bf.win_associated_p("ones") == 1.25 + behind
    bf.win_create(copied := torch.ones(1), "copied")
    bf.win_accumulate(copied, "copied", 0.5, {})
    bf.win_update_then_collect("copied")
    assert bf.win_associated_p("copied") == 0.5 and bf.win_free("copied")
    assert bf.get_current_created_window_names() == ["ones", "x"]
    assert bf.win_free() and bf.set_topology()
