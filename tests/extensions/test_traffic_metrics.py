"""`--service-metrics`, on real packets."""

import pytest

from hack.testbed import objects, wait
from hack.testbed.network import IPV4
from hack.testbed.probe import DROPPED, REFUSED, ask_all
from hack.testbed.services import Endpoint
from tests.faults.health import CLIENTS, close_port, connect, cut_off, holds_refusals, resent

pytestmark = pytest.mark.flags("--service-metrics")


def read(cluster, service, name, **labels):
    labels |= {"namespace": "default", "service": service.name, "port": "80"}
    return cluster.proxy.samples(f"kproxy_service_{name}", **labels)


def expect(cluster, service, name, value, **labels):
    """The series appears a moment after the rules do."""
    wait.eventually(lambda: read(cluster, service, name, **labels), [value])


def test_connections_are_counted_exactly_and_never_go_back(cluster, family):
    web = cluster.load_balancer("a1", "b1")
    for target in web.frontends:
        for client, tries in (("pod", 100), ("node-a", 50), ("outside", 100)):
            assert cluster.outcomes(client, target, tries=tries) == {"a1", "b1"}
    expect(cluster, web, "connections_total", 1000)
    expect(cluster, web, "endpoints", 2)

    web.set_endpoints("a2", "a3", "b2")
    cluster.probe("pod", web.cluster_ip)
    expect(cluster, web, "connections_total", 1001)
    expect(cluster, web, "endpoints", 3)

    web.delete()
    wait.eventually(lambda: read(cluster, web, "connections_total"), [])


def test_refused_packets_are_counted_by_reason(cluster, family):
    allowed = f"{cluster.address('outside')}/{32 if family is IPV4 else 128}"
    web = cluster.load_balancer(
        protocol="UDP", externalTrafficPolicy="Local", loadBalancerSourceRanges=[allowed]
    )
    assert cluster.outcomes("pod", web.cluster_ip, tries=2) == {REFUSED}
    web.set_endpoints("b1")
    assert cluster.outcomes("outside", web.node_port, tries=3) == {DROPPED}
    assert cluster.outcomes("stranger", web.load_balancer_ip, tries=4) == {DROPPED}
    for reason, count in (("no_endpoints", 2), ("no_local_endpoint", 3), ("source_range", 4)):
        expect(cluster, web, "refused_packets_total", count, reason=reason)
    expect(cluster, web, "connections_total", 0)


@pytest.mark.parametrize("endpoint", ["b1", "node-a"])
def test_each_packet_counts_once_in_its_direction(cluster, family, endpoint):
    dns = cluster.service(endpoint, type="NodePort", protocol="UDP")
    headers = 8 + (20 if family is IPV4 else 40)
    sent = received = 0
    for client in ("pod", "node-a", "outside"):
        for target in (dns.cluster_ip, dns.node_port):
            flow = cluster.flow(client, target)
            flow.socket.settimeout(wait.DEADLINE)
            for _ in range(3):
                sent += headers + flow.socket.send(b"?")
                received += headers + len(flow.socket.recv(4096))
    expect(cluster, dns, "bytes_total", sent, direction="to_endpoints")
    expect(cluster, dns, "bytes_total", received, direction="from_endpoints")


def test_a_service_that_is_made_again_at_its_old_address_counts_from_zero(cluster):
    spec = {}
    for count in (5, 5, 7):
        web = cluster.service("a1", **spec)
        assert cluster.outcomes("pod", web.cluster_ip, tries=count) == {"a1"}
        expect(cluster, web, "connections_total", count)
        spec = {"clusterIP": web.cluster_ip.address}
        web.delete()


def test_open_connections_are_found_in_conntrack(cluster):
    web = cluster.service("a1", type="NodePort")
    for target in (web.cluster_ip, web.cluster_ip, web.node_port):
        assert cluster.flow("outside", target).outcome() == "a1"
    cluster.probe("outside", web.cluster_ip)
    # A new process counts at once, where this one would keep us waiting for its next round.
    cluster.proxy.restart("--service-metrics")
    expect(cluster, web, "active_connections", 3)
    expect(cluster, web, "connections_total", 0)


@pytest.mark.flags
def test_while_off_there_are_no_series_and_no_counting_rules(cluster):
    web = cluster.service("a1")
    cluster.expect("pod", web.cluster_ip, {"a1"})
    assert "kproxy_service_" not in cluster.proxy.metrics().text
    wait.eventually(lambda: "kproxy-traffic" in cluster.proxy.run("nft", "list", "tables"), False)
    assert "set refused-no" not in cluster.proxy.run("nft", "list", "ruleset")


