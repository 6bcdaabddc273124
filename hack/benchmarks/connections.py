"""Measures `kproxy connections` and `top` over 250,000 conntrack entries, beside a daemon.

Run `python -m hack.benchmarks.connections`. The entries are in a throwaway namespace. They stay
below the host's conntrack limit, which is never changed, so a small limit makes them fewer.
"""

import json
import socket
import struct
import sys
import tempfile
from pathlib import Path

from hack.testbed import isolation, objects
from hack.testbed.control_plane import ControlPlane
from hack.testbed.namespace import Namespace
from hack.testbed.network import IPV4
from hack.testbed.process import Process

ENTRIES, SERVICES, ENDPOINTS, RUNS = 250_000, 100, 10, 3
KPROXY = [sys.executable, "-m", "kproxy"]
# The packets get their entries on the way out, and end at loopback.
RULES = """table ip benchmark {
    chain sink { type filter hook prerouting priority -300; iif lo ip daddr 10.244.0.0/16 drop; }
}"""
# A process inherits its parent's peak memory, so a small one starts the command.
MEASURE = """
import resource, subprocess, sys, time
started = time.monotonic()
subprocess.run(sys.argv[1:], check=True)
used = resource.getrusage(resource.RUSAGE_CHILDREN)
print(time.monotonic() - started, used.ru_utime + used.ru_stime, used.ru_maxrss / 1024)
"""


def create_services(control_plane: ControlPlane) -> list[bytes]:
    endpoints = [objects.endpoint(f"10.244.0.{n + 1}") for n in range(ENDPOINTS)]
    ips = []
    for name in (f"web-{n}" for n in range(SERVICES)):
        service = control_plane.api.create(objects.service(name, [IPV4], [objects.port(80)]))
        ports = [objects.port(8080)]
        control_plane.api.create(objects.endpoint_slice(name, name, IPV4, ports, endpoints))
        ips.append(socket.inet_aton(service["spec"]["clusterIP"]))
    return ips


def open_connections(node: Namespace, cluster_ips: list[bytes], count: int) -> None:
    """The worst case: TCP, whose state has to be read, and a client of its own for each."""
    header = struct.pack("!B7xBB2x", 0x45, 64, socket.IPPROTO_TCP)
    syn = struct.pack("!HH8xHH4x", 40_000, 80, 0x5002, 512)
    with node.socket(socket.AF_INET, socket.SOCK_RAW, socket.IPPROTO_RAW) as raw:
        for n in range(count):
            ip, client = cluster_ips[n % len(cluster_ips)], (10 << 24 | 128 << 16) + n
            raw.sendto(header + client.to_bytes(4) + ip + syn, (socket.inet_ntoa(ip), 0))


def main() -> None:
    isolation.isolate()
    limit = int(Path("/proc/sys/net/netfilter/nf_conntrack_max").read_text())
    count = min(ENTRIES, int(0.96 * limit) or ENTRIES)
    with (
        tempfile.TemporaryDirectory() as folder,
        ControlPlane(Path(folder)) as control_plane,
        Namespace() as node,
    ):
        control_plane.connect(node)
        cluster_ips = create_services(control_plane)
        node.ip("route add 10.0.0.0/8 dev lo")
        node.run("nft", "-f-", input=RULES)
        flags = [f"--kubeconfig={control_plane.kubeconfig}", "--cluster-cidr=10.244.0.0/16"]
        daemon = Process(node, [*KPROXY, *flags, "--endpoint-health=off"], Path(folder) / "log")
        try:
            daemon.until(lambda: "serving" in daemon.output(), "the first sync")
            open_connections(node, cluster_ips, count)
            for name in ["connections"] * RUNS + ["top"] * RUNS:
                output = node.run(sys.executable, "-c", MEASURE, *KPROXY, name, "-ojson")
                text, _, figures = output.rstrip().rpartition("\n")
                report = json.loads(text)
                live = sum(each["live"] for each in report.get("services", [report]))
                if abs(live - count) > count * (0.01 if name == "top" else 0):
                    raise SystemExit(f"{name} counted {live} connections, not {count}")
                seconds, cpu, mib = map(float, figures.split())
                print(
                    f"{name}, {count} entries: {seconds:.2f} s, {cpu:.2f} s of CPU, {mib:.0f} MiB"
                )
        finally:
            daemon.kill()
            node.run("conntrack", "--flush")


if __name__ == "__main__":
    main()
