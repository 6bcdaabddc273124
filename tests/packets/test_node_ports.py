"""Which of the node's addresses answer on node ports."""

import socket

import pytest

from hack.testbed import wait
from hack.testbed.network import IPV4, IPV6, LAN, nth
from hack.testbed.probe import DROPPED, REFUSED, Target
from hack.testbed.proxy import SETUPS

pytestmark = pytest.mark.setups(*SETUPS)

LOCALHOST = {IPV4: "127.0.0.1", IPV6: "::1"}
# They hold node-a's secondary addresses, and those that a scenario adds later.
RANGES = "172.18.0.21/32,172.18.0.128/25,fd00:172:18::15/128,fd00:172:18::80/121"


@pytest.fixture
def web(cluster):
    return cluster.service("a1", type="NodePort")


def at(address, service):
    return service.node_port._replace(address=address)


def secondary(cluster, service):
    return at(cluster.network.node_a.secondary_addresses[cluster.family], service)


def test_by_default_other_addresses_answer_except_in_nftables_mode(cluster, family, web):
    cluster.expect("outside", web.node_port, {"a1"})
    outcome = REFUSED if cluster.proxy.configured_mode == "nftables" else "a1"
    cluster.expect("outside", secondary(cluster, web), {outcome})


def test_by_default_localhost_answers_on_ipv4_except_in_nftables_mode(cluster, family, web):
    outcome = "a1" if family is IPV4 and cluster.proxy.configured_mode != "nftables" else REFUSED
    cluster.expect("node-a", at(LOCALHOST[family], web), {outcome})


def test_traffic_to_the_same_port_on_another_host_is_not_captured(cluster, family, web):
    cluster.expect(["pod", "node-a"], at(cluster.address("stranger"), web), {REFUSED})


def test_a_node_port_without_endpoints_is_refused_although_the_host_listens(cluster, family):
    empty = cluster.service(type="NodePort")
    with cluster.network.node_a.entered():
        # This reuses the address, which an earlier Service's health checks can leave in TIME_WAIT.
        listener = socket.create_server(empty.node_port[:2], family=family.socket_family)
    with listener:
        cluster.expect(["pod", "node-a", "outside"], empty.node_port, {REFUSED})


@pytest.mark.flags("--nodeport-addresses=primary")
class TestPrimary:
    def test_only_the_node_ip_answers(self, cluster, family, web):
        cluster.expect("outside", web.node_port, {"a1"})
        cluster.expect("node-a", [secondary(cluster, web), at(LOCALHOST[family], web)], {REFUSED})

    @pytest.mark.differs("it keeps the addresses that it started with")
    def test_a_new_node_ip_is_followed(self, cluster, family, web):
        node = cluster.network.node_a
        targets = [web.node_port, secondary(cluster, web)]
        for addresses, outcomes in [
            (node.secondary_addresses, [REFUSED, "a1"]),
            (node.addresses, ["a1", REFUSED]),
        ]:
            listed = [{"type": "InternalIP", "address": each} for each in addresses.values()]
            cluster.patch_node({"status": {"addresses": listed}}, "status")
            wait.eventually(lambda: [cluster.probe("pod", t).outcome for t in targets], outcomes)


@pytest.mark.flags(f"--nodeport-addresses={RANGES}")
class TestRanges:
    def test_only_addresses_in_the_ranges_answer(self, cluster, family, web):
        cluster.expect("outside", secondary(cluster, web), {"a1"})
        cluster.expect("node-a", [web.node_port, at(LOCALHOST[family], web)], {REFUSED})

    @pytest.mark.differs("it reads the addresses again only when something else makes it sync")
    def test_an_address_added_later_answers(self, cluster, family, web):
        node, address = cluster.network.node_a, nth(LAN, 200)[family]
        prefix = f"{address}/{32 if family is IPV4 else 128}"
        node.ip(f"address add {prefix} dev lo")
        cluster.defer(node.ip, f"address del {prefix} dev lo")
        wait.eventually(lambda: cluster.probe("pod", at(address, web)).outcome, "a1")


@pytest.mark.flags("--nodeport-addresses=172.18.0.21/32")
def test_a_family_without_a_range_answers_on_all_addresses(cluster, family, web):
    cluster.expect("outside", secondary(cluster, web), {"a1"})
    cluster.expect("outside", web.node_port, {REFUSED if family is IPV4 else "a1"})


@pytest.mark.flags("--nodeport-addresses=0.0.0.0/0", "--iptables-localhost-nodeports=false")
def test_localhost_can_be_left_out_of_all_addresses(cluster, web):
    cluster.expect("outside", [web.node_port, secondary(cluster, web)], {"a1"})
    cluster.expect("node-a", at(LOCALHOST[IPV4], web), {REFUSED})


@pytest.mark.flags("--nodeport-addresses=0.0.0.0/0", "--iptables-localhost-nodeports=true")
@pytest.mark.differs("it cannot serve node ports on localhost", mode="nftables")
def test_localhost_can_be_asked_for(cluster, web):
    cluster.expect("node-a", at(LOCALHOST[IPV4], web), {"a1"}, masqueraded=True)


@pytest.mark.setups("unset", "iptables-nft", "iptables-legacy")
def test_localhost_node_ports_leave_the_rest_of_loopback_private(fresh_cluster):
    cluster = fresh_cluster
    web = cluster.service("a1", type="NodePort")
    cluster.expect("node-a", at(LOCALHOST[IPV4], web), {"a1"})

    # Localhost node ports need route_localnet, which alone would let neighbours reach loopback.
    private = Target("127.0.0.5", 8080)
    neighbour = cluster.network["outside"]
    neighbour.sysctl({"ipv4/conf/all/route_localnet": 1})
    neighbour.ip(f"route add {private.address} via {cluster.address('node-a')} table local")
    cluster.expect("node-a", private, {"node-a"})
    cluster.expect("outside", private, {DROPPED})
