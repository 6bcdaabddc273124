"""Which existing flows move after a change, and which are left alone."""

import re
import select
import socket

import pytest

from hack.testbed import raw, wait
from hack.testbed.network import IPV4, nth
from hack.testbed.objects import port
from hack.testbed.probe import DROPPED, REFUSED, UNROUTED, Target
from hack.testbed.services import Endpoint, draining, external_address, unready

pytestmark = pytest.mark.usefixtures("family")

ONLY_SERVING = "it keeps any flow whose endpoint is still serving"
ONLY_UDP = "it cleans up only UDP"


def flow_to(cluster, client, target, pod):
    flow = cluster.flow(client, target)
    assert flow.outcome() == pod
    return flow


def receive(flow):
    assert select.select([flow.socket], [], [], wait.DEADLINE)[0]
    flow.socket.recv(1)


def wait_for_clean_up(cluster):
    """Return once a clean-up that began after all changes so far has moved a flow."""
    witness = cluster.service("a1", protocol="UDP")
    flow = flow_to(cluster, "pod", witness.cluster_ip, "a1")
    witness.set_endpoints("a2")
    wait.eventually(flow.outcome, "a2")


def entry_id(cluster, flow):
    """An entry that was deleted and made again has another id."""
    listing = cluster.network.node_a.run(
        *("conntrack", "--dump", "--output", "id", "--family", cluster.family.lower()),
        *("--proto", "udp", "--orig-src", flow.source.address, "--sport", str(flow.source.port)),
    )
    return re.findall(r"id=(\d+)", listing)


def test_udp_flows_leave_a_removed_endpoint(cluster):
    dns = cluster.load_balancer("a1", protocol="UDP")
    clients = ["pod", "node-a", "outside"]
    flows = [flow_to(cluster, client, to, "a1") for client in clients for to in dns.frontends]
    dns.set_endpoints("b1")
    wait.eventually(lambda: {flow.outcome() for flow in flows}, {"b1"})


def test_a_udp_flow_leaves_an_endpoint_that_stops_serving(cluster):
    dns = cluster.service("a1", protocol="UDP")
    flow = flow_to(cluster, "pod", dns.cluster_ip, "a1")
    dns.set_endpoints(unready("a1"), "b1")
    wait.eventually(flow.outcome, "b1")


def test_a_udp_flow_follows_a_changed_target_port(cluster):
    dns = cluster.service("a1", protocol="UDP")
    flow = flow_to(cluster, "pod", dns.cluster_ip, "a1")
    dns.set_endpoints("a1", ports=[port(8081, "UDP")])
    wait.eventually(lambda: flow.ask().server, Target(cluster.address("a1"), 8081, "UDP"))


def test_a_udp_flow_may_finish_on_a_draining_endpoint(cluster):
    dns = cluster.service("a1", protocol="UDP")
    flow = flow_to(cluster, "pod", dns.cluster_ip, "a1")
    dns.set_endpoints(draining("a1"), "b1")
    wait_for_clean_up(cluster)
    assert flow.outcome() == "a1"
    cluster.expect("pod", dns.cluster_ip, {"b1"})


def test_a_udp_socket_recovers_after_a_spell_without_endpoints(cluster):
    dns = cluster.load_balancer("a1", protocol="UDP")
    flows = [flow_to(cluster, "outside", target, "a1") for target in dns.frontends]
    dns.set_endpoints()
    for flow in flows:
        flow.ask()
    dns.set_endpoints("b1")
    wait.eventually(lambda: {flow.outcome() for flow in flows}, {"b1"})


@pytest.mark.differs("it skips Services that have no serving endpoint")
def test_udp_flows_are_refused_once_the_last_endpoint_goes(cluster):
    dns = cluster.load_balancer("a1", protocol="UDP")
    flows = [flow_to(cluster, "outside", target, "a1") for target in dns.frontends]
    dns.set_endpoints()
    wait.eventually(lambda: {flow.outcome() for flow in flows}, {REFUSED})


