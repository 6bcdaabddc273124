"""`trace`'s clients, its waiting, and what it leaves on the node."""

import json
import subprocess
import sys

import pytest

from hack.testbed import objects, releases, rules, wait
from hack.testbed.neighbours import add_rule
from hack.testbed.network import IPV4, IPV6
from hack.testbed.proxy import Implementation, Proxy
from kproxy.cli import trace as trace_command
from kproxy.core.net import Family, Protocol, parse_ip
from kproxy.core.plan import Frontend
from kproxy.diagnosis.tracing import table
from kproxy.netfilter.nft.library import Library

nftables_only = pytest.mark.only_in_mode("nftables")

# The shipped pod's.
CAPABILITIES = ("setpriv", "--inh-caps=-all", "--bounding-set=-all,+net_admin,+net_raw")


@pytest.fixture
def start(cluster):
    def run(*argv):
        command = [*CAPABILITIES, sys.executable, "-m", "kproxy", *argv]
        with cluster.proxy.node.entered():
            pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
            process = subprocess.Popen(command, text=True, env=cluster.proxy.env, **pipes)
        cluster.defer(process.__exit__, None, None, None)
        cluster.defer(process.kill)
        return process

    return run


def test_in_every_mode_kproxys_rules_are_told_from_those_of_others(cluster, trace):
    with cluster.batch():
        web, empty = cluster.service("b1"), cluster.service()
        here = cluster.service("node-a", protocol="UDP")
    assert trace(web.name, "--from=10.244.1.10")["cause"] == "10.244.2.11:8080 answered"
    assert trace(here.name)["cause"] == "172.18.0.11:8080 answered"
    report = trace(empty.name)
    assert report["result"] == "rejected"
    assert report["cause"].startswith(f"default/{empty.name}:80 has no endpoints")


@pytest.mark.setups("unset", "iptables-nft", "iptables-legacy")
@pytest.mark.parametrize("target", ["ACCEPT", "RETURN"])
def test_a_nat_rule_that_exempts_an_address_is_named(cluster, trace, monkeypatch, target):
    monkeypatch.setattr(trace_command, "_PATIENCE_SECONDS", 0.02)
    with cluster.batch():
        web, other = cluster.service("b1"), cluster.service("b1")
    exempt = f"-d {web.cluster_ip.address}/32 -j {target}"

    def expect(chain, *client):
        report = trace(web.name, *client)
        assert report["result"] == "untranslated"
        assert [(r["table"], r["chain"], r["text"]) for r in report["rules"]] == [
            ("nat", chain, exempt)
        ]

    for chain, client in (("PREROUTING", ["--from=10.244.1.10"]), ("OUTPUT", [])):
        add_rule(cluster, f"-t nat -I {chain} {exempt}")
        expect(chain, *client)
        assert trace(other.name, *client)["cause"] == "10.244.2.11:8080 answered"
    # The rule is still the cause where the untranslated packet then finds no route.
    cluster.proxy.node.ip(f"route add blackhole {web.cluster_ip.address}")
    cluster.defer(cluster.proxy.node.ip, f"route del blackhole {web.cluster_ip.address}")
    expect("PREROUTING", "--from=10.244.1.10")


@pytest.mark.setups("unset", "nftables", "iptables-legacy")
@pytest.mark.usefixtures("fit_for_kube_proxy")
def test_where_kproxy_has_yielded_the_rules_are_said_to_be_kube_proxys(
    cluster, setup, trace, tmp_path
):
    with cluster.batch():
        web, empty = cluster.service("b1"), cluster.service()
    ours, pod = cluster.proxy, "--from=10.244.1.10"
    theirs = Proxy(ours.node, Implementation.KUBE_PROXY, setup, tmp_path, ours.source)
    theirs.env = ours.env
    theirs.start()
    cluster.defer(wait.until, lambda: rules.in_force(ours), "kproxy to take over again")
    cluster.defer(ours.restart)
    cluster.defer(theirs.process.kill)
    wait.eventually(lambda: rules.in_force(ours), False)

    served = "10.244.2.11:8080 answered; kube-proxy's rules serve this node, not kproxy's"
    wait.eventually(lambda: trace(web.name, pod)["cause"], served)
    assert trace(web.name)["cause"] == served
    wait.eventually(lambda: "kube-proxy" in trace(empty.name, pod)["nextStep"], True)
    assert trace(empty.name, pod)["result"] == "rejected"


