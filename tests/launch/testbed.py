"""What the tests against real hosts, Slurm and containers have in common."""

import contextlib
import itertools
import os
import re
import shutil
import signal
import subprocess
import time
from pathlib import Path

import pytest

from tests.launching import run

_namespaces = itertools.count()


def require(*programs):
    """Skips the test where a component is missing, or fails it if CI has promised to have it."""
    missing = [program for program in programs if not shutil.which(program)]
    if missing:
        unavailable(f"needs {', '.join(missing)}")
    if os.geteuid() != 0:
        unavailable("needs root")


def unavailable(reason):
    if os.environ.get("GOSSIP_MPI_REQUIRE_TESTBEDS"):
        pytest.fail(reason)
    pytest.skip(reason)


def check(*command):
    subprocess.run(list(map(str, command)), check=True, timeout=30)


@contextlib.contextmanager
def network_namespace(purpose):
    """Yields the name of a new one, which has loopback and no way out."""
    name = f"gossip-{os.getpid()}-{next(_namespaces)}-{purpose}"
    made = run(["ip", "netns", "add", name])
    if made.returncode != 0:
        unavailable(f"cannot make a network namespace: {made.stdout}")
    try:
        check("ip", "-n", name, "link", "set", "lo", "up")
        yield name
    finally:
        kill_all_in(name)  # A launcher's daemon outlives a cut link.
        check("ip", "netns", "delete", name)


def kill_all_in(namespace, only=None):
    while pids := [*filter(only, run(["ip", "netns", "pids", namespace]).stdout.split())]:
        # Stopped first, so that none has time to report the end of another.
        for number, pid in itertools.product((signal.SIGSTOP, signal.SIGKILL), pids):
            with contextlib.suppress(ProcessLookupError):
                os.kill(int(pid), number)


def wait_for_link(namespace):
    """The kernel marks a new link as running some time later, and until then UCX ignores it."""
    wait_until(
        lambda: "state UP" in run(["ip", "-n", namespace, "link", "show", "eth0"]).stdout, 20
    )


def as_host(namespace, name, hosts_file):
    """The words that run a command in a network namespace, with its own name and mounts."""
    become = 'hostname "$1"; mount --bind "$2" /etc/hosts; shift 2; exec "$@"'
    enter = ["ip", "netns", "exec", namespace, "unshare", "--uts", "--mount"]
    return [*enter, "sh", "-ec", become, "sh", name, str(hosts_file)]


def wait_until(condition, seconds, explain=str):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still waiting after {seconds} s:\n{explain()}"
        time.sleep(0.1)
    return result


def digest(output):
    found = re.findall(r"Weights digest: (\w+)", output)
    assert len(found) == 1, output
    return found[0]


def is_running(pid):
    try:
        return "\nState:\tZ" not in Path(f"/proc/{pid}/status").read_text()
    except OSError:
        return False


def accuracy(output):
    found = re.search(r"Test accuracy: ([\d.]+)%", output)
    assert found, output
    return float(found[1])
