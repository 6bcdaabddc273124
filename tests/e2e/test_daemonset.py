"""deploy/daemonset.yaml, unedited, on a cluster that has no kube-proxy."""

import base64
import json
import re
import subprocess
from functools import partial
from string import Template
from subprocess import PIPE

import pytest

from hack.testbed import wait, web
from hack.testbed.network import IPV4
from kproxy import __version__
from tests.e2e import nodes
from tests.e2e.cluster import ROOT
from tests.e2e.workload import (
    HEALTH_CHECK_PORT,
    LOAD_BALANCER_IP,
    MANIFESTS,
    NAMESPACE,
    NODE_PORT,
    STICKY_IP,
    answers,
)

MANIFEST = ROOT / "deploy/daemonset.yaml"
SELECTOR = "app.kubernetes.io/name=kproxy"
NODES = {"node-a", "node-b"}


@pytest.fixture(scope="module", autouse=True)
def installed(cluster, workload):
    cluster.kubectl("apply", "--filename", MANIFEST)
    cluster.await_rollout("kube-system", "daemonset/kproxy")
    workload.deploy()
    yield
    cluster.kubectl("delete", "--cascade=foreground", "--filename", MANIFEST)
    nodes.clean(cluster)
    nodes.await_rules(cluster, set(), set())


def pod_names(cluster):
    return [pod["metadata"]["name"] for pod in cluster.pods("kube-system", SELECTOR)]


def in_pod(cluster, *command):
    """Run a command beside the worker's kproxy."""
    return kubectl(cluster, "exec", pod_names(cluster)[-1], "--", *command)


def nodes_that_answer(*arguments):
    return {answer.partition(" ")[0] for answer in answers(*arguments)}


def kubectl(cluster, *arguments):
    return cluster.kubectl("--namespace=kube-system", *arguments)


def configure(cluster, **data):
    kubectl(cluster, "patch", "configmap/kproxy", "--patch", json.dumps({"data": data}))


def replace_the_workers_pod(cluster):
    """Return the name of the new one."""
    old = pod_names(cluster)
    kubectl(cluster, "delete", "pod", old[-1])
    [new] = cluster.until(lambda: set(pod_names(cluster)) - set(old), "a new pod")
    return new


def test_a_pod_reaches_a_service_and_the_api_server_by_name(workload):
    *_, service, api_server = workload.check().splitlines()
    assert re.search(r"answers: node-[ab] 10\.244\.", service)
    assert api_server.endswith("answers: ok")


def test_the_pod_finds_the_api_server_and_the_pod_network(cluster):
    assert "server: https://node-a:6443" in in_pod(
        cluster, "cat", "/var/lib/kproxy/kubeconfig.conf"
    )
    assert "10.244.0.0/16" in web.get(cluster.worker.node, "127.0.0.1", 10249, "/configz").text


def test_the_metrics_port_is_closed_to_the_network(cluster):
    assert web.get(cluster.outside, cluster.worker.address, 10249, "/configz").status == 0


def test_the_images_python_has_the_systems_certificate_authorities(cluster):
    count = "import ssl; print(ssl.create_default_context().cert_store_stats()['x509_ca'])"
    assert int(in_pod(cluster, "/opt/kproxy/bin/python", "-c", count)) > 100


def test_it_starts_once_and_warns_of_nothing(cluster):
    for pod in cluster.pods("kube-system", SELECTOR):
        statuses = pod["status"]["initContainerStatuses"] + pod["status"]["containerStatuses"]
        assert [status["restartCount"] for status in statuses] == [0, 0, 0]
        log = cluster.kubectl(
            "logs", "-n", "kube-system", pod["metadata"]["name"], "--all-containers"
        )
        assert "in mode nftables" in log
        # These kubelets leave OOM scores alone.
        lines = [line for line in log.splitlines() if "oom_score_adj" not in line]
        assert [line for line in lines if " INFO " not in line] == []


def test_the_main_container_has_two_capabilities_and_none_of_the_nodes_credentials(cluster):
    net_admin, net_raw = 1 << 12, 1 << 13
    assert f"CapEff:\t{net_admin | net_raw:016x}" in in_pod(cluster, "cat", "/proc/1/status")
    mounts = in_pod(cluster, "cat", "/proc/1/mounts")
    assert re.search(r"^\S+ / \S+ ro,", mounts, re.MULTILINE)
    assert "/etc/kubernetes" not in mounts
    assert "/host/var/lib" not in mounts


def test_the_init_container_sets_the_sysctls(cluster):
    names = ["netfilter/nf_conntrack_tcp_be_liberal", "ipv4/conf/all/route_localnet"]
    assert [cluster.worker.read(f"/proc/sys/net/{name}") for name in names] == ["1\n", "1\n"]


