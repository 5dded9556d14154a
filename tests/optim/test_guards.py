"""Bad input and bad values raise on every rank, and change nothing."""

import copy
import logging

import numpy as np
import pytest
import torch

import gossip_mpi as gm
from tests.optim.table import EARLY, ONE_OF_EACH, assert_close, loss_of, mlp, ours, reference, train

pytestmark = [pytest.mark.mpi, pytest.mark.ranks(3)]


def params(*shapes, dtype=torch.float32):
    return [torch.nn.Parameter(torch.zeros(shape, dtype=dtype)) for shape in shapes or [2]]


def dsgd(p=None, **options):
    return gm.optim.DSGD(p or params(), **{"lr": 0.1, "topology": "ring"} | options)


@pytest.mark.parametrize(
    ("odd_one", "message"),
    [
        (
            lambda: gm.optim.PmSGD(params(), 0.1),
            "the algorithm is DSGD on rank 0 but PmSGD on rank 2",
        ),
        (lambda: dsgd(topology="star"), r"the topology is ring.* but star"),
        (lambda: dsgd(params(3)), r"parameter 0 of group 0 is float32 of shape \(2,\) .* \(3,\)"),
        (lambda: dsgd(params(dtype=torch.float64)), "but float64"),
        (lambda: dsgd(params(2, 2)), "parameter 1 of group 0 is missing on rank 0"),
        (lambda: dsgd(mix_every=2), "mix_every is 1 on rank 0 but 2 on rank 2"),
    ],
)
def test_ranks_that_build_different_optimizers(odd_one, message):
    with pytest.raises(gm.GossipError, match=message):
        odd_one() if gm.rank() == 2 else dsgd()


def test_ranks_with_different_seeds():
    with pytest.raises(gm.GossipError, match=r"seed=0.* on rank 0 but .*seed=1.* on rank 1"):
        dsgd(topology=gm.topology.get("random-match", 3, seed=gm.rank()))


def test_a_parameter_that_only_one_rank_freezes():
    p = params(2, 2)
    opt = dsgd(p)
    p[1].requires_grad_(gm.rank() != 1)
    with pytest.raises(gm.GossipError, match=r"parameter 1 is trained .* but frozen on rank 1"):
        opt.step()


