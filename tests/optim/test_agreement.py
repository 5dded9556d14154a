"""What ranks must agree on is an error, and what they may mean to differ in is one warning."""

import pytest
import torch
from torch import nn

import gossip_mpi as gm
from tests.optim.table import ONE_OF_EACH, mlp, ours, train

pytestmark = [pytest.mark.mpi, pytest.mark.ranks(3)]


def assert_warned(caplog, *texts):
    """Rank 0 has given one warning for each text, and the other ranks none."""
    assert len(caplog.messages) == (0 if gm.rank() else len(texts)), caplog.messages
    for message, text in zip(caplog.messages, texts, strict=False):
        assert text in message


@pytest.mark.parametrize(
    ("kind", "key", "usual", "odd"),
    [
        ("DmSGD", "lr", 0.1, 0.2),
        ("DecentLaM-published", "momentum", 0.5, 0.4),
        ("DecentLaM-published", "lr_floor", None, 0.01),
        ("PmSGD", "weight_decay", 0.0, 0.1),
        ("PmSGD", "nesterov", False, True),
        (torch.optim.Adam, "betas", [0.9, 0.99], [0.9, 0.95]),
        (torch.optim.Adam, "amsgrad", False, True),
        (torch.optim.Adam, "lr", 0.5, torch.tensor(0.25)),
    ],
)
def test_a_setting_that_differs(kind, key, usual, odd, caplog):
    model, own = mlp(), {key: odd if gm.rank() == 2 else usual}
    if isinstance(kind, str):
        opt = ours(kind, model.parameters(), "ring", **own)
    else:
        opt = gm.optim.AdaptWithCombine(kind(model.parameters(), **own), topology="ring")
    train(model, opt, range(3))
    opt.add_param_group({"params": [torch.zeros(1)]})
    assert_warned(caplog, f"{key} of group 0 is {usual} on rank 0 but {odd} on rank 2")


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_rates_that_drift_apart(name, caplog):
    model = mlp()
    opt = ours(name, model.parameters(), "one-peer-exponential")
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(opt, patience=3)
    for step in range(12):
        train(model, opt, [step])
        assert step > 4 or not caplog.messages
        scheduler.step(1 if gm.rank() == 1 else -step)
    assert_warned(caplog, "give ReduceLROnPlateau the loss gm.allreduce(loss, op='mean')")


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_a_scheduler_that_stands_still_inside_a_join_is_no_drift(name, caplog):
    model = mlp()
    opt = ours(name, model.parameters())
    scheduler = torch.optim.lr_scheduler.ExponentialLR(opt, 0.9)
    with opt.join():
        for step in range([4, 0, 7][gm.rank()]):
            train(model, opt, [step])
            scheduler.step()
    assert_warned(caplog)


def named(*names, size=2):
    return [(name, nn.Parameter(torch.zeros(size))) for name in names]


@pytest.mark.parametrize("name", ["DSGD", "AdaptThenCombine"])
@pytest.mark.parametrize(
    ("odd", "message"),
    [
        (lambda: named("key", "query"), "parameter 0 is 'query' on rank 0 but 'key' on rank 1"),
        (lambda: named("query"), "parameter 1 is 'key' on rank 0 but missing on rank 1"),
        (lambda: named("query", "key", size=3), r"'query' of group 0 is .*\(2,\).*\(3,\)"),
    ],
)
def test_named_parameters_that_do_not_match(name, odd, message):
    with pytest.raises(gm.GossipError, match=message):
        ours(name, odd() if gm.rank() == 1 else named("query", "key"))


def test_other_names_altogether_are_allowed(caplog):
    params = named("_orig_mod.a", "_orig_mod.b") if gm.rank() else named("a", "b")
    params[0][1].grad = torch.full([2], -20.0 * gm.rank())
    ours("DSGD", params, "complete").step()
    assert params[0][1].tolist() == pytest.approx([1, 1], abs=1e-6)
    assert_warned(caplog)


@pytest.mark.parametrize("name", ["DSGD", "AdaptThenCombine"])
@pytest.mark.parametrize("ranks", [(0, 1, 2), (1,)])
@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (lambda: nn.LazyLinear(2), "'weight' of group 0 is lazy .* run the model once"),
        (lambda: nn.Linear(2, 2, device="meta"), r"'weight' of group 0 .* on meta.*to_empty\(\)"),
    ],
)
def test_parameters_that_have_no_values_yet(name, ranks, layer, message):
    model = layer() if gm.rank() in ranks else nn.Linear(2, 2)
    with pytest.raises(TypeError, match=f"{'on rank 1.*' * (len(ranks) == 1)}{message}"):
        ours(name, model.named_parameters())


@pytest.mark.parametrize("name", ["DSGD", "AdaptWithCombine"])
def test_ranks_that_froze_different_parameters_can_mend_that(name):
    model, expected = mlp(), mlp()
    opt = ours(name, model.parameters())
    model[0].requires_grad_(gm.rank() != 1)
    with pytest.raises(gm.GossipError, match="frozen on rank 1"):
        train(model, opt, [0])
    train(model.requires_grad_(True), opt, range(3))
    train(expected, ours(name, expected.parameters()), range(3))
    assert torch.equal(model[0].weight, expected[0].weight)
