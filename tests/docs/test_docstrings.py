"""The example in each optimizer's docstring runs on real ranks."""

import doctest

import pytest
import torch

import gossip_mpi as gm

OPTIMIZERS = [
    name for name in gm.optim.__all__ if issubclass(getattr(gm.optim, name), torch.optim.Optimizer)
]


@pytest.mark.mpi
@pytest.mark.ranks(3)
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_the_example_takes_a_step_without_a_warning(name, caplog):
    torch.manual_seed(0)
    model = torch.nn.Linear(4, 2)
    before = model.weight.detach().clone()
    names = {"gm": gm, "torch": torch, "model": model, "inputs": torch.ones(8, 4) + gm.rank()}
    optimizer = getattr(gm.optim, name)
    test = doctest.DocTestParser().get_doctest(optimizer.__doc__, names, name, None, None)
    assert not doctest.DocTestRunner().run(test, clear_globs=False).failed
    assert type(test.globs.pop("opt")) is optimizer
    assert not torch.equal(model.weight, before)
    assert not caplog.records
