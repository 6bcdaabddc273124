"""Dashboards and alerts that were written for kube-proxy find the same series."""

from datetime import UTC, datetime
from functools import partial

import pytest
from prometheus_client.parser import text_string_to_metric_families

from hack.testbed import objects, wait
from hack.testbed.cluster import Cluster
from hack.testbed.proxy import UNSET, Implementation, Setup

SHARED = ("kubeproxy_", "rest_client_", "process_")
# These describe the insides of Go's client and runtime. docs/compatibility.md lists them.
LEFT_OUT = (
    "rest_client_exec_plugin_",
    "rest_client_transport_",
    "process_network_",
    "process_virtual_memory_max_bytes",
)
LAST_TO_APPEAR = {
    "kubeproxy_conntrack_reconciler_sync_duration_seconds",
    "kubeproxy_network_programming_duration_seconds",
}


def shapes(proxy):
    """Each family's type, label names and buckets."""
    return {
        family.name: (
            family.type,
            {name for sample in family.samples for name in sample.labels},
            {sample.labels["le"] for sample in family.samples if "le" in sample.labels},
        )
        for family in text_string_to_metric_families(proxy.metrics().text)
        if family.name.startswith(SHARED) and not family.name.startswith(LEFT_OUT)
    }


def exercised(control_plane, implementation, setup, folder):
    with Cluster(control_plane, implementation, setup, folder / implementation) as cluster:
        dns = cluster.service("a1", protocol="UDP")
        assert cluster.flow("pod", dns.cluster_ip).outcome() == "a1"
        changed = objects.endpoint_slice(f"{dns.name}-main-ipv4", dns.name, cluster.family, [], [])
        now = datetime.now(UTC).isoformat()
        changed["metadata"]["annotations"] = {
            "endpoints.kubernetes.io/last-change-trigger-time": now
        }
        cluster.api.replace(changed)
        cluster.proxy.health("/healthz")
        cluster.proxy.health("/livez")
        for name in LAST_TO_APPEAR:
            wait.until(partial(cluster.proxy.metric, f"{name}_count"), f"a sample of {name}")
        return shapes(cluster.proxy)


@pytest.mark.parametrize("mode", [UNSET, Setup.NFTABLES, Setup.IPTABLES_NFT])
@pytest.mark.usefixtures("fit_for_kube_proxy")
def test_every_metric_family_of_kube_proxy_has_its_twin(control_plane, mode, tmp_path):
    theirs = exercised(control_plane, Implementation.KUBE_PROXY, mode, tmp_path)
    ours = exercised(control_plane, Implementation.KPROXY, mode, tmp_path)
    if mode is UNSET:
        # These series describe the back end, which for kproxy is nftables.
        theirs = {name: shape for name, shape in theirs.items() if "_iptables_" not in name}
    assert {name: ours.get(name) for name in theirs} == theirs
    # kube-proxy shows a labelled counter only once it has counted something.
    assert all(name.endswith(("_failures", "_entries")) for name in ours.keys() - theirs.keys())
