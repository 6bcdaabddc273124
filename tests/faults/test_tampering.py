"""Other programs changing our rules, and their own."""

import time

import pytest

from hack.testbed import rules, wait
from hack.testbed.network import IPV4, Family
from hack.testbed.proxy import SETUPS, Setup
from hack.testbed.workload import Workload
from tests.faults.support import RATE, in_one_setup, nothing_lost


def repairs(proxy, **labels):
    return proxy.metric("kproxy_rule_repairs_total", **labels)


@pytest.mark.setups(*SETUPS)
def test_a_flush_is_repaired_without_waiting_for_the_sync_period(cluster):
    workload, proxy = Workload(cluster), cluster.proxy
    proxy.restart("--iptables-sync-period=1h")

    def flushes(family):
        return repairs(proxy, cause="flush", ip_family=family)

    with nothing_lost(workload.stream(RATE)) as stream:
        with rules.damaged(proxy, stream):
            rules.flush(proxy)
            wait.until(lambda: all(map(flushes, Family)), "a repair in each family")
        assert [flushes(family) for family in Family] == [1, 1]
        with rules.damaged(proxy, stream):
            if proxy.setup is Setup.NFTABLES:
                proxy.run("nft", "flush table ip kproxy")
            else:
                proxy.run("iptables", "-w", "-t", "nat", "-F")
            wait.eventually(lambda: flushes(IPV4), 2)
        assert "another program changed the IPv6 rules" in proxy.process.output()
        with workload.churn(50), rules.damaged(proxy, stream):
            rules.flush(proxy)
            wait.until(lambda: flushes(IPV4) > 2, "a repair")
    cluster.sync()
    assert rules.differences(proxy) == ""


def test_edits_are_repaired_and_cost_other_services_nothing(cluster):
    workload, proxy = Workload(cluster), cluster.proxy
    # No other Service has this shape, so it shares no chain.
    victim = cluster.service("a1", protocol="SCTP").cluster_ip
    with nothing_lost(workload.stream(RATE)):
        for edit in rules.EDITS:
            before = repairs(proxy)
            edit(proxy, victim)
            wait.eventually(lambda: repairs(proxy), before + 1)
            wait.eventually(lambda: cluster.probe("pod", victim).outcome, "a1")
    assert rules.differences(proxy) == ""


def test_other_programs_own_changes_cause_no_rewrite(cluster):
    workload, proxy = Workload(cluster), cluster.proxy
    full_syncs = "kubeproxy_sync_full_proxy_rules_duration_seconds_count"
    before = proxy.metric(full_syncs), repairs(proxy)
    with nothing_lost(workload.stream(RATE)), workload.churn(20):
        two_sync_periods = time.monotonic() + 2
        while time.monotonic() < two_sync_periods:
            rules.commit_elsewhere(proxy)
    assert (proxy.metric(full_syncs), repairs(proxy)) == before


@in_one_setup
def test_repairs_slow_down_in_a_fight_and_win_once_it_ends(cluster):
    web, proxy = cluster.service("a1"), cluster.proxy
    proxy.restart()

    def flush_again():
        proxy.run("nft", "flush ruleset")
        return "repairing in 1 s, as this keeps happening" in proxy.process.output()

    proxy.process.until(flush_again, "repairs to slow down")
    wait.eventually(lambda: cluster.probe("pod", web.cluster_ip).outcome, "a1")
