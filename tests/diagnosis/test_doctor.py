"""Faults staged in a real kernel, and what `doctor` makes of them."""

import json

import pytest

from hack.testbed import objects
from hack.testbed.network import IPV4, Family
from hack.testbed.services import unready

pytestmark = pytest.mark.only_in_mode("nftables")


def stage(cluster, host, do, undo):
    host.run(*do.split())
    cluster.defer(host.run, *undo.split())


def test_a_healthy_service_passes_every_check(cluster, kproxy):
    web = cluster.load_balancer("a1", "b1")
    done = kproxy("doctor", f"default/{web.name}")
    assert done.returncode == 0
    assert "tried 2 of 2 directly, and each accepts" in done.stdout
    assert done.stdout.count("all 10 connections") == 4


def test_half_of_connections_fail_because_of_the_pod_network(cluster, doctor):
    web, node_b = cluster.service("a1", "a2", "b1", "b2"), cluster.network.node_b
    for pod in ("b1", "b2"):
        route = f"{cluster.address(pod)} dev veth-{pod}"
        stage(cluster, node_b, f"ip route del {route}", f"ip route add {route}")

    findings = doctor(web.name)
    assert findings["pod network"].startswith("fail: the endpoints on node-b are unreachable even")
    assert "(No route to host)" in findings["pod network"]
    assert "where 50% of connections go" in findings["pod network"]
    assert findings.keys() <= {"pod network", "connect"}


def test_a_selector_that_matches_no_pods(cluster, doctor):
    web = cluster.service(selector={"app": "wbe"})
    web.set_endpoints()
    [finding] = doctor(web.name).values()
    assert finding.startswith("fail")
    assert "its selector app=wbe matches no pods" in finding


def test_no_pod_is_ready(cluster, doctor):
    web = cluster.service(unready("a1"), unready("b1"), selector={"app": "web"})
    web.patch({"metadata": {"labels": {"k8s-app": "kube-dns"}}})
    web.update(ports=[objects.port(53)])
    findings = doctor(web.name)
    assert findings["endpoints"].startswith(
        f"fail: default/{web.name}:53 has 2 endpoints, but none"
    )
    assert findings["dns"] == findings["endpoints"]


def test_a_local_load_balancer_with_no_endpoint_here_is_as_expected(cluster, doctor):
    web = cluster.load_balancer("b1", externalTrafficPolicy="Local")
    findings = doctor(web.name)
    assert findings.keys() == {"traffic policy", "health port"}
    assert findings["traffic policy"].startswith("note")
    assert "that is expected" in findings["traffic policy"]
    assert findings["health port"].startswith("ok")
    assert "answers 503 for 0 local endpoints" in findings["health port"]


def test_a_webhook_is_unreachable_from_a_node_with_no_route_to_services(cluster, doctor):
    webhook, route = cluster.service("b1"), f"default via {cluster.address('gateway')}"
    stage(cluster, cluster.proxy.node, f"ip route del {route}", f"ip route add {route}")
    assert cluster.outcomes("pod", webhook.cluster_ip) == {"b1"}

    [finding] = doctor(webhook.name).values()
    assert finding.startswith("fail: 10 of 10")
    assert "calling a webhook, cannot reach it from this node's own network" in finding
    assert f"the node has no route to {webhook.cluster_ip.address}" in finding


def test_a_webhook_is_unreachable_from_a_node_that_its_pod_keeps_out(cluster, doctor):
    webhook, pod = cluster.service("b1"), cluster.network["b1"]
    rule = f"INPUT -s {cluster.address('node-a')} -p tcp -j DROP"
    stage(cluster, pod, f"iptables-nft -A {rule}", f"iptables-nft -D {rule}")
    assert cluster.outcomes("pod", webhook.cluster_ip) == {"b1"}

    findings = doctor(webhook.name)
    assert "cannot reach it from this node's own network" in findings["connect"]
    assert "(no answer in 2 s)" in findings["endpoints"]
    assert "NetworkPolicy" in findings["endpoints"]


def test_a_frontend_that_keeps_the_node_out_is_named(cluster, doctor):
    web = cluster.load_balancer("a1", loadBalancerSourceRanges=["203.0.113.0/24"])
    [finding] = doctor(f"{web.load_balancer_ip.address}:80").values()
    assert "loadBalancerSourceRanges keeps this node out" in finding


def test_a_file_that_is_not_applied_is_no_drift(cluster, doctor, tmp_path):
    path = tmp_path / "new.json"
    path.write_text(
        json.dumps(objects.service("new", [IPV4], [objects.port(80)], clusterIP="10.96.0.99"))
    )
    assert doctor("-f", str(path)) == {}


@pytest.mark.setups("unset", "nftables")
def test_each_fault_of_the_node_is_found(cluster, doctor):
    node = cluster.proxy.node
    cluster.proxy.process.stop()
    web = cluster.service("a1", families=list(Family))
    node.sysctl({"ipv4/ip_forward": 0})
    cluster.defer(node.sysctl, {"ipv4/ip_forward": 1})
    stage(cluster, node, "iptables-nft -P FORWARD DROP", "iptables-nft -P FORWARD ACCEPT")
    stage(
        cluster,
        node,
        "nft add table ip kube-proxy { chain services {}; }",
        "nft delete table ip kube-proxy",
    )
    stage(cluster, node, "ip link add cni0 type bridge", "ip link del cni0")
    node.ip("address add 10.244.1.254/32 dev cni0")
    # The setting exists only once br_netfilter is loaded.
    node.run("sysctl", "--ignore", "-w", "net.bridge.bridge-nf-call-iptables=0")

    findings = doctor(*cluster.proxy.command()[1:])
    failed = {"kproxy", "forwarding", "bridge", "kube-proxy", "drift", "pod path", "node path"}
    # With the mode unset, kproxy's own rule in FORWARD accepts packets before the policy applies.
    if cluster.proxy.configured_mode:
        failed.add("firewall")
    assert {check for check, text in findings.items() if text.startswith("fail")} == failed, (
        findings
    )
    assert f"default/{web.name}" in findings["drift"]


def test_the_node_is_checked_even_without_the_api(doctor):
    findings = doctor("--kubeconfig=/absent")
    assert findings.keys() == {"api"}
    assert findings["api"].startswith("fail")
    assert "/absent" in findings["api"]
