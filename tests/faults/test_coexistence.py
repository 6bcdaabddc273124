"""Keeping kube-proxy's place as other programs change their rules, and giving it back."""

import re
import signal
import sys

import pytest

from hack.testbed import neighbours, rules, wait
from hack.testbed.cluster import Cluster
from hack.testbed.process import Process
from hack.testbed.proxy import Implementation, Proxy, Setup
from tests.faults.support import FLAGS, in_one_setup, logged, running_under


@pytest.fixture
def unset(control_plane, setup, tmp_path):
    """A cluster of the test's own with the mode unset, and no periodic check to rely on."""
    flags = ("--proxy-mode=", "--iptables-sync-period=1h")
    with Cluster(control_plane, Implementation.KPROXY, setup, tmp_path, flags) as cluster:
        yield cluster


def doctor(proxy, check):
    lines = rules.kproxy(proxy, "doctor").stdout.splitlines()
    return {line.split()[0] for line in lines if line.split()[1] == check}


@pytest.mark.only_in_mode("iptables")
def test_the_firewall_is_opened_again_after_a_reload_and_in_either_flavour(unset):
    service, proxy = unset.service("b1", type="NodePort"), unset.proxy
    assert proxy.metrics("/proxyMode").text == "nftables"
    reload = "*filter\n-A FORWARD -j REJECT\nCOMMIT\n*nat\nCOMMIT\n"
    proxy.run("iptables-restore", "--wait", input=reload)
    wait.eventually(lambda: unset.probe("outside", service.node_port).outcome, "b1")
    wait.eventually(lambda: proxy.metric("kproxy_rule_repairs_total", cause="flush"), 1)
    proxy.run("iptables", "-w", "-t", "nat", "-S", "KUBE-MARK-MASQ")

    other = "iptables-nft" if proxy.setup is Setup.IPTABLES_LEGACY else "iptables-legacy"
    proxy.run(other, "-w", "-P", "FORWARD", "DROP")
    wait.eventually(lambda: unset.probe("outside", service.node_port).outcome, "b1")
    assert proxy.metric("kubeproxy_sync_full_proxy_rules_duration_seconds_count") == 2
    assert doctor(proxy, "firewall") == {"ok"}
    proxy.run("iptables", "-w", "-I", "FORWARD", "-j", "REJECT")
    assert doctor(proxy, "firewall") == {"ok", "FAIL"}


@pytest.mark.only_in_mode("iptables")
def test_services_are_served_through_a_reload_that_wipes_iptables(unset):
    service, proxy = unset.load_balancer("b1"), unset.proxy
    proxy.process.send_signal(signal.SIGSTOP)  # so that nothing is repaired
    unset.defer(proxy.process.send_signal, signal.SIGCONT)
    proxy.run("iptables-restore", "--wait", input="*mangle\nCOMMIT\n*nat\nCOMMIT\n")
    assert not proxy.run("iptables", "-w", "-t", "nat", "-S").count("KUBE-")
    unset.expect(["pod", "node-a", "outside"], service.frontends, {"b1"})


@pytest.mark.only_in_mode("iptables-nft")
@pytest.mark.parametrize("mode", ["", "iptables"])
@pytest.mark.parametrize("in_built_in_chain", [False, True], ids=["own-chain", "built-in-chain"])
def test_rules_that_only_nft_can_read_stop_nothing(fresh_cluster, mode, in_built_in_chain):
    """Tailscale's nftables mode writes such rules into iptables' tables."""
    cluster, proxy = fresh_cluster, fresh_cluster.proxy
    native = "ip saddr { 192.0.2.1, 192.0.2.3 } return"
    proxy.process.stop()
    assert rules.kproxy(proxy, "--cleanup").returncode == 0
    for table, hook in (("nat", "PREROUTING"), ("nat", "POSTROUTING"), ("filter", "FORWARD")):
        theirs = f"ts-{hook.lower()}"
        proxy.run("iptables", "-t", table, "-N", theirs)
        proxy.run("iptables", "-t", table, "-A", hook, "-j", theirs)
        proxy.run("nft", f"add rule ip {table} {hook if in_built_in_chain else theirs} {native}")
    proxy.run("iptables", "-P", "FORWARD", "DROP")
    before = proxy.run("nft", "--stateless", "list chain ip nat PREROUTING")

    for _ in range(2):  # The second start must find the first one's jumps.
        proxy.restart(f"--proxy-mode={mode}", *FLAGS)
    service = cluster.service("b1", type="NodePort")
    cluster.expect("outside", service.node_port, {"b1"}, masqueraded=True)
    assert proxy.run("nft", "list chain ip nat PREROUTING").count("jump KUBE-SERVICES") == 1
    assert rules.differences(proxy) == ""
    assert not re.search("ERROR|another program|cannot (keep|remove)", proxy.process.output())

    proxy.process.stop()
    assert rules.kproxy(proxy, "--cleanup").returncode == 0
    assert not re.search("KUBE-|kproxy", proxy.run("nft", "list ruleset"), re.IGNORECASE)
    assert proxy.run("nft", "--stateless", "list chain ip nat PREROUTING") == before


