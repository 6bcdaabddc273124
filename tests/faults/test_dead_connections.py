"""Connections to an endpoint that has gone are reset, and those to a draining pod never are."""

import errno
import itertools
import socket

import pytest

from hack.testbed import rules, wait
from hack.testbed.probe import ask_all
from hack.testbed.services import draining, unready
from kproxy.backends import labels
from kproxy.core.net import Family
from kproxy.netfilter import conntrack
from tests.faults.health import BOTH, CLIENTS, admit_only, annotate, cut_off
from tests.faults.support import FLAGS, in_one_setup


def opened(cluster, service, host, clients=CLIENTS):
    routes = itertools.product(clients, service.all_frontends())
    flows = [cluster.flow(*route) for route in routes for _ in range(2)]
    assert {answer.outcome for answer in ask_all(flows, wait.DEADLINE)} == {host}
    return flows


def wait_for_resets(flows):
    """Without sending anything, as a client that only waits."""
    left = set(flows)

    def still_open():
        errors = {flow: flow.socket.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR) for flow in left}
        left.difference_update(flow for flow, error in errors.items() if error == errno.ECONNRESET)
        return sorted((flow.source, flow.target) for flow in left)

    wait.eventually(still_open, [])


def resets(cluster):
    return cluster.proxy.metric("kproxy_dead_connections_reset_total")


def test_only_those_that_both_the_api_and_the_endpoint_have_given_up_are_reset(cluster):
    with cluster.batch():
        removed = cluster.load_balancer("b1", families=BOTH)
        not_ready, deleted, ready, terminating = (cluster.service("b1") for _ in range(4))
        exempt = annotate(cluster.service("b1"), "endpoint-health", "off")
        guarded, quiet = cluster.service("b2"), cluster.load_balancer("a1", families=BOTH)
    dead = [flow for each in (removed, not_ready, deleted) for flow in opened(cluster, each, "b1")]
    cut = [flow for each in (ready, terminating, exempt) for flow in opened(cluster, each, "b1")]
    alive = opened(cluster, guarded, "b2", ["pod"]) + opened(cluster, quiet, "a1")
    before = resets(cluster)

    admit_only(cluster, "b2", "pod")
    restore = cut_off(cluster, "b1")
    for flow in dead[::2]:
        flow.socket.send(b"?")
    with cluster.batch():
        for service in (removed, exempt, guarded, quiet):
            service.set_endpoints("a2")
        not_ready.set_endpoints("a2", unready("b1"))
        terminating.set_endpoints("a2", draining("b1"))
        deleted.delete()
    wait_for_resets(dead)
    assert resets(cluster) == before + len(dead)
    assert "reset 6 connections to" in rules.kproxy(cluster.proxy, "explain", not_ready.name).stdout

    restore()
    assert {answer.outcome for answer in ask_all(cut, wait.DEADLINE)} == {"b1"}
    assert {answer.outcome for answer in ask_all(alive, wait.DEADLINE)} == {"a1", "b2"}


@pytest.mark.long
@in_one_setup
def test_a_pod_that_vanishes_after_it_has_drained_or_while_kproxy_is_down_is_noticed(cluster):
    with cluster.batch():
        first, second = cluster.service("b1"), cluster.service("b2")
    flows = opened(cluster, first, "b1"), opened(cluster, second, "b2")
    first.set_endpoints("a1", unready("b1"))

    def under_check():
        with cluster.proxy.node.entered():
            return any(
                conntrack.has_label(f, labels.CHECKED) for f in conntrack.all_flows(Family.IPV4)
            )

    wait.until(under_check, "the first check")
    wait.eventually(under_check, False)
    cut_off(cluster, "b1")
    first.set_endpoints("a1")
    wait_for_resets(flows[0])

    cluster.proxy.process.stop()
    cut_off(cluster, "b2")
    second.set_endpoints("a1")
    cluster.proxy.restart(*FLAGS)
    wait_for_resets(flows[1])


@pytest.mark.long
@in_one_setup
def test_two_connections_from_one_port_to_one_pod_are_both_reset(cluster):
    with cluster.batch():
        services = [cluster.service("b1") for _ in range(2)]
    flows = [cluster.flow("pod", each.cluster_ip, source_port=9999) for each in services]
    assert {answer.outcome for answer in ask_all(flows, wait.DEADLINE)} == {"b1"}
    cut_off(cluster, "b1")
    with cluster.batch():
        for each in services:
            each.set_endpoints("a1")
    wait_for_resets(flows)


@in_one_setup
def test_a_new_pod_at_the_address_resets_them_itself(cluster):
    web, b1 = cluster.service("b1"), cluster.network["b1"]
    flows = opened(cluster, web, "b1")
    before = resets(cluster)
    cluster.defer(b1.drop_packets("tcp dport 8080", "reject with tcp reset"))
    web.set_endpoints("a1")
    wait_for_resets(flows)
    assert resets(cluster) == before
