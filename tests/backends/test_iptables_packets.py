"""State that the kernel keeps between packets, and what a sync may do to it."""

import threading
from collections import Counter

import pytest
from msgspec.structs import replace
from prometheus_client import CollectorRegistry

from hack.testbed.network import Network
from hack.testbed.probe import DROPPED, REFUSED, Flow, Target
from kproxy.backends.base import CounterKind
from kproxy.config.settings import IptablesFlavor
from kproxy.core.net import Address, Cidr, Family, Protocol, format_ip, parse_ip
from kproxy.core.plan import Algorithm, Refusal, TrafficPolicy
from kproxy.netfilter.iptables.programs import Programs
from tests.iptables_plans import (
    EVERYTHING,
    EXTERNAL,
    SERVICES,
    Backend,
    by_key,
    forward,
    frontend,
    node_plan,
    nth,
    service,
    simple_service,
)


class Node:
    """node-a, with a back end in place of a proxy."""

    def __init__(self, network, family, flavor):
        self.network, self.family, self.flavor = network, family, flavor
        self.ip = nth(SERVICES[family], 1)
        self.registry = CollectorRegistry()

    def start(self, *plans, **settings):
        self.plan = node_plan(self.family, **settings)
        self.backend = Backend(self.family, self.flavor, self.registry)
        self.backend.resync(self.plan, by_key(*plans))

    def sync(self, *plans):
        self.backend.apply(by_key(*plans))

    def address(self, host):
        return parse_ip(self.network[host].addresses[self.family])

    def to(self, *pods, **options):
        return forward([Address(self.address(pod), 8080) for pod in pods], **options)

    def ask(self, ip=None, port=80, client="pod", protocol="TCP"):
        target = Target(format_ip(ip or self.ip), port, protocol)
        with Flow(self.network.echo, self.network[client], target) as flow:
            return flow.ask()


@pytest.fixture(scope="module")
def shared_network(isolated):
    with Network() as network:
        yield network


@pytest.fixture(params=[(f, v) for f in Family for v in IptablesFlavor], ids="-".join)
def node(shared_network, request, monkeypatch, tmp_path):
    monkeypatch.setenv("XTABLES_LOCKFILE", str(tmp_path / "lock"))
    with shared_network.node_a.entered():
        node = Node(shared_network, *request.param)
        yield node
        node.backend.remove()


def test_a_round_robin_keeps_its_turn_whatever_else_is_used_or_synced(node):
    route, other_ip = node.to("a1", "a2", "b1"), nth(EXTERNAL[node.family], 1)
    frontends = frontend(node.ip, route), frontend(other_ip, route)
    node.start(service("web", *frontends, algorithm=Algorithm.ROUND_ROBIN))
    outcomes = []
    for turn in range(9):
        outcomes.append(node.ask().outcome)
        node.ask(other_ip)
        node.sync(simple_service(node.family, 2, endpoints=turn + 1))
    assert Counter(outcomes) == {"a1": 3, "a2": 3, "b1": 3}
    assert outcomes == outcomes[:3] * 3


def test_affinity_outlasts_syncs_and_restarts_but_not_its_endpoint(node):
    def web(*pods):
        # The node port's Local pool keeps a1 in the rules throughout.
        local = frontend(b"", node.to("a1", policy=TrafficPolicy.LOCAL), port=30080)
        return service("web", frontend(node.ip, node.to(*pods)), local, affinity_seconds=600)

    def outcomes():
        return {node.ask().outcome for _ in range(10)}

    node.start(web("a1"))
    assert outcomes() == {"a1"}
    node.sync(web("a1", "a2", "a3", "b1"))
    assert outcomes() == {"a1"}
    node.sync(web("b1"))
    assert outcomes() == {"b1"}
    node.start(web("a1", "a2", "a3", "b1"), masquerade_mark=1)
    assert outcomes() == {"b1"}


def test_only_a_client_sent_to_itself_is_masqueraded(node):
    node.start(service("web", frontend(node.ip, node.to("a1"))))
    assert node.ask(client="a1").masqueraded
    answer = node.ask(client="a2")
    assert (answer.outcome, answer.masqueraded) == ("a1", False)


@pytest.mark.parametrize("guarded", [False, True])
def test_a_frontend_that_is_its_own_endpoint_refuses_only_outside_clients(node, guarded):
    ip, everyone = node.address("node-b"), Cidr.parse(EVERYTHING[node.family])
    plan = frontend(ip, node.to("node-b"), 8080, source_ranges=(everyone,) * guarded)
    node.start(service("web", replace(plan, outside=Refusal.NO_LOCAL_ENDPOINT)))
    assert [node.ask(ip, 8080, client).outcome for client in ("pod", "node-a")] == ["node-b"] * 2
    node.start(service("web", replace(plan, outside=Refusal.NO_LOCAL_ENDPOINT)), pods=None)
    assert node.ask(ip, 8080, "pod").outcome == DROPPED


