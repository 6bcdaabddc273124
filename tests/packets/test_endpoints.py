"""Which endpoints get new connections."""

from collections import Counter

import pytest

from hack.testbed import objects, wait
from hack.testbed.objects import ZONE_LABEL, port
from hack.testbed.probe import REFUSED
from hack.testbed.proxy import SETUPS
from hack.testbed.services import Endpoint, draining, unready
from tests.packets.marks import decided_in_the_plan

pytestmark = pytest.mark.usefixtures("family")

CLIENTS = ["pod", "node-a", "outside"]
HERE = {"for_zones": ["zone-a"]}
THERE = {"for_zones": ["zone-b"]}


def test_connections_are_spread_evenly(cluster):
    pods = ["a1", "a2", "a3", "b1", "b2"]
    web = cluster.service(*pods)
    counts = Counter(answer.outcome for answer in cluster.answers("pod", web.cluster_ip, 1500))
    assert sorted(counts) == pods
    # 300 each, give or take six standard deviations.
    assert all(207 < count < 393 for count in counts.values()), counts


def test_scaling_up_and_down_is_followed(cluster):
    web = cluster.service()
    for pods in (["a1"], ["a1", "b1"], ["b1"], ["a1", "a2", "b2"], [], ["a1"]):
        web.set_endpoints(*pods)
        cluster.expect("pod", web.cluster_ip, set(pods) or {REFUSED})


def test_an_endpoint_that_is_removed_and_put_back_at_once_still_serves(cluster):
    web = cluster.service("a1", "b1")
    with cluster.batch():
        for _ in range(5):
            web.set_endpoints("b1")
            web.set_endpoints("a1", "b1")
    cluster.expect("pod", web.cluster_ip, {"a1", "b1"})


@decided_in_the_plan
def test_slices_of_one_service_are_merged(cluster):
    web = cluster.service("a1", "a2")
    web.set_endpoints("a2", "b1", slice="second")
    cluster.expect("pod", web.cluster_ip, {"a1", "a2", "b1"})
    web.delete_slice("main")
    cluster.expect("pod", web.cluster_ip, {"a2", "b1"})


def test_one_address_in_two_slices_serves_both_ports(cluster):
    web = cluster.service("a1")
    web.set_endpoints("a1", slice="second", ports=[port(8081)])
    assert {answer.server.port for answer in cluster.answers("pod", web.cluster_ip)} == {8080, 8081}


@decided_in_the_plan
@pytest.mark.differs("it keeps either one, so the old pod can hide the new")
def test_a_ready_pod_wins_over_a_terminating_one_with_the_same_address(cluster):
    old = Endpoint("a1", ready=False, serving=False, terminating=True)
    with cluster.batch():
        webs = [cluster.service() for _ in range(12)]
        for web, (first, second) in zip(webs, [(old, "a1"), ("a1", old)] * 6, strict=True):
            web.set_endpoints(first)
            web.set_endpoints(second, slice="second")
    cluster.expect("pod", [web.cluster_ip for web in webs], {"a1"})


@decided_in_the_plan
def test_a_slice_may_come_before_its_service(cluster, family):
    endpoints = [objects.endpoint(cluster.address("a1"))]
    early = objects.endpoint_slice("early", "late", family, [port(8080)], endpoints)
    cluster.defer(cluster.api.delete, cluster.api.create(early))
    cluster.sync()
    cluster.expect("pod", cluster.service(name="late").cluster_ip, {"a1"})


@decided_in_the_plan
def test_ready_endpoints_come_first_then_draining_ones(cluster):
    gone = Endpoint("a3", ready=False, serving=False, terminating=True)
    others = [unready("a2"), gone, draining("b1")]
    web = cluster.service(Endpoint("a1", ready=None), *others)
    cluster.expect("pod", web.cluster_ip, {"a1"})
    web.set_endpoints(*others)
    cluster.expect("pod", web.cluster_ip, {"b1"})
    web.set_endpoints(unready("a2"), gone)
    cluster.expect("pod", web.cluster_ip, {REFUSED})


@pytest.mark.setups(*SETUPS)
def test_a_pod_that_reaches_itself_is_masqueraded(cluster):
    web = cluster.load_balancer("a1", "a2", externalTrafficPolicy="Local")
    for target in web.frontends:
        seen = {(answer.outcome, answer.masqueraded) for answer in cluster.answers("a1", target)}
        assert seen == {("a1", True), ("a2", False)}


def test_host_network_endpoints_serve_every_client(cluster):
    web = cluster.load_balancer("node-a", "node-b")
    cluster.expect(CLIENTS, [web.cluster_ip, web.load_balancer_ip], {"node-a", "node-b"})
    web.update(externalTrafficPolicy="Local")
    cluster.expect("outside", web.external_frontends, {"node-a"}, masqueraded=False)


def test_an_endpoint_outside_the_cluster_serves_every_client(cluster):
    web = cluster.load_balancer("stranger")
    cluster.expect(CLIENTS, web.frontends, {"stranger"})


@decided_in_the_plan
@pytest.mark.parametrize(
    ("endpoints", "reached"),
    [
        pytest.param([Endpoint("a1", **THERE), Endpoint("b1", **HERE)], {"b1"}, id="zone"),
        pytest.param([Endpoint("a1", **HERE), "b1"], {"a1", "b1"}, id="one is missing"),
        pytest.param(
            [Endpoint("a1", **THERE), Endpoint("b1", **THERE)], {"a1", "b1"}, id="none for here"
        ),
        pytest.param([unready("a1", **HERE), Endpoint("b1", **THERE)], {"b1"}, id="ours unready"),
        pytest.param(
            [Endpoint("a1", **HERE), unready("a2"), Endpoint("b1", **THERE)],
            {"a1"},
            id="missing only on an unready one",
        ),
        pytest.param(
            [draining("a1", **HERE), draining("b1", **THERE)], {"a1", "b1"}, id="all draining"
        ),
    ],
)
def test_zone_hints_narrow_the_ready_endpoints(cluster, endpoints, reached):
    cluster.expect("pod", cluster.service(*endpoints).cluster_ip, reached)


@decided_in_the_plan
def test_node_hints_come_before_zone_hints(cluster):
    if cluster.control_plane.minor_version < 34:
        pytest.skip("this API server is too old to keep node hints")
    others = [
        Endpoint("a2", for_nodes=["node-b"], **HERE),
        Endpoint("b1", for_nodes=["x"], **THERE),
    ]
    web = cluster.service(Endpoint("a1", for_nodes=["node-a"], **HERE), *others)
    cluster.expect("pod", web.cluster_ip, {"a1"})
    web.set_endpoints(*others)
    cluster.expect("pod", web.cluster_ip, {"a2"})


@decided_in_the_plan
def test_a_local_policy_ignores_hints(cluster):
    endpoints = [Endpoint("a1", **HERE), Endpoint("a2", **THERE)]
    web = cluster.service(*endpoints, internalTrafficPolicy="Local")
    cluster.expect("pod", web.cluster_ip, {"a1", "a2"})


@decided_in_the_plan
def test_hints_follow_the_zone_of_the_node(cluster):
    web = cluster.service(Endpoint("a1", **HERE), Endpoint("b1", **THERE))
    for zone, reached in [("zone-b", {"b1"}), (None, {"a1", "b1"}), ("zone-a", {"a1"})]:
        cluster.patch_node({"metadata": {"labels": {ZONE_LABEL: zone}}})
        wait.eventually(lambda: cluster.outcomes("pod", web.cluster_ip), reached)