@pytest.mark.only_in_mode("iptables")
def test_the_iptables_rules_do_not_grow_and_keep_the_order_of_nat_while_kproxy_is_down(unset):
    def count():
        return unset.proxy.run("iptables-save").count("\n-A ")

    before = count()
    service = unset.load_balancer("a1", "b1", sessionAffinity="ClientIP")
    service.set_endpoints("a1")
    service.set_ingress({"ip": unset.address("node-a")})
    assert count() == before
    neighbours.host_port(unset, 80, "a2")
    unset.proxy.process.stop()
    unset.expect(["pod", "node-a", "outside"], service.load_balancer_ip, {"a1"})


@pytest.mark.setups("unset", "nftables")
def test_a_service_comes_before_another_tables_nat_only_while_kproxy_asks_for_it(cluster):
    service, proxy = cluster.service("a1", type="LoadBalancer"), cluster.proxy
    service.set_ingress({"ip": cluster.address("node-a")})
    host_port = f"fib daddr type local tcp dport 80 dnat to {neighbours.endpoint(cluster, 'a2')}"
    neighbours.add_chain(cluster, "type nat hook prerouting priority dstnat", host_port)

    def reached():
        return cluster.probe("outside", service.load_balancer_ip).outcome

    wait.eventually(reached, "a1")
    proxy.process.stop()
    assert reached() == "a2"
    cluster.expect("pod", service.cluster_ip, {"a1"})

    proxy.restart(*FLAGS)
    assert reached() == "a1"
    assert rules.differences(proxy) == ""
    proxy.process.send_signal(signal.SIGKILL)
    assert "expires" in proxy.run("nft", "list set ip kproxy lease")


@in_one_setup
@pytest.mark.usefixtures("fit_for_kube_proxy")
def test_a_kube_proxy_that_starts_later_in_another_pod_is_seen_to_start_and_stop(cluster, tmp_path):
    ours, service = cluster.proxy, cluster.service("a1")
    pod = ["unshare", "--pid", "--fork", "--kill-child", "--mount-proc"]
    theirs = Proxy(ours.node, Implementation.KUBE_PROXY, ours.setup, tmp_path, ours.source)
    with running_under(ours, pod, *FLAGS) as process:
        logged(process, "serving")
        with running_under(theirs, []):
            logged(process, "kube-proxy is running")
            assert ("kube-proxy", ours.setup) in rules.installed(ours)
        logged(process, "removed kube-proxy's")
        service.set_endpoints("a2")
        cluster.expect("pod", service.cluster_ip, {"a2"})
        wait.eventually(lambda: ours.metrics("/proxyMode").status, 200)


@in_one_setup
def test_an_unprivileged_process_cannot_keep_kproxy_from_starting(cluster, tmp_path):
    proxy = cluster.proxy
    proxy.process.stop()
    squat = (
        "import os, signal, socket; os.setuid(65534); name = socket.socket(socket.AF_UNIX);"
        "name.bind('\\0kproxy'); name.listen(); print('held', flush=True); signal.pause()"
    )
    squatter = Process(proxy.node, [sys.executable, "-c", squat], tmp_path / "log")
    cluster.defer(squatter.kill)
    logged(squatter, "held")
    proxy.restart(*FLAGS)
    assert doctor(proxy, "kproxy") == {"ok"}
    assert "kproxy is running" in rules.kproxy(proxy, "--cleanup").stderr
