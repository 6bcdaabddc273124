"""Living with the rest of a real node: its firewall, others' NAT, and packets that are not ours.

Each scenario runs in the set-up's own mode and, in the iptables set-ups, with the mode unset too.
"""

import socket

import pytest

from hack.testbed import neighbours, raw, wait, web
from hack.testbed.cluster import Cluster
from hack.testbed.neighbours import add_chain, add_rule, ip
from hack.testbed.network import IPV4
from hack.testbed.probe import DROPPED, REFUSED, UNROUTED, Target

like_iptables = pytest.mark.only_in_mode("iptables")
CLIENTS = ["pod", "node-a", "outside"]


@pytest.fixture(scope="module")
def node_in_mode(control_plane, implementation, setup, mode_flags, tmp_path_factory):
    folder = tmp_path_factory.mktemp(f"neighbours-{setup}")
    with Cluster(control_plane, implementation, setup, folder, mode_flags) as cluster:
        yield cluster


@pytest.fixture
def cluster(node_in_mode, request):
    has_family = "family" in request.fixturenames
    node_in_mode.family = request.getfixturevalue("family") if has_family else IPV4
    yield node_in_mode
    node_in_mode.reset()


def health_status(cluster, service):
    address = cluster.address("node-a"), service.spec["healthCheckNodePort"]
    return web.get(cluster.network["outside"], *address).status


def on_the_nodes_address(cluster, *endpoints):
    """A load balancer's frontend as k3s's ServiceLB or kube-vip makes it."""
    service = cluster.service(*endpoints, type="LoadBalancer")
    service.set_ingress({"ip": cluster.address("node-a")})
    return service.load_balancer_ip


@like_iptables
@pytest.mark.parametrize("by_policy", [False, True], ids=["reject", "policy"])
def test_service_traffic_and_health_checks_pass_the_hosts_firewall(cluster, family, by_policy):
    service = cluster.load_balancer("b1")
    checked = cluster.load_balancer("a1", externalTrafficPolicy="Local")
    neighbours.add_firewall(cluster, by_policy=by_policy)

    direct = [Target(cluster.address(host), 8080) for host in ("node-a", "a1")]
    cluster.expect("outside", direct, {DROPPED if by_policy else REFUSED})
    cluster.expect("outside", service.frontends, {"b1"})
    cluster.expect("a1", checked.cluster_ip, {"a1"}, masqueraded=True)
    wait.eventually(lambda: health_status(cluster, checked), 200)


@like_iptables
def test_a_health_check_port_is_closed_again_with_its_service(cluster):
    checked = cluster.load_balancer("a1", externalTrafficPolicy="Local")
    port = Target(cluster.address("node-a"), checked.spec["healthCheckNodePort"])
    checked.delete()
    neighbours.add_firewall(cluster, by_policy=True)
    wait.eventually(lambda: cluster.probe("outside", port).outcome, DROPPED)


@pytest.mark.only_in_mode("nftables")
def test_an_explicit_nftables_mode_opens_no_firewall(cluster):
    service = cluster.service("b1", type="NodePort")
    neighbours.add_firewall(cluster)
    cluster.expect("outside", service.node_port, {REFUSED})


@like_iptables
def test_a_network_policy_in_front_of_the_proxy_stays_in_force(cluster):
    service = cluster.service("a1", type="NodePort")
    add_rule(cluster, f"-I FORWARD -d {cluster.address('a1')} -j REJECT")
    cluster.load_balancer("a2", externalTrafficPolicy="Local")  # makes every proxy write to filter
    cluster.expect("outside", service.node_port, {REFUSED})


@pytest.mark.differs("its chains lose to an iptables table that is newer", mode="nftables")
def test_a_service_comes_before_a_host_port(cluster, family):
    target = on_the_nodes_address(cluster, "a1")
    for port in (target.port, target.port + 1):
        neighbours.host_port(cluster, port, "a2")
    wait.eventually(lambda: cluster.probe("outside", target).outcome, "a1")
    cluster.expect(CLIENTS, target, {"a1"})
    cluster.expect(CLIENTS, target._replace(port=target.port + 1), {"a2"})


def test_a_later_nat_chain_never_sees_the_cluster_ip(cluster, family):
    target = cluster.service("a1").cluster_ip
    rule = f"{ip(cluster)} daddr {target.address} counter"
    seen = add_chain(cluster, "type nat hook prerouting priority -90", rule)
    cluster.expect("pod", target, {"a1"})
    assert seen() == 0


