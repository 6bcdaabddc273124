"""From the real kube-proxy's IPVS mode to kproxy, and back."""

import itertools
import re
import subprocess
from collections import Counter
from contextlib import ExitStack

import pytest

from hack.testbed import rules, wait
from hack.testbed.cluster import Cluster
from hack.testbed.namespace import Namespace
from hack.testbed.network import ECHO_PORTS, IPV4, Family
from hack.testbed.probe import DROPPED, REFUSED, Flow, Target, ask_all
from hack.testbed.process import Process
from hack.testbed.proxy import Implementation, Proxy, Setup
from hack.testbed.stream import Route, Stream
from kproxy.netfilter import ipvs
from tests.faults.support import logged, nothing_lost, running_under

pytestmark = pytest.mark.timeout(900)

RATE = 50
BOTH = {"families": list(Family)}
IPVS = ("--proxy-mode=ipvs", "--ipvs-strict-arp")
THEIRS = (*IPVS, "--ipvs-udp-timeout=15s", "--ipvs-sync-period=1h")
AS_IN_A_POD = ("setpriv", "--bounding-set=-all,+net_admin,+net_raw")


@pytest.fixture
def flags(request):
    """For both proxies."""
    return [flag for mark in request.node.iter_markers("flags") for flag in mark.args]


@pytest.fixture
def cluster(control_plane, setup, tmp_path, flags, fit_for_kube_proxy):
    """Its `proxy` is a kube-proxy in IPVS mode."""
    subprocess.run(["modprobe", "--all", "nf_conntrack", "ip_vs"], check=True)
    theirs = (*THEIRS, *flags)
    with Cluster(control_plane, Implementation.KUBE_PROXY, setup, tmp_path, theirs) as cluster:
        yield cluster


@pytest.fixture
def ours(cluster, setup, tmp_path):
    return Proxy(cluster.proxy.node, Implementation.KPROXY, setup, tmp_path, cluster.proxy.source)


def serving(proxy, *flags):
    if proxy.setup is Setup.NFTABLES:
        return running_under(proxy, AS_IN_A_POD, *IPVS, "--ipvs-sync-period=2s", *flags)
    return running_under(proxy, AS_IN_A_POD, "--iptables-sync-period=2s", *flags)


def stream_to(cluster, *services):
    routes = [
        Route(client, target, {"a1", "b1"})
        for service in services
        for target in service.all_frontends()
        for client in ("pod", "node-a", "outside")
        if client != "outside" or target.address not in service.spec["clusterIPs"]
    ]
    return nothing_lost(Stream(cluster.network, routes, routes, RATE))


def expect_through_ipvs(cluster, service, pod):
    """IPVS keeps source ports, so two frontends' connections from one port collide at the pod."""
    ports = itertools.count(20000)
    for target in service.all_frontends():
        flows = [cluster.flow("pod", target, source_port=next(ports)) for _ in range(12)]
        assert {answer.outcome for answer in ask_all(flows)} == {pod}, target


def virtual_servers(proxy):
    return set(re.findall(r"^-A \S+ (\S+)", proxy.run("ipvsadm", "--save", "-n"), re.MULTILINE))


def remains(proxy):
    """All that IPVS mode or its drain has on the node, but for virtual servers."""
    saved = proxy.run("iptables-save") + proxy.run("ip6tables-save")
    routes = (
        proxy.run("ip", f, "route", "show", "table", "all", "proto", "107") for f in ("-4", "-6")
    )
    ours = set(re.findall(r"-A (KUBE-\S+) .*-j KPROXY-", saved))
    found = {
        "interface": "kube-ipvs0" in proxy.run("ip", "link"),
        "routes": "".join(routes),
        "ipsets": "KUBE-" in proxy.run("ipset", "list", "-name"),
        # Those two are also kubelet's and other programs'.
        "chains": set(re.findall(r":(KUBE-(?!MARK-MASQ|FIREWALL)\S+)", saved)) - ours,
    }
    return {name for name, present in found.items() if present}


