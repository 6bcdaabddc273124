"""One writer's rules giving way to another's: kube-proxy's, or kproxy's of another mode."""

import shutil
from contextlib import nullcontext
from functools import partial

import pytest

from hack.testbed import rules, wait
from hack.testbed.probe import DROPPED, REFUSED, UNROUTED
from hack.testbed.proxy import Implementation, Proxy, Setup
from hack.testbed.workload import Workload
from tests.faults import saboteur
from tests.faults.support import FLAGS, RATE, in_one_setup, logged, nothing_lost, sabotaged

NFTABLES, IPTABLES_NFT, IPTABLES_LEGACY = Setup


def kube_proxy_beside(ours, mode, folder):
    iptables = IPTABLES_LEGACY if ours.setup is IPTABLES_LEGACY else IPTABLES_NFT
    setup = NFTABLES if mode == "nftables" else iptables
    theirs = Proxy(ours.node, Implementation.KUBE_PROXY, setup, folder, ours.source)
    theirs.env = ours.env  # the node's flavour of iptables, and its lock
    return theirs


class StaleServices:
    """Services that change once kproxy has stopped, so that its rules for them are wrong."""

    def __init__(self, cluster):
        self._cluster = cluster
        with cluster.batch():
            self._guarded, self._emptied, self._deleted, self._filled = (
                cluster.load_balancer(*pods) for pods in (["a1"], ["a1"], ["a1"], [])
            )

    def change_and_expect_kube_proxy_to_decide(self):
        cluster, gone = self._cluster, self._deleted.load_balancer_ip
        with cluster.unsynced():
            self._guarded.update(loadBalancerSourceRanges=[f"{cluster.address('outside')}/32"])
            self._emptied.set_endpoints()
            self._deleted.delete()
            self._filled.set_endpoints("a2")
        wanted = {
            ("outside", self._guarded.load_balancer_ip): "a1",
            ("stranger", self._guarded.load_balancer_ip): DROPPED,
            ("outside", self._emptied.node_port): REFUSED,
            ("pod", gone): UNROUTED,
            ("pod", self._filled.cluster_ip): "a2",
        }
        wait.eventually(lambda: {pair: cluster.probe(*pair).outcome for pair in wanted}, wanted)


@pytest.mark.parametrize("their_mode", ["nftables", "iptables"])
@pytest.mark.usefixtures("fit_for_kube_proxy")
def test_handing_back_to_kube_proxy_and_taking_over_again(
    cluster, their_mode, mode_flags, tmp_path
):
    ours, flags = cluster.proxy, (*FLAGS, *mode_flags)
    cluster.use_flags(*flags)
    written = {("kproxy", NFTABLES if mode_flags else ours.setup)}
    wait.eventually(partial(rules.installed, ours), written)
    theirs = kube_proxy_beside(ours, their_mode, tmp_path)
    workload, web, stale = Workload(cluster), cluster.load_balancer("a1"), StaleServices(cluster)
    ours.run("iptables", "-w", "-t", "mangle", "-N", "KUBE-IPTABLES-HINT")
    # This fails if the chain has gone.
    cluster.defer(ours.run, "iptables", "-w", "-t", "mangle", "-X", "KUBE-IPTABLES-HINT")
    # kube-proxy's nftables mode deletes the iptables chains before it has written its own rules.
    has_gap = their_mode == "nftables" and ours.setup is not NFTABLES

    wait.until(lambda: "KUBE-SERVICES" in ours.run("ip6tables-save"), "the gate in iptables")
    wait.until(lambda: "KUBE-SERVICES" in ours.run("iptables-save"), "the gate in iptables")

    with nothing_lost(workload.stream(RATE)) as stream:
        ours.process.stop()
        stream.lap()
        with rules.damaged(ours, stream) if has_gap else nullcontext():
            theirs.start()
            cluster.defer(theirs.process.kill)
            theirs.wait_ready()
            if has_gap:
                ours.run("sh", "-c", "conntrack -D -p tcp --state SYN_SENT || true")
        stale.change_and_expect_kube_proxy_to_decide()
        assert rules.kproxy(ours, "--cleanup").returncode == 0
        assert rules.installed(ours) == {("kube-proxy", theirs.setup)}
        stream.lap()

        ours.start(*flags)
        logged(ours.process, "kube-proxy is running")
        assert rules.installed(ours) == {("kube-proxy", theirs.setup), *written}
        stream.lap()
        theirs.process.kill()
        logged(ours.process, "removed kube-proxy's")
        assert rules.installed(ours) == written
        web.set_endpoints("a3")
        cluster.expect("pod", web.frontends, {"a3"})
    ours.wait_ready()  # the health port has changed hands too
    assert rules.differences(ours) == ""
    assert "ERROR" not in ours.process.output()


