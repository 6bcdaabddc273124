"""Churn, and every way of ending one kproxy and starting another."""

import itertools
import math
import signal

import pytest

from hack.testbed import config, rules, wait
from hack.testbed.proxy import SETUPS
from hack.testbed.workload import Workload
from tests.faults import saboteur
from tests.faults.support import FLAGS, RATE, in_one_setup, logged, nothing_lost, sabotaged


def test_churn_and_restarts_lose_nothing_and_end_in_the_rules_of_a_fresh_start(cluster):
    workload, proxy = Workload(cluster), cluster.proxy
    sticky = cluster.service("a1", "a2", "a3", "b1", "b2", sessionAffinity="ClientIP")
    chosen = cluster.outcomes("pod", sticky.cluster_ip)

    with nothing_lost(workload.stream(RATE)):
        with workload.churn(20):
            for end in (signal.SIGTERM, signal.SIGKILL):
                proxy.process.send_signal(end)
                proxy.process.wait()
                proxy.restart(*FLAGS)
                cluster.expect("pod", sticky.cluster_ip, chosen)
        goal = workload.changes + 300
        with workload.churn(math.inf):
            wait.until(lambda: workload.changes >= goal, "a storm of changes", timeout=120)
        cluster.sync()
    assert rules.differences(proxy) == ""
    assert "ERROR" not in proxy.process.output()


@pytest.mark.setups(*SETUPS)
def test_rules_of_another_layout_or_other_settings_are_replaced(cluster):
    workload, proxy = Workload(cluster), cluster.proxy
    cidrs = ",".join(cluster.network.node_b.pod_cidrs.values())
    with nothing_lost(workload.stream(RATE)) as stream:
        with sabotaged(proxy, saboteur.another_layout):
            proxy.wait_ready()
            assert "layout" in rules.differences(proxy)
        for flags in (
            [config.masquerade_bit(cluster, 13, syncPeriod="1s")],
            [f"--cluster-cidr={cidrs}"],
            FLAGS,
        ):
            stream.lap()
            proxy.restart(*flags)
    assert rules.differences(proxy) == ""


@pytest.mark.long
@pytest.mark.timeout(600)
def test_sigkill_between_any_two_commits_of_a_replacement_loses_nothing(cluster):
    """Each start finds the wreck that the one before left, and gets one commit further."""
    workload, proxy = Workload(cluster), cluster.proxy
    with nothing_lost(workload.stream(RATE)) as stream:
        for commits in itertools.count(1):
            flags = [config.masquerade_bit(cluster, 15 + commits % 2, syncPeriod="1s")]
            with sabotaged(proxy, saboteur.killed_after, commits, flags=flags) as process:
                wait.until(lambda: not process.running or "serving" in process.output(), "an end")
                if process.running:
                    break
                assert process.wait() == -signal.SIGKILL
            stream.lap()
        proxy.restart(*FLAGS)
    assert commits > 4
    assert rules.differences(proxy) == ""
    assert "stand-in" not in proxy.run("nft", "list", "tables")


@in_one_setup
def test_a_second_kproxy_waits_for_the_first_to_end(cluster):
    workload, proxy = Workload(cluster), cluster.proxy
    target = workload.steady[0].cluster_ip
    with nothing_lost(workload.stream(RATE)):
        first = proxy.process
        proxy.start(*FLAGS, "--masquerade-all")
        try:
            logged(proxy.process, "another kproxy")
            workload.change()
            cluster.sync()
            assert not cluster.probe("pod", target).masqueraded
            assert "kproxy is running" in rules.kproxy(proxy, "--cleanup").stderr
        finally:
            first.kill()
        proxy.wait_ready()
        assert cluster.probe("pod", target).masqueraded
