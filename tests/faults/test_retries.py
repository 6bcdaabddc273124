"""With default settings, a connection that an endpoint fails goes to another."""

import itertools
import json
import signal
import socket
from contextlib import ExitStack
from functools import partial

import pytest

from hack.testbed import raw, releases, rules, wait
from hack.testbed.delay import slow_pods
from hack.testbed.network import IPV4
from hack.testbed.objects import port
from hack.testbed.probe import DROPPED, REFUSED, UNROUTED, Target, ask_all
from hack.testbed.proxy import SETUPS
from kproxy.endpoint_health.table import MAX_WAITING
from tests.faults import saboteur
from tests.faults.health import (
    BOTH,
    CLIENTS,
    admit_only,
    annotate,
    close_port,
    connect,
    cut_off,
    failing,
    holds_refusals,
    patient_outcomes,
    resent,
    retries,
    with_each_algorithm,
)
from tests.faults.support import FLAGS, in_one_setup, sabotaged

_TCP_FASTOPEN_NO_COOKIE = 34


@pytest.fixture
def cluster(cluster):
    wait.until(lambda: holds_refusals(cluster), "the daemon to listen")
    return cluster


@pytest.mark.setups(*SETUPS)
@pytest.mark.parametrize("fault", [close_port, cut_off])
def test_no_client_sees_two_of_three_endpoints_fail(cluster, fault):
    services = with_each_algorithm(cluster, "a1", "a2", "b1")
    restores = [fault(cluster, host) for host in ("a2", "b1")]
    targets = [target for service in services for target in service.all_frontends()]
    assert patient_outcomes(cluster, *itertools.product(CLIENTS, targets), tries=2) == {"a1"}

    for restore in restores:
        restore()
    wait.eventually(lambda: failing(cluster), 0)
    cluster.expect("pod", services[0].cluster_ip, {"a1", "a2", "b1"})
    assert rules.differences(cluster.proxy) == ""


@in_one_setup
@pytest.mark.parametrize("fault", [close_port, cut_off])
def test_a_client_pays_once_and_others_are_not_steered(cluster, family, fault):
    cluster.family = family
    cluster.defer(setattr, cluster, "family", IPV4)
    web = annotate(cluster.service("a1", "b1"), "algorithm", "round-robin")
    fault(cluster, "b1")
    for client in CLIENTS:
        seen = [connect(cluster, client, web.cluster_ip) for _ in range(8)]
        assert sorted(seen) == [("a1", 0)] * 7 + [("a1", 1)]


@in_one_setup
def test_an_endpoint_on_the_node_itself_and_a_port_range_are_retried(cluster):
    with cluster.batch():
        on_host = cluster.service(families=BOTH)
        on_host.set_endpoints("a1", "node-a", ports=[port(9001)])
        ranged = annotate(cluster.service("a1", "b1"), "port-ranges", "tcp:8080-8081")
    cluster.network.echo.serve(cluster.network["a1"], 9001)
    close_port(cluster, "b1")
    targets = [*on_host.all_frontends(), ranged.cluster_ip._replace(port=8081)]
    assert patient_outcomes(cluster, *itertools.product(CLIENTS, targets), tries=5) == {"a1"}


@in_one_setup
@pytest.mark.parametrize("affinity", ["None", "ClientIP"])
def test_if_all_refuse_the_client_is_refused_without_a_timeout(cluster, affinity):
    pods = ("a1", "a2", "a3", "b1", "b2")
    web = cluster.service(families=BOTH, sessionAffinity=affinity)
    web.set_endpoints(*pods, ports=[port(9000)])
    for client, target in itertools.product(CLIENTS, web.all_frontends()):
        # Only the first resend comes without a timeout.
        assert connect(cluster, client, target) in [(REFUSED, 0), (REFUSED, 1)]


@in_one_setup
@pytest.mark.parametrize("route", ["unreachable", "prohibit", "blackhole"])
@pytest.mark.parametrize("node", ["node-a", "node-b"])
def test_a_router_that_loses_the_way_costs_nothing(cluster, node, route):
    web = cluster.service("a1", "b1", families=BOTH)
    for address in cluster.network["b1"].addresses.values():
        run = partial(cluster.network[node].run, "ip", "-6" if ":" in address else "-4", "rule")
        run("add", "to", address, route)
        cluster.defer(run, "del", "to", address, route)
    assert patient_outcomes(cluster, *(("pod", each) for each in web.all_frontends())) == {"a1"}


