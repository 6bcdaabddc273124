"""What an endpoint that is ready but fails costs clients, with kproxy and with kube-proxy.

Run `python -m hack.benchmarks.endpoint_health`. It takes about four minutes.
"""

import itertools
import json
import select
import socket
import struct
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from ipaddress import ip_network
from pathlib import Path
from statistics import median, quantiles

from hack.benchmarks import rig, usage, workload
from hack.testbed import binaries, isolation, objects, wait
from hack.testbed.background import Background
from hack.testbed.cluster import Cluster
from hack.testbed.control_plane import ControlPlane
from hack.testbed.network import ECHO_PORTS, IPV4
from hack.testbed.probe import Target, ask_all
from hack.testbed.proxy import UNSET, Implementation, Proxy

RATE, CLIENT_TIMEOUT, OUTAGE_SECONDS = 200, 4.0, 4.0
SERVICES_ON_NODE, QUIET_SERVICES, OPEN_CONNECTIONS = 500, 10_000, 1000
_UNSERVED_PORT = 9000
# Two pods answer for the endpoints of many Services.
_RANGES = {"a1": "10.244.128.0/20", "b1": "10.244.144.0/20"}

# Starts a fault, and returns what ends it.
Fault = Callable[[], Callable[[], object]]


class Client:
    """Opens connections in turn, and gives each up after its timeout."""

    def __init__(self, cluster: Cluster, targets: Sequence[Target]) -> None:
        self._pod, self._targets = cluster.network["pod"], itertools.cycle(targets)
        self.pending: dict[socket.socket, float] = {}
        self.opening = True
        self.made = self.failed = 0
        self.seconds: list[float] = []

    def step(self) -> None:
        if self.opening:
            connection = self._pod.socket(socket.AF_INET, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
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
                self.seconds.append(seconds)
                del self.pending[connection]
                connection.close()


def outage(cluster: Cluster, title: str, targets: Sequence[Target], *faults: Fault) -> None:
    """Count the connections that begin from the moment of the faults."""
    client = Client(cluster, targets)
    with Background(client.step, RATE) as steps:
        wait.until(lambda: client.made >= RATE, "a second of traffic")
        with steps.paused():
            for fault in faults:
                cluster.defer(fault())
            client.made, client.failed, client.seconds = 0, 0, []
        wait.until(lambda: client.made >= RATE * OUTAGE_SECONDS, "the outage to pass")
        client.opening = False
        wait.until(lambda: not client.pending, "the last connections")
    usual, slowest = quantiles(client.seconds, n=20)[-1], max(client.seconds)
    print(
        f"  {title}: {client.failed} of {client.made} failed; "
        f"95% ended within {1000 * usual:.0f} ms, and all within {1000 * slowest:.0f} ms"
    )
    cluster.reset()


def seconds_until(condition: Callable[[], object], limit: float) -> str:
    started = time.monotonic()
    try:
        wait.until(condition, "it", timeout=limit)
    except TimeoutError:
        return f"not within {limit:g} s"
    return f"{time.monotonic() - started:.2f} s"


def refusing(cluster: Cluster) -> None:
    pods = ("a2", "b1", "a1")
    for count in (1, 2, 3):
        faults = (cluster.network[pod].refuse_connections for pod in pods[:count])
        outage(cluster, f"{count} of 3 refuse", [cluster.service(*pods).cluster_ip], *faults)


def black_holed(cluster: Cluster) -> None:
    for lost in (["b1"], ["b1", "b2"]):
        title = f"{len(lost)} of {len(lost) + 1} are black-holed"
        faults = (cluster.network[pod].drop_packets for pod in lost)
        outage(cluster, title, [cluster.service("a1", *lost).cluster_ip], *faults)


def full_accept_queue(cluster: Cluster) -> None:
    service = cluster.service()
    service.set_endpoints("a1", "a2", "b1", ports=[objects.port(_UNSERVED_PORT)])
    servers = {}
    for pod in ("a1", "a2", "b1"):
        with cluster.network[pod].entered():
            servers[pod] = socket.create_server(("", _UNSERVED_PORT), backlog=4096)
        cluster.defer(servers[pod].close)

    def fill() -> Callable[[], object]:
        servers["b1"].listen(0)
        return lambda: None

    outage(cluster, "1 of 3 has a full accept queue", [service.cluster_ip], fill)


def vanished(cluster: Cluster) -> None:
    service = cluster.service("b1")
    flows = [cluster.flow("pod", service.cluster_ip) for _ in range(OPEN_CONNECTIONS)]
    assert {answer.outcome for answer in ask_all(flows, wait.DEADLINE)} == {"b1"}
    cluster.defer(cluster.network["b1"].drop_packets())
    for flow in flows[::2]:
        flow.socket.send(b"?")
    poll = select.poll()
    for flow in flows:
        poll.register(flow.socket, select.POLLERR)
    with cluster.unsynced():
        service.set_endpoints("a1")
    took = seconds_until(lambda: len(poll.poll(0)) == len(flows), 15)
    print(f"  {len(poll.poll(0))} of {len(flows)} connections to a vanished pod are reset: {took}")
    cluster.reset()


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
    title = f"a node of {SERVICES_ON_NODE} Services is black-holed"
    outage(cluster, title, targets, cluster.network["b1"].drop_packets)


def resolver(cluster: Cluster) -> None:
    dns = cluster.service("b2", ports=[objects.port(53, "UDP")])
    flow = cluster.flow("pod", dns.cluster_ip)
    wait.eventually(flow.outcome, "b2")
    dns.set_endpoints("a1", "b2")
    cluster.defer(cluster.network["b2"].drop_packets())
    answered = seconds_until(lambda: flow.outcome() == "a1", OUTAGE_SECONDS)
    print(f"  a resolver on one socket is answered: {answered}")
    cluster.reset()


def all_is_well(folder: Path) -> None:
    """Two nodes take turns, so that the machine's moods fall on both alike."""
    manifests, addresses = folder / "quiet.json", workload.Addresses()
    items = [workload.service(number) for number in range(QUIET_SERVICES)]
    items += [workload.endpoint_slice(n, addresses.take(2)) for n in range(QUIET_SERVICES)]
    manifests.write_text(json.dumps({"apiVersion": "v1", "kind": "List", "items": items}))
    ips = [workload.cluster_ip(number) for number in range(0, QUIET_SERVICES, 100)]
    with ExitStack() as stack:
        nodes = {}
        for mode in ("off", "retry"):
            node, source = stack.enter_context(rig.Rig()), f"--manifests={manifests}"
            proxy = Proxy(node.node, Implementation.KPROXY, UNSET, folder / mode, source)
            proxy.start(f"--cluster-cidr={rig.CLUSTER_CIDRS}", f"--endpoint-health={mode}")
            stack.callback(proxy.process.kill)
            proxy.wait_ready()
            nodes[mode] = node, proxy.process.pid
        times: dict[str, list[float]] = {mode: [] for mode in nodes}
        for ip, mode in itertools.product(ips * 100, nodes):
            times[mode].append(nodes[mode][0].time_connect(ip))
        packets: dict[str, list[float]] = {mode: [] for mode in nodes}
        for ip, mode in itertools.product(ips * 10, nodes):
            packets[mode].append(nodes[mode][0].time_packet(ip))
        cpu = {mode: usage.cpu_seconds(pid) for mode, (_, pid) in nodes.items()}
        started = time.monotonic()
        for ip in ips * 20:
            for node, _ in nodes.values():
                node.time_connect(ip)
            time.sleep(1 / RATE)
        for mode, (_, pid) in nodes.items():
            share = (usage.cpu_seconds(pid) - cpu[mode]) / (time.monotonic() - started)
            connect, packet = (1e6 * median(each[mode]) for each in (times, packets))
            print(f"  {mode}: connect {connect:.1f} us, packet {packet:.2f} us, CPU {share:.2%}")


def main() -> None:
    binaries.require("etcd", "kube-apiserver", "kube-proxy")
    isolation.isolate()
    with tempfile.TemporaryDirectory(prefix="kproxy-bench-") as name:
        folder = Path(name)
        with ControlPlane(folder / "control-plane") as control_plane:
            for peer in Implementation:
                print(peer)
                with Cluster(control_plane, peer, UNSET, folder / peer) as cluster:
                    cases = refusing, black_holed, full_accept_queue, vanished, resolver, lost_node
                    for case in cases:
                        case(cluster)
        print(f"kproxy with {QUIET_SERVICES:,} healthy Services")
        all_is_well(folder)


if __name__ == "__main__":
    main()