# With no cluster CIDR nothing masquerades the node, whose source address must then be a good one.
@pytest.mark.flags("--cluster-cidr=", "--ipvs-exclude-cidrs=192.0.2.0/24")
def test_a_takeover_loses_nothing_and_leaves_only_what_is_not_kube_proxys(cluster, ours, flags):
    theirs, node = cluster.proxy, cluster.address("node-a")
    with cluster.batch():
        web, dns = (cluster.load_balancer("a1", "b1", protocol=p, **BOTH) for p in ("TCP", "UDP"))
        cluster.load_balancer("a1", "b1", protocol="SCTP")
        doomed = cluster.service("a1", externalIPs=["192.0.2.1"])
    last = cluster.flow("node-a", doomed.cluster_ip)
    assert last.outcome() == "a1"

    with ExitStack() as later:
        with stream_to(cluster, web, dns) as stream:
            theirs.process.stop()
            # Only now, as kube-proxy deletes every server that it does not know.
            ours.run("ipvsadm", "--add-service", "--tcp-service", f"{node}:6443")
            ours.run("ipset", "create", "OTHERS", "hash:ip")
            with serving(ours, *flags) as process:
                process.until(lambda: "IPVS still tracks" in process.output(), "the drain")
                assert "removed kube-proxy's interface kube-ipvs0" in process.output()
                assert not re.search("ERROR|WARNING (?!.*cannot set)", process.output())
                stream.lap()
            # The next kproxy finds the drain in the kernel.
            process = later.enter_context(serving(ours, *flags))
            process.until(lambda: "IPVS still tracks" in process.output(), "the drain")
            assert remains(ours) == {"routes", "ipsets", "chains"}
            assert "its IPVS mode is draining" in rules.kproxy(ours, "doctor").stdout
            # These open their connections while the addresses are local, and outlive that.
            later.enter_context(stream_to(cluster, web, dns))

        # The node's own ports stay closed on an address that drains.
        closed = Target(doomed.cluster_ip.address, ECHO_PORTS[0])
        assert cluster.probe("pod", closed).outcome == REFUSED
        with cluster.unsynced():
            doomed.delete()
        wait.eventually(lambda: cluster.probe("pod", doomed.cluster_ip).outcome, REFUSED)

        others = {f"{node}:6443", "192.0.2.1:80"}
        needed = f"{doomed.cluster_ip.address}:80"
        wait.eventually(lambda: virtual_servers(ours), {*others, needed}, timeout=120)
        assert last.outcome() == "a1"
        ours.run("iptables", "-w", "-A", "OUTPUT", "-mset", "--match-set", "KUBE-IPVS-IPS", "dst")
        last.close()
        logged(process, "IPVS has drained")
        assert virtual_servers(ours) == others
        assert remains(ours) == {"ipsets"}
        assert set(ours.run("ipset", "list", "-name").split()) == {"OTHERS", "KUBE-IPVS-IPS"}
        assert process.output().count("ipsets KUBE-IPVS-IPS stay") == 1
    assert not re.search("ERROR|cannot remove", process.output())


def test_a_rollback_in_mid_drain_loses_nothing_and_cleanup_removes_the_rest(
    cluster, ours, tmp_path
):
    theirs = cluster.proxy
    with cluster.batch():
        web, moving = (cluster.load_balancer("a1", "b1", **BOTH) for _ in range(2))
    cluster.sync()

    with stream_to(cluster, web) as stream, ExitStack() as later:
        with serving(ours) as process:
            process.until(lambda: "kube-proxy is running" in process.output(), "its first sync")
            stream.lap()
            assert remains(ours) == {"interface", "ipsets", "chains"}
            theirs.process.kill()
            logged(process, "IPVS still tracks")
            later.enter_context(stream_to(cluster, web))
            command = [ours.command()[0], "--cleanup", "--after-kube-proxy"]
            cleanup = Process(ours.node, command, tmp_path / "cleanup.log", ours.env)
            cluster.defer(cleanup.kill)
            logged(cleanup, "waiting until")
        with cluster.unsynced():
            moving.set_endpoints("a2")
        stream.lap()
        assert cleanup.running
        theirs.start(*THEIRS)
        theirs.wait_ready()
        assert cleanup.wait() == 0, cleanup.output()
        assert {name for name, _ in rules.installed(ours)} == {"kube-proxy"}
        assert remains(ours) == {"interface", "ipsets", "chains"}
        assert ours.run("cat", "/proc/sys/net/ipv4/conf/all/route_localnet") == "0\n"
        expect_through_ipvs(cluster, moving, "a2")

    theirs.process.stop()
    done = rules.kproxy(ours, "--cleanup")
    assert done.returncode == 0, done.stderr
    assert (virtual_servers(ours), remains(ours)) == (set(), set())