@in_one_setup
def test_an_error_that_no_retry_can_avoid_reaches_the_client_as_it_was(cluster):
    lone = cluster.service("b1", families=BOTH)
    cut_off(cluster, "b1", "meta l4proto tcp", "reject with icmpx admin-prohibited")
    for client, target in itertools.product(CLIENTS, lone.all_frontends()):
        assert connect(cluster, client, target) == (UNROUTED, 0)


@in_one_setup
def test_a_full_accept_queue_costs_nothing(cluster):
    web = cluster.service()
    web.set_endpoints("a1", "b1", ports=[port(9000)])
    with ExitStack() as stack:
        servers = {}
        for host, backlog in (("a1", 100), ("b1", 0)):
            with cluster.network[host].entered():
                servers[host] = stack.enter_context(
                    socket.create_server(("", 9000), backlog=backlog)
                )
        cluster.flow("a2", Target(cluster.address("b1"), 9000)).ask()
        flows = [cluster.flow("pod", web.cluster_ip) for _ in range(20)]
        servers["a1"].settimeout(wait.DEADLINE)
        ports = {stack.enter_context(servers["a1"].accept()[0]).getpeername()[1] for _ in flows}
    assert ports == {flow.source.port for flow in flows}


@in_one_setup
def test_a_syn_with_data_never_goes_to_a_second_endpoint(cluster):
    web = annotate(cluster.service("a1", "b1"), "algorithm", "round-robin")
    cut_off(cluster, "b1")
    clients = [cluster.network["a2"].socket(socket.AF_INET, socket.SOCK_STREAM) for _ in range(2)]
    for client in clients:
        cluster.defer(client.close)
        client.setblocking(False)
        client.setsockopt(socket.IPPROTO_TCP, _TCP_FASTOPEN_NO_COOKIE, 1)
        assert client.sendto(b"?", socket.MSG_FASTOPEN, web.cluster_ip[:2]) == 1
    # One of them waits for b1. Its first resend has no data, and must not get it moved either.
    wait.until(lambda: max(map(resent, clients)) >= 3, "the third resend")


@in_one_setup
def test_policies_are_never_widened_and_an_exempt_service_is_left_alone(cluster):
    with cluster.batch():
        local = cluster.service("a1", "b1", type="NodePort", externalTrafficPolicy="Local")
        exempt = annotate(cluster.service("a1", "b1"), "endpoint-health", "off")
    close_port(cluster, "a1")
    assert patient_outcomes(cluster, ("pod", local.node_port)) == {"b1"}
    assert patient_outcomes(cluster, ("outside", local.node_port)) == {REFUSED}
    assert patient_outcomes(cluster, ("pod", exempt.cluster_ip), tries=40) == {"b1", REFUSED}


@pytest.mark.parametrize("fault", [close_port, cut_off])
def test_a_pinned_client_moves_only_if_its_endpoint_stays_down(cluster, fault):
    with cluster.batch():
        sticky = cluster.service("a1", "b1", sessionAffinity="ClientIP")
        hashed = annotate(cluster.service("a1", "b1"), "algorithm", "consistent-hash")
    for service in (sticky, hashed):
        own = cluster.probe("pod", service.cluster_ip).outcome
        restore = fault(cluster, own)
        flow = cluster.flow("pod", service.cluster_ip)
        assert flow.outcome() == DROPPED
        restore()
        assert flow.ask(wait.DEADLINE).outcome == own
        cluster.expect("pod", service.cluster_ip, {own})

    own = cluster.probe("pod", sticky.cluster_ip).outcome
    restore = fault(cluster, own)
    [other] = patient_outcomes(cluster, ("pod", sticky.cluster_ip), tries=1)
    assert {own, other} == {"a1", "b1"}
    restore()
    wait.eventually(lambda: failing(cluster), 0)
    cluster.expect("pod", sticky.cluster_ip, {other})


@in_one_setup
def test_a_resolvers_retry_goes_elsewhere_and_other_udp_stays(cluster):
    with cluster.batch():
        dns = cluster.service("b1", ports=[port(53, "UDP")], families=BOTH)
        game = cluster.service("b1", protocol="UDP")
    flows = [cluster.flow("pod", each) for each in (game.cluster_ip, *dns.all_frontends())]
    assert {answer.outcome for answer in ask_all(flows)} == {"b1"}
    for service in (dns, game):
        service.set_endpoints("a1", "b1")
    restore = cut_off(cluster, "b1")
    wait.eventually(lambda: [each.outcome for each in ask_all(flows)], [DROPPED, "a1", "a1"])
    cluster.expect("pod", dns.all_frontends(), {"a1"})
    restore()
    assert flows[0].outcome() == "b1"


