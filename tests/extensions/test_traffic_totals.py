"""The traffic series, over counts that the tests set."""

import socket
from unittest.mock import Mock

import pytest
from prometheus_client.parser import text_string_to_metric_families

from kproxy.backends.base import CounterKind
from kproxy.core import traffic
from kproxy.core.net import Family, Protocol
from kproxy.core.plan import Refusal, TrafficPolicy
from kproxy.netfilter import conntrack
from kproxy.sync_in_progress import SyncInProgress
from kproxy.traffic.meter import FamilyMeter, ServiceTraffic
from tests.flow_plans import (
    NODE,
    NODE_V6,
    Syncs,
    endpoint,
    frontend,
    port,
    routed,
    send,
    service,
    to,
    translate,
)

A, B = endpoint("10.244.1.1"), endpoint("10.244.1.2")
V4, V6, NODE_PORT = frontend("10.96.0.10"), frontend("fd00:96::10"), frontend("", 30053)
TCP = frontend("10.96.0.10", 53, Protocol.TCP)


def plan(*frontends, route=None, **fields):
    return service(port(*(routed(front, route or to(A)) for front in frontends)), **fields)


class Node:
    """The series, over counts that the test sets."""

    def __init__(self):
        self.counts, self.counts_v6 = {}, {}
        self.traffic, self.in_progress = ServiceTraffic(), SyncInProgress()
        self.syncs = {each.family: Syncs(each) for each in (NODE, NODE_V6)}
        self.count_by(Family.IPV4, lambda _: self.counts)
        self.count_by(Family.IPV6, lambda _: self.counts_v6)

    def count_by(self, family, counters):
        self.traffic.families[family] = FamilyMeter(
            family, counters, self.in_progress, counts_all=True, fast_path=False
        )

    def sync(self, before, after, node=NODE):
        self.traffic.synced(self.syncs[node.family]((before, after)))
        self.traffic.read(for_scrape=True)

    def scrape(self, name, by="service"):
        families = text_string_to_metric_families(self.traffic.scrape().decode())
        samples = [s for f in families for s in f.samples if s.name == f"kproxy_service_{name}"]
        values = {sample.labels[by]: sample.value for sample in samples}
        assert len(values) == len(samples)
        return values

    def connections(self, counts):
        self.counts = {(front, CounterKind.CONNECTIONS): count for front, count in counts.items()}
        return self.scrape("connections_total")


@pytest.fixture
def node():
    return Node()


def test_each_counter_has_its_series(node):
    node.sync(None, plan(V4))
    node.counts = {(V4, kind): 10 + kind for kind in CounterKind}
    assert node.scrape("connections_total", "namespace") == {"default": 10}
    assert node.scrape("refused_packets_total", "reason") == {
        "no_endpoints": 11,
        "no_local_endpoint": 12,
        "source_range": 13,
    }
    assert node.scrape("bytes_total", "direction") == {"to_endpoints": 14, "from_endpoints": 15}


def test_frontends_and_families_are_summed(node):
    node.sync(None, plan(V4, NODE_PORT))
    node.sync(None, plan(V6, NODE_PORT), NODE_V6)
    node.counts_v6 = {
        (V6, CounterKind.CONNECTIONS): 100,
        (NODE_PORT, CounterKind.CONNECTIONS): 1000,
    }
    assert node.connections({V4: 1, NODE_PORT: 10}) == {"dns": 1111}
    assert node.scrape("endpoints") == {"dns": 2}


def test_totals_hold_when_endpoints_change_and_frontends_come_and_go(node):
    both, one = plan(V4, NODE_PORT), plan(V4, route=to(B))
    node.sync(None, both)
    assert node.connections({V4: 5, NODE_PORT: 3}) == {"dns": 8}
    node.sync(both, one)
    assert node.connections({V4: 6}) == {"dns": 9}
    assert node.connections({V4: 6}) == node.connections({V4: 6}) == {"dns": 9}
    node.sync(one, both)
    assert node.connections({V4: 6, NODE_PORT: 4}) == {"dns": 13}


def test_totals_carry_on_when_the_kernels_counts_restart(node):
    node.sync(None, plan(V4))
    totals = [node.connections(counts)["dns"] for counts in ({V4: 5}, {V4: 2}, {}, {V4: 3})]
    assert totals == [5, 7, 7, 10]


def test_a_counter_that_a_dump_skips_does_not_count_again(node):
    node.sync(None, plan(V4, NODE_PORT))
    readings = {V4: 100, NODE_PORT: 1}, {NODE_PORT: 1}, {NODE_PORT: 1}, {V4: 102, NODE_PORT: 1}
    assert [node.connections(counts)["dns"] for counts in readings] == [101, 101, 101, 103]


def test_an_earlier_daemons_counts_are_left_out(node):
    assert node.connections({V4: 5}) == {}
    node.sync(None, plan(V4))
    assert node.connections({V4: 5}) == {}
    assert node.connections({V4: 7}) == {"dns": 2}


