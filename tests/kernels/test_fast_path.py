"""`--fast-path`, on kernels that have flowtables."""

import itertools
import re
import socket

import pytest

from hack.testbed import objects, rules, wait
from hack.testbed.cluster import Cluster
from hack.testbed.network import IPV4, Family
from hack.testbed.probe import Target, ask_all
from kproxy.backends import labels
from kproxy.core import net
from kproxy.fast_path.table import why_unsupported
from kproxy.host.modules import load_conntrack
from kproxy.netfilter import conntrack
from tests.faults.health import BOTH, annotate, cut_off
from tests.faults.test_dead_connections import wait_for_resets

pytestmark = [pytest.mark.setups("unset"), pytest.mark.timeout(900)]
in_both_modes = pytest.mark.setups("unset", "iptables-nft")

FLAGS = ("--fast-path", "--service-metrics")
TCP_AND_UDP = [objects.port(80, "TCP", "tcp"), objects.port(80, "UDP", "udp")]
WATCH = """table inet neighbour {
    set seen { type inet_service; flags dynamic; }
    chain forward { type filter hook forward priority 0;
        meta l4proto { tcp, udp } add @seen { th sport } add @seen { th dport }
    }
}"""


@pytest.fixture(scope="module")
def fast_cluster(control_plane, implementation, setup, tmp_path_factory):
    load_conntrack()
    if reason := why_unsupported():
        pytest.skip(reason)
    folder = tmp_path_factory.mktemp("fast-path")
    with Cluster(control_plane, implementation, setup, folder, FLAGS) as cluster:
        for node in cluster.network.nodes:
            node.run("nft", "-f-", input=WATCH)
        yield cluster


@pytest.fixture
def cluster(fast_cluster):
    fast_cluster.use_flags(*FLAGS)
    yield fast_cluster
    fast_cluster.reset()


def opened(cluster, service, *clients):
    return [cluster.flow(*route) for route in itertools.product(clients, service.all_frontends())]


def answers(flows):
    return {answer.outcome for answer in ask_all(flows, wait.DEADLINE)}


def entries(node, flows):
    ports = {flow.source.port for flow in flows}
    with node.entered():
        return [e for f in net.Family for e in conntrack.all_flows(f) if e.source_port in ports]


def make_long(node, flows):
    """Use the connections until the node's daemon has judged them all."""

    def judged():
        for _ in range(10):
            answers(flows)
        return sum(conntrack.has_label(each, labels.JUDGED) for each in entries(node, flows))

    wait.eventually(judged, len(flows))


def seen(node, flows):
    """Those of which another program's forward chain sees a packet, in either direction."""
    answers(flows)  # A connection enters the flowtable with a packet that is still seen.
    node.run("nft", "flush set inet neighbour seen")
    answers(flows)
    listing = node.run("nft", "list set inet neighbour seen")
    ports = set(map(int, re.findall(r"\d+", listing.partition("elements")[2])))
    return [(flow.source, flow.target) for flow in flows if flow.source.port in ports]


def expect(node, *, fast=(), slow=()):
    wanted = [(flow.source, flow.target) for flow in slow]
    wait.eventually(lambda: seen(node, [*fast, *slow]), wanted)


def offloaded(node, flows):
    make_long(node, flows)
    expect(node, fast=flows)
    return flows


def hooked(node):
    listing = node.run("nft", "list flowtable ip kproxy-fast-path flows")
    return set(re.findall(r"[\w.-]+", "".join(re.findall("devices = {(.*?)}", listing, re.S))))