@pytest.mark.differs("it does not clean up after a deleted Service")
def test_udp_flows_end_with_their_service(cluster):
    dns = cluster.load_balancer("a1", protocol="UDP")
    flows = [flow_to(cluster, "outside", target, "a1") for target in dns.external_frontends]
    dns.delete()
    wait.eventually(lambda: [flow.outcome() for flow in flows], [REFUSED, UNROUTED, UNROUTED])


@pytest.mark.differs(ONLY_SERVING)
def test_a_local_policy_moves_only_the_udp_flows_that_it_binds(cluster):
    dns = cluster.load_balancer("b1", protocol="UDP")
    bound = flow_to(cluster, "outside", dns.load_balancer_ip, "b1")
    free = [flow_to(cluster, "outside", dns.cluster_ip, "b1")]
    free += [flow_to(cluster, client, dns.load_balancer_ip, "b1") for client in ("pod", "node-a")]
    entries = [entry_id(cluster, flow) for flow in free]
    dns.set_endpoints("a1", "b1")
    dns.update(externalTrafficPolicy="Local")
    wait.eventually(bound.outcome, "a1")
    wait_for_clean_up(cluster)
    assert all(entries)
    assert [entry_id(cluster, flow) for flow in free] == entries


@pytest.mark.differs(ONLY_SERVING)
def test_a_udp_flow_follows_hints(cluster):
    dns = cluster.service("b1", protocol="UDP")
    flow = flow_to(cluster, "pod", dns.cluster_ip, "b1")
    dns.set_endpoints(Endpoint("a1", for_zones=["zone-a"]), Endpoint("b1", for_zones=["zone-b"]))
    wait.eventually(flow.outcome, "a1")


@pytest.mark.differs(ONLY_SERVING)
def test_a_udp_flow_ends_when_its_source_is_no_longer_admitted(cluster, family):
    dns = cluster.load_balancer("a1", protocol="UDP")
    flow = flow_to(cluster, "outside", dns.load_balancer_ip, "a1")
    dns.update(loadBalancerSourceRanges=[cluster.network.node_b.pod_cidrs[family]])
    wait.eventually(flow.outcome, DROPPED)


@pytest.mark.parametrize(
    "protocol",
    ["UDP", *(pytest.param(p, marks=pytest.mark.differs(ONLY_UDP)) for p in ("TCP", "SCTP"))],
)
def test_a_client_that_came_before_the_service_gets_through(cluster, family, protocol):
    target = Target(external_address(family), 80, protocol)

    def retry():
        return cluster.probe("pod", target, source_port=5000).outcome

    assert retry() == UNROUTED
    cluster.service("a1", protocol=protocol, externalIPs=[target.address])
    wait.eventually(retry, "a1")


def test_a_udp_flow_that_a_host_daemon_answered_moves_to_the_service(cluster, family):
    node = cluster.address("node-a")
    flow = cluster.flow("outside", Target(node, 5353, "UDP"))
    with cluster.network.node_a.socket(family.socket_family, socket.SOCK_DGRAM) as daemon:
        daemon.bind((node, 5353))
        daemon.settimeout(wait.DEADLINE)
        flow.socket.send(b"?")
        daemon.sendto(*daemon.recvfrom(1))
        receive(flow)
    cluster.service("a1", ports=[port(5353, "UDP")], externalIPs=[node])
    wait.eventually(flow.outcome, "a1")


@pytest.mark.differs("it looks only at a flow's destination")
def test_a_udp_flow_that_a_host_daemon_began_moves_once_the_daemon_has_stopped(cluster, family):
    node = cluster.address("node-a")
    flow = cluster.flow("outside", Target(node, 5354, "UDP"))
    with cluster.network.node_a.socket(family.socket_family, socket.SOCK_DGRAM) as daemon:
        daemon.bind((node, 5354))
        daemon.settimeout(wait.DEADLINE)
        daemon.sendto(b"!", flow.source[:2])
        receive(flow)
        cluster.service("a1", ports=[port(5354, "UDP")], externalIPs=[node])
        wait_for_clean_up(cluster)
        flow.socket.send(b"?")
        assert daemon.recv(1) == b"?"
    wait.eventually(flow.outcome, "a1")


