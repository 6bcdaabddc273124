"""The levels `eject` and `observe`, and all that must not be taken for a failing endpoint."""

import json

import pytest

from hack.testbed import rules, wait
from hack.testbed.probe import DROPPED, REFUSED
from tests.faults import saboteur
from tests.faults.health import (
    BOTH,
    admit_only,
    close_port,
    connect,
    cut_off,
    holds_refusals,
    patient_outcomes,
    retries,
)
from tests.faults.support import FLAGS, in_one_setup, logged, sabotaged

EJECT = (*FLAGS, "--endpoint-health=eject")


@pytest.fixture
def cluster(battered_cluster):
    """With a daemon that has found nothing yet."""
    battered_cluster.proxy.restart(*EJECT)
    wait.until(lambda: holds_refusals(battered_cluster), "the daemon to listen")
    yield battered_cluster
    battered_cluster.reset()


def ejected(cluster):
    return cluster.proxy.metric("kproxy_endpoints_ejected")


def fail_until(cluster, targets, condition):
    """Keep new clients meeting the failure, as one that has met it avoids the endpoint."""

    def provoke():
        for ip in ("ip", "ip6"):
            cluster.proxy.run("nft", f"flush set {ip} kproxy-health retrying")
        for target in targets:
            cluster.outcomes("pod", target, tries=5)
        return condition()

    wait.until(provoke, "the failures to be noticed")


@pytest.mark.parametrize("fault", [close_port, cut_off])
def test_two_of_three_are_ejected_by_address_and_port_and_return(cluster, fault):
    with cluster.batch():
        web, other = cluster.service("a1", "b1", "b2", families=BOTH), cluster.service("a1", "b1")
    cluster.expect("pod", web.all_frontends(), {"a1", "b1", "b2"})
    restores = [fault(cluster, host) for host in ("b1", "b2")]
    fail_until(cluster, web.all_frontends(), lambda: ejected(cluster) == 4)
    assert {connect(cluster, "a2", each) for each in 10 * web.all_frontends()} == {("a1", 0)}
    assert rules.differences(cluster.proxy) == ""
    explained = json.loads(rules.kproxy(cluster.proxy, "explain", web.name, "-o", "json").stdout)
    assert explained["frontends"][0]["routes"][0]["leftOut"][0]["reason"].startswith("ejected")
    assert "on node node-b" in wait.until(web.warnings, "an Event")[0]
    assert "left out" not in rules.kproxy(cluster.proxy, "explain", other.name).stdout

    for restore in restores:
        restore()
    wait.eventually(lambda: ejected(cluster), 0)
    cluster.expect("a2", web.all_frontends(), {"a1", "b1", "b2"})


def test_an_ejection_ends_with_the_daemon(cluster):
    web, proxy = cluster.service("a1", "b1"), cluster.proxy

    def eject():
        cluster.expect("pod", web.cluster_ip, {"a1", "b1"})
        restore = close_port(cluster, "b1")
        fail_until(cluster, [web.cluster_ip], lambda: ejected(cluster))
        return restore

    restore = eject()
    proxy.process.stop()
    cluster.expect("a2", web.cluster_ip, {"a1", REFUSED})
    restore()
    with sabotaged(proxy, saboteur.short_health_lease, flags=EJECT):
        proxy.wait_ready()
        eject()
    wait.eventually(lambda: cluster.outcomes("a2", web.cluster_ip), {"a1", REFUSED})


@in_one_setup
def test_a_client_that_a_policy_denies_gets_no_endpoint_ejected(cluster):
    web = cluster.service("a1", "b1")
    admit_only(cluster, "b1", "a2")
    cluster.expect("a2", web.cluster_ip, {"a1", "b1"})
    text = f"{cluster.address('b1')}:8080 on node node-b does not answer"
    fail_until(cluster, [web.cluster_ip], lambda: text in cluster.proxy.process.output())
    cluster.sync()
    assert cluster.proxy.metric("kproxy_endpoint_ejections_total") == 0
    cluster.expect("a2", web.cluster_ip, {"a1", "b1"})


@in_one_setup
def test_with_nothing_else_to_use_none_is_ejected_and_local_stays_local(cluster):
    local = cluster.service("a1", "b1", type="NodePort", externalTrafficPolicy="Local")
    cluster.expect("pod", local.cluster_ip, {"a1", "b1"})
    close_port(cluster, "a1")
    fail_until(cluster, [local.cluster_ip], lambda: ejected(cluster))
    assert patient_outcomes(cluster, ("outside", local.node_port)) == {REFUSED}


@in_one_setup
def test_observing_reports_and_changes_nothing(cluster):
    web, proxy = cluster.service("a1", "b1", "b2"), cluster.proxy
    proxy.restart(*FLAGS, "--endpoint-health=observe")
    cut_off(cluster, "b1")
    close_port(cluster, "b2")
    text = f"{cluster.address('b1')}:8080 on node node-b does not answer"
    fail_until(cluster, [web.cluster_ip], lambda: text in proxy.process.output())
    logged(proxy.process, f"{cluster.address('b2')}:8080 on node node-b refuses connections")
    cluster.sync()
    cluster.expect("pod", web.cluster_ip, {"a1", DROPPED, REFUSED})
    assert "it is still in use" in rules.kproxy(proxy, "services").stderr
    assert proxy.metric("kproxy_unanswered_connections_total") > 0
    assert retries(cluster) == 0