@in_both_modes
def test_only_long_service_connections_are_offloaded(cluster):
    node = cluster.proxy.node
    with cluster.batch():
        web = cluster.service("b1", families=BOTH, ports=TCP_AND_UDP, type="NodePort")
        near = cluster.service("a1")
        exempt = annotate(cluster.service("b1", families=BOTH, type="NodePort"), "fast-path", "off")
        dns = cluster.service("b1", ports=[objects.port(53, "UDP")])
    fast = opened(cluster, web, "pod", "outside") + opened(cluster, near, "pod")
    slow = opened(cluster, exempt, "pod") + opened(cluster, dns, "pod")
    slow += [cluster.flow("pod", Target(cluster.address(pod), 8080)) for pod in ("a1", "b1")]
    short = opened(cluster, web, "a2")
    answers(short)
    make_long(node, fast + slow)
    expect(node, fast=fast, slow=slow + short)
    assert hooked(node) == {"eth0", "veth-pod", "veth-a1"}

    annotate(web, "fast-path", "off")
    annotate(exempt, "fast-path", None)
    expect(node, fast=[fast[-1], *slow[:4]], slow=fast[:-1])
    assert answers(fast[:-1]) == {"b1"}


def test_the_endpoints_node_offloads_unless_an_exempt_service_shares_the_pod(cluster):
    node = cluster.proxy.node
    with cluster.batch():
        cluster.service("a1", "a2", families=BOTH, ports=TCP_AND_UDP)
        annotate(cluster.service("a2"), "fast-path", "off")
    a1, a2 = (cluster.network[name].addresses for name in ("a1", "a2"))
    # To this node, a connection that another has translated is one straight to the pod.
    fast = [cluster.flow("b1", Target(a1[f], 8080, p)) for f in Family for p in ("TCP", "UDP")]
    slow = [cluster.flow("b1", Target(a1[IPV4], 8081)), cluster.flow("b1", Target(a2[IPV4], 8080))]
    make_long(node, fast + slow)
    expect(node, fast=fast, slow=slow)


@in_both_modes
def test_every_byte_counts_once(cluster):
    node, service = cluster.proxy.node, cluster.service("b1", protocol="UDP")
    flow, sent, received = cluster.flow("pod", service.cluster_ip), 0, 0
    flow.socket.settimeout(wait.DEADLINE)

    def talk(times):
        nonlocal sent, received
        for _ in range(times):
            sent += 28 + flow.socket.send(b"?")
            received += 28 + len(flow.socket.recv(4096))

    def becomes(is_offloaded):
        talk(20)
        [entry] = entries(node, [flow])
        return conntrack.is_offloaded(entry) == is_offloaded

    def counted():
        name, own = "kproxy_service_bytes_total", {"service": service.name}
        ways = ("to_endpoints", "from_endpoints")
        return [cluster.proxy.metric(name, direction=way, **own) for way in ways]

    wait.until(lambda: becomes(True), "the flow to be offloaded")
    wait.eventually(lambda: sent - counted()[0] < 50 * 29, True)
    before, sent, received = counted(), 0, 0
    talk(500)
    wait.eventually(counted, [before[0] + sent, before[1] + received])


def test_clean_up_resets_and_counts_go_on(cluster):
    node = cluster.proxy.node
    with cluster.batch():
        udp = cluster.service("b1", families=BOTH, protocol="UDP")
        gone, draining = cluster.service("b1", families=BOTH), cluster.service("b2")
        counted = annotate(cluster.service("a1"), "algorithm", "least-connections")
    moving, dead, alive = (opened(cluster, each, "pod") for each in (udp, gone, draining))
    held = [cluster.flow("pod", counted.cluster_ip) for _ in range(6)]
    offloaded(node, moving + dead + alive + held)
    assert "6 live" in rules.kproxy(cluster.proxy, "connections", counted.name).stdout

    counted.set_endpoints("a1", "a2")
    wait.until(lambda: "turns-for" in rules_with_turns(node), "a2 to get extra turns")
    assert [cluster.flow("pod", counted.cluster_ip).outcome() for _ in range(4)] == ["a2"] * 4

    cut_off(cluster, "b1")
    with cluster.batch():
        for service in (udp, gone, draining):
            service.set_endpoints("a2")
    wait.eventually(lambda: {flow.outcome() for flow in moving}, {"a2"})
    wait_for_resets(dead)
    assert answers(alive) == {"b2"}
    expect(node, fast=alive + held)


def rules_with_turns(node):
    maps = node.run("nft", "list maps ip").split("map ")
    return "".join(each for each in maps if "elements" in each)