def test_our_rules_decide_nothing_once_kube_proxy_is_back(cluster, ours):
    theirs = cluster.proxy
    with cluster.batch():
        doomed, guarded, moving = (cluster.load_balancer("a1", **BOTH) for _ in range(3))
    theirs.process.stop()
    with serving(ours) as process:
        process.until(lambda: "removed kube-proxy's" in process.output(), "the takeover")
        assert process.stop() == 0
    deleted = doomed.all_frontends()
    shut = [guarded.frontend("load_balancer_ip", family) for family in Family]
    with cluster.unsynced():
        doomed.delete()
        guarded.update(loadBalancerSourceRanges=list(cluster.network.node_a.pod_cidrs.values()))
        moving.set_endpoints("a2")
    cluster.expect("pod", [*deleted, *moving.all_frontends()], {"a1"})
    cluster.expect("outside", shut, {"a1"})

    theirs.start(*THEIRS)
    theirs.wait_ready()
    assert "kproxy" in ours.run("sh", "-c", "nft list tables; iptables-save").lower()
    assert [target for target in deleted if cluster.probe("pod", target).outcome == "a1"] == []
    cluster.expect("outside", shut, {DROPPED})
    cluster.expect("pod", shut, {"a1"})
    expect_through_ipvs(cluster, moving, "a2")


def test_every_server_is_read_though_another_namespace_has_some(netns):
    ports = range(1, 201)
    script = "-A -f 7\n" + "".join(
        f"-A -t {virtual}:{port}\n-a -t {virtual}:{port} -r {real}:80 -m -w 3\n"
        for virtual, real in (("10.96.0.1", "10.0.0.1"), ("[fd00::1]", "[fd01::1]"))
        for port in ports
    )
    with Namespace() as other, netns.entered():
        for namespace in (netns, other):
            namespace.run("ipvsadm", "--restore", input=script)
        servers = ipvs.virtual_servers()
    assert sorted(server.port for server in servers) == sorted([*ports, *ports])
    reals = Counter((str(real.address), real.weight) for each in servers.values() for real in each)
    assert reals == {("10.0.0.1:80", 3): 200, ("[fd01::1]:80", 3): 200}


def test_the_scheduler_lc_gives_a_new_endpoint_every_connection_until_it_has_caught_up(network):
    """The figure that the docs set beside kproxy's least-connections."""
    node, target = network.node_a, Target("10.96.0.1", 80)
    server = f"--tcp-service={target.address}:{target.port}"
    node.ip(f"address add {target.address} dev lo")
    node.run("ipvsadm", "--add-service", server, "--scheduler=lc")

    with ExitStack() as held:

        def connect(count, *joining):
            for name in joining:
                real = f"--real-server={network[name].addresses[IPV4]}:{ECHO_PORTS[0]}"
                node.run("ipvsadm", "--add-server", server, real, "--masquerading")
            flows = (Flow(network.echo, network["pod"], target) for _ in range(count))
            return Counter(held.enter_context(flow).outcome() for flow in flows)

        assert connect(300, "a1", "a2", "a3") == {"a1": 100, "a2": 100, "a3": 100}
        assert connect(100, "b1") == {"b1": 100}