def test_a_port_range_is_counted_as_one_port(cluster, family):
    web = cluster.service("a1")
    web.annotate("kproxy/port-ranges", "tcp:8000-9000")
    for port in (8080, 8081):
        assert cluster.outcomes("pod", web.cluster_ip._replace(port=port), tries=5) == {"a1"}
    labels = {"service": web.name, "port": "tcp:8000-9000"}
    wait.eventually(
        lambda: cluster.proxy.samples("kproxy_service_connections_total", **labels), [10]
    )
    sizes = cluster.proxy.samples("kproxy_service_bytes_total", **labels)
    assert [size > 10 * 40 for size in sizes] == [True, True]
    assert read(cluster, web, "connections_total") == []


def failures(cluster, service):
    reasons = ("refused", "unreachable", "no_answer", "no_endpoints")
    counts = {r: sum(read(cluster, service, "failed_connections_total", reason=r)) for r in reasons}
    return {reason: count for reason, count in counts.items() if count}


@pytest.mark.parametrize("protocol", ["TCP", "UDP"])
@pytest.mark.parametrize("level", ["retry", pytest.param("off", marks=pytest.mark.long)])
def test_with_a_wrong_target_port_each_connection_fails_once(cluster, family, protocol, level):
    cluster.use_flags("--service-metrics", *[f"--endpoint-health={level}"] * (level == "off"))
    web = cluster.service(protocol=protocol)
    web.set_endpoints("a1", "b1", ports=[objects.port(9999, protocol)])
    flows = [cluster.flow(client, web.cluster_ip) for client in CLIENTS for _ in range(5)]
    assert {answer.outcome for answer in ask_all(flows, wait.DEADLINE)} == {REFUSED}
    if protocol == "UDP":
        assert {answer.outcome for answer in ask_all(flows, wait.DEADLINE)} == {REFUSED}
    wait.eventually(lambda: failures(cluster, web), {"refused": 15})
    expect(cluster, web, "saved_connections_total", 0)

    web.set_endpoints()
    assert cluster.outcomes("pod", web.cluster_ip, tries=3) == {REFUSED}
    wait.eventually(lambda: failures(cluster, web), {"refused": 15, "no_endpoints": 3})


def test_a_connection_that_a_retry_saves_has_not_failed(cluster, family):
    web = cluster.service("a1", "b1")
    web.annotate("kproxy/algorithm", "round-robin")
    wait.until(lambda: holds_refusals(cluster), "the heartbeat")
    close_port(cluster, "b1")
    outcomes = [connect(cluster, "pod", web.cluster_ip) for _ in range(6)]
    assert {outcome for outcome, _ in outcomes} == {"a1"}
    retried = sum(resends > 0 for _, resends in outcomes)
    assert retried
    expect(cluster, web, "saved_connections_total", retried)
    assert failures(cluster, web) == {}


@pytest.mark.long
def test_a_connection_with_no_answer_fails_once_however_often_it_is_resent(cluster):
    web = cluster.service("a1", "b1")
    for pod in ("a1", "b1"):
        cut_off(cluster, pod)
    flows = [cluster.flow(client, web.cluster_ip) for client in CLIENTS]
    assert {answer.outcome for answer in ask_all(flows, 22)} == {DROPPED}
    assert failures(cluster, web) == {"no_answer": 3}


def test_a_handshake_that_needs_a_second_syn_is_in_the_last_bucket(cluster, family):
    web = cluster.service("b1")

    def buckets():
        bounds = ("0.5", "+Inf")
        return [sum(read(cluster, web, "handshake_seconds_bucket", le=le)) for le in bounds]

    assert cluster.outcomes("pod", web.cluster_ip, tries=5) == {"b1"}
    wait.eventually(buckets, [5, 5])
    restore = cut_off(cluster, "b1")
    flow = cluster.flow("pod", web.cluster_ip)
    wait.until(lambda: resent(flow.socket), "the SYN to be resent")
    restore()
    assert flow.ask(wait.DEADLINE).outcome == "b1"
    wait.eventually(buckets, [5, 6])


def test_bytes_are_told_apart_by_where_the_endpoint_is(cluster):
    places = {
        "node": Endpoint("a1", zone="zone-a"),
        "zone": Endpoint("b1", zone="zone-a"),
        "other_zone": Endpoint("b1", zone="zone-b"),
        "unknown": Endpoint("b1"),
    }
    with cluster.batch():
        services = {place: cluster.service(each, protocol="UDP") for place, each in places.items()}
    for place, dns in services.items():
        assert read(cluster, dns, "endpoints") == []
        cluster.probe("pod", dns.cluster_ip)
        whole = sum(read(cluster, dns, "bytes_total"))
        assert read(cluster, dns, "locality_bytes_total", locality=place) == [whole]
        assert sum(read(cluster, dns, "locality_bytes_total")) == whole > 0
