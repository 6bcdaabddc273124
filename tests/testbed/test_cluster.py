"""What scenarios may assume once `Cluster.sync` returns."""

import os
import shutil

import pytest

from hack.testbed.network import Family
from hack.testbed.probe import REFUSED

SLOW_RESTORE = """#!/bin/sh
while IFS= read -r line; do
    commit="$commit$line
"
    if [ "$line" = COMMIT ]; then
        sleep 0.1
        printf %s "$commit" | {program} "$@" || exit
        commit=
    fi
done
"""


@pytest.fixture
def cluster(fresh_cluster, tmp_path):
    """Its proxy's iptables takes a while over each commit."""
    env = fresh_cluster.proxy.env
    for name in ("iptables-nft-restore", "ip6tables-nft-restore"):
        script = tmp_path / name
        script.write_text(SLOW_RESTORE.format(program=shutil.which(name)))
        script.chmod(0o755)
    env["PATH"] = f"{tmp_path}{os.pathsep}{env['PATH']}"
    fresh_cluster.proxy.restart()
    return fresh_cluster


@pytest.mark.only_in_mode("iptables-nft")
def test_sync_waits_for_the_filter_commit_that_follows_nat(cluster):
    with cluster.batch():
        # While the first one's sync runs, the second joins the sentinel in the next.
        _, web = (cluster.service("a1", families=list(Family)) for _ in range(2))
    wrong = [web.frontend("cluster_ip", family)._replace(port=81) for family in Family]
    cluster.expect("pod", wrong, {REFUSED})


@pytest.mark.setups("unset")
def test_sync_waits_for_the_iptables_rules_that_follow_the_table(cluster):
    with cluster.batch():
        options = {"families": list(Family), "externalTrafficPolicy": "Local"}
        _, web = (cluster.load_balancer("a1", **options) for _ in range(2))
    for program in ("ip6tables-save", "iptables-save"):
        assert f"--dport {web.spec['healthCheckNodePort']} " in cluster.proxy.run(program)
