import pytest

from gossip_mpi._engine import layout
from gossip_mpi._engine.mixer import RankMixer


@pytest.fixture(autouse=True)
def tiny_buckets(monkeypatch):
    """Gives the tests' small models packed pieces, split parameters and several buckets."""
    monkeypatch.setattr(layout, "PIECE_NUMBERS", (200, 200))
    monkeypatch.setattr(layout, "BUCKET_BYTES", (800, 800))


@pytest.fixture(autouse=True)
def even_steps(request):
    """A step that raises may count on some ranks only, which later tests would be told of."""
    if not request.node.get_closest_marker("mpi"):
        yield
        return
    from gossip_mpi._job.runtime import world

    before = world().steps_taken
    yield
    world().steps_taken = before


@pytest.fixture
def odd_ranks_write_aside(monkeypatch):
    """They write early messages on another thread, as ranks on a fast link do."""
    monkeypatch.setattr(RankMixer, "writes_aside", lambda mixer, _: mixer.world.rank % 2)
