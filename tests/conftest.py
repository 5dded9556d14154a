"""Tests marked `mpi` run inside the jobs that test_on_ranks.py starts, one job per size."""

from pathlib import Path

import pytest

from tests.launching import SIZES


def pytest_addoption(parser):
    parser.addoption(
        "--require-ranks", action="store_true", help="fail unless multi-rank tests ran and passed"
    )
    parser.addoption(
        "--unless-ranks", type=int, help="leave out `mpi` tests that run on so many ranks too"
    )


def on_ranks(config):
    return config.getoption("--only-mpi") or config.getoption("--with-mpi")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    size = None
    if on_ranks(config):
        import gossip_mpi as gm

        gm.init(timeout=120)
        size = gm.size()

    def wanted(item):
        if not item.get_closest_marker("mpi"):
            return size is None
        marker = item.get_closest_marker("ranks")
        sizes = marker.args if marker else SIZES
        return size in sizes and config.getoption("--unless-ranks") not in sizes

    config.hook.pytest_deselected(items=[item for item in items if not wanted(item)])
    items[:] = filter(wanted, items)


def pytest_sessionfinish(session):
    if session.config.getoption("--require-ranks") and session.exitstatus == 0:
        reporter = session.config.pluginmanager.get_plugin("terminalreporter")
        passed = reporter.stats.get("passed", [])
        if not any(dict(report.user_properties).get("ranks", 0) > 1 for report in passed):
            reporter.write_line("\nFAILED: no multi-rank test ran", red=True)
            session.exitstatus = pytest.ExitCode.TESTS_FAILED


@pytest.fixture
def shared_path(tmp_path):
    """An empty directory that is the same on every rank."""
    from gossip_mpi._ops.everyone import allgather_objects

    return Path(allgather_objects(str(tmp_path), "shared_path")[0])
