"""The commands away from any node, against a real API server."""

import json
import subprocess

import pytest

from hack.testbed import objects
from hack.testbed.network import IPV4
from kproxy.cli.main import kubectl_plugin
from kproxy.config.options import API_VERSION, KIND

HEADER = f"apiVersion: {API_VERSION}\nkind: {KIND}\n"
KEPT = "from pod: forwarded to Cluster endpoints, client address kept"


@pytest.fixture
def create(control_plane):
    """Makes an object for the length of the test."""
    made = []
    yield lambda item: made.append(control_plane.api.create(item))
    for item in made:
        control_plane.api.delete(item)


@pytest.fixture
def config_map(create):
    def make(name, key, text):
        metadata = {"name": name, "namespace": "kube-system"}
        create({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": {key: text}})

    return make


@pytest.fixture
def kproxy(control_plane, create, tmp_path, monkeypatch, capsys):
    """`kubectl kproxy`, where ~/.kube/config has an administrator's context and a lesser one."""
    config = json.loads(control_plane.admin_kubeconfig.read_text())
    config["users"] += json.loads(control_plane.kubeconfig.read_text())["users"]
    lesser = {"cluster": "testbed", "user": "proxy", "namespace": "kube-public"}
    config["contexts"].append({"name": "lesser", "context": lesser})
    (tmp_path / ".kube").mkdir()
    (tmp_path / ".kube/config").write_text(json.dumps(config))
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("KUBECONFIG", raising=False)
    monkeypatch.setattr("kproxy.logs.configure", lambda settings: None)
    endpoints = [objects.endpoint("10.244.1.5", "node-a")]
    for item in (
        objects.service("shop", [IPV4], [objects.port(80)]),
        objects.endpoint_slice("shop", "shop", IPV4, [objects.port(8080)], endpoints),
    ):
        item["metadata"]["namespace"] = "kube-public"
        create(item)

    def run(*argv):
        with control_plane.namespace.entered():
            return subprocess.CompletedProcess(argv, kubectl_plugin(argv), *capsys.readouterr())

    return run


def test_the_cluster_and_namespace_are_found_as_by_kubectl(kproxy, monkeypatch, tmp_path):
    assert "there is no Service default/shop" in kproxy("explain", "shop").stderr
    for flags in (["-n", "kube-public"], ["--context", "lesser"]):
        assert kproxy(*flags, "explain", "shop").stdout.startswith("kube-public/shop:80 at")
    assert kproxy("explain", "kubernetes", "--context=lesser", "-ndefault").returncode == 0
    assert len(kproxy("services", "-n", "kube-public").stdout.splitlines()) == 2
    assert "there is no context 'prod'" in kproxy("services", "--context=prod").stderr
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "missing"))
    assert "missing" in kproxy("services").stderr


def test_a_diff_with_a_context_is_against_that_cluster(kproxy, tmp_path):
    path = tmp_path / "shop.yaml"
    path.write_text("kind: Service\nmetadata: {name: shop}\nspec: {ports: [{port: 81}]}")
    done = kproxy("diff", "--context=lesser", f"-f={path}")
    assert done.returncode == 1
    assert "! kube-public/shop loses traffic at 10.96." in done.stdout


def test_explain_takes_the_clusters_settings_or_says_what_it_assumed(kproxy, config_map):
    def explain(*flags):
        return kproxy("explain", "kube-public/shop", *flags).stdout

    assert "assumed kproxy's defaults" in explain()

    config_map("kube-proxy", "config.conf", f"{HEADER}clusterCIDR: 10.244.0.0/16")
    shown = explain()
    assert KEPT in shown
    assert "ConfigMap kube-system/kube-proxy" in shown
    assert "assumed" not in shown
    assert "from pod, node, outside: forwarded to Cluster endpoints, masq" in explain(
        "--masquerade-all"
    )
    assert "assumed kproxy's defaults" in explain("--context=lesser")
    assert "on node-b\n" in explain("--node=node-b")
    assert "10.244.0.0/16" not in kproxy("render").stdout

    config_map("kproxy", "config.conf", HEADER)
    config_map("kubeadm-config", "ClusterConfiguration", "networking: {podSubnet: 10.8.0.0/16}")
    shown = explain("--client=10.8.0.1")
    assert KEPT in shown
    assert "ConfigMap kube-system/kproxy" in shown


def test_settings_that_cannot_be_used_are_named_with_their_line(kproxy, config_map):
    config_map("kube-proxy-config", "config", f"{HEADER}clusterCIDR: nonsense")
    shown = kproxy("explain", "kube-public/shop").stdout
    assert "ConfigMap kube-system/kube-proxy-config:3: clusterCIDR" in shown
    assert "assumed" in shown