@in_one_setup
def test_a_denied_client_changes_nothing_for_the_others(cluster):
    with cluster.batch():
        web, sticky = cluster.service("a1", "b1"), cluster.service("b1", sessionAffinity="ClientIP")
    assert cluster.probe("a2", sticky.cluster_ip).outcome == "b1"
    sticky.set_endpoints("a1", "b1")
    admit_only(cluster, "b1", "a2")
    targets = [("pod", service.cluster_ip) for service in (web, sticky)]
    assert patient_outcomes(cluster, *targets) == {"a1"}
    cluster.expect("a2", web.cluster_ip, {"a1", "b1"})
    cluster.expect("a2", sticky.cluster_ip, {"b1"})


@in_one_setup
def test_a_policy_that_rejects_probes_does_not_count_against_its_pod(cluster, family):
    sticky = cluster.service("a1", families=[family], sessionAffinity="ClientIP")
    assert cluster.probe("pod", sticky.cluster_ip).outcome == "a1"
    sticky.set_endpoints("a1", "b1")
    cluster.expect("a2", cluster.service("b1", families=[family]).cluster_ip, {"b1"})
    node = cluster.network.node_a.addresses[family]
    cut_off(cluster, "b1", f"{'ip6' if ':' in node else 'ip'} saddr {node}", "reject")
    close_port(cluster, "a1")
    assert patient_outcomes(cluster, ("pod", sticky.cluster_ip), tries=1) == {"b1"}


@pytest.mark.long
@in_one_setup
def test_a_refusal_arrives_though_the_node_drops_what_kproxy_sends(cluster):
    lone = cluster.service("a1")
    close_port(cluster, "a1")
    cut_off(cluster, "pod", "tcp flags rst ip ttl 64")
    assert connect(cluster, "pod", lone.cluster_ip) == (REFUSED, 4)


@in_one_setup
def test_a_slow_path_connects_and_pays_for_one_retry_only(cluster):
    web = cluster.service("b1", "b2")
    with slow_pods(cluster.network.node_b, 1.5):
        assert patient_outcomes(cluster, ("pod", web.cluster_ip), tries=1) <= {"b1", "b2"}
        before = retries(cluster)
        assert patient_outcomes(cluster, ("pod", web.cluster_ip)) <= {"b1", "b2"}
        assert retries(cluster) == before


@pytest.mark.long
@in_one_setup
def test_a_lossy_path_loses_no_connection_and_moves_no_client(cluster):
    with cluster.batch():
        web, sticky = (cluster.service("b1", "b2", sessionAffinity=a) for a in ("None", "ClientIP"))
    own = cluster.probe("pod", sticky.cluster_ip).outcome
    for host in ("b1", "b2"):
        cut_off(cluster, host, "tcp flags syn numgen random mod 5 0")
    for _ in range(3):
        assert patient_outcomes(cluster, ("pod", web.cluster_ip), tries=50) <= {"b1", "b2"}
        assert patient_outcomes(cluster, ("pod", sticky.cluster_ip), tries=50) == {own}


@in_one_setup
def test_a_client_that_ignores_the_quick_retry_is_served_when_it_resends(cluster):
    web = cluster.service("a1", "b1")
    close_port(cluster, "b1")
    cut_off(cluster, "pod", "tcp flags rst")
    assert patient_outcomes(cluster, ("pod", web.cluster_ip)) == {"a1"}


@in_one_setup
@pytest.mark.parametrize("end", [signal.SIGTERM, signal.SIGKILL, signal.SIGSTOP], ids=str)
def test_without_a_daemon_clients_get_what_kube_proxy_would_give(cluster, end):
    web, proxy = cluster.service("a1", "b1"), cluster.proxy
    restore = close_port(cluster, "b1")
    with sabotaged(proxy, saboteur.short_health_lease):
        wait.until(lambda: proxy.is_ready() and holds_refusals(cluster), "the daemon to listen")
        assert patient_outcomes(cluster, ("pod", web.cluster_ip)) == {"a1"}
        proxy.process.send_signal(end)
        if end is signal.SIGTERM:
            proxy.process.wait()
            cluster.expect("pod", web.cluster_ip, {"a1", REFUSED})
        restore()
        close_port(cluster, "a1")
        wait.eventually(lambda: cluster.outcomes("pod", web.cluster_ip), {"b1", REFUSED})


