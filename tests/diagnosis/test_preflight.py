"""`preflight` beside the real kube-proxy."""

import json
import signal
import subprocess
import sys
from types import SimpleNamespace

import pytest

from hack.testbed import objects, rules
from hack.testbed.cluster import Cluster
from hack.testbed.network import IPV4, Family
from hack.testbed.proxy import Implementation, Setup
from hack.testbed.services import draining
from kproxy.cli.main import main
from kproxy.core import net
from kproxy.core.plan import Client, Frontend
from kproxy.kube_proxy.reading import nftables


class Node:
    """node-a under kube-proxy, with a Service of each kind."""

    def __init__(self, cluster):
        self.cluster, self.proxy = cluster, cluster.proxy
        both = {"families": list(Family)}
        local = {"externalTrafficPolicy": "Local"}
        ranges = ["10.0.0.0/9", "10.128.0.0/9", "172.18.0.0/24", "192.0.2.7/32", "fd00::/8"]
        with cluster.batch():
            cluster.load_balancer("a1", "b1", loadBalancerSourceRanges=ranges, **local, **both)
            cluster.load_balancer("b1", internalTrafficPolicy="Local", **local)
            cluster.load_balancer("a1", loadBalancerSourceRanges=["0.0.0.0/0"])
            cluster.load_balancer(protocol="UDP", loadBalancerSourceRanges=ranges[:1], **both)
            cluster.service(draining("a1"), protocol="SCTP")
            cluster.service("a1", "a2", "b1", sessionAffinity="ClientIP", **both)
            self.web = cluster.load_balancer("a1", "b1")

    def rules(self):
        save = "nft --stateless list ruleset; iptables-legacy-save; ip6tables-legacy-save"
        lines = self.proxy.run("sh", "-c", save).splitlines()
        # kube-proxy removes its empty chains later, and legacy counts its policies' packets.
        return [
            line for line in lines if not line.startswith(("#", ":", "\tchain", "\t}")) and line
        ]


@pytest.fixture(scope="module", params=[Setup.NFTABLES, Setup.IPTABLES_LEGACY])
def node(request, control_plane, fit_for_kube_proxy, tmp_path_factory):
    folder = tmp_path_factory.mktemp("preflight")
    with Cluster(control_plane, Implementation.KUBE_PROXY, request.param, folder) as cluster:
        yield Node(cluster)


@pytest.fixture
def preflight(node, capsys, monkeypatch):
    """Runs it with kube-proxy's own flags, and these."""
    monkeypatch.setattr("kproxy.logs.configure", lambda settings: None)
    monkeypatch.setattr("kproxy.diagnosis.preflight.SETTLE_SECONDS", 0)
    for name in ("PATH", "XTABLES_LOCKFILE"):
        monkeypatch.setenv(name, node.proxy.env[name])

    def run(*flags):
        with node.proxy.node.entered():
            status = main(["preflight", *node.proxy.command(*flags)[1:]])
        return subprocess.CompletedProcess(flags, status, *capsys.readouterr())

    return run


def test_doctor_finds_no_fault_on_a_healthy_node_that_runs_kube_proxy(node):
    command = sys.executable, "-m", "kproxy", "doctor", node.web.name, "-ojson"
    report = json.loads(node.proxy.run(*command, *node.proxy.command()[1:]))
    findings = [each for each in report["findings"] if each["check"] != "dns"]
    assert "kube-proxy serves this node" in findings[0]["cause"]
    assert [each for each in findings if each["status"] in ("warn", "fail")] == []
    assert "connect" in {each["check"] for each in findings}


def troubles(done):
    findings = json.loads(done.stdout)["findings"]
    return [f"{f['check']}: {f['cause']}" for f in findings if f["status"] in ("warn", "fail")]


def test_a_healthy_node_is_ready_and_is_left_as_it_was(node, preflight):
    before = node.rules()
    done = preflight()
    assert (done.returncode, done.stderr) == (0, ""), done.stdout
    lines = done.stdout.splitlines()
    assert [line.split()[0] for line in lines] == ["ok"] * 5 + ["go:"]
    assert f"agrees with kube-proxy's {node.proxy.setup} rules" in done.stdout
    assert node.rules() == before
    assert rules.installed(node.proxy) == {("kube-proxy", node.proxy.setup)}


def test_each_frontend_that_a_stuck_kube_proxy_has_wrong_is_named(node, preflight):
    cluster, web = node.cluster, node.web
    gone = cluster.service("a1")
    node.proxy.process.send_signal(signal.SIGSTOP)
    try:
        with cluster.unsynced():
            gone.delete()
            web.set_endpoints("a1", "a2")
            web.update(loadBalancerSourceRanges=["10.0.0.0/8"])
            new = cluster.service()
        done, text = preflight("-ojson"), preflight().stdout
    finally:
        node.proxy.process.send_signal(signal.SIGCONT)
        cluster.sync()
    report = json.loads(done.stdout)
    assert (done.returncode, report["safe"]) == (1, False)
    a2, b1 = (f"forwarded to {cluster.address(pod)}:8080 and 1 other" for pod in ("a2", "b1"))
    at = {target: f"{target.address}:80/tcp" for target in web.frontends}
    at[web.node_port] = f"*:{web.node_port.port}/tcp"
    assert {(c["frontend"], c["kubeProxy"], c["kproxy"]) for c in report["changes"]} == {
        *((frontend, b1, a2) for frontend in at.values()),
        (at[web.load_balancer_ip], "open to anyone", "open to 10.0.0.0/8"),
        (f"{new.cluster_ip.address}:80/tcp", "not served", "rejected"),
        (
            f"{gone.cluster_ip.address}:80/tcp",
            f"forwarded to {cluster.address('a1')}:8080",
            "not served",
        ),
    }
    assert f"default/{web.name}:80 at {at[web.cluster_ip]}: now {b1}; then {a2}" in text
    assert text.endswith("look before you swap node-a\n")


