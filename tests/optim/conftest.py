import pytest

from gossip_mpi._engine import layout


@pytest.fixture(autouse=True)
def tiny_buckets(monkeypatch):
    """Gives the tests' small models packed pieces, split parameters and several buckets."""
    monkeypatch.setattr(layout, "PIECE_NUMBERS", (200, 200))
    monkeypatch.setattr(layout, "BUCKET_BYTES", (800, 800))
