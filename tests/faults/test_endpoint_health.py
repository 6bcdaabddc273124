"""Endpoints that are ready but do not answer, and all that must not be taken for one."""

import itertools
import json
import signal
import socket
from contextlib import ExitStack

import pytest

from hack.testbed import raw, releases, rules, wait
from hack.testbed.network import Family
from hack.testbed.objects import endpoint, endpoint_slice, port
from hack.testbed.probe import DROPPED, REFUSED, Target, ask_all
from kproxy.core.plan import Algorithm
from kproxy.endpoint_health.observer import MAX_WAITING
from tests.faults import saboteur
from tests.faults.support import FLAGS, in_one_setup, logged, sabotaged

EJECT = (*FLAGS, "--endpoint-health=eject")
BOTH = list(Family)


@pytest.fixture
def cluster(battered_cluster):
    """With a daemon that has found nothing yet."""
    proxy = battered_cluster.proxy
    proxy.process.stop()
    for ip in ("ip", "ip6"):
        proxy.run("nft", f"add table {ip} kproxy-health; delete table {ip} kproxy-health")
    proxy.restart(*EJECT)
    yield battered_cluster
    battered_cluster.reset()


def cut_off(cluster, host, match=""):
    cluster.defer(restore := cluster.network[host].drop_packets(match))
    return restore


def ejected(cluster):
    return cluster.proxy.metric("kproxy_endpoints_ejected")


def probes(cluster):
    return cluster.proxy.metric("kproxy_endpoint_probes_total")


def patient_outcomes(cluster, *routes, tries=20):
    """What becomes of connections that resend their SYN, as real clients do."""
    flows = [cluster.flow(*route) for route in routes for _ in range(tries)]
    return {answer.outcome for answer in ask_all(flows, wait.DEADLINE)}


def assert_never_ejected(cluster, provoke):
    """Keep an endpoint under suspicion until a second look shows that the first has ended."""
    looks = set()

    def looked_twice():
        provoke()
        if (count := probes(cluster)) not in looks:
            cluster.proxy.run("nft", "flush set ip kproxy-health waiting")
        looks.add(count)
        return len(looks - {0}) >= 2 or ejected(cluster)

    wait.until(looked_twice, "two rounds of probes")
    assert cluster.proxy.metric("kproxy_endpoint_ejections_total") == 0


def test_waiting_connections_complete_elsewhere_and_the_endpoint_returns(cluster):
    with cluster.batch():
        services = [cluster.load_balancer("a1", "b1", families=BOTH) for _ in Algorithm]
        for service, algorithm in zip(services, Algorithm, strict=True):
            service.patch({"metadata": {"annotations": {"kproxy/algorithm": algorithm}}})
        idle, exempt = cluster.service("a2", "b1"), cluster.service("a1", "b1")
        exempt.patch({"metadata": {"annotations": {"kproxy/endpoint-health": "off"}}})
        sticky = cluster.service("b1", sessionAffinity="ClientIP")
    established = cluster.flow("pod", sticky.cluster_ip)
    assert established.outcome() == "b1"
    sticky.set_endpoints("a1", "b1")
    cluster.expect("pod", services[0].cluster_ip, {"a1", "b1"})
    assert probes(cluster) == 0

    restore = cut_off(cluster, "b1")
    targets = [sticky.cluster_ip, *(t for service in services for t in service.all_frontends())]
    routes = itertools.product(("pod", "node-a", "outside"), targets)
    assert patient_outcomes(cluster, *routes, tries=3) == {"a1"}
    wait.eventually(lambda: ejected(cluster), 2)
    cluster.expect("pod", idle.cluster_ip, {"a2"})
    cluster.expect("pod", exempt.cluster_ip, {"a1", DROPPED})
    cluster.expect("pod", sticky.cluster_ip, {"a1"})
    assert rules.differences(cluster.proxy) == ""

    restore()
    wait.eventually(lambda: ejected(cluster), 0)
    cluster.expect("pod", services[0].cluster_ip, {"a1", "b1"})
    cluster.expect("pod", sticky.cluster_ip, {"a1"})
    assert established.outcome() == "b1"


