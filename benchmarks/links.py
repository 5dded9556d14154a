"""Hosts on one machine: a network namespace for each, on a link whose rate can be limited."""

import contextlib
import itertools
import math
import os
import subprocess
import sys
from pathlib import Path

from gossip_mpi._transport import library

RUN = [sys.executable, "-m", "gossip_mpi", "run"]
# Without these an MPI sees one machine, and bypasses the links through shared memory.
_MPICH = {
    "MPIR_CVAR_NOLOCAL": "1",
    "FI_PROVIDER": "tcp",
    "FI_TCP_IFACE": "eth0",
    "UCX_TLS": "tcp,self",
    "UCX_NET_DEVICES": "eth0",
}
# MPICH's network layers.
LAYERS = "ofi", "ucx"
_OPEN_MPI = {
    "PRTE_MCA_plm_ssh_agent": Path(__file__).resolve().with_name("enter-host"),
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "tcp,self",
}
_networks = itertools.count()


@contextlib.contextmanager
def job(script, ranks, mbit=None, options=(), per_host=1, latency_ms=0, layer=LAYERS[0]):
    """Yields the command that runs a script on this host, or with `mbit` on hosts of their own.

    `options` are those of `gossip-mpi run`. `latency_ms` delays every packet between hosts.
    `layer` is the network layer that MPICH uses there.
    """
    if not mbit:
        yield [*RUN, "-n", str(ranks), *options, *script]
        return
    open_mpi = library.vendor()[0] == "Open MPI"
    if os.geteuid() or (options and not open_mpi):
        sys.exit(f"--mbit needs root and iproute2{', and Open MPI 5' if options else ''}")
    variables = (_OPEN_MPI if open_mpi else _MPICH | {"MPIR_CVAR_CH4_NETMOD": layer}) | {
        "GLOO_SOCKET_IFNAME": "eth0",
        "NCCL_SOCKET_IFNAME": "eth0",
        "BENCHMARK_SHAPED": "1",
        "OMP_NUM_THREADS": max(1, os.cpu_count() // ranks),
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
    }
    if per_host > 1 and not open_mpi:
        # MPICH then takes each block of ranks for a host.
        del variables["MPIR_CVAR_NOLOCAL"]
        variables |= {"MPIR_CVAR_NUM_CLIQUES": ranks // per_host, "MPIR_CVAR_CLIQUES_BY_BLOCK": 1}
    env = ["env", *(f"{name}={value}" for name, value in variables.items())]
    with _hosts(ranks // per_host, mbit, latency_ms) as hosts:
        enter = [["ip", "netns", "exec", host] for host in hosts]
        if open_mpi:
            slots = ",".join(f"{host}:{per_host}" for host in hosts)
            yield [*env, *enter[0], *RUN, "--hosts", slots, *options, *script]
        else:
            words = [
                w for e in enter for w in (":", "-n", str(per_host), *e, sys.executable, *script)
            ]
            yield [*env, "mpiexec", *words[1:]]


def address(rank):
    return f"10.77.0.{rank + 1}"


def limit(mbit, host=None, strict=False):
    """Limits what a host can send; by default, the one that this rank is on. `inf` lifts it.

    A link that was idle sends 256 kB at once, which would let a small model through for free.
    With `strict` that is one packet, or a millisecond's worth, and a long queue drops nothing.
    """
    queue = "noqueue"
    if mbit < math.inf:
        bucket = f"{max(9100, int(125 * mbit))} limit 16mb" if strict else "256kb latency 50ms"
        queue = f"tbf rate {mbit}mbit burst {bucket}"
    tc = f"tc -n {host}" if host else "tc"
    _run(f"{tc} qdisc replace dev eth0 root {queue}")


def _run(command):
    subprocess.run(command.split(), check=True)


@contextlib.contextmanager
def _hosts(count, mbit, latency_ms=0):
    network = f"gossip-bench-{os.getpid()}-{next(_networks)}"
    switch, *hosts = (f"{network}-{name}" for name in ("switch", *range(count)))
    with contextlib.ExitStack() as stack:
        for space in (switch, *hosts):
            _run(f"ip netns add {space}")
            stack.callback(_run, f"ip netns delete {space}")
        if latency_ms:
            addresses = {host: address(rank) for rank, host in enumerate(hosts)}
            stack.enter_context(relay(switch, addresses, latency_ms))
        else:
            _bridge(switch, hosts)
        for rank, host in enumerate(hosts):
            _run(f"ip -n {host} address add {address(rank)}/24 dev eth0")
            _run(f"ip -n {host} link set eth0 up")
            _run(f"ip -n {host} link set lo up")
            # Linux's usual congestion control, so that figures do not depend on this machine's.
            _run(f"ip -n {host} route replace 10.77.0.0/24 dev eth0 congctl cubic")
            limit(mbit, host)
        yield hosts


def _bridge(switch, hosts):
    _run(f"ip -n {switch} link add bridge0 up mtu 9000 type bridge")
    for rank, host in enumerate(hosts):
        peer = f"peer name port{rank} netns {switch} mtu 9000"
        _run(f"ip link add eth0 netns {host} mtu 9000 type veth {peer}")
        _run(f"ip -n {switch} link set port{rank} master bridge0 up")


@contextlib.contextmanager
def relay(switch, addresses, latency_ms, mtu=9000):
    """Gives each namespace in `addresses` an eth0, and delays the packets to its address there."""
    script = [sys.executable, Path(__file__).with_name("relay.py"), str(latency_ms)]
    command = ["ip", "netns", "exec", switch, *script, *addresses.values()]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        if not process.stdout.readline():
            sys.exit("latency needs /dev/net/tun")
        for port, host in enumerate(addresses):
            _run(f"ip -n {switch} link set port{port} netns {host} name eth0 mtu {mtu}")
        yield
