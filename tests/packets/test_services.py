"""Which addresses and ports a Service answers on."""

import pytest

from hack.testbed import wait
from hack.testbed.network import IPV4, IPV6, SERVICE_CIDRS, Family, nth
from hack.testbed.objects import port
from hack.testbed.probe import DROPPED, REFUSED, UNROUTED, Target
from hack.testbed.proxy import SETUPS
from hack.testbed.services import external_address
from tests.packets.marks import decided_in_the_plan

CLIENTS = ["pod", "node-a", "outside"]


@pytest.mark.parametrize("protocol", ["TCP", "UDP", "SCTP"])
@pytest.mark.setups(*SETUPS)
def test_every_client_is_served_at_every_frontend(cluster, family, protocol):
    web = cluster.load_balancer("b1", protocol=protocol)
    cluster.expect(CLIENTS, web.frontends, {"b1"})


def test_a_dual_stack_service_answers_in_both_families(cluster):
    web = cluster.load_balancer("a1", families=[IPV6, IPV4])
    assert len(web.all_frontends()) == 8
    cluster.expect("outside", web.all_frontends(), {"a1"})


def test_a_single_stack_service_has_no_node_port_in_the_other_family(cluster, family):
    web = cluster.service("a1", type="NodePort")
    [other] = set(Family) - {family}
    cluster.expect("outside", web.frontend("node_port", other), {REFUSED})


@decided_in_the_plan
def test_ports_are_joined_to_slices_by_name_and_protocol(cluster, family):
    ports = [
        port(80, name="web", targetPort="http"),
        port(81, name="admin"),
        port(80, "UDP", "dns"),
    ]
    web = cluster.service(ports=ports)
    web.set_endpoints(
        "a1", ports=[port(8080, name="admin"), port(8081, name="web"), port(8080, name="dns")]
    )
    answers = [cluster.probe("pod", web.frontend("cluster_ip", port=n)) for n in range(3)]
    assert [answers[0].server.port, answers[1].server.port] == [8081, 8080]
    assert answers[2].outcome == REFUSED


def test_one_port_number_serves_each_protocol_apart(cluster, family):
    dns = cluster.service(ports=[port(53, "TCP", "tcp"), port(53, "UDP", "udp")])
    dns.set_endpoints("a1", slice="tcp", ports=[port(8080, "TCP", "tcp")])
    dns.set_endpoints("a2", slice="udp", ports=[port(8080, "UDP", "udp")])
    cluster.expect("pod", dns.frontend("cluster_ip", port=0), {"a1"})
    cluster.expect("pod", dns.frontend("cluster_ip", port=1), {"a2"})


def test_a_changed_port_replaces_the_old_one(cluster, family):
    web = cluster.load_balancer("a1")
    old = web.external_ip
    web.update(ports=[port(90)])
    cluster.expect("outside", web.frontends, {"a1"})
    cluster.expect("outside", old, {UNROUTED})


@pytest.mark.setups(*SETUPS)
def test_a_deleted_service_leaves_nothing_behind(cluster, family):
    web = cluster.load_balancer("a1")
    web.delete()
    cluster.expect(CLIENTS, [web.external_ip, web.load_balancer_ip], {UNROUTED})
    cluster.expect(CLIENTS, web.node_port, {REFUSED})
    assert cluster.outcomes("pod", web.cluster_ip) <= {DROPPED, UNROUTED}


@decided_in_the_plan
def test_a_service_that_is_labelled_as_not_ours_gets_no_rules(cluster):
    web = cluster.load_balancer("a1")
    web.patch({"metadata": {"labels": {"service.kubernetes.io/service-proxy-name": ""}}})
    cluster.expect("outside", web.external_ip, {UNROUTED})
    web.patch({"metadata": {"labels": None}})
    cluster.expect("outside", web.external_ip, {"a1"})