def test_a_udp_flow_stays_with_a_node_local_dns_cache(cluster, family):
    dns = cluster.service("a1", ports=[port(8080, "UDP")])
    node, address = cluster.network.node_a, dns.cluster_ip.address
    version = "ip" if family is IPV4 else "ip6"
    untracked = f"""table {version} cache {{
        chain queries {{ type filter hook prerouting priority raw; {version} daddr {address} notrack
        }}
        chain answers {{ type filter hook output priority raw; {version} saddr {address} notrack
        }}
    }}"""
    node.run("nft", "-f-", input=untracked)
    cluster.defer(node.run, "nft", f"delete table {version} cache")
    node.ip(f"address add {address} dev lo")
    cluster.defer(node.ip, f"address del {address} dev lo")
    flow = flow_to(cluster, "pod", dns.cluster_ip, "node-a")
    dns.set_endpoints("b1")
    wait_for_clean_up(cluster)
    assert flow.outcome() == "node-a"


@pytest.mark.differs(ONLY_UDP)
def test_an_unanswered_tcp_connection_leaves_a_removed_endpoint(cluster, family):
    web = cluster.service(nth(cluster.network.node_a.pod_cidrs, 200)[family])

    def retry():
        return cluster.probe("pod", web.cluster_ip, source_port=5000).outcome

    assert retry() == UNROUTED
    web.set_endpoints("a1")
    wait.eventually(retry, "a1")


def test_established_tcp_connections_outlive_their_endpoint_and_service(cluster):
    web = cluster.load_balancer("a1")
    flows = [
        flow_to(cluster, client, to, "a1") for client in ("pod", "outside") for to in web.frontends
    ]
    for change in (lambda: web.set_endpoints("b1"), web.set_endpoints, web.delete):
        change()
        wait_for_clean_up(cluster)
        assert {flow.outcome() for flow in flows} == {"a1"}


def test_unrelated_udp_flows_are_left_alone(cluster):
    node = cluster.address("node-a")
    dns = cluster.service("a1", protocol="UDP", externalIPs=[node])
    other = cluster.service("a1", protocol="UDP")
    moving = flow_to(cluster, "outside", dns.external_ip, "a1")
    staying = [
        flow_to(cluster, "outside", Target(node, 8080, "UDP"), "node-a"),
        flow_to(cluster, "pod", Target(cluster.address("a1"), 8080, "UDP"), "a1"),
        flow_to(cluster, "pod", other.cluster_ip, "a1"),
    ]
    entries = [entry_id(cluster, flow) for flow in staying]
    dns.set_endpoints("b1")
    wait.eventually(moving.outcome, "b1")
    wait_for_clean_up(cluster)
    assert all(entries)
    assert [entry_id(cluster, flow) for flow in staying] == entries


@pytest.mark.differs("it matches a node port's number on any address")
def test_a_flow_to_a_node_port_number_on_another_host_is_left_alone(cluster):
    dns = cluster.service("a1", protocol="UDP", type="NodePort")
    elsewhere = dns.node_port._replace(address=cluster.address("stranger"))
    flow = flow_to(cluster, "pod", elsewhere, REFUSED)
    [entry] = entry_id(cluster, flow)
    dns.set_endpoints("b1")
    wait_for_clean_up(cluster)
    assert entry_id(cluster, flow) == [entry]


def test_liberal_conntrack_translates_a_reply_outside_the_window(cluster):
    # Only a start sets the sysctl, and it is put back after each test.
    cluster.proxy.restart("--conntrack-tcp-be-liberal")
    cluster.defer(cluster.network.node_a.sysctl, {"netfilter/nf_conntrack_tcp_be_liberal": 0})
    flow = cluster.flow("outside", cluster.service("a1", type="NodePort").node_port)
    raw.send_stray_reply(cluster.network["a1"], flow)
    assert flow.outcome() == "a1"