def test_a_change_on_its_way_is_no_disagreement(node, preflight, monkeypatch):
    def catch_up(_seconds):
        node.proxy.process.send_signal(signal.SIGCONT)
        node.cluster.sync()

    monkeypatch.setattr("kproxy.diagnosis.preflight.time", SimpleNamespace(sleep=catch_up))
    node.proxy.process.send_signal(signal.SIGSTOP)
    with node.cluster.unsynced():
        node.web.set_endpoints("b1")
    assert troubles(preflight("-ojson")) == []
    node.cluster.expect("pod", node.web.cluster_ip, {"b1"})


def test_flags_that_are_not_kube_proxys_show_in_what_they_change(preflight):
    done = preflight("--masquerade-all", "--profiling", "--cluster-cidr=10.0.0.0/8")
    assert done.returncode == 1
    assert "from pod: now client address kept; then masqueraded" in done.stdout
    assert "--profiling has no effect" in done.stdout
    assert "pods are 10.244.0.0/16, but kproxy's would be 10.0.0.0/8" in done.stdout
    assert len(done.stdout.splitlines()) <= 24
    assert "the cluster has no Node nobody" in preflight("--hostname-override=nobody").stdout


def test_neighbours_that_need_attention_are_named(node, preflight):
    run = node.proxy.run
    if node.proxy.setup is Setup.NFTABLES:
        run("nft", "add table ip calico")
        [trouble] = troubles(preflight("-ojson"))
        run("nft", "delete table ip calico")
        assert "`nftablesMode: Auto`" in trouble
        return
    unset = preflight("--proxy-mode=")
    assert unset.returncode == 0
    assert "kproxy would use nftables in place of iptables-legacy" in unset.stdout
    jump = ["PREROUTING", "-t", "nat", "-w", "-i", "tun0", "-j", "KUBE-SERVICES"]
    run("iptables", "-A", *jump)
    run("iptables", "-w", "-P", "FORWARD", "DROP")
    mode, jumps, firewall = troubles(preflight("-ojson", "--proxy-mode=nftables"))
    run("iptables", "-w", "-P", "FORWARD", "ACCEPT")
    run("iptables", "-D", *jump)
    assert "node ports answer only on the node's primary addresses" in mode
    assert jumps.endswith("nat PREROUTING to KUBE-SERVICES")
    assert "FORWARD chain policy is DROP" in firewall


def test_a_node_without_kube_proxys_rules_is_not_called_ready(netns, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("kproxy.logs.configure", lambda settings: None)
    path = tmp_path / "web.json"
    path.write_text(json.dumps(objects.service("web", [IPV4], [objects.port(80)])))
    with netns.entered():
        assert main(["preflight", "-f", str(path)]) == 1
    assert "kube-proxy has no rules here" in capsys.readouterr().out
    assert netns.run("nft", "list", "ruleset") == ""


def test_the_layout_of_later_releases_is_read(netns):
    """No endpoint has a chain, and one rule marks for every ClusterIP."""
    verdicts = "inet_proto . inet_service : verdict"
    script = f"""table ip kube-proxy {{
        set cluster-ips {{ type ipv4_addr; elements = {{ 10.96.0.1 }}; }}
        chain service-web {{
            meta l4proto tcp dnat ip addr . port to numgen random mod 2 map {{
                0 : 10.244.0.1 . 81, 1 : 10.244.0.2 . 82 }}
        }}
        map service-ips {{
            type ipv4_addr . {verdicts}; elements = {{ 10.96.0.1 . tcp . 80 : goto service-web }}
        }}
        map no-endpoint-services {{ type ipv4_addr . {verdicts}; }}
        map firewall-ips {{ type ipv4_addr . {verdicts}; }}
        map service-nodeports {{ type {verdicts}; }}
        map no-endpoint-nodeports {{ type {verdicts}; }}
        chain services {{
            ip daddr @cluster-ips ip saddr != 10.244.0.0/16 mark set mark or 0x4000
            ip daddr . meta l4proto . th dport vmap @service-ips
        }}
    }}"""
    netns.run("nft", "-f", "-", input=script)
    with netns.entered():
        frontends = nftables.read(net.Family.IPV4).frontends
    outcomes = frontends[Frontend(net.parse_ip("10.96.0.1"), net.Protocol.TCP, 80)].outcomes
    assert [outcomes[client].masquerade for client in Client] == [False, True, True]
    assert set(map(str, outcomes[Client.POD].endpoints)) == {"10.244.0.1:81", "10.244.0.2:82"}


@pytest.mark.only_in_mode("nftables")
def test_a_node_that_has_been_swapped_is_no_cause_to_look(cluster, kproxy):
    done = kproxy("preflight")
    assert done.returncode == 0, done.stdout
    assert "kproxy has taken this node over" in done.stdout
