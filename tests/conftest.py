"""Tests marked `mpi` run inside the jobs that test_on_ranks.py starts, one job per size."""

from pathlib import Path

import pytest

from tests import suites


def pytest_addoption(parser):
    parser.addoption(
        "--require-ranks", action="store_true", help="fail unless multi-rank tests ran and passed"
    )
    parser.addoption("--suite", choices=["quick", "ci", "full"], help="see tests/suites.py")
    parser.addoption("--full", action="store_const", dest="suite", const="full", help="all tests")


def on_ranks(config):
    return config.getoption("--only-mpi") or config.getoption("--with-mpi")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    size = None
    if on_ranks(config):
        import gossip_mpi as gm

        gm.init(timeout=120)
        size = gm.size()

    suite = suites.name_of(config)

    def fits(item):
        return size in suites.sizes_of(item, suite) if item.get_closest_marker("mpi") else not size

    wanted = suites.select(list(filter(fits, items)), suite)
    config.hook.pytest_deselected(items=list(set(items) - set(wanted)))
    items[:] = wanted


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