@decided_in_the_plan
@pytest.mark.differs("before 1.36, kube-proxy takes this label on a Service to mean headless")
def test_the_headless_label_means_nothing_on_a_service(cluster):
    web = cluster.load_balancer("a1")
    web.patch({"metadata": {"labels": {"service.kubernetes.io/headless": ""}}})
    cluster.expect("outside", web.external_ip, {"a1"})


@decided_in_the_plan
def test_a_headless_service_gets_no_rules(cluster, family):
    web = cluster.service("a1", clusterIP="None", externalIPs=[external_address(family)])
    cluster.expect("outside", web.external_ip, {UNROUTED})


@decided_in_the_plan
def test_a_service_that_becomes_an_external_name_loses_its_rules(cluster):
    web = cluster.service("a1", externalIPs=[external_address(IPV4)])
    target = web.external_ip
    web.update(type="ExternalName", externalName="example.com")
    cluster.expect("outside", target, {UNROUTED})


def test_an_external_ip_on_the_node_captures_only_its_port_and_protocol(cluster, family):
    node = cluster.address("node-a")
    web = cluster.service("a1", ports=[port(8080)], externalIPs=[node])
    cluster.expect(CLIENTS, web.external_ip, {"a1"})
    cluster.expect(CLIENTS, [Target(node, 8080, "UDP"), Target(node, 8081)], {"node-a"})


def test_an_external_ip_on_the_node_comes_before_a_node_port(cluster, family):
    web = cluster.service("a1", type="NodePort")
    cluster.service("a2", ports=[port(web.node_port.port)], externalIPs=[web.node_port.address])
    cluster.expect(CLIENTS, web.node_port, {"a2"})


@pytest.mark.differs("it leaves the packet to routing", mode="iptables")
@pytest.mark.setups(*SETUPS)
def test_a_wrong_port_on_a_live_cluster_ip_is_refused(cluster, family, request):
    if cluster.setup.mode == "iptables":
        request.getfixturevalue("service_cidrs")
    web = cluster.service("a1")
    wrong = [web.cluster_ip._replace(port=81), web.cluster_ip._replace(protocol="UDP")]
    cluster.expect(CLIENTS, wrong, {REFUSED})


@pytest.fixture
def service_cidrs(control_plane):
    if not control_plane.has_service_cidrs:
        pytest.skip("this API server is too old to have ServiceCIDRs")


@pytest.mark.setups("nftables")
def test_an_unallocated_address_in_a_service_cidr_is_dropped(cluster, family, service_cidrs):
    # The API server hands out the lowest addresses only when asked for them.
    unallocated = Target(nth(SERVICE_CIDRS, 9)[family], 80)
    wait.eventually(lambda: cluster.probe("pod", unallocated).outcome, DROPPED)
    cluster.expect(CLIENTS, unallocated, {DROPPED})


@pytest.mark.setups("unset")
def test_an_unset_mode_leaves_an_unallocated_address_to_routing(cluster, family):
    cluster.expect(CLIENTS, Target(nth(SERVICE_CIDRS, 9)[family], 80), {UNROUTED})


@pytest.mark.setups("nftables")
@pytest.mark.differs("it notices only at its next full sync")
def test_service_cidrs_are_followed_as_they_come_and_go(cluster, family, service_cidrs):
    cidrs = {IPV4: "10.97.0.0/24", IPV6: "fd00:10:97::/120"}
    target = Target(nth(cidrs, 9)[family], 80)
    extra = {
        "apiVersion": "networking.k8s.io/v1",
        "kind": "ServiceCIDR",
        "metadata": {"name": "extra"},
        "spec": {"cidrs": [cidrs[family]]},
    }
    cluster.api.create(extra)
    try:
        wait.eventually(lambda: cluster.probe("pod", target).outcome, DROPPED)
    finally:
        cluster.api.delete(extra)
    wait.eventually(lambda: cluster.probe("pod", target).outcome, UNROUTED)