def test_a_restart_keeps_an_ejection_and_it_lapses_with_no_daemon(cluster):
    web, proxy = cluster.service("a1", "b1"), cluster.proxy
    restore = cut_off(cluster, "b1")
    assert patient_outcomes(cluster, ("pod", web.cluster_ip)) == {"a1"}
    proxy.process.kill()
    cluster.expect("pod", web.cluster_ip, {"a1"})
    with sabotaged(proxy, saboteur.short_ejection_lease, flags=EJECT):
        proxy.wait_ready()
        assert ejected(cluster) == 1
        cluster.expect("pod", web.cluster_ip, {"a1"})
    restore()
    wait.eventually(lambda: cluster.outcomes("pod", web.cluster_ip), {"a1", "b1"})


@in_one_setup
def test_a_resolver_on_one_socket_moves_and_people_are_told(cluster):
    dns, proxy = cluster.service("b1", protocol="UDP"), cluster.proxy
    resolver = cluster.flow("pod", dns.cluster_ip)
    assert resolver.outcome() == "b1"
    dns.set_endpoints("a1", "b1")
    cut_off(cluster, "b1")
    wait.eventually(resolver.outcome, "a1")

    b1 = cluster.address("b1")
    assert f"{b1} on node node-b" in wait.until(dns.warnings, "an Event")[0]
    assert proxy.metric("kproxy_unanswered_connections_total") >= 1
    explained = json.loads(rules.kproxy(proxy, "explain", dns.name, "-o", "json").stdout)
    assert explained["frontends"][0]["routes"][0]["leftOut"][0]["reason"].startswith("ejected")
    assert explained["notes"][0].startswith(f"{b1}: ejected since 20")
    assert f"{b1}: ejected since" in rules.kproxy(proxy, "doctor").stdout
    for version in releases.NFT_SUITES:
        assert "kproxy-health" in proxy.run(*releases.nft(version), "list", "ruleset")


@in_one_setup
def test_observing_changes_no_rule_and_turning_it_off_leaves_no_table(cluster):
    web, proxy = cluster.service("a1", "b1"), cluster.proxy
    proxy.restart(*FLAGS, "--endpoint-health=observe")
    cut_off(cluster, "b1")
    cluster.outcomes("pod", web.cluster_ip)
    logged(proxy.process, f"no answer from {cluster.address('b1')}")
    cluster.sync()
    cluster.expect("pod", web.cluster_ip, {"a1", DROPPED})
    assert "silent but still in use" in rules.kproxy(proxy, "services").stderr
    proxy.restart(*FLAGS)
    wait.eventually(lambda: "kproxy-health" in proxy.run("nft", "list", "tables"), False)


@in_one_setup
def test_with_nothing_else_to_use_all_are_served_and_local_stays_local(cluster):
    with cluster.batch():
        local = cluster.service("a1", "b1", type="NodePort", externalTrafficPolicy="Local")
        dead = cluster.service("a1", "b2")
    restores = [cut_off(cluster, host) for host in ("a1", "b2")]
    cluster.outcomes("pod", dead.cluster_ip)
    for host in ("a1", "b2"):
        logged(cluster.proxy.process, cluster.address(host))
    wait.eventually(lambda: cluster.outcomes("pod", local.cluster_ip), {"b1"})
    cluster.expect("outside", local.node_port, {DROPPED})
    explained = rules.kproxy(cluster.proxy, "explain", dead.name).stdout
    assert (explained.count("50%"), explained.count("left out")) == (2, 0)
    restores[0]()
    cluster.expect("outside", local.node_port, {"a1"})


