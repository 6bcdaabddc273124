"""The kernel refusing a sync, one Service or a whole family."""

import pytest

from hack.testbed import rules, wait
from hack.testbed.network import IPV4, IPV6, Family
from hack.testbed.web import get
from hack.testbed.workload import Workload
from tests.faults import saboteur
from tests.faults.manifests import manifest_proxy, outcome, web_manifests, write_manifests
from tests.faults.support import RATE, failed_syncs, nothing_lost, sabotaged

FULL_SYNCS = "kubeproxy_sync_full_proxy_rules_duration_seconds_count"


def timeout_text(setup):
    """How a rule has an affinity timeout of 3661 seconds."""
    return "--seconds 3661" if setup.mode == "iptables" else "timeout 1h1m1s"


def test_while_only_ipv6_syncs_fail_its_old_rules_serve_and_health_says_so(cluster, tmp_path):
    workload, proxy, switch = Workload(cluster), cluster.proxy, tmp_path / "switch"
    dns = cluster.service("a1", protocol="UDP", families=list(Family))
    flows = {family: cluster.flow("pod", dns.frontend("cluster_ip", family)) for family in Family}
    assert {flow.outcome() for flow in flows.values()} == {"a1"}

    def health():
        answer = proxy.health()
        return answer.status, {f: each["healthy"] for f, each in answer.json()["status"].items()}

    with sabotaged(proxy, saboteur.refuse_ipv6, switch), nothing_lost(workload.stream(RATE)):
        proxy.wait_ready()
        switch.touch()
        with cluster.unsynced():
            dns.set_endpoints("b1")
        wait.eventually(flows[IPV4].outcome, "b1")
        wait.eventually(health, (503, {IPV4: True, IPV6: False}))
        assert flows[IPV6].outcome() == "a1"
        assert failed_syncs(proxy, IPV4) == 0
        assert failed_syncs(proxy, IPV6) > 0

        switch.unlink()
        wait.eventually(flows[IPV6].outcome, "b1")
        wait.eventually(health, (200, {IPV4: True, IPV6: True}))
        assert rules.differences(proxy) == ""


def test_a_refused_service_alone_is_set_aside_until_it_is_accepted(cluster, tmp_path):
    workload, proxy, switch = Workload(cluster), cluster.proxy, tmp_path / "switch"
    web = cluster.service("a1", sessionAffinity="ClientIP")
    refused = timeout_text(proxy.setup)
    switch.touch()

    with sabotaged(proxy, saboteur.garble, switch, refused), nothing_lost(workload.stream(RATE)):
        proxy.wait_ready()
        full_syncs = proxy.metric(FULL_SYNCS)
        web.update(sessionAffinityConfig={"clientIP": {"timeoutSeconds": 3661}})
        web.set_endpoints("a3", "b1")
        cluster.expect("pod", web.cluster_ip, {"a3", "b1"})
        cluster.expect("pod", cluster.service("a2").cluster_ip, {"a2"})
        wait.eventually(lambda: proxy.metric("kproxy_services_set_aside"), 1)
        wait.eventually(lambda: proxy.health().status, 200)
        assert "without ClientIP affinity" in wait.until(web.warnings, "an Event")[0]
        assert failed_syncs(proxy, IPV4) > 0
        assert f"sync failed (Service default/{web.name})" in proxy.process.output()
        assert (
            "-j DNAT" if proxy.setup.mode == "iptables" else "refused `"
        ) in proxy.process.output()

        switch.unlink()
        wait.eventually(lambda: len(cluster.outcomes("pod", web.cluster_ip)), 1)
        wait.eventually(lambda: proxy.metric("kproxy_services_set_aside"), 0)
        assert proxy.metric(FULL_SYNCS) == full_syncs


def test_a_start_with_many_refused_services_takes_two_syncs(network, setup, tmp_path):
    path, switch, items = tmp_path / "manifests.json", tmp_path / "switch", []
    pods = [network["a1"].addresses[IPV4]]
    sticky = {"sessionAffinity": "ClientIP"}
    sticky["sessionAffinityConfig"] = {"clientIP": {"timeoutSeconds": 3661}}
    for number in range(1, 81):
        spec = sticky if number % 2 else {}
        items += web_manifests(f"web-{number}", f"10.96.0.{number}", pods, **spec)
    write_manifests(path, items)
    switch.touch()
    proxy = manifest_proxy(network.node_a, setup, path)

    def served():
        return {outcome(network.echo, network["pod"], f"10.96.0.{n}") for n in range(1, 81)}

    with sabotaged(proxy, saboteur.garble, switch, timeout_text(proxy.setup)):
        proxy.wait_ready()
        assert served() == {"a1"}
        assert proxy.metric("kproxy_services_set_aside") == 40
        switch.unlink()
        wait.eventually(lambda: proxy.metric("kproxy_services_set_aside"), 0)
        assert served() == {"a1"}
        assert (proxy.metric(FULL_SYNCS, ip_family=IPV4), failed_syncs(proxy, IPV4)) == (2, 1)
        assert "kproxy-rehearsal" not in proxy.run("nft", "list tables")
        assert "KPROXY-TRY" not in proxy.run("iptables-save")


@pytest.mark.only_in_mode("iptables-legacy")
def test_a_service_is_set_aside_even_if_the_kernel_does_not_name_it(cluster):
    web, proxy = cluster.service("a1"), cluster.proxy
    with sabotaged(proxy, saboteur.refuse_affinity_at_commit):
        proxy.wait_ready()
        with cluster.batch():
            web.update(sessionAffinity="ClientIP")
            other = cluster.service("a2")
        assert "without ClientIP affinity" in wait.until(web.warnings, "an Event")[0]
        cluster.expect("pod", web.cluster_ip, {"a1"})
        cluster.expect("pod", other.cluster_ip, {"a2"})
        assert (proxy.metric("kproxy_services_set_aside"), proxy.health().status) == (1, 200)


@pytest.mark.setups("nftables")  # With the mode unset, kproxy would choose iptables.
def test_a_family_that_the_kernel_lacks_costs_a_service_only_that_family(cluster):
    proxy = cluster.proxy
    # A sync is confirmed with packets of both families.
    with sabotaged(proxy, saboteur.lacking, "nftables", IPV6), cluster.unsynced():
        proxy.wait_ready()
        assert "not serving IPv6: no such module" in proxy.process.output()
        both = cluster.load_balancer("a1", families=list(Family), externalTrafficPolicy="Local")
        message = "its IPv6 addresses are not served on this node: no such module"
        wait.eventually(lambda: set(both.warnings()), {message})
        wait.eventually(lambda: cluster.probe("pod", both.cluster_ip).outcome, "a1")
        check = (cluster.network["outside"], cluster.address("node-a"))
        wait.eventually(lambda: get(*check, both.spec["healthCheckNodePort"], "/").status, 200)
        assert [proxy.health(path).status for path in ("/healthz", "/livez")] == [200, 200]
        assert failed_syncs(proxy, IPV6) == 0
