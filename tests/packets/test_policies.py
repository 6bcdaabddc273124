"""Where each kind of client is sent under each traffic policy, and whose address is seen."""

import pytest

from hack.testbed.probe import DROPPED, REFUSED
from hack.testbed.proxy import SETUPS
from hack.testbed.services import draining, unready
from tests.packets.marks import decided_in_the_plan

pytestmark = pytest.mark.usefixtures("family")

CLIENTS = ["pod", "node-a", "outside"]
EVERYWHERE = {"a1", "b1"}
LOCAL = {"a1"}
BOTH_LOCAL = {"internalTrafficPolicy": "Local", "externalTrafficPolicy": "Local"}


def source_of(cluster, client):
    """The node's usual address is the one that it masquerades to, so it uses another."""
    return cluster.network.node_a.secondary_addresses[cluster.family] if client == "node-a" else ""


@pytest.mark.parametrize(
    ("policy", "client", "reached", "masqueraded"),
    [
        ("Cluster", "pod", EVERYWHERE, False),
        ("Cluster", "node-a", EVERYWHERE, True),
        ("Cluster", "outside", EVERYWHERE, True),
        ("Local", "pod", LOCAL, False),
        ("Local", "node-a", LOCAL, True),
        ("Local", "outside", LOCAL, True),
    ],
)
def test_the_cluster_ip_follows_the_internal_policy(cluster, policy, client, reached, masqueraded):
    web = cluster.service("a1", "b1", internalTrafficPolicy=policy)
    source = source_of(cluster, client)
    cluster.expect(client, web.cluster_ip, reached, masqueraded=masqueraded, source=source)


@pytest.mark.parametrize(
    ("policy", "client", "reached", "masqueraded"),
    [
        ("Cluster", "pod", EVERYWHERE, True),
        ("Cluster", "node-a", EVERYWHERE, True),
        ("Cluster", "outside", EVERYWHERE, True),
        ("Local", "pod", EVERYWHERE, False),
        ("Local", "node-a", EVERYWHERE, True),
        ("Local", "outside", LOCAL, False),
    ],
)
def test_other_frontends_follow_the_external_policy(cluster, policy, client, reached, masqueraded):
    web = cluster.load_balancer("a1", "b1", externalTrafficPolicy=policy)
    source = source_of(cluster, client)
    cluster.expect(client, web.external_frontends, reached, masqueraded=masqueraded, source=source)


def test_internal_local_drops_when_all_endpoints_are_elsewhere(cluster):
    web = cluster.load_balancer("b1", internalTrafficPolicy="Local")
    cluster.expect(CLIENTS, web.cluster_ip, {DROPPED})
    cluster.expect(CLIENTS, web.external_frontends, {"b1"})


@pytest.mark.setups(*SETUPS)
def test_external_local_drops_only_outsiders_when_all_endpoints_are_elsewhere(cluster):
    web = cluster.load_balancer("b1", externalTrafficPolicy="Local")
    cluster.expect("outside", web.external_frontends, {DROPPED})
    cluster.expect(["pod", "node-a"], web.external_frontends, {"b1"})
    cluster.expect(CLIENTS, web.cluster_ip, {"b1"})


@decided_in_the_plan
def test_each_node_decides_what_is_local(cluster):
    cluster.use_node_b()
    web = cluster.service("a1", "b1", type="NodePort", externalTrafficPolicy="Local")
    on_node_b = web.node_port._replace(address=cluster.address("node-b"))
    cluster.expect("outside", web.node_port, {"a1"}, masqueraded=False)
    cluster.expect("outside", on_node_b, {"b1"}, masqueraded=False)


@decided_in_the_plan
def test_the_external_policy_covers_external_ips_of_a_cluster_ip_service(cluster):
    web = cluster.load_balancer("a1", "b1", externalTrafficPolicy="Local")
    web.update(type="ClusterIP")
    web.update(externalTrafficPolicy="Local")
    cluster.expect("outside", web.external_ip, LOCAL, masqueraded=False)


@pytest.mark.parametrize("protocol", ["TCP", "UDP"])
@pytest.mark.parametrize("policies", [{}, BOTH_LOCAL], ids=["Cluster", "Local"])
def test_no_endpoints_anywhere_is_refused(cluster, protocol, policies):
    web = cluster.load_balancer(unready("a1"), protocol=protocol, **policies)
    cluster.expect(["pod", "outside"], web.frontends, {REFUSED})
    cluster.expect("node-a", [web.cluster_ip, web.node_port], {REFUSED})


@pytest.mark.differs("it lets the node's own traffic escape to routing", mode="iptables")
def test_no_endpoints_is_refused_to_the_node_at_external_addresses_too(cluster):
    web = cluster.load_balancer()
    cluster.expect("node-a", [web.external_ip, web.load_balancer_ip], {REFUSED})


def test_local_falls_back_to_a_draining_pod_although_remote_ones_are_ready(cluster):
    web = cluster.load_balancer(draining("a1"), "b1", **BOTH_LOCAL)
    cluster.expect("outside", web.frontends, {"a1"})
    cluster.expect(["pod", "node-a"], web.external_frontends, {"b1"})


def test_a_change_of_policy_takes_effect(cluster):
    web = cluster.load_balancer("a1", "b1")
    web.update(**BOTH_LOCAL)
    cluster.expect("outside", web.frontends, LOCAL)
    web.update(internalTrafficPolicy="Cluster", externalTrafficPolicy="Cluster")
    cluster.expect("outside", web.frontends, EVERYWHERE, masqueraded=True)
