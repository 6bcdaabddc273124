"""`kubectl kproxy`, with nothing but ~/.kube/config, while the nodes move over from kube-proxy."""

import json
import sys

import pytest

from tests.e2e import images, nodes
from tests.e2e.cluster import DEADLINE

DAEMONSET = "daemonset/kube-proxy"


@pytest.fixture(scope="module", autouse=True)
def kube_proxy(cluster):
    cluster.kubeadm("addon", "kube-proxy")
    cluster.await_rollout("kube-system", DAEMONSET)
    nodes.await_rules(cluster, {"kube-proxy"}, {"kube-proxy"})
    yield
    cluster.kubectl("delete", "--cascade=foreground", "-n", "kube-system", DAEMONSET)
    for machine in cluster.machines:
        machine.node.run(sys.executable, "-m", "kproxy", "--cleanup")
    nodes.await_rules(cluster, set(), set())


def test_explain_takes_kube_proxys_settings_from_the_cluster(plugin):
    done = plugin("-n", "default", "explain", "kubernetes", "--hostname-override=node-b")
    assert "from pod: forwarded to Cluster endpoints, client address kept" in done.stdout
    assert "from node, outside: forwarded to Cluster endpoints, masqueraded" in done.stdout
    assert "ConfigMap kube-system/kube-proxy" in done.stdout


def test_preflight_runs_on_every_node_and_leaves_no_pod(cluster, plugin):
    done = plugin("preflight", "--all-nodes")
    assert done.returncode == 0
    assert done.stdout.startswith("2 nodes agree: node-a, node-b\n")

    missing = plugin("preflight", "--node=node-b", "--image=Not an image")
    assert missing.returncode == 2
    assert "name kproxy's image with --image" in missing.stderr
    pods = ["get", "pods", "-n", "kube-system", "--output=name"]
    cluster.until(lambda: "preflight" not in cluster.kubectl(*pods), "the pods to be deleted")


def test_doctor_tells_the_canary_from_the_node_on_kube_proxy(cluster, plugin):
    def kubectl(*arguments):
        cluster.kubectl("--namespace=kube-system", *arguments)

    kubectl("patch", DAEMONSET, "-p", '{"spec":{"updateStrategy":{"type":"OnDelete"}}}')
    kubectl("set", "image", DAEMONSET, f"kube-proxy={images.KPROXY}")
    canary = ["--selector=k8s-app=kube-proxy", "--field-selector=spec.nodeName=node-b"]
    kubectl("delete", "pod", *canary, f"--timeout={DEADLINE}s")
    nodes.await_rules(cluster, {"kube-proxy"}, {"kproxy"})

    done = plugin("doctor", "kubernetes", "--all-nodes", "-ojson")
    report = json.loads(done.stdout)
    assert (done.returncode, len(report["groups"])) == (0, 2)
    assert "kube-proxy serves this node" in report["nodes"]["node-a"]["findings"][0]["cause"]
    passed = {f["check"] for f in report["nodes"]["node-b"]["findings"] if f["status"] == "ok"}
    assert {"kproxy", "drift", "connect"} <= passed
