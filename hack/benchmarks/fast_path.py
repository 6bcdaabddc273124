"""The instructions that a long and a short connection take, between pods on two nodes.

Run `python -m hack.benchmarks.fast_path`, once `make test-kernels` has installed qemu. It runs in a
guest whose clock counts instructions, so a busy host does not change the figures.
"""

import compileall
import os
import socket
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from hack.kernels import guest, images
from hack.testbed import binaries, isolation, objects
from hack.testbed.cluster import Cluster
from hack.testbed.control_plane import GUEST_VARIABLE, OuterControlPlane
from hack.testbed.proxy import UNSET, AnySetup, Implementation, Setup

KERNEL, PORT = "6.12", 9000
PEERS: dict[str, tuple[Implementation, AnySetup, tuple[str, ...]]] = {
    "kube-proxy nftables": (Implementation.KUBE_PROXY, Setup.NFTABLES, ()),
    "kproxy": (Implementation.KPROXY, UNSET, ()),
    "kproxy --fast-path": (Implementation.KPROXY, UNSET, ("--fast-path",)),
}
# For this long the connection is only used, so that every peer has the time to offload it.
_WARM_UP_SECONDS = 8
_SAMPLES, _TIMEOUT_SECONDS = 500, 3600


def instructions(action: Callable[[], object]) -> float:
    """The median leaves out the runs that a daemon or a timer interrupts."""
    samples = []
    for _ in range(_SAMPLES):
        started = time.perf_counter_ns()
        action()
        samples.append(time.perf_counter_ns() - started)
    return statistics.median(samples)


def round_trip(client: socket.socket, server: socket.socket) -> None:
    client.send(b"?")
    server.send(server.recv(1))
    client.recv(1)


def measure(cluster: Cluster) -> tuple[float, float, float]:
    """A round trip on a long connection; a short connection alone; one beside the long one."""
    with cluster.batch():
        service = cluster.service()
        service.set_endpoints("b1", ports=[objects.port(PORT)])
    with cluster.network["b1"].entered():
        listener = socket.create_server(("", PORT))
    target = service.cluster_ip[:2]

    def short() -> None:
        with socket.socket() as client:
            client.connect(target)
            with listener.accept()[0] as server:
                round_trip(client, server)

    with listener, cluster.network["pod"].entered():
        alone = instructions(short)
        with socket.create_connection(target) as client, listener.accept()[0] as server:
            warm = time.monotonic() + _WARM_UP_SECONDS
            while time.monotonic() < warm:
                round_trip(client, server)
                time.sleep(0.01)
            # These short connections cross the devices that the long one has had hooked.
            return instructions(lambda: round_trip(client, server)), alone, instructions(short)


def in_guest(folder: Path) -> None:
    results = {}
    with OuterControlPlane(folder) as control_plane, tempfile.TemporaryDirectory() as logs:
        for name, (implementation, setup, flags) in PEERS.items():
            with Cluster(control_plane, implementation, setup, Path(logs, name), flags) as cluster:
                cluster.use_node_b(*flags)
                results[name] = measure(cluster)
            print(f"{name}:", *(f"{each:,.0f}" for each in results[name]), flush=True)
    theirs, off, on = results.values()
    print(f"A round trip with --fast-path takes {on[0] / theirs[0]:.3f} of kube-proxy's.")
    print(f"A short connection takes {on[1] / off[1]:.3f} of what it does without,")
    print(f"and {on[2] / off[2]:.3f} beside a long one.")


def main() -> int:
    if folder := os.environ.get(GUEST_VARIABLE):
        isolation.isolate()
        in_guest(Path(folder))
        return 0
    guest.check_host()
    binaries.require("etcd", "kube-apiserver", "kube-proxy")
    kernel = images.fetch(KERNEL)
    for package in ("kproxy", "hack"):
        compileall.compile_dir(package, quiet=1)
    isolation.isolate()
    with tempfile.TemporaryDirectory(prefix="kproxy-bench-") as scratch:
        command = [sys.executable, "-m", "hack.benchmarks.fast_path"]
        return guest.run(kernel, command, Path(scratch, "guest"), _TIMEOUT_SECONDS)


if __name__ == "__main__":
    sys.exit(main())