def test_ranks_that_load_different_steps():
    opt = dsgd()
    state = opt.state_dict()
    state["gossip"]["step"] = gm.rank()
    opt.load_state_dict(state)
    with pytest.raises(gm.GossipError, match="step is 0 on rank 0 but 1 on rank 1"):
        opt.step()


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: dsgd(overlapp=False), "did you mean 'overlap'"),
        (lambda: dsgd(weightdecay=0.1), "did you mean 'weight_decay'"),
        (lambda: dsgd(momentum=0.9), "DSGD has no option 'momentum'"),
        (lambda: dsgd(topology="rign"), "did you mean 'ring'"),
        (lambda: dsgd(topology=gm.topology.get("ring", 4)), "4"),
        (lambda: dsgd(lr=-1), "lr is -1"),
        (lambda: dsgd(lr=float("nan")), "lr is nan"),
        (lambda: dsgd(mix_every=0), "mix_every is 0"),
        (lambda: dsgd(wire_dtype="bf16"), "torch.bfloat16"),
        (lambda: dsgd(nonfinite="ignore"), "'raise', 'skip'"),
        (lambda: dsgd([{"params": params(), "weight_deacy": 0}]), "did you mean 'weight_decay'"),
        (lambda: dsgd([{"params": params(), "momentum": 0.9}]), "does not read 'momentum'"),
        (lambda: dsgd([{"params": params(), "maximize": True}]), "does not read 'maximize'"),
        (lambda: dsgd([torch.zeros(2, device="meta")]), "on meta"),
        (lambda: setattr(dsgd(), "lr", 0.5), "does not read an attribute 'lr'"),
        (lambda: setattr(dsgd(), "topology", "star"), "topology"),
        (lambda: copy.deepcopy(dsgd()), r"use its state_dict\(\)"),
        (lambda: ours("DmSGD", params(), momentum=1.0), "momentum is 1.0"),
        (lambda: ours("DecentLaM-published", params(), nesterov=True), "diverges with Nesterov"),
        (lambda: ours("PmSGD", params(), mix_every=2), "no option 'mix_every'"),
        (lambda: gm.optim.AdaptWithCombine(dsgd(), topology="ring"), "a plain torch optimizer"),
        (lambda: dsgd().load_state_dict(dsgd(topology="star").state_dict()), "topology star"),
        (lambda: dsgd().load_state_dict(ours("PmSGD", params()).state_dict()), "algorithm PmSGD"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises((AttributeError, TypeError, ValueError), match=message):
        mistake()


def test_stepping_the_wrapped_optimizer_is_an_error():
    opt = ours("AdaptWithCombine", params())
    with pytest.raises(gm.GossipError, match=r"call step\(\) on the wrapper"):
        opt.optimizer.step()


def test_the_state_of_torch_sgd_carries_over():
    model, expected = mlp(), mlp()
    plain = torch.optim.SGD(expected.parameters(), lr=0.05, momentum=0.8)
    opt = gm.optim.DmSGD(model.parameters(), 1.0, topology="ring", mix_every=99)
    model.load_state_dict(train(expected, plain, range(3)).state_dict())
    opt.load_state_dict(copy.deepcopy(plain.state_dict()))
    assert_close(train(model, opt, range(3)), train(expected, plain, range(3)), 0)


def poisoned_step(model, opt):
    opt.zero_grad()
    (loss_of(model, 0) * (torch.nan if gm.rank() == 1 else 1)).backward()
    opt.step()


@pytest.mark.parametrize("topology", ["ring", "hierarchical"])
@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_a_value_that_is_not_finite_names_its_rank_and_reaches_no_other(name, topology):
    model = mlp()
    if topology == "hierarchical":
        topology = gm.topology.hierarchical("ring", 3, 3)
    opt = ours(name, model.parameters(), topology, **EARLY)
    before = copy.deepcopy(train(model, opt, range(2)))
    with pytest.raises(gm.GossipError, match=r"rank 1 has .* not finite"):
        poisoned_step(model, opt)
        train(model, opt, range(1))
    if "Adapt" not in name:
        assert_close(model, before, 0)
    elif gm.rank() != 1:
        assert all(param.isfinite().all() for param in model.parameters())


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_skipping_makes_the_rank_idle(name):
    model, expected = mlp(), mlp()
    opt = ours(name, model.parameters(), nonfinite="skip", **EARLY)
    dense = reference(name, expected.parameters())
    poisoned_step(train(model, opt, range(2)), opt)
    train(expected, dense, range(2))
    dense.zero_grad()
    if gm.rank() != 1:
        loss_of(expected, 0).backward()
    dense.step()
    assert_close(train(model, opt, range(2)), train(expected, dense, range(2)))


def decentlam(topology, momentum=0.9, **options):
    return gm.optim.DecentLaM(params(), 0.1, momentum=momentum, topology=topology, **options)


@pytest.mark.ranks(8)
def test_decentlam_chooses_a_stable_rule_and_says_so_once(caplog):
    assert (decentlam("mesh").variant, caplog.text) == ("published", "")
    opt = decentlam("random-match")
    assert (opt.variant, opt.mixing_rate) == ("stabilized", 0.5)
    assert caplog.text.count("stabilized") == (gm.rank() == 0)
    decentlam("random-match", variant="published")
    assert caplog.text.count("will diverge") == (gm.rank() == 0)


@pytest.mark.ranks(4, 8)
def test_decentlam_chooses_again_when_the_momentum_rises_and_restores_its_choice():
    opt = decentlam("random-match", momentum=0.3)
    assert opt.variant == "published"
    opt.param_groups[0]["momentum"] = 0.95
    opt.step()
    resumed = decentlam("random-match", momentum=0.3)
    resumed.load_state_dict(opt.state_dict())
    assert (resumed.variant, resumed.mixing_rate) == ("stabilized", opt.mixing_rate)


@pytest.mark.parametrize(("floor", "survives"), [(None, True), (0.0, False)])
def test_the_floor_on_the_rate_survives_a_restart_in_float32(floor, survives):
    x = torch.nn.Parameter(torch.ones(50))
    opt = gm.optim.DecentLaM([x], 0.1, momentum=0.9, topology="star", lr_floor=floor)
    for lr in [0.1] * 5 + [1e-10] * 5 + [0.1] * 5:
        opt.param_groups[0]["lr"] = lr
        x.grad = x.detach() - gm.rank()
        opt.step()
    assert (gm.allreduce(x.abs().max().item(), op="max") < 1000) == survives


def test_a_matrix_whose_columns_do_not_sum_to_one_is_warned_of(caplog):
    caplog.set_level(logging.WARNING)
    dsgd(topology=gm.topology.from_matrix(np.tile([0.5, 0.25, 0.25], (3, 1))))
    assert ("unevenly" in caplog.text) == (gm.rank() == 0)


@pytest.mark.parametrize("layer", [0, 4])
def test_a_relayed_bucket_that_is_not_finite_is_not_sent(layer):
    model = mlp()
    opt = ours("AdaptWithCombine", model.parameters(), "ring", shared_memory=False)
    with pytest.raises(gm.GossipError, match=r"rank 1 has .* not finite"):
        for step in range(6):
            opt.zero_grad()
            loss_of(model, step).backward()
            if (gm.rank(), step) == (1, 2):
                model[layer].weight.grad.fill_(torch.nan)
            opt.step()
    assert all(param.isfinite().all() for param in model.parameters()) == (gm.rank() != 1)
