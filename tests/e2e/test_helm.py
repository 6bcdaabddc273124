"""The steps of docs/install.md with real helm: beside kube-proxy, in its place, and back.

The worker keeps kubelet's kubeconfig where k3s does. The tests are steps, and run in this order.
"""

import pytest

from hack.manifests import CHART
from hack.testbed import web
from tests.e2e import nodes
from tests.e2e.cluster import DEADLINE
from tests.e2e.workload import LOAD_BALANCER_IP

OURS, THEIRS = {"kproxy"}, {"kube-proxy"}
KUBEADMS = "/etc/kubernetes/kubelet.conf"
K3S = "/var/lib/rancher/k3s/agent/kubelet.kubeconfig"
WAIT = ["--wait", f"--timeout={DEADLINE}s"]


@pytest.fixture(scope="module", autouse=True)
def kube_proxy(cluster, workload):
    cluster.worker.write(K3S, cluster.worker.read(KUBEADMS))
    cluster.worker.run("rm", KUBEADMS)
    start_kube_proxy(cluster)
    workload.deploy()
    yield
    stop_kube_proxy(cluster)
    cluster.worker.run("mv", K3S, KUBEADMS)
    nodes.clean(cluster)
    nodes.await_rules(cluster, set(), set())


@pytest.fixture(autouse=True)
def _no_connection_fails(workload):
    with workload.without_failures(f"http://{LOAD_BALANCER_IP}"):
        yield


def start_kube_proxy(cluster):
    cluster.kubeadm("addon", "kube-proxy")
    cluster.await_rollout("kube-system", "daemonset/kube-proxy")


def stop_kube_proxy(cluster):
    cluster.kubectl("delete", "--cascade=foreground", "-n", "kube-system", "daemonset/kube-proxy")


def pod_names(cluster):
    pods = cluster.pods("kube-system", "app.kubernetes.io/name=kproxy")
    return [pod["metadata"]["name"] for pod in pods]


def test_a_release_takes_over_when_kube_proxy_stops(cluster):
    cluster.helm("install", "kproxy", CHART)
    nodes.await_rules(cluster, OURS | THEIRS, OURS | THEIRS)
    stop_kube_proxy(cluster)
    cluster.await_rollout("kube-system", "daemonset/kproxy")
    nodes.await_rules(cluster, OURS, OURS)
    assert K3S in cluster.kubectl("logs", "-n", "kube-system", pod_names(cluster)[-1], "-cdiscover")


def test_an_upgrade_that_changes_only_the_config_rolls_the_pods(cluster):
    old = pod_names(cluster)
    values = ["conntrack.udpTimeout=47s", "updateStrategy.rollingUpdate.maxUnavailable=2"]
    cluster.helm("upgrade", "kproxy", CHART, f"--set={','.join(values)}", *WAIT)
    cluster.await_rollout("kube-system", "daemonset/kproxy")
    assert not set(old) & set(pod_names(cluster))
    for machine in cluster.machines:
        assert machine.read("/proc/sys/net/netfilter/nf_conntrack_udp_timeout") == "47\n"
        assert '"47s"' in web.get(machine.node, "127.0.0.1", 10249, "/configz").text


def test_an_upgrade_cannot_turn_the_proxy_into_the_clean_up(cluster):
    with pytest.raises(RuntimeError, match="install one named kproxy-cleanup"):
        cluster.helm("upgrade", "kproxy", CHART, "--set=cleanup=true")
    assert len(pod_names(cluster)) == len(cluster.machines)


def test_uninstalling_and_cleaning_up_leaves_kube_proxy_alone_on_the_nodes(cluster):
    cluster.helm("uninstall", "kproxy", "--cascade=foreground", *WAIT)
    assert pod_names(cluster) == []
    start_kube_proxy(cluster)
    nodes.await_rules(cluster, OURS | THEIRS, OURS | THEIRS)

    cluster.helm("install", "kproxy-cleanup", CHART, "--set=cleanup=true")
    cluster.await_rollout("kube-system", "daemonset/kproxy-cleanup")
    assert [nodes.proxies_with_rules(machine) for machine in cluster.machines] == [THEIRS, THEIRS]
    cluster.helm("uninstall", "kproxy-cleanup", "--cascade=foreground", *WAIT)
    kinds = "daemonsets,configmaps,serviceaccounts,clusterroles,clusterrolebindings,secrets"
    assert "kproxy" not in cluster.kubectl("get", kinds, "-n", "kube-system", "--output=name")