@like_iptables
def test_later_iptables_rules_do_not_mark_by_the_cluster_ip(cluster, family):
    """The AWS VPC CNI marks what leaves the VPC's ranges, and routes it by another interface."""
    target = cluster.service("a1").cluster_ip
    add_rule(cluster, f"-t nat -A PREROUTING -d {target.address} -j CONNMARK --set-xmark 0x80/0x80")
    marked = add_chain(cluster, "type filter hook forward priority 0", "ct mark 0x80 counter")
    cluster.expect("pod", target, {"a1"})
    assert marked() == 0


@like_iptables
def test_nat_rules_put_in_front_of_the_proxy_come_first(cluster, family):
    """As Calico's floating IPs and Cilium's tunnel SNAT are."""
    taken, served = (cluster.service("a1", type="NodePort") for _ in range(2))
    dnat = f"-p tcp -j DNAT --to-destination {neighbours.endpoint(cluster, 'a2')}"
    add_rule(cluster, f"-t nat -I PREROUTING -d {taken.cluster_ip.address} {dnat}")
    source = cluster.network.node_a.secondary_addresses[family]
    add_rule(cluster, f"-t nat -I POSTROUTING -d {cluster.address('a1')} -j SNAT --to {source}")
    cluster.expect("pod", taken.cluster_ip, {"a2"})
    assert cluster.probe("outside", served.node_port).client == source


@pytest.mark.differs("its chains lose to an iptables table that is newer", mode="nftables")
def test_no_mark_is_left_for_a_later_masquerade_to_carry_into_a_tunnel(cluster, family):
    service = cluster.service("b1", type="NodePort")
    add_rule(cluster, f"-t nat -A POSTROUTING -d {cluster.address('b1')} -j MASQUERADE")
    marked = add_chain(cluster, "type filter hook postrouting priority 200", "mark != 0 counter")
    cluster.expect(CLIENTS, service.node_port, {"b1"})
    assert marked() == 0


def test_other_programs_mark_bits_are_kept(cluster):
    service = cluster.service("b1", type="NodePort")
    add_rule(cluster, "-t mangle -A PREROUTING -i eth0 -j MARK --set-xmark 0x10080/0x10080")
    rule = "iifname eth0 tcp flags == syn mark != 0x10080 counter"
    changed = add_chain(cluster, "type filter hook postrouting priority 200", rule)
    cluster.expect("outside", service.node_port, {"b1"}, masqueraded=True)
    assert changed() == 0


@pytest.mark.parametrize("mark", ["0x1bd20", "0xffffbfff"])
def test_a_vpn_that_forwards_only_its_own_mark_reaches_a_node_port(cluster, family, mark):
    """As NetBird does. The second mark has every bit but the masquerade bit."""
    service = cluster.service("a1", type="NodePort", externalTrafficPolicy="Local")
    add_rule(cluster, f"-t mangle -A PREROUTING -i eth0 -j MARK --set-mark {mark}")
    add_chain(cluster, "type filter hook forward priority 0", f"iifname eth0 mark != {mark} drop")
    cluster.expect("outside", service.node_port, {"a1"})


@like_iptables
def test_a_marked_packet_that_is_no_services_meets_the_later_nat_rules(cluster):
    add_rule(cluster, "-t mangle -A PREROUTING -i eth0 -j MARK --set-mark 0xffffbfff")
    neighbours.host_port(cluster, 81, "a2")
    cluster.expect("outside", Target(cluster.address("node-a"), 81), {"a2"})


@like_iptables
@pytest.mark.parametrize("has_nat_table", [False, True], ids=["alone", "beside-a-nat-table"])
def test_an_accept_in_front_of_the_proxy_exempts_an_address(cluster, family, has_nat_table):
    """As Cilium's IPsec has."""
    if has_nat_table:
        add_chain(cluster, "type nat hook prerouting priority dstnat", "counter")
    service = cluster.load_balancer("a1", externalTrafficPolicy="Local")
    exempt = service.load_balancer_ip
    for chain in ("PREROUTING", "OUTPUT"):
        add_rule(cluster, f"-t nat -I {chain} -d {exempt.address} -j ACCEPT")
    cluster.expect(CLIENTS, service.external_ip, {"a1"})
    assert "a1" not in {cluster.probe(client, exempt).outcome for client in CLIENTS}


@like_iptables
def test_an_accept_in_front_of_the_proxy_exempts_from_masquerade(cluster, family):
    service = cluster.service("a1", type="NodePort")
    cluster.expect("outside", service.node_port, {"a1"}, masqueraded=True)
    add_rule(cluster, f"-t nat -I POSTROUTING -d {cluster.address('a1')} -j ACCEPT")
    cluster.expect("outside", service.node_port, {"a1"}, masqueraded=False)


