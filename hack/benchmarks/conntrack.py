"""How soon UDP flows leave a removed endpoint on a node with 100,000 of them, for both proxies.

Run `python -m hack.benchmarks.conntrack`. The entries count against the host's conntrack limit for
the seconds that they exist.
"""

import itertools
import socket
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from hack.testbed import binaries, isolation, objects, wait
from hack.testbed.cluster import Cluster
from hack.testbed.control_plane import ControlPlane
from hack.testbed.probe import Flow, ask_all
from hack.testbed.proxy import UNSET, AnySetup, Implementation, Setup
from hack.testbed.services import Service

CLIENTS, FLOWS_EACH, SAMPLED = ("pod", "a3", "outside", "stranger"), 25_000, 20
# The first endpoint of each case's Service.
PODS = ("a1", "b1", "a2")
# Beyond the ports of the test bed's own flows.
_FIRST_PORT = 33_000
_PATIENCE, _LIMIT = 0.002, 100
CASES = ("another Service's flow, beside them", "that Service's flows", "the next Service's flow")


def crowd(cluster: Cluster, service: Service) -> None:
    for client, port in itertools.product(CLIENTS, range(_FIRST_PORT, _FIRST_PORT + FLOWS_EACH)):
        with cluster.network[client].socket(socket.AF_INET, socket.SOCK_DGRAM) as sender:
            sender.bind(("", port))
            sender.sendto(b"?", service.cluster_ip[:2])
        if port % 1000 == 0:
            cluster.network.echo.settle()


def seconds_to_move(cluster: Cluster, service: Service, flows: Sequence[Flow]) -> float:
    """From the start of the slice's write until every flow reaches the new endpoint."""
    started = time.perf_counter()
    with cluster.unsynced():
        service.set_endpoints("b2")
    while {answer.outcome for answer in ask_all(flows, _PATIENCE)} != {"b2"}:
        if time.perf_counter() > started + _LIMIT:
            raise SystemExit(f"flows had not moved after {_LIMIT} s")
        time.sleep(max(_PATIENCE, (time.perf_counter() - started) / 50))
    return time.perf_counter() - started


def measure(cluster: Cluster) -> list[float]:
    node = cluster.proxy.node
    node.sysctl({f"netfilter/nf_conntrack_udp_timeout{kind}": 600 for kind in ("", "_stream")})
    with cluster.batch():
        services = [cluster.service(pod, ports=[objects.port(53, "UDP")]) for pod in PODS]
    flows = [
        [cluster.flow("pod", service.cluster_ip) for _ in range(count)]
        for service, count in zip(services, (1, SAMPLED, 1), strict=True)
    ]
    wait.eventually(lambda: {each.outcome() for each in itertools.chain(*flows)}, {*PODS})
    try:
        crowd(cluster, services[1])
        if (entries := int(node.run("conntrack", "--count"))) < len(CLIENTS) * FLOWS_EACH:
            raise SystemExit(f"conntrack kept only {entries} entries")
        return [seconds_to_move(cluster, *case) for case in zip(services, flows, strict=True)]
    finally:
        node.run("conntrack", "--flush")


def main() -> None:
    binaries.require("etcd", "kube-apiserver", "kube-proxy")
    isolation.isolate()
    peers: list[tuple[Implementation, AnySetup]] = [(Implementation.KPROXY, UNSET)]
    peers += ((Implementation.KUBE_PROXY, setup) for setup in Setup)
    results = []
    with (
        tempfile.TemporaryDirectory(prefix="kproxy-bench-") as name,
        ControlPlane(Path(name, "control-plane")) as control_plane,
    ):
        for implementation, setup in peers:
            with Cluster(control_plane, implementation, setup, Path(name, setup)) as cluster:
                results.append(measure(cluster))
            print(f"{implementation}/{setup}:", *(f"{s:.3f} s" for s in results[-1]), flush=True)
    for case, (ours, *theirs) in zip(CASES, zip(*results, strict=True), strict=True):
        print(f"{case}: {ours:.3f} s against {min(theirs):.3f} s, {min(theirs) / ours:.1f}×")


if __name__ == "__main__":
    main()
