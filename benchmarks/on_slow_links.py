"""Runs your script with each rank on a make-believe host of its own, behind a slow link.

The hosts are network namespaces of this machine, so it needs Linux, root and iproute2.
"""

import argparse
import signal
import subprocess
import sys

import links

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--ranks", type=int, default=2)
parser.add_argument("--mbit", type=float, default=100, help="the rate at which each can send")
parser.add_argument("script", help="a Python file")
parser.add_argument("arguments", nargs=argparse.REMAINDER, help="passed on to it")
given = parser.parse_args()
if not (given.ranks > 0 and given.mbit > 0):
    parser.error("--ranks and --mbit must be above 0")

# So that the namespaces are removed.
signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
with links.job([given.script, *given.arguments], given.ranks, given.mbit) as command:
    sys.exit(subprocess.call(command))
