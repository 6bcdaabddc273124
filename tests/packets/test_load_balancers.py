"""Ingress addresses and source ranges."""

import pytest

from hack.testbed.network import EXTERNAL_CIDRS, IPV4, IPV6, LAN, Family
from hack.testbed.probe import DROPPED, UNROUTED, Target
from hack.testbed.services import external_address
from tests.packets.marks import decided_in_the_plan


def only(address):
    return f"{address}/{32 if Family.of(address) is IPV4 else 128}"


def other(family):
    return IPV6 if family is IPV4 else IPV4


@decided_in_the_plan
def test_only_ingress_addresses_in_vip_mode_get_rules(cluster, family):
    plain, vip, proxied = (Target(external_address(family), 80) for _ in range(3))
    web = cluster.load_balancer("a1")
    replaced = web.load_balancer_ip
    web.set_ingress(
        {"hostname": "lb.example.com"},
        {"ip": plain.address},
        {"ip": vip.address, "ipMode": "VIP"},
        {"ip": proxied.address, "ipMode": "Proxy"},
    )
    cluster.expect(["pod", "outside"], [plain, vip], {"a1"})
    cluster.expect(["pod", "outside"], [proxied, replaced], {UNROUTED})


@decided_in_the_plan
def test_an_address_of_the_other_family_is_skipped(cluster, family):
    strays = [Target(external_address(other(family)), 80) for _ in range(2)]
    web = cluster.load_balancer("a1", externalIPs=[strays[0].address, external_address(family)])
    web.set_ingress({"ip": strays[1].address}, {"ip": external_address(family)})
    cluster.expect("outside", web.frontends, {"a1"})
    cluster.expect("outside", strays, {UNROUTED})


@decided_in_the_plan
@pytest.mark.parametrize(
    ("written", "meant"),
    [("198.19.255.010", "198.19.255.10"), ("2001:db8::0.0.255.1", "2001:db8::ff01")],
)
def test_an_oddly_written_ingress_address_is_understood(cluster, written, meant):
    web = cluster.load_balancer("a1", families=[Family.of(meant)])
    web.set_ingress({"ip": written})
    cluster.expect("outside", Target(meant, 80), {"a1"})


def test_source_ranges_guard_the_ingress_address_alone(cluster, family):
    web = cluster.load_balancer("a1", loadBalancerSourceRanges=[only(cluster.address("outside"))])
    shut_out = ["stranger", "pod", "node-a"]
    cluster.expect("outside", web.load_balancer_ip, {"a1"})
    cluster.expect(shut_out, web.load_balancer_ip, {DROPPED})
    cluster.expect(shut_out, [web.cluster_ip, web.node_port, web.external_ip], {"a1"})


def test_source_ranges_follow_changes(cluster, family):
    web = cluster.load_balancer("a1", loadBalancerSourceRanges=[only(cluster.address("outside"))])
    web.update(loadBalancerSourceRanges=[only(cluster.address("stranger"))])
    cluster.expect("stranger", web.load_balancer_ip, {"a1"})
    cluster.expect("outside", web.load_balancer_ip, {DROPPED})
    web.update(loadBalancerSourceRanges=None)
    cluster.expect("outside", web.load_balancer_ip, {"a1"})


def test_ranges_may_overlap_and_have_spaces_and_host_bits(cluster, family):
    stranger = cluster.address("stranger")
    ranges = [f" {stranger}/{30 if family is IPV4 else 126} ", only(stranger)]
    web = cluster.load_balancer("a1", loadBalancerSourceRanges=ranges)
    cluster.expect(["outside", "stranger"], web.load_balancer_ip, {"a1"})
    cluster.expect("pod", web.load_balancer_ip, {DROPPED})


def test_each_family_obeys_its_own_ranges_and_is_open_without_any(cluster, family):
    foreign = LAN[other(family)]
    web = cluster.load_balancer("a1", loadBalancerSourceRanges=[foreign])
    cluster.expect(["stranger", "pod"], web.load_balancer_ip, {"a1"})
    web.update(loadBalancerSourceRanges=[foreign, only(cluster.address("outside"))])
    cluster.expect("outside", web.load_balancer_ip, {"a1"})
    cluster.expect("stranger", web.load_balancer_ip, {DROPPED})


def test_a_range_of_everything_admits_all(cluster, family):
    everything = "0.0.0.0/0" if family is IPV4 else "::/0"
    web = cluster.load_balancer("a1", loadBalancerSourceRanges=[everything])
    cluster.expect(["pod", "node-a", "outside"], web.load_balancer_ip, {"a1"})


@decided_in_the_plan
def test_the_source_range_annotation_is_not_read(cluster):
    web = cluster.load_balancer("a1")
    annotation = {"service.beta.kubernetes.io/load-balancer-source-ranges": EXTERNAL_CIDRS[IPV4]}
    web.patch({"metadata": {"annotations": annotation}})
    cluster.expect("outside", web.load_balancer_ip, {"a1"})


def test_a_range_that_holds_the_node_also_admits_the_ingress_addresses(cluster, family):
    """A node that holds an ingress address uses it as the source when it connects to it."""
    addresses = [external_address(family) for _ in range(2)]
    web = cluster.load_balancer("a1", loadBalancerSourceRanges=[only(cluster.address("node-a"))])
    web.set_ingress(*({"ip": address} for address in addresses))
    targets = [Target(address, 80) for address in addresses]
    cluster.expect("node-a", targets, {"a1"})

    node = cluster.network.node_a
    for address in addresses:
        node.ip(f"address add {only(address)} dev lo")
        cluster.defer(node.ip, f"address del {only(address)} dev lo")
    for target in targets:
        cluster.expect("node-a", target, {"a1"}, source=target.address)


@pytest.mark.differs("it rejects, which tells a stranger that the Service exists", mode="iptables")
def test_a_source_out_of_range_is_dropped_even_without_endpoints(cluster, family):
    web = cluster.load_balancer(loadBalancerSourceRanges=[only(cluster.address("outside"))])
    cluster.expect("stranger", web.load_balancer_ip, {DROPPED})