def test_a_restart_a_flush_and_turning_it_off_lose_no_connection(cluster):
    node, proxy = cluster.proxy.node, cluster.proxy
    web = cluster.service("b1", families=BOTH, ports=TCP_AND_UDP)
    flows = offloaded(node, opened(cluster, web, "pod"))
    node.run("nft", "delete table ip kproxy-fast-path")
    expect(node, fast=flows)

    proxy.process.stop()
    expect(node, slow=flows)
    proxy.restart(*FLAGS)
    expect(node, fast=flows)

    proxy.process.kill()
    expect(node, fast=flows)
    proxy.restart()
    expect(node, slow=flows)
    assert answers(flows) == {"b1"}
    assert "kproxy-fast-path" not in node.run("nft", "list tables")


def test_doctor_names_the_neighbour(cluster):
    node = cluster.proxy.node
    cluster.service("a1")
    cluster.proxy.run("iptables", "-t", "mangle", "-A", "POSTROUTING", "-j", "DSCP", "--set-dscp=0")
    node.ip("rule add fwmark 0x80 lookup 100")
    output = rules.kproxy(cluster.proxy, "doctor").stdout
    assert (
        "long Service connections bypass nftables table inet neighbour, chain forward; "
        "IPv4 iptables-nft mangle POSTROUTING (DSCP); the IPv4 routing rule for fwmark 0x80"
    ) in " ".join(output.split())


def test_a_connection_whose_replies_take_another_device_keeps_the_ordinary_path(cluster):
    node, client, web = cluster.proxy.node, cluster.network["stranger"], cluster.service("a1")
    node.ip(f"link add second up type veth peer name second netns {client.path}")
    cluster.defer(node.ip, "link delete second")
    client.ip(
        "link set second up",
        f"route add {web.cluster_ip.address} via {node.addresses[IPV4]} dev second onlink",
    )
    node.ip(f"address add {node.addresses[IPV4]}/32 dev second")
    uneven = cluster.flow("stranger", web.cluster_ip, source=client.addresses[IPV4])
    even = cluster.flow("outside", web.cluster_ip)
    wait.eventually(lambda: seen(node, [uneven, even]), [(uneven.source, uneven.target)])
    assert not conntrack.has_label(entries(node, [uneven])[0], labels.JUDGED)
    assert answers([uneven]) == {"a1"}


def test_pods_come_and_go(cluster):
    node, web = cluster.proxy.node, cluster.service("b1")
    for number in range(2):
        # The second pod's device has the name of the first's.
        cluster.network.add_pod(f"new{number}", node, 50 + number, "veth-new")
        offloaded(node, opened(cluster, web, f"new{number}"))
        node.ip("link delete veth-new")
    offloaded(node, opened(cluster, web, "pod"))
    assert cluster.proxy.samples("kubeproxy_sync_proxy_rules_nftables_sync_failures_total") == [
        0,
        0,
    ]
    assert "cannot offload" not in cluster.proxy.process.output()


def test_over_a_bridge_and_vxlan_with_a_smaller_mtu(cluster):
    network, node = cluster.network, cluster.proxy.node
    network.add_bridged_pods(node, "c1", "c2")
    network.use_vxlan()
    with cluster.batch():
        far = cluster.service("b1", families=BOTH, ports=TCP_AND_UDP)
        near = cluster.service("c2", families=BOTH, ports=TCP_AND_UDP)
    fast = opened(cluster, far, "c1", "pod") + opened(cluster, near, "pod")
    slow = opened(cluster, near, "c1")
    make_long(node, fast + slow)
    expect(node, fast=fast, slow=slow)
    assert {"vxlan0", "cni0", "veth-c1", "veth-c2"} <= hooked(node)

    # The pods' MTU is 1500, so only an ICMP error gets a full segment through the tunnel.
    tcp = [flow for flow in fast[:8] if flow.target.protocol == "TCP"]
    for flow in tcp:
        flow.socket.settimeout(wait.DEADLINE)
        flow.socket.sendall(bytes(4000))
        assert flow.socket.recv(4096).startswith(b"b1 ")
        assert flow.socket.getsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG) < 1400