def test_counts_that_are_read_before_their_sync_has_ended_are_kept(node):
    node.sync(None, plan(V4))
    synced = node.syncs[Family.IPV4]((plan(V4), plan(V4, NODE_PORT)))
    node.in_progress.wait = lambda _: node.traffic.synced(synced)
    assert node.connections({NODE_PORT: 3}) == {"dns": 3}


def test_a_read_that_fails_halfway_loses_no_counts(node):
    node.sync(None, plan(V4))
    node.traffic.families[Family.IPV4].table.pending = Mock(side_effect=[OSError(), {}])
    node.connections({V4: 3})
    assert node.connections({V4: 3}) == {"dns": 3}


def test_an_idle_port_loses_its_series(node, monkeypatch):
    node.sync(None, plan(V4))
    assert node.connections({V4: 5}) == {"dns": 5}
    monkeypatch.setattr(traffic, "IDLE_SECONDS", 0)
    assert node.connections({V4: 5}) == {}


def test_series_go_with_the_services_last_family(node):
    node.sync(None, plan(V4))
    node.sync(None, plan(V6), NODE_V6)
    assert node.connections({V4: 5}) == {"dns": 5}
    node.sync(plan(V4), None)
    assert node.connections({}) == {"dns": 5}
    node.sync(plan(V6), None, NODE_V6)
    assert node.connections({}) == node.scrape("endpoints") == {}


@pytest.mark.parametrize("heir", [plan(V4, name="heir"), plan(V4, uid="2")])
def test_new_owner_of_a_frontend_does_not_inherit_its_counts(node, heir):
    node.sync(None, plan(V4))
    assert node.connections({V4: 5}) == {"dns": 5}
    recreated = heir.key.name == "dns"
    changes = [(plan(V4), heir)] if recreated else [(None, heir), (plan(V4), None)]
    node.traffic.synced(node.syncs[Family.IPV4](*changes))
    assert node.connections({V4: 7}) == {heir.key.name: 2}


def test_port_labels_never_collide(node):
    def at(number, name="", protocol=Protocol.UDP):
        return port(routed(frontend("10.96.0.10", number, protocol), to(A)), name=name)

    ports = at(53), at(53, "", Protocol.TCP), at(1), at(2, "1"), at(3, "53/udp"), at(4, "x"), at(5)
    node.sync(None, service(*ports))
    labels = {"53/udp", "53/tcp", "1/udp", "2/udp", "3/udp", "x", "5"}
    node.counts = {(each.frontends[0].frontend, CounterKind.CONNECTIONS): 1 for each in ports}
    assert node.scrape("endpoints", "port").keys() == labels


def test_endpoints_are_counted_once_across_pools(node):
    local = to(A, policy=TrafficPolicy.LOCAL)
    full = service(port(routed(V4, to(A, B)), routed(NODE_PORT, to(A, B), outside=local)))
    node.sync(None, full)
    node.connections({V4: 1})
    assert node.scrape("endpoints") == {"dns": 2}
    node.sync(full, plan(V4, route=Refusal.NO_ENDPOINTS))
    assert node.scrape("endpoints") == {"dns": 0}


def test_scrape_serves_the_last_totals_when_the_kernel_cannot_be_read(caplog):
    answers = [{(V4, CounterKind.CONNECTIONS): 5}, {}]

    def counters(_):
        if not answers:
            raise OSError("no buffer space")
        return answers.pop()

    node = Node()
    node.count_by(Family.IPV4, counters)
    node.sync(None, plan(V4))
    assert node.scrape("connections_total") == node.scrape("connections_total") == {"dns": 5}
    assert "no buffer space" in caplog.text


def test_a_failed_conntrack_dump_is_logged_and_stops_nothing(node, monkeypatch, caplog):
    monkeypatch.setattr(conntrack, "active_flows", Mock(side_effect=OSError("no buffer space")))
    node.sync(None, plan(V4))
    node.traffic.count_active()
    assert "no buffer space" in caplog.text


def test_active_connections_come_from_conntrack(node, netns):
    translate(netns, "meta l4proto { tcp, udp } dnat ip to 192.0.2.1:5353")
    udp = port(routed(V4, to(A)), routed(NODE_PORT, to(A)), name="udp")
    node.sync(None, service(udp, port(routed(TCP, to(A)), name="tcp")))
    send(netns, "10.96.0.10", 53, 54)
    send(netns, "192.0.2.1", 30053)
    send(netns, "10.0.0.7", 30053)
    with netns.entered(), socket.create_server(("", 5353)):
        with socket.create_connection(("10.96.0.10", 53)):
            node.traffic.count_active()
            assert node.scrape("active_connections", "port") == {"udp": 2, "tcp": 1}
        node.traffic.count_active()
        assert node.scrape("active_connections", "port") == {"udp": 2, "tcp": 0}


@pytest.mark.parametrize("name", ['a"} 1\nforged{b="', "back\\slash\\", "\\n", "naïve"])
def test_a_name_stays_a_label_value(node, name):
    node.sync(None, plan(V4, name=name))
    assert node.connections({V4: 3}) == {name: 3}