def test_no_packet_slips_past_both_tables_between_commits(node, monkeypatch):
    # A real host has the address, and answers whatever is neither translated nor refused.
    ip, seen, restore = node.address("stranger"), [], Programs.restore

    def one_by_one(programs, transactions):
        for transaction in transactions:
            if any(transaction.lines()):
                restore(programs, [transaction])
                seen.append(node.ask(ip, 8080).outcome)

    def web(route, *admitted):
        ranges = tuple(Cidr.host(node.address(host)) for host in admitted)
        return service("web", frontend(ip, route, 8080, source_ranges=ranges))

    node.start(web(Refusal.NO_ENDPOINTS, "pod"))
    monkeypatch.setattr(Programs, "restore", one_by_one)
    served = node.to("a1")
    for plan in (web(served, "pod"), web(served, "a2"), web(served, "pod"), web(served)):
        node.sync(plan)
    node.sync(web(Refusal.NO_ENDPOINTS, "pod"))
    assert set(seen) <= {"a1", REFUSED, DROPPED}
    assert seen[-1] == REFUSED


def test_tallies_are_exact_and_outlast_endpoint_changes(node):
    ranges = (Cidr.host(node.address("pod")),)

    def web(route):
        # One number for both ports, so that a packet could be counted for either.
        port = {"port": 30080, "protocol": Protocol.UDP}
        guarded = frontend(node.ip, route, source_ranges=ranges, **port)
        return service("web", guarded, frontend(b"", route, **port))

    def ask(ip=None, client="pod"):
        return node.ask(ip, 30080, client, "UDP").outcome

    node.start(web(node.to("a1")), service_metrics=True)
    assert [ask(), ask(), ask(client="a2")] == ["a1", "a1", DROPPED]
    node.sync(web(Refusal.NO_ENDPOINTS))
    assert [ask(), ask(node.address("node-a"))] == [REFUSED, REFUSED]
    node.sync(web(node.to("a2")))
    assert [ask(), ask(node.address("node-a"), "node-a")] == ["a2", "a2"]

    question = 29 if node.family is Family.IPV4 else 49
    counters = node.backend.counters(
        [each.frontend for plan in node.backend.plans.values() for _, each in plan.frontends()]
    )
    for each, connections in zip(web(None).ports[0].frontends, (3, 1), strict=True):
        counts = {kind: counters[each.frontend, kind] for kind in CounterKind}
        assert counts.pop(CounterKind.BYTES_FROM_ENDPOINTS) > connections * question
        assert counts == {
            CounterKind.CONNECTIONS: connections,
            CounterKind.NO_ENDPOINTS: 1,
            CounterKind.NO_LOCAL_ENDPOINT: 0,
            CounterKind.SOURCE_RANGE: len(each.source_ranges),
            CounterKind.BYTES_TO_ENDPOINTS: connections * question,
        }


def test_no_connection_is_lost_to_restarts_with_other_settings(node):
    def web(number):
        route = node.to(*["a1", "a2", "b1"][number % 3 :], masquerade=number % 2 == 0)
        return service("web", frontend(node.ip, route), affinity_seconds=number % 2 * 60)

    def restart():
        for number in range(1, 7):
            node.start(web(number), service_metrics=number % 3 == 0, pods=None)

    node.start(web(0))
    restarts = threading.Thread(target=restart)
    restarts.start()
    outcomes = Counter()
    while restarts.is_alive():
        outcomes[node.ask().outcome] += 1
    assert outcomes
    assert outcomes.keys() <= {"a1", "a2", "b1"}


@pytest.mark.parametrize("node", [(Family.IPV4, v) for v in IptablesFlavor], indirect=True, ids=str)
def test_connections_to_a_localhost_node_port_are_counted(node):
    node.network.node_a.sysctl({"ipv4/conf/all/route_localnet": 1})
    node.start(service("web", frontend(b"", node.to("a1", masquerade=True), port=30080)))
    for ip in (parse_ip("127.0.0.1"), node.address("node-a")):
        assert node.ask(ip, 30080, "node-a").outcome == "a1"
    name = "kubeproxy_iptables_localhost_nodeports_accepted_packets_total"
    assert node.registry.get_sample_value(name) == 1
