"""What an endpoint that is ready but does not answer costs clients, with kproxy and kube-proxy.

Run `python -m hack.benchmarks.endpoint_health`. It takes about two minutes.
"""

import itertools
import json
import select
import socket
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from ipaddress import ip_network
from pathlib import Path
from statistics import median

from hack.benchmarks import rig, usage, workload
from hack.testbed import binaries, isolation, objects, wait
from hack.testbed.background import Background
from hack.testbed.cluster import Cluster
from hack.testbed.control_plane import ControlPlane
from hack.testbed.network import ECHO_PORTS, IPV4
from hack.testbed.probe import Target
from hack.testbed.proxy import UNSET, AnySetup, Implementation, Proxy, Setup

RATE, CLIENT_TIMEOUT, OUTAGE_SECONDS = 100, 3.0, 5.0
SERVICES_ON_NODE, QUIET_SERVICES = 500, 10_000
_EJECT = "--endpoint-health=eject"
# Two pods answer for the endpoints of many Services.
_RANGES = {"a1": "10.244.128.0/20", "b1": "10.244.144.0/20"}


class Client:
    """Opens connections in turn, and gives each up after its timeout."""

    def __init__(self, cluster: Cluster, targets: Sequence[Target]) -> None:
        self._pod, self._targets = cluster.network["pod"], itertools.cycle(targets)
        self.pending: dict[socket.socket, float] = {}
        self.opening = True
        self.made = self.failed = 0
        self.slowest = 0.0

    def step(self) -> None:
        if self.opening:
            connection = self._pod.socket(socket.AF_INET, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
            connection.connect_ex(next(self._targets)[:2])
            self.pending[connection] = time.monotonic()
            self.made += 1
        poll = select.poll()
        for connection in self.pending:
            poll.register(connection, select.POLLOUT)
        events = dict(poll.poll(0))
        for connection, started in list(self.pending.items()):
            seconds, event = time.monotonic() - started, events.get(connection.fileno())
            if event or seconds > CLIENT_TIMEOUT:
                self.failed += event != select.POLLOUT
                self.slowest = max(self.slowest, seconds)
                del self.pending[connection]
                connection.close()


@contextmanager
def connecting(cluster: Cluster, targets: Sequence[Target]) -> Iterator[Client]:
    client = Client(cluster, targets)
    with Background(client.step, RATE):
        wait.until(lambda: client.made >= RATE, "a second of traffic")
        yield client
        client.opening = False
        wait.until(lambda: not client.pending, "the last connections")


def seconds_until(condition: Callable[[], object], limit: float) -> str:
    started = time.monotonic()
    try:
        wait.until(condition, "it", timeout=limit)
    except TimeoutError:
        return f"not within {limit:g} s"
    return f"{time.monotonic() - started:.2f} s"


def black_hole(cluster: Cluster, title: str, targets: Sequence[Target], addresses: int) -> None:
    def ejected() -> float:
        return cluster.proxy.metric("kproxy_endpoints_ejected")

    def syncs() -> float:
        return cluster.proxy.metric("kubeproxy_sync_proxy_rules_duration_seconds_count")

    with connecting(cluster, targets) as client:
        before, restore = syncs(), cluster.network["b1"].drop_packets()
        goal = client.made + RATE * OUTAGE_SECONDS
        out = seconds_until(lambda: ejected() == addresses, OUTAGE_SECONDS)
        took = syncs() - before
        wait.until(lambda: client.made >= goal, "the outage to pass")
    restore()
    back = seconds_until(lambda: not ejected(), 30)
    print(
        f"  {title}: {client.failed} of {client.made} failed, slowest {client.slowest:.2f} s; "
        f"out: {out}, in {took:.0f} syncs; serving again: {back}"
    )


def one_of_two(cluster: Cluster) -> None:
    black_hole(cluster, "one of two endpoints", [cluster.service("a1", "b1").cluster_ip], 1)


def lost_node(cluster: Cluster) -> None:
    for name, cidr in _RANGES.items():
        pod = cluster.network[name]
        pod.ip(f"route add local {cidr} dev lo")
        cluster.network[pod.node or ""].ip(f"route add {cidr} via {pod.addresses[IPV4]}")
    cluster.network.node_a.ip(f"route add {_RANGES['b1']} via {cluster.address('node-b')}")
    targets, ports = [], [objects.port(ECHO_PORTS[0])]
    with cluster.batch():
        for number in range(1, SERVICES_ON_NODE + 1):
            service = cluster.service()
            endpoints = [
                objects.endpoint(str(ip_network(cidr)[number]), cluster.network[name].node)
                for name, cidr in _RANGES.items()
            ]
            made = objects.endpoint_slice(service.name, service.name, IPV4, ports, endpoints)
            cluster.defer(cluster.api.delete, cluster.api.create(made))
            targets.append(service.cluster_ip)
    black_hole(cluster, f"a node of {SERVICES_ON_NODE} Services", targets, SERVICES_ON_NODE)


def resolver(cluster: Cluster) -> None:
    dns = cluster.service("b2", protocol="UDP")
    flow = cluster.flow("pod", dns.cluster_ip)
    wait.eventually(flow.outcome, "b2")
    dns.set_endpoints("a1", "b2")
    cluster.defer(cluster.network["b2"].drop_packets())
    answered = seconds_until(lambda: flow.outcome() == "a1", OUTAGE_SECONDS)
    print(f"  a resolver on one socket is answered: {answered}")


def all_is_well(folder: Path) -> None:
    """Two nodes take turns, so that the machine's moods fall on both alike."""
    manifests, addresses = folder / "quiet.json", workload.Addresses()
    items = [workload.service(number) for number in range(QUIET_SERVICES)]
    items += [workload.endpoint_slice(n, addresses.take(2)) for n in range(QUIET_SERVICES)]
    manifests.write_text(json.dumps({"apiVersion": "v1", "kind": "List", "items": items}))
    ips = [workload.cluster_ip(number) for number in range(0, QUIET_SERVICES, 100)]
    with ExitStack() as stack:
        nodes = {}
        for mode in ("off", "eject"):
            node, source = stack.enter_context(rig.Rig()), f"--manifests={manifests}"
            proxy = Proxy(node.node, Implementation.KPROXY, UNSET, folder / mode, source)
            proxy.start(f"--cluster-cidr={rig.CLUSTER_CIDRS}", f"--endpoint-health={mode}")
            stack.callback(proxy.process.kill)
            proxy.wait_ready()
            nodes[mode] = node, proxy.process.pid
        times: dict[str, list[float]] = {mode: [] for mode in nodes}
        for ip, mode in itertools.product(ips * 100, nodes):
            times[mode].append(nodes[mode][0].time_connect(ip))
        cpu = {mode: usage.cpu_seconds(pid) for mode, (_, pid) in nodes.items()}
        started = time.monotonic()
        for ip in ips * 20:
            for node, _ in nodes.values():
                node.time_connect(ip)
            time.sleep(1 / RATE)
        for mode, (_, pid) in nodes.items():
            share = (usage.cpu_seconds(pid) - cpu[mode]) / (time.monotonic() - started)
            print(f"  {mode}: connect {1e6 * median(times[mode]):.1f} us, {share:.2%} of a core")


def main() -> None:
    binaries.require("etcd", "kube-apiserver", "kube-proxy")
    isolation.isolate()
    peers: list[tuple[Implementation, AnySetup, list[str]]] = [
        (Implementation.KPROXY, UNSET, [_EJECT]),
        (Implementation.KUBE_PROXY, Setup.NFTABLES, []),
    ]
    with tempfile.TemporaryDirectory(prefix="kproxy-bench-") as name:
        folder = Path(name)
        with ControlPlane(folder / "control-plane") as control_plane:
            for peer, setup, flags in peers:
                print(peer, *flags)
                with Cluster(control_plane, peer, setup, folder / peer, flags) as cluster:
                    for case in (one_of_two, lost_node, resolver):
                        case(cluster)
                        cluster.reset()
        print(f"kproxy with {QUIET_SERVICES:,} healthy Services")
        all_is_well(folder)


if __name__ == "__main__":
    main()