@in_one_setup
def test_a_lost_nodes_other_endpoints_go_before_any_client_waits_for_them(cluster):
    with cluster.batch():
        busy = [cluster.service("a1", host) for host in ("b1", "b2")]
        idle = cluster.service("a1")
        lost = [endpoint("10.244.2.99", "node-b")]
        extra = endpoint_slice("extra", idle.name, Family.IPV4, [port(8080)], lost)
        cluster.defer(cluster.api.delete, cluster.api.create(extra))
    cluster.network.node_a.ip("route add blackhole 10.244.2.0/25")
    cluster.defer(cluster.network.node_a.ip, "route del blackhole 10.244.2.0/25")
    assert patient_outcomes(cluster, *(("pod", each.cluster_ip) for each in busy)) == {"a1"}
    wait.eventually(lambda: ejected(cluster), 3)
    cluster.expect("pod", idle.cluster_ip, {"a1"})


@in_one_setup
@pytest.mark.parametrize("blocked", [["pod"], ["pod", "node-a"]], ids=["client", "and-probes"])
def test_a_network_policy_gets_no_endpoint_ejected(cluster, blocked):
    web = cluster.service("a1", "b1")
    cut_off(cluster, "b1", f"ip saddr {{ {', '.join(map(cluster.address, blocked))} }}")

    def provoke():
        # The allowed client is seldom heard, so the endpoint does look silent in between.
        if not probes(cluster):
            cluster.expect("a2", web.cluster_ip, {"a1", "b1"})
        cluster.expect("pod", web.cluster_ip, {"a1", DROPPED})

    assert_never_ejected(cluster, provoke)


@in_one_setup
def test_an_overloaded_endpoint_and_a_service_that_only_listens_are_not_dead(cluster):
    with cluster.batch():
        slow, syslog = cluster.service(), cluster.service(protocol="UDP")
        slow.set_endpoints("a1", "b1", ports=[port(9000)])
        syslog.set_endpoints("a1", "b2", ports=[port(9000, "UDP")])
    cut_off(cluster, "b2", "meta l4proto tcp")  # as a policy that admits only its own port would
    with ExitStack() as stack:
        for host, kind in (
            ("b1", socket.SOCK_STREAM),
            *((h, socket.SOCK_DGRAM) for h in ("a1", "b2")),
        ):
            server = stack.enter_context(cluster.network[host].socket(socket.AF_INET, kind))
            server.bind(("", 9000))
            if kind == socket.SOCK_STREAM:
                server.listen(0)
                # With its queue full, it ignores every SYN.
                cluster.flow("a2", Target(cluster.address(host), 9000)).ask()

        def provoke():
            cluster.expect("pod", slow.cluster_ip, {REFUSED, DROPPED})
            cluster.expect("pod", syslog.cluster_ip, {DROPPED})

        assert_never_ejected(cluster, provoke)


@in_one_setup
def test_a_lossy_path_is_not_dead(cluster):
    web = cluster.service("a1", "b1")
    cut_off(cluster, "b1", "numgen random mod 20 0")

    def lose_a_syn():
        assert any(cluster.probe("pod", web.cluster_ip).outcome == DROPPED for _ in range(2000))

    assert_never_ejected(cluster, lose_a_syn)


@in_one_setup
def test_during_a_flood_from_forged_sources_nothing_is_ejected(cluster):
    with cluster.batch():
        cluster.service("a1", "b1")
        # With no other endpoint, whose clients would take room in the set until it answered.
        dns = cluster.service("b1", ports=[port(53, "UDP")]).cluster_ip
    restore = cut_off(cluster, "b1")
    cluster.proxy.process.send_signal(signal.SIGSTOP)  # so that it meets the flood at its height
    try:
        for number in range(MAX_WAITING + 500):
            source = f"10.244.{100 + number // 250}.{1 + number % 250}"
            raw.send_datagram(cluster.network["outside"], "172.18.0.11", source, *dns[:2])
    finally:
        cluster.proxy.process.send_signal(signal.SIGCONT)
    logged(cluster.proxy.process, "ejecting nothing new")
    restore()
    assert (probes(cluster), ejected(cluster)) == (0, 0)