@pytest.mark.parametrize("their_mode", ["nftables", "iptables"])
@pytest.mark.usefixtures("fit_for_kube_proxy")
def test_a_kube_proxy_that_starts_before_kproxy_stops_decides_alone(cluster, their_mode, tmp_path):
    ours, stale = cluster.proxy, StaleServices(cluster)
    theirs = kube_proxy_beside(ours, their_mode, tmp_path)
    theirs.start()
    try:
        logged(ours.process, "kube-proxy is running")
        wait.eventually(lambda: rules.in_force(ours), False)
        ours.process.stop()
        stale.change_and_expect_kube_proxy_to_decide()
    finally:
        theirs.process.kill()
        ours.restart(*FLAGS)
    logged(ours.process, "removed kube-proxy's")


@pytest.mark.setups("unset", "iptables-nft")
@pytest.mark.usefixtures("fit_for_kube_proxy")
def test_a_kube_proxy_that_syncs_only_after_kproxy_has_stopped_decides_alone(cluster, tmp_path):
    ours, stale = cluster.proxy, StaleServices(cluster)
    theirs, since = kube_proxy_beside(ours, "nftables", tmp_path), len(ours.process.output())
    # This nft holds kube-proxy's first sync up until a file appears.
    (tmp_path / "nft").write_text(
        f'#!/bin/sh\ncase "$*" in *-f*) ;; *) exec {shutil.which("nft")} "$@";; esac\n'
        f'input=$(cat)\ncase "$input" in *nat-prerouting*)\n'
        f"  while [ ! -e {tmp_path}/go ]; do sleep 0.1; done;;\nesac\n"
        f'printf "%s\\n" "$input" | {shutil.which("nft")} "$@"\n'
    )
    (tmp_path / "nft").chmod(0o755)
    theirs.env = theirs.env | {"PATH": f"{tmp_path}:{theirs.env['PATH']}"}
    theirs.start()
    try:
        logged(ours.process, "another program", since)
        wait.eventually(lambda: rules.in_force(ours), True)
        ours.process.stop()
        (tmp_path / "go").touch()
        stale.change_and_expect_kube_proxy_to_decide()
    finally:
        theirs.process.kill()
        ours.restart(*FLAGS)
    logged(ours.process, "removed kube-proxy's")


@in_one_setup
def test_rules_that_a_dead_kube_proxy_leaves_are_taken_over_without_a_periodic_look(cluster):
    ours, table = cluster.proxy, "add table ip kube-proxy { chain services {}; }"
    ours.process.stop()
    # The removal of a first table shows that the look at the start is over.
    ours.run("nft", table)
    ours.restart("--iptables-sync-period=1h")
    logged(ours.process, "removed kube-proxy's")
    web, since = cluster.service("a1"), len(ours.process.output())
    ours.run("nft", table)
    wait.until(
        lambda: "kube-proxy's rules serve" in rules.kproxy(ours, "services").stderr, "a note"
    )
    logged(ours.process, "removed kube-proxy's", since)
    cluster.expect("pod", web.cluster_ip, {"a1"})


@in_one_setup
def test_each_change_of_mode_leaves_only_the_new_rules_and_other_programs(cluster):
    workload, proxy = Workload(cluster), cluster.proxy

    def foreign_rules(verb):
        for program in ("iptables-nft", "iptables-legacy"):
            proxy.run(program, "-w", "-t", "nat", verb, "OUTPUT", "-d", "192.0.2.1", "-j", "RETURN")

    foreign_rules("-A")
    cluster.defer(foreign_rules, "-D")  # this fails if they have gone
    with nothing_lost(workload.stream(RATE)):
        tour = [IPTABLES_NFT, IPTABLES_LEGACY, NFTABLES, IPTABLES_LEGACY, IPTABLES_NFT, NFTABLES]
        for setup in tour:
            doomed = cluster.service("a1")
            proxy.process.stop()
            doomed.delete()
            workload.change()
            flavor = f"--iptables-flavor={setup.partition('-')[2]}"
            proxy.start(*FLAGS, f"--proxy-mode={setup.mode}", flavor)
            logged(proxy.process, "removed kproxy's")
            assert rules.installed(proxy) == {("kproxy", setup)}
            assert cluster.probe("pod", doomed.cluster_ip).outcome in (DROPPED, UNROUTED)


@in_one_setup
def test_an_unset_mode_is_nftables_unless_that_cannot_serve(cluster):
    workload, proxy = Workload(cluster), cluster.proxy
    unset = (*FLAGS, "--proxy-mode=")
    with nothing_lost(workload.stream(RATE)):
        proxy.restart(*unset)
        assert "in mode nftables: the kernel supports it" in proxy.process.output()
        with sabotaged(proxy, saboteur.lacking, "nftables", "IPv4", flags=unset):
            logged(proxy.process, "removed kproxy's")
            assert proxy.metrics("/proxyMode").text == "iptables"
            assert "no such module" in proxy.process.output()