@like_iptables
def test_others_can_ask_for_masquerade_through_kube_mark_masq(cluster, family):
    target = Target(cluster.address("a1"), 8080)
    cluster.expect("outside", target, {"a1"}, masqueraded=False)
    add_rule(cluster, f"-t nat -A PREROUTING -d {target.address} -j KUBE-MARK-MASQ")
    cluster.expect("outside", target, {"a1"}, masqueraded=True)


def survives_a_stray_reply(cluster, client, target, server="a1"):
    flow = cluster.flow(client, target)
    assert flow.outcome() == server
    raw.send_stray_reply(cluster.network[server], flow)
    return flow.outcome() == server


@pytest.mark.differs("it has no rule for invalid packets", mode="nftables")
def test_a_reply_outside_the_window_resets_no_connection(cluster, family):
    local = cluster.service("a1", type="NodePort", externalTrafficPolicy="Local")
    assert survives_a_stray_reply(cluster, "outside", local.node_port)
    assert survives_a_stray_reply(cluster, "pod", local.cluster_ip)


@pytest.mark.differs("it drops invalid packets only when it forwards them (kubernetes#117924)")
@pytest.mark.parametrize("server", ["a1", "b1"])
def test_a_reply_outside_the_window_resets_no_masqueraded_connection(cluster, family, server):
    service = cluster.service(server, type="NodePort")
    assert survives_a_stray_reply(cluster, "outside", service.node_port, server)
    assert survives_a_stray_reply(cluster, "node-a", service.cluster_ip, server)


@pytest.mark.differs("it drops every invalid packet that it forwards", mode="iptables")
def test_a_connection_of_which_the_node_sees_one_direction_works(cluster):
    outside, detour = cluster.network["outside"], f"{cluster.address('b1')} via 172.18.0.11"
    outside.ip(f"route add {detour}")
    cluster.defer(outside.ip, f"route del {detour}")
    cluster.expect("outside", Target(cluster.address("b1"), 8080), {"b1"})


@like_iptables
def test_another_proxys_cluster_ip_is_left_alone(cluster, family):
    theirs = cluster.service("a1")
    theirs.patch({"metadata": {"labels": {"service.kubernetes.io/service-proxy-name": "other"}}})
    target, pod = theirs.cluster_ip._replace(port=8080), cluster.network["a2"]
    cluster.expect("pod", target, {UNROUTED})
    for host, what in (
        (pod, f"address {{}} {target.address} dev lo"),
        (cluster.network.node_a, f"route {{}} {target.address} via {pod.addresses[family]}"),
    ):
        host.ip(what.format("add"))
        cluster.defer(host.ip, what.format("del"))
    cluster.expect(CLIENTS, target, {"a2"})


def test_a_node_local_dns_cache_answers_at_the_cluster_ip_even_with_no_endpoints(cluster):
    dns = cluster.service(ports=[{"port": 8080, "protocol": "UDP"}]).cluster_ip
    node = cluster.network.node_a
    node.ip(f"address add {dns.address} dev lo")
    cluster.defer(node.ip, f"address del {dns.address} dev lo")
    add_rule(cluster, f"-t raw -I PREROUTING -d {dns.address} -p udp --dport 8080 -j NOTRACK")
    add_rule(cluster, f"-t raw -I OUTPUT -s {dns.address} -p udp --sport 8080 -j NOTRACK")
    cluster.expect("pod", dns, {"node-a"})


def test_another_programs_redirect_keeps_its_source(cluster, family):
    """As a mesh or Docker's resolver does it. Source and destination end up equal."""
    add_rule(cluster, "-t nat -A OUTPUT -p tcp --dport 9999 -j REDIRECT --to-ports 8080")
    loopback = Target("127.0.0.1" if family is IPV4 else "::1", 9999)
    cluster.expect("node-a", loopback, {"node-a"}, masqueraded=False)


@like_iptables
def test_loopback_traffic_may_arrive_on_ethernet_but_no_other_may_reach_loopback(cluster):
    """WSL2's mirrored networking delivers it so."""
    node, via = cluster.network.node_a, cluster.address("node-a")
    node.sysctl({"ipv4/conf/eth0/accept_local": 1})
    cluster.defer(node.sysctl, {"ipv4/conf/eth0/accept_local": 0})
    with node.socket(socket.AF_INET, socket.SOCK_DGRAM) as listener:
        listener.bind(("127.0.0.1", 7777))
        listener.settimeout(wait.DEADLINE)
        for source in (cluster.address("outside"), "127.0.0.1"):
            raw.send_datagram(cluster.network["outside"], via, source, *listener.getsockname())
        assert listener.recv(100) == b"127.0.0.1"
