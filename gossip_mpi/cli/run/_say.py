"""The command's own lines, among those of the ranks."""

import sys


def say(message: str) -> None:
    sys.stderr.write(f"gossip-mpi run: {message}\n")
