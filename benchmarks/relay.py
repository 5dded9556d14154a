"""A switch that delays every packet, for kernels without netem: relay.py MILLISECONDS ADDRESS...

It makes a TUN device for each address, port0 and so on, prints a line when they exist, and ends
when its input is closed.
"""

import collections
import fcntl
import os
import select
import socket
import struct
import sys
import time

TUNSETIFF, IFF_TUN, IFF_NO_PI = 0x400454CA, 0x0001, 0x1000


def device(name):
    descriptor = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(descriptor, TUNSETIFF, struct.pack("16sH22x", name.encode(), IFF_TUN | IFF_NO_PI))
    return descriptor


def main(milliseconds, *addresses):
    ports = {socket.inet_aton(address): device(f"port{i}") for i, address in enumerate(addresses)}
    print("ready", flush=True)
    held = collections.deque()
    while True:
        timeout = max(0, held[0][0] - time.monotonic()) if held else None
        for source in select.select([sys.stdin, *ports.values()], [], [], timeout)[0]:
            if source is sys.stdin:
                return
            packet = os.read(source, 1 << 16)
            # These bytes are an IPv4 header's destination.
            if port := ports.get(packet[16:20]):
                held.append((time.monotonic() + float(milliseconds) / 1000, port, packet))
        while held and held[0][0] <= time.monotonic():
            os.write(*held.popleft()[1:])


if __name__ == "__main__":
    main(*sys.argv[1:])
