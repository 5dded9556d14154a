"""Tells `gossip-mpi run` how a job ends, where mpiexec's own exit does not.

The command listens on a port of its host, as mpiexec does. A random word, which the ranks get in
their environment, sets its job's reports apart from whatever else reaches that port.
"""

from __future__ import annotations

import contextlib
import json
import os
import secrets
import selectors
import socket
import socketserver
import threading
from collections.abc import Iterable

VARIABLE = "GOSSIP_MPI_SUPERVISOR"
# In a job that survives, mpiexec can return 0 although all ranks died, so survivors say this.
FINISHED = b"F"
# mpiexec may never end after an abort, if a host is cut off.
ABORTING = b"A"


class Listener(socketserver.ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = socket.SOMAXCONN

    def __init__(self, addresses: Iterable[str]) -> None:
        super().__init__(("", 0), _Report)
        self.heard: set[bytes] = set()
        word = secrets.token_hex()
        self.word = word.encode()
        # The value of VARIABLE.
        self.directions = json.dumps(
            [word, socket.gethostname(), self.server_address[1], list(addresses)]
        )

    def start(self) -> None:
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()


class _Report(socketserver.StreamRequestHandler):
    server: Listener
    timeout = 10

    def handle(self) -> None:
        with contextlib.suppress(OSError):
            report = self.rfile.read(len(self.server.word) + 1)
            if secrets.compare_digest(report[:-1], self.server.word):
                self.server.heard.add(report[-1:])
                self.wfile.write(report[-1:])


def tell(fate: bytes, seconds: float) -> None:
    """Returns once the command has heard it, or has not answered for so long."""
    if VARIABLE not in os.environ:
        return
    word, host, port, addresses = json.loads(os.environ[VARIABLE])
    if host == socket.gethostname():
        addresses.append("127.0.0.1")
    # Nobody knows which of the host's networks reaches this rank, so it tries all at once.
    with contextlib.ExitStack() as stack, selectors.DefaultSelector() as trying:
        for address in addresses:
            connection = stack.enter_context(socket.socket())
            connection.setblocking(False)
            connection.connect_ex((address, port))
            trying.register(connection, selectors.EVENT_WRITE, connection)
        while trying.get_map() and (ready := trying.select(seconds)):
            connection = trying.unregister(ready[0][0].fileobj).data
            with contextlib.suppress(OSError):
                connection.settimeout(seconds)
                connection.sendall(word.encode() + fate)
                if connection.recv(1) == fate:
                    return
