"""A poll takes in all that a socket holds, however little one call into MPI does."""

import math

import pytest

from benchmarks import links
from gossip_mpi._transport import library
from tests.launch.testbed import require
from tests.launching import run

SOURCE = """
import time
import gossip_mpi as gm
from gossip_mpi._job.runtime import world

gm.init()
channel, data, progress = world().open_channel(1), bytearray(1 << 20), world().progress
# The first rounds let the socket's buffers grow.
for _ in range(4):
    gm.barrier()
    if gm.rank():
        world().wait([channel.send(data, 0, 0)], "the test")
        continue
    with progress.lock:
        receive, polls = channel.receive(data, 1, 0), 0
        while not receive.done:
            time.sleep(0.1)
            progress.poll()
            polls += 1
if not gm.rank():
    print("polls:", polls)
"""


@pytest.mark.skipif("ch4:ucx ofi" not in library.version(), reason="needs MPICH with both layers")
@pytest.mark.parametrize("layer", links.LAYERS)
def test_a_megabyte_over_tcp_takes_few_polls(layer):
    require("ip", "tc")
    with links.job(["-c", SOURCE], 2, math.inf, layer=layer) as command:
        job = run(command)
    assert job.returncode == 0, job.stdout
    assert int(job.stdout.split("polls:")[1]) <= 4
