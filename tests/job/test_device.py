import pytest
import torch

from gossip_mpi._job.device import choose_device


@pytest.mark.parametrize(
    ("visible", "expected"),
    [(4, [0, 1, 2, 3]), (1, [0, 0, 0, 0]), (2, [0, 1, 0, 1])],
    ids=["all of the host's", "one from Slurm", "fewer than ranks"],
)
def test_local_ranks_take_the_visible_gpus_in_turn(visible, expected, monkeypatch):
    made_current = []
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: visible)
    monkeypatch.setattr(torch.cuda, "set_device", made_current.append)
    devices = [choose_device(local_rank) for local_rank in range(4)]
    assert devices == made_current == [torch.device("cuda", index) for index in expected]


def test_new_tensors_can_live_on_the_chosen_device():
    device = choose_device(5)
    assert device.type == ("cuda" if torch.cuda.is_available() else "cpu")
    assert torch.zeros(1, device=device.type).device == device
