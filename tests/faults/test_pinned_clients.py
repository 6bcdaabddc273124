"""ClientIP clients keep their endpoints when other rules come to decide."""

import pytest

from hack.testbed import rules
from hack.testbed.network import Family
from hack.testbed.objects import port
from hack.testbed.proxy import Implementation, Proxy, Setup
from tests.faults.support import FLAGS, in_one_setup, logged

NFTABLES, IPTABLES_NFT, IPTABLES_LEGACY = Setup
PODS = ("a1", "a2", "a3", "b1", "b2")


def sticky_choices(cluster):
    """A function that gives a client's endpoint at each of many ClientIP Service ports."""
    options = {"sessionAffinity": "ClientIP", "families": list(Family)}
    # kube-proxy's names for a port with no name and for one with a name differ in form.
    named = [port(80, name="web"), port(81, name="admin"), port(53, "UDP", name="dns")]
    with cluster.batch():
        services = [cluster.service(*PODS, ports=ports, **options) for ports in (named, ())]
    targets = [
        service.frontend("cluster_ip", family, number)
        for service, count in zip(services, (len(named), 1), strict=True)
        for family in Family
        for number in range(count)
    ]

    def choices(*clients):
        found = [cluster.probe(client, target).outcome for client in clients for target in targets]
        assert set(found) <= set(PODS)
        return found

    return choices


@pytest.mark.parametrize("their_mode", ["nftables", "iptables"])
@pytest.mark.usefixtures("fit_for_kube_proxy")
def test_kube_proxys_clients_stay_through_a_takeover(cluster, their_mode, mode_flags, tmp_path):
    ours, choices = cluster.proxy, sticky_choices(cluster)
    iptables = IPTABLES_LEGACY if ours.setup is IPTABLES_LEGACY else IPTABLES_NFT
    setup = NFTABLES if their_mode == "nftables" else iptables
    theirs = Proxy(ours.node, Implementation.KUBE_PROXY, setup, tmp_path, ours.source)
    theirs.env["XTABLES_LOCKFILE"] = ours.env["XTABLES_LOCKFILE"]
    choices("pod", "outside")  # Our rules now have pins of their own, which kube-proxy's outdate.
    ours.process.stop()
    theirs.start()
    cluster.defer(theirs.process.kill)
    theirs.wait_ready()
    early = choices("pod", "stranger")
    ours.start(*FLAGS, *mode_flags)
    logged(ours.process, "kube-proxy is running")
    late = choices("outside", "node-a")
    theirs.process.kill()
    logged(ours.process, "removed kube-proxy's")
    assert choices("pod", "stranger", "outside", "node-a") == early + late
    ours.wait_ready()
    assert "cannot take over" not in ours.process.output()


@in_one_setup
def test_clients_stay_through_each_change_of_mode(cluster):
    proxy, choices = cluster.proxy, sticky_choices(cluster)
    before = choices("pod", "outside")
    for setup in (IPTABLES_NFT, IPTABLES_LEGACY, NFTABLES):
        flavor = f"--iptables-flavor={setup.partition('-')[2]}"
        proxy.restart(*FLAGS, f"--proxy-mode={setup.mode}", flavor)
        logged(proxy.process, "removed kproxy's")
        assert choices("pod", "outside") == before
        assert rules.differences(proxy) == ""