@nftables_only
def test_it_works_with_the_pods_rights_and_finds_a_pod_among_the_endpoints(cluster, start, call):
    web = cluster.service("b1")
    clients = [
        objects.endpoint(cluster.address(pod), node) | {"targetRef": {"kind": "Pod", "name": pod}}
        for pod, node in (("a1", "node-a"), ("b2", "node-b"))
    ]
    made = cluster.api.create(objects.endpoint_slice("clients", "clients", IPV4, [], clients))
    cluster.defer(cluster.api.delete, made)
    links = cluster.proxy.run("ip", "-brief", "link")

    output, errors = start("trace", web.name, "--from", "pod/default/a1").communicate()
    assert output.endswith("ok    10.244.2.11:8080 answered\n"), errors
    assert "in veth-a1" in output
    assert len(output.splitlines()) < 15
    assert cluster.proxy.run("ip", "-brief", "link") == links

    admin = f"--kubeconfig={cluster.control_plane.admin_kubeconfig}"
    for flags, complaint in (
        (["--from=pod/default/b2"], "is on node-b"),
        (["--from=pod/default/job"], "give --from its address"),
        (["--from=pod/default/job", admin], "there is no pod default/job"),
        (["--from=pod/../secrets"], "must be pod/NAMESPACE/NAME or an IP address"),
        (["--from=fd00::1"], "has no IPv6 address"),
    ):
        status, _, errors = call("trace", web.name, *flags)
        assert status == 2
        assert complaint in errors


@nftables_only
def test_it_waits_for_one_outside_client_and_ends_even_when_killed(cluster, start, trace):
    web = cluster.load_balancer("b1", families=[IPV4, IPV6], externalTrafficPolicy="Local")
    waiting = start("trace", web.name, "-ojson", f"--from={cluster.address('outside')}")
    killed = start("trace", web.name, "--wait")
    assert all("waiting up to 60 s" in each.stderr.readline() for each in (waiting, killed))
    assert cluster.proxy.run("nft", "list", "tables").count(table.PREFIX) == 3
    killed.kill()
    for client in ("stranger", "outside"):
        cluster.flow(client, web.node_port)

    report = json.loads(waiting.communicate()[0])
    assert (report["result"], waiting.returncode) == ("dropped", 1)
    assert report["cause"].startswith("the policy is Local, and no endpoint is on this node")
    assert report["steps"][0]["source"].startswith(f"{cluster.address('outside')}:")
    wait.until(lambda: table.PREFIX not in cluster.proxy.run("nft", "list", "tables"), "no table")
    assert trace(web.name, "--wait", "--timeout=10ms")["result"] == "unseen"


def test_every_version_of_nft_lists_the_table(netns):
    selectors = [
        table.Selector(
            Family.of(ip),
            [
                Frontend(at, protocol, 80, last)
                for protocol in Protocol
                for at, last in ((ip, 90), (b"", 0))
            ],
            *(ip, 61000, True),
        )
        for ip in map(parse_ip, ("192.0.2.1", "2001:db8::1"))
    ]

    def check(name):
        for version in releases.NFT_SUITES:
            assert netns.run(*releases.nft(version), "list", "ruleset").count(name) == 2
            assert name in netns.run(*releases.nft(version), "--json", "list", "ruleset")

    with netns.entered(), table.installed(Library(), selectors) as name:
        check(name)
    # As the image's nft writes it, and once a packet has been chosen.
    script = [line for each in selectors for line in table.script("newest", each)]
    script.append("add element ip newest client { 192.0.2.1 . 61000 }")
    script.append("add element ip6 newest client { 2001:db8::1 . 61000 }")
    netns.run(*releases.nft("1.1.3"), "-f-", input="\n".join(script).replace("flags owner;", ""))
    check("newest")


@nftables_only
def test_pods_on_one_bridge_reach_each_other_though_the_node_sends_redirects(cluster, trace):
    node = cluster.proxy.node
    node.ip("link add cni0 up type bridge", "address add 10.244.9.1/24 dev cni0")
    cluster.defer(node.ip, "link del cni0")
    settings = ("ipv4/conf/cni0/send_redirects", "bridge/bridge-nf-call-iptables")
    node.run("sysctl", "--ignore", *(f"net/{name}=1" for name in settings))
    for pod, ip in (("a2", "10.244.9.2"), ("a3", "10.244.9.3")):
        host = cluster.network[pod]
        node.ip(f"link add br-{pod} up master cni0 type veth peer name net1 netns {host.path}")
        cluster.defer(node.ip, f"link del br-{pod}")
        host.ip("link set net1 up", f"address add {ip}/24 dev net1")
    # Masqueraded, so that the answer needs no br_netfilter, which a machine may not have loaded.
    web = cluster.service("10.244.9.3", type="NodePort")
    report = trace(f"{web.node_port.address}:{web.node_port.port}", "--from=10.244.9.2")
    assert report["cause"] == "10.244.9.3:8080 answered"
    assert report["steps"][0]["inInterface"] == "cni0"
