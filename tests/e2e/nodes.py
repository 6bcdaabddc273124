"""Whose rules the nodes have, as the host's own nft and iptables see them."""

import re

from tests.e2e.cluster import ROOT, Cluster
from tests.e2e.machine import Machine


def proxies_with_rules(machine: Machine) -> set[str]:
    rules = machine.run("sh", "-ec", "nft list tables; iptables-nft-save; iptables-legacy-save")
    telltales = {"kproxy": r"^table ip6? kproxy|^:KPROXY", "kube-proxy": r"^:KUBE-SVC-"}
    return {proxy for proxy, telltale in telltales.items() if re.search(telltale, rules, re.M)}


def await_rules(cluster: Cluster, *expected: set[str]) -> None:
    """Wait until each node has the rules of just these proxies."""
    cluster.until(
        lambda: tuple(map(proxies_with_rules, cluster.machines)) == expected,
        f"the nodes to have the rules of {expected}",
    )


def clean(cluster: Cluster) -> None:
    """Run the shipped clean-up, the way its header says."""
    manifest = ROOT / "deploy/cleanup"
    cluster.kubectl("apply", "--filename", manifest)
    cluster.await_rollout("kube-system", "daemonset/kproxy-cleanup")
    cluster.kubectl("delete", "--cascade=foreground", "--filename", manifest)