def test_the_image_runs_the_command_of_kops_static_pod(cluster):
    wrapper = ["/go-runner", "--log-file=/dev/shm/log", "--also-stdout"]
    output = in_pod(cluster, *wrapper, "/usr/local/bin/kube-proxy", "--version")
    assert __version__ in output
    assert in_pod(cluster, "cat", "/dev/shm/log") == output


def test_each_node_spreads_a_cluster_ip_and_a_node_port_over_both_pods(cluster, workload):
    for machine in cluster.machines:
        wait.eventually(partial(nodes_that_answer, machine.node, workload.cluster_ip), NODES)
        wait.eventually(
            partial(nodes_that_answer, cluster.outside, machine.address, NODE_PORT), NODES
        )


def test_a_local_load_balancer_keeps_to_its_node_and_shows_the_client(cluster):
    client = cluster.outside.addresses[IPV4]
    assert answers(cluster.outside, LOAD_BALANCER_IP) == {f"node-a {client}"}
    address = cluster.control_plane.address
    wait.eventually(lambda: web.get(cluster.outside, address, HEALTH_CHECK_PORT).status, 200)


def test_affinity_keeps_a_client_on_one_pod(cluster):
    assert nodes_that_answer(cluster.worker.node, STICKY_IP) in ({"node-a"}, {"node-b"})


def test_the_api_server_calls_a_webhook_behind_a_service(cluster, tmp_path):
    name, key, certificate = "webhook.default.svc", tmp_path / "key", tmp_path / "certificate"
    request = f"openssl req -x509 -nodes -subj /CN={name} -addext subjectAltName=DNS:{name}"
    cluster.run(*request.split(), "-keyout", key, "-out", certificate)
    cluster.kubectl("create", "secret", "tls", "webhook", f"--key={key}", f"--cert={certificate}")
    bundle = base64.b64encode(certificate.read_bytes()).decode()
    manifest = Template((MANIFESTS / "webhook.yaml").read_text()).substitute(CA_BUNDLE=bundle)
    cluster.kubectl("apply", "--filename=-", input=manifest)

    def is_refused():
        try:
            cluster.kubectl("create", "quota", "any", "--dry-run=server")
        except RuntimeError as error:
            if "refused by the webhook's pod" not in str(error):
                raise
            return True
        return False

    cluster.until(is_refused, "the webhook's answer")


def test_a_pod_scrapes_each_node_once_the_metrics_port_is_opened(cluster, workload):
    opened = MANIFEST.read_text().replace("127.0.0.1", "0.0.0.0")
    cluster.kubectl("apply", "--filename=-", input=opened)
    cluster.await_rollout("kube-system", "daemonset/kproxy")
    for pod in cluster.pods("kube-system", SELECTOR):
        ports = {port["name"]: port for port in pod["spec"]["containers"][0]["ports"]}
        url = f"http://{pod['status']['podIP']}:{ports['metrics']['containerPort']}/metrics"
        assert "kubeproxy_sync_proxy_rules_duration_seconds_count" in workload.get_from_pod(url)


def test_no_connection_fails_while_the_deployment_is_rolled(cluster, workload):
    with workload.without_failures():
        workload.replace_pods()
    assert len(cluster.pods(NAMESPACE, "app=web")) == 2


def test_no_connection_is_refused_though_pods_close_their_port_on_sigterm(workload):
    # The first roll brings in such pods. A connection in a closing port's accept queue is reset,
    # and no proxy can retry it.
    workload.replace_pods("CLOSE_ON_SIGTERM=1")
    with workload.without_failures(allowed="reset by peer|Broken pipe|closed connection"):
        workload.replace_pods("CLOSE_ON_SIGTERM=2")
        workload.replace_pods("CLOSE_ON_SIGTERM-")


def test_top_connections_and_trace_reach_every_node_from_outside(cluster, workload, plugin):
    web_pods = {f"{NAMESPACE}/{p['metadata']['name']}" for p in cluster.pods(NAMESPACE, "app=web")}
    hold = (
        "import socket, sys; s = socket.create_connection(('web', 80)); print(flush=True); input()"
    )
    command = [
        "env",
        *cluster.environment,
        "kubectl",
        "exec",
        "-i",
        "-n",
        NAMESPACE,
        "client",
        "--",
    ]
    with cluster.control_plane.node.entered():
        client = subprocess.Popen([*command, "python3", "-c", hold], stdin=PIPE, stdout=PIPE)
    with client:
        assert client.stdout.readline() == b"\n"
        top = json.loads(plugin("top", "-n", NAMESPACE, "web", "-ojson").stdout)
        counted = json.loads(
            plugin("connections", f"{NAMESPACE}/web", "--all-nodes", "-ojson").stdout
        )
        client.communicate(b"\n")
    [service] = top["services"]
    assert set(top["nodes"]) == set(counted["nodes"]) == NODES
    assert {(e["pod"], e["workload"]) for e in service["endpoints"]} == {
        (pod, "Deployment/web") for pod in web_pods
    }
    assert f"{NAMESPACE}/client" in [each["pod"] for each in service["clients"]]
    assert min(counted["live"], service["live"]) >= 1

    traced = plugin("trace", "-n", NAMESPACE, "web", "--all-nodes")
    assert traced.returncode == 0
    assert traced.stdout.startswith(f"{NAMESPACE}/web, on node-a, and likewise on node-b\n")
    assert (
        plugin("trace", "-n", NAMESPACE, "web", "--all-nodes", "--from=pod/client").returncode == 0
    )
    assert "use --node or --all-nodes" in plugin("connections", "--hostname-override=node-a").stderr


