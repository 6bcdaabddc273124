"""The clients that kube-proxy's IPVS mode has pinned keep their endpoints under kproxy."""

import subprocess

import pytest

from hack.testbed import wait
from hack.testbed.cluster import Cluster
from hack.testbed.network import Family
from hack.testbed.proxy import Implementation, Proxy
from tests.faults.support import running_under

PODS = ("a1", "a2", "a3", "b1", "b2")


@pytest.mark.timeout(900)
@pytest.mark.usefixtures("fit_for_kube_proxy")
def test_persistence_templates_are_taken_over(control_plane, setup, tmp_path):
    subprocess.run(["modprobe", "--all", "nf_conntrack", "ip_vs"], check=True)
    flags = ("--proxy-mode=ipvs",)
    with Cluster(control_plane, Implementation.KUBE_PROXY, setup, tmp_path, flags) as cluster:
        web = cluster.load_balancer(*PODS, sessionAffinity="ClientIP", families=list(Family))
        uses = (("pod", "cluster_ip"), ("outside", "node_port"), ("stranger", "node_port"))

        def choices():
            targets = ((client, web.frontend(kind, f)) for client, kind in uses for f in Family)
            return [cluster.probe(*each).outcome for each in targets]

        # IPVS takes a sync piece by piece, and the sentinel may come first.
        wait.eventually(lambda: set(choices()) - set(PODS), set())
        before = choices()
        theirs = cluster.proxy
        theirs.process.stop()
        ours = Proxy(theirs.node, Implementation.KPROXY, setup, tmp_path, theirs.source)
        with running_under(ours, []) as process:
            process.until(lambda: "removed kube-proxy's" in process.output(), "the takeover")
            assert choices() == before
