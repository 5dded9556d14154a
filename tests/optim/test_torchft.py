"""Our DiLoCo takes the same steps as torchft's."""

import copy
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import gossip_mpi as gm
from gossip_mpi._transport.library import MPI

pytestmark = [pytest.mark.mpi, pytest.mark.ranks(3)]

SYNC_EVERY, OUTER_LR = 4, 0.7


class Manager:
    """What torchft's DiLoCo asks of its Manager, whose own would listen on every interface."""

    _use_async_quorum = False
    commits = 0

    def allreduce(self, tensor, should_quantize):
        MPI.COMM_WORLD.Allreduce(MPI.IN_PLACE, tensor.numpy())
        tensor /= gm.size()
        return SimpleNamespace(wait=nullcontext)

    def should_commit(self):
        self.commits += 1
        return True

    def current_step(self):
        return self.commits

    def nothing(self, *arguments):
        pass

    start_quorum = register_state_dict_fn = nothing
    allow_state_dict_read = disallow_state_dict_read = nothing


@pytest.mark.parametrize("fragments", [1, 2])
@pytest.mark.parametrize("momentum", [0, 0.9])
def test_each_step_is_torchfts(fragments, momentum):
    local_sgd = pytest.importorskip("torchft.local_sgd", reason="needs the benchmark extra")
    torch.manual_seed(0)
    ours = nn.Sequential(nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 16)).double()
    theirs, alone = copy.deepcopy(ours), copy.deepcopy(ours)
    models = ours, theirs, alone
    optimizers = [torch.optim.AdamW(model.parameters(), 0.01) for model in models]
    options = {"outer_lr": OUTER_LR, "outer_momentum": momentum, "fragments": fragments}
    optimizers[0] = gm.optim.DiLoCo(optimizers[0], sync_every=SYNC_EVERY, **options)
    # Our first fragment is the end of the model.
    parts = [theirs] if fragments == 1 else [theirs[2], theirs[0]]
    outer = [
        torch.optim.SGD(part.parameters(), OUTER_LR, momentum, nesterov=momentum > 0)
        for part in parts
    ]
    torch.manual_seed(1 + gm.rank())
    with local_sgd.DiLoCo(Manager(), parts, optimizers[1], outer, SYNC_EVERY):
        for x, y in torch.randn(4 * SYNC_EVERY + 1, 2, 8, 16, dtype=torch.float64):
            for model, optimizer in zip(models, optimizers, strict=True):
                optimizer.zero_grad()
                nn.functional.mse_loss(model(x), y).backward()
                optimizer.step()
            torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), atol=1e-10, rtol=0)
    assert (ours[0].weight - alone[0].weight).abs().max() > 0.01