def test_no_connection_fails_while_kproxy_is_rolled(cluster, workload):
    old = pod_names(cluster)
    with workload.without_failures(f"http://{LOAD_BALANCER_IP}"):
        kubectl(cluster, "rollout", "restart", "daemonset/kproxy")
        cluster.await_rollout("kube-system", "daemonset/kproxy")
    assert not set(old) & set(pod_names(cluster))


def test_the_kernel_has_just_the_rules_that_the_images_nft_would_write(cluster):
    assert in_pod(cluster, "nft", "--version").startswith("nftables v1.1.")
    assert "sticky" in in_pod(cluster, "kproxy", "services")
    assert in_pod(cluster, "sh", "-c", "kproxy diff 2>&1") == ""


def test_the_hosts_nft_and_the_images_work_beside_each_others_tables(cluster, workload):
    host = cluster.worker
    table = "table ip host { set peers { type ipv4_addr . inet_service; }; }"
    host.run("nft", table)
    host.run("nft", "add element ip host peers { 192.0.2.1 . 80 }")
    for listing in (host.run("nft", "list ruleset"), in_pod(cluster, "nft", "list ruleset")):
        assert "192.0.2.1 . 80" in listing
        assert workload.cluster_ip in listing
    # This has the image's nft write a whole table while the host's is there.
    host.run("nft", "delete table ip kproxy")
    cluster.until(lambda: in_pod(cluster, "kproxy", "diff") == "", "the repair")
    assert workload.cluster_ip in host.run("nft", "list ruleset")
    assert nodes_that_answer(host.node, workload.cluster_ip) == NODES
    host.run("nft", "delete table ip host")


def test_a_pod_that_cannot_sync_is_not_ready_and_says_what_to_change(cluster):
    def await_log(pod, text):
        cluster.until(lambda: re.search(text, kubectl(cluster, "logs", pod)), f"{text} in the log")
        assert web.get(cluster.outside, cluster.worker.address, 10256, "/readyz").status in (0, 503)

    configure(cluster, apiServer="https://node-a:6444")
    await_log(replace_the_workers_pod(cluster), r"cannot reach .* https://node-a:6444: .*apiServer")

    kubectl(cluster, "delete", "clusterrolebinding/kproxy")
    configure(cluster, apiServer="")
    await_log(replace_the_workers_pod(cluster), r'cannot list resource "\w+".* grant that right')

    cluster.kubectl("apply", "--filename", MANIFEST)
    cluster.await_rollout("kube-system", "daemonset/kproxy")


# These come last, because they leave the DaemonSet in iptables mode.
@pytest.mark.parametrize("flavor", ["legacy", "nft"])
def test_iptables_mode_needs_no_more_privileges(cluster, workload, flavor):
    config = cluster.get("-n", "kube-system", "configmap/kproxy")["data"]["config.conf"]
    configure(cluster, **{"config.conf": config.replace('mode: ""', "mode: iptables")})
    flags = "/spec/template/spec/containers/0/args"
    patch = [
        {"op": "add", "path": f"{flags}/-", "value": f"--iptables-flavor={flavor}"},
        {"op": "add", "path": "/spec/updateStrategy/rollingUpdate/maxUnavailable", "value": 2},
    ]

    def have_switched():
        logs = [kubectl(cluster, "logs", pod) for pod in pod_names(cluster)]
        return all(f"in mode iptables ({flavor})" in log and "removed" in log for log in logs)

    with workload.without_failures(f"http://{LOAD_BALANCER_IP}"):
        kubectl(cluster, "patch", "daemonset/kproxy", "--type=json", "--patch", json.dumps(patch))
        cluster.await_rollout("kube-system", "daemonset/kproxy")
        cluster.until(have_switched, "the rules of the last mode to go")
    assert nodes_that_answer(cluster.worker.node, workload.cluster_ip) == NODES