@in_one_setup
@pytest.mark.parametrize("before", [(), ("b1",)], ids=["first endpoints", "second endpoint"])
def test_a_refusal_is_retried_from_the_moment_of_a_commit(cluster, tmp_path, before):
    web, proxy, switch = cluster.service(*before), cluster.proxy, tmp_path / "switch"
    with sabotaged(proxy, saboteur.unreported_syncs, switch, flags=()):
        wait.until(lambda: proxy.is_ready() and holds_refusals(cluster), "the daemon to listen")
        switch.touch()
        with cluster.unsynced():
            web.set_endpoints("a1", "b1")
        wait.eventually(lambda: cluster.outcomes("pod", web.cluster_ip), {"a1", "b1"})
        close_port(cluster, "b1")
        flows = [cluster.flow("pod", web.cluster_ip) for _ in range(30)]
        listing = partial(proxy.run, "nft", "list set ip kproxy-health refused")
        wait.until(lambda: "elements" in listing(), "a refusal")
        switch.unlink()
        assert {answer.outcome for answer in ask_all(flows, wait.DEADLINE)} == {"a1"}


@in_one_setup
def test_a_flood_and_a_scan_take_bounded_room_and_harm_no_other_service(cluster):
    with cluster.batch():
        dns = cluster.service("b1", "b2", ports=[port(53, "UDP")]).cluster_ip
        ranged = annotate(cluster.service("a1", "a2"), "port-ranges", "tcp:1000-3000").cluster_ip
        web = cluster.service("a1", "b1")
    for host in ("b1", "b2"):
        cut_off(cluster, host)
    for number in range(2 * MAX_WAITING):
        source = f"10.244.{100 + number // 250}.{1 + number % 250}"
        raw.send_datagram(cluster.network["outside"], "172.18.0.11", source, *dns[:2])
    scan = [("stranger", ranged._replace(port=number)) for number in range(1000, 1800)]
    assert patient_outcomes(cluster, *scan, tries=1) == {REFUSED}
    assert patient_outcomes(cluster, ("pod", web.cluster_ip)) == {"a1"}
    assert failing(cluster) <= 5
    assert "cannot follow" not in cluster.proxy.process.output()


@in_one_setup
def test_people_are_told_what_was_retried_and_why(cluster):
    web, proxy, b1 = cluster.service("a1", "b1"), cluster.proxy, cluster.address("b1")
    before = retries(cluster, cause="refused")
    close_port(cluster, "b1")
    assert patient_outcomes(cluster, ("pod", web.cluster_ip), tries=30) == {"a1"}
    count = retries(cluster, cause="refused") - before
    failure, retried = json.loads(rules.kproxy(proxy, "explain", web.name, "-o", "json").stdout)[
        "notes"
    ]
    assert f"{b1}:8080 refuses connections since 20" in failure
    assert failure.endswith("clients that have met a failure avoid it")
    assert f"retried {count:.0f} connection" in retried
    assert f"{b1}:8080 refuses connections" in " ".join(
        rules.kproxy(proxy, "doctor").stdout.split()
    )
    assert rules.differences(proxy) == ""
    for version in releases.NFT_SUITES:
        assert "refusal-counts" in proxy.run(*releases.nft(version), "list", "ruleset")


@in_one_setup
def test_a_new_pod_at_the_same_address_starts_clean(cluster):
    web = cluster.service("a1", "b1")
    cut_off(cluster, "b1")
    assert patient_outcomes(cluster, ("pod", web.cluster_ip)) == {"a1"}
    cluster.expect("pod", web.cluster_ip, {"a1"})
    web.set_endpoints("a1")
    web.set_endpoints("a1", "b1")
    cluster.expect("pod", web.cluster_ip, {"a1", DROPPED})


@in_one_setup
def test_off_is_kube_proxys_behaviour_and_leaves_no_table(cluster):
    web, proxy = cluster.service("a1", "b1"), cluster.proxy
    proxy.restart(*FLAGS, "--endpoint-health=off")
    wait.eventually(lambda: "kproxy-health" in proxy.run("nft", "list", "tables"), False)
    close_port(cluster, "b1")
    cluster.expect("pod", web.cluster_ip, {"a1", REFUSED})
