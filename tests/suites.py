"""Which tests each suite runs. The full one runs all, the `mpi` tests on every size they allow."""

from collections import defaultdict

# The other suites run an `mpi` test on the first of these sizes that it allows.
_PREFERRED = 3, 2, 4, 8, 1
# Most of their tests start jobs of their own, and some need root, Slurm or Podman.
_NOT_QUICK = (
    "device docs examples frameworks launch reliability replicas test_benchmarks test_packaging"
)
_QUICK_CASES = 3


def name_of(config):
    """Tests that are named on the command line all run, unless a suite is named too."""
    named = config.args_source is not config.ArgsSource.TESTPATHS
    return config.getoption("--suite") or ("full" if named else "quick")


def sizes_of(item, suite):
    marker = item.get_closest_marker("ranks")
    sizes = marker.args if marker else _PREFERRED
    return sizes if suite == "full" else [min(sizes, key=_PREFERRED.index)]


def select(items, suite):
    if suite != "full":
        items = [item for item in items if not item.get_closest_marker("slow")]
    if suite != "quick":
        return items
    cases = defaultdict(list)
    for item in items:
        if item.nodeid.split("/")[1].split(".")[0] not in _NOT_QUICK.split():
            cases[item.path, item.originalname].append(item)
    kept = set()
    for (path, _), alike in cases.items():
        count = len(alike) if path.name == "test_on_ranks.py" else _QUICK_CASES
        kept.update(alike[len(alike) * i // count] for i in range(count))
    return [item for item in items if item in kept]
