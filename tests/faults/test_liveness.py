"""/livez fails when a restart would help, and only then."""

import pytest

from hack.testbed import wait
from hack.testbed.workload import Workload
from tests.faults import saboteur
from tests.faults.support import FLAGS, RATE, in_one_setup, logged, nothing_lost, sabotaged

pytestmark = in_one_setup

WATCH = "kproxy.sources.feed:Feed.update"
SYNC = "kproxy.sync.reconciler:Reconciler.sync"
POLL = "kproxy.sync.reconciler:Reconciler.flushed"
TAKEOVER = "kproxy.kube_proxy.disable"
CLEANER = "kproxy.netfilter.conntrack.flows"


def provoke(cluster, switch):
    """Turn the fault on, and make a change that every part has to act on."""
    cluster.proxy.wait_ready()
    switch.touch()
    with cluster.unsynced():
        cluster.service("a1", protocol="UDP")


@pytest.mark.parametrize("part", [WATCH, SYNC, POLL, CLEANER])
def test_a_part_that_dies_ends_the_process_and_the_rules_serve_on(cluster, part, tmp_path):
    web, switch = cluster.service("a1"), tmp_path / "switch"
    with sabotaged(cluster.proxy, saboteur.crash_in, switch, part) as process:
        provoke(cluster, switch)
        assert process.wait() == 1
        assert "ZeroDivisionError" in process.output()
    cluster.expect("pod", web.cluster_ip, {"a1"})


@pytest.mark.parametrize("part", [SYNC, POLL, CLEANER])
def test_a_thread_that_hangs_fails_livez(cluster, part, tmp_path):
    switch = tmp_path / "switch"
    with sabotaged(cluster.proxy, saboteur.hang_in, switch, part):
        provoke(cluster, switch)
        wait.eventually(lambda: cluster.proxy.health("/livez").status, 503)


def test_a_takeover_that_hangs_fails_livez(cluster, tmp_path):
    switch, proxy = tmp_path / "switch", cluster.proxy
    switch.touch()
    proxy.process.stop()
    proxy.run("nft", "add table ip kube-proxy; add chain ip kube-proxy services")
    cluster.defer(proxy.run, "nft", "delete table ip kube-proxy")
    with sabotaged(proxy, saboteur.hang_in, switch, TAKEOVER):
        wait.eventually(lambda: proxy.health("/livez").status, 503)


def test_rules_serve_through_an_api_outage_and_a_restart_within_it(cluster):
    workload, proxy, control_plane = Workload(cluster), cluster.proxy, cluster.control_plane
    resources = ["services", "endpointslices", "nodes"]
    if control_plane.has_service_cidrs:
        resources.append("servicecidrs")

    def staleness():
        return min(proxy.metric("kproxy_api_staleness_seconds", resource=r) for r in resources)

    with nothing_lost(workload.stream(RATE)) as stream:
        control_plane.api_server.kill()
        try:
            logged(proxy.process, "cannot reach the API server")
            wait.until(lambda: staleness() > 2, "two sync periods without news")
            wait.eventually(lambda: proxy.health("/livez").status, 200)

            proxy.process.stop()
            proxy.start(*FLAGS)
            logged(proxy.process, "cannot reach the API server")
            wait.eventually(lambda: proxy.health("/livez").status, 200)
            assert [proxy.health(path).status for path in ("/readyz", "/healthz")] == [503, 503]
            stream.lap()
        finally:
            control_plane.start_api_server()
        proxy.wait_ready()
        assert proxy.health("/healthz").status == 200
        cluster.expect("pod", cluster.service("b1").cluster_ip, {"b1"})
