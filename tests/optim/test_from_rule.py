"""A user's own rule."""

import copy

import pytest
import torch

import gossip_mpi as gm
from tests.optim.table import TwoMoments, assert_close, mlp, train


@pytest.mark.mpi
@pytest.mark.ranks(2)
def test_its_state_is_saved_and_its_settings_are_compared():
    def make(model, beta=0.5):
        return gm.optim.FromRule(model.parameters(), 0.1, rule=TwoMoments(beta), topology="ring")

    model, resumed = mlp(), mlp()
    opt, other = make(model), make(resumed)
    resumed.load_state_dict(train(model, opt, range(3)).state_dict())
    other.load_state_dict(copy.deepcopy(opt.state_dict()))
    assert_close(train(resumed, other, range(3)), train(model, opt, range(3)), 0)
    with pytest.raises(gm.GossipError, match="the rule's beta is 0 on rank 0 but 1 on rank 1"):
        make(model, gm.rank())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"state": "m"}, "give a tuple of names"),
        ({"state": ("m", "s", "g")}, "other than"),
        ({"message": lambda self, v, z: v.x - v.g}, "does not fill z"),
        ({"message": lambda self, v, z: z.copy_(v.m.add_(v.g))}, "message changes v.m"),
        ({"message": lambda self, v, z: z.copy_(v.g / v.g.norm())}, "cut in parts"),
        ({"message": lambda self, v, z: z.add_(v.g)}, "cut in parts"),
        ({"finish": lambda self, v, pull: setattr(v, "x", v.x + pull)}, "finish replaces v.x"),
        ({"finish": lambda self, v, pull: v.x.sub_(v.g.mul_(v.lr))}, "finish changes v.g"),
        ({"finish": lambda self, v, pull: v.x + pull}, "leaves v.x as it was"),
    ],
)
def test_a_rule_that_would_be_silently_wrong_is_refused(change, message):
    rule = type("Mine", (TwoMoments,), change)()
    with pytest.raises(ValueError, match=message):
        gm.simulate(
            torch.nn.Linear(1, 1),
            lambda m: gm.optim.FromRule(m.parameters(), 0.1, rule=rule, topology="ring"),
            size=2,
        )
