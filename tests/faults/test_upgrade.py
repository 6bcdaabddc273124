"""From each released layout of the rules to today's, and back, under load."""

import pytest

from hack.testbed import neighbours, releases, rules, wait
from hack.testbed.network import Family
from hack.testbed.workload import Workload
from kproxy.backends.nftables import layout as nftables
from kproxy.netfilter.iptables import ownership as iptables
from tests.faults.support import FLAGS, RATE, logged, nothing_lost, running_under

PODS = ("a1", "a2", "a3", "b1", "b2")


@pytest.fixture(scope="module", params=releases.LAYOUTS, ids="layout-{}".format)
def release(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("release")
    return request.param, releases.install_kproxy(releases.LAYOUTS[request.param], folder)


def saved_iptables(proxy):
    programs = (f"{ip}tables-{flavor}-save" for ip in ("ip", "ip6") for flavor in ("nft", "legacy"))
    return "".join(map(proxy.run, programs))


def layouts(proxy):
    """The versions that the rules on the node are marked with."""
    listed = proxy.run("nft", "--terse", "list", "ruleset") + saved_iptables(proxy)
    return {n for n in range(1, 10) if f"layout-{n}-" in listed or f"kproxy layout {n}" in listed}


def current_layout(proxy):
    return (nftables if proxy.metrics("/proxyMode").text == "nftables" else iptables).VERSION


def sticky_clients(cluster):
    """A function that gives the endpoint of each of many clients of ClientIP Services."""
    with cluster.batch():
        services = [
            cluster.load_balancer(*PODS, sessionAffinity="ClientIP", families=list(Family))
            for _ in range(2)
        ]
    targets = [service.frontend("node_port", family) for service in services for family in Family]
    clients = ("pod", "outside", "stranger")
    return lambda: [cluster.probe(c, target).outcome for c in clients for target in targets]


def test_an_upgrade_and_the_way_back_lose_nothing(cluster, release, mode_flags):
    (layout, wrapper), proxy, flags = release, cluster.proxy, (*FLAGS, *mode_flags)
    if mode_flags:
        flags += (f"--iptables-flavor={proxy.setup.partition('-')[2]}",)
    workload, chosen = Workload(cluster), sticky_clients(cluster)
    # An earlier release does not remove all of a later one's rules, so it gets an empty node.
    proxy.process.stop()
    assert rules.kproxy(proxy, "--cleanup").returncode == 0
    with running_under(proxy, wrapper, *flags):
        proxy.wait_ready()
        wait.eventually(lambda: layouts(proxy), {layout})
        before = chosen()
        assert set(before) <= set(PODS)
        with nothing_lost(workload.stream(RATE)) as stream:
            stream.lap()
            proxy.process.stop()
            workload.change()
            proxy.restart(*flags)
            wait.eventually(lambda: layouts(proxy), {current_layout(proxy)})
            assert chosen() == before
            assert rules.differences(proxy) == ""
            assert "ERROR" not in proxy.process.output()
            with running_under(proxy, wrapper, *flags) as earlier:
                proxy.wait_ready()
                # That release removes the shared chains or the gate, as if kube-proxy's.
                logged(earlier, "kube-proxy's IPv6 ")


@pytest.mark.only_in_mode("iptables")
@pytest.mark.parametrize("release", [1], ids=["layout-1"], indirect=True)
def test_an_unset_mode_that_was_iptables_for_a_firewall_becomes_nftables(cluster, release):
    proxy, unset = cluster.proxy, (*FLAGS, "--proxy-mode=")
    workload, chosen = Workload(cluster), sticky_clients(cluster)
    neighbours.add_rule(cluster, "-A FORWARD -s 10.244.0.0/16 -j ACCEPT")
    neighbours.add_rule(cluster, "-A FORWARD -d 10.244.0.0/16 -j ACCEPT")
    neighbours.iptables(cluster, "-P FORWARD DROP")
    cluster.defer(neighbours.iptables, cluster, "-P FORWARD ACCEPT")
    with nothing_lost(workload.stream(RATE)):
        with running_under(proxy, release[1], *unset):
            proxy.wait_ready()
            assert proxy.metrics("/proxyMode").text == "iptables"
            before = chosen()
        proxy.restart(*unset)
        logged(proxy.process, "removed kproxy's")
        assert proxy.metrics("/proxyMode").text == "nftables"
        assert chosen() == before


def test_cleanup_removes_what_any_release_left(fresh_cluster, release, mode_flags):
    proxy = fresh_cluster.proxy
    fresh_cluster.load_balancer("a1", externalTrafficPolicy="Local")
    for wrapper in (release[1], []):
        with running_under(proxy, wrapper, *mode_flags):
            proxy.wait_ready()
        assert rules.kproxy(proxy, "--cleanup").returncode == 0
        left = saved_iptables(proxy) + proxy.run("nft", "list", "tables")
        assert "kproxy" not in left.lower()
        assert "kube-" not in left.lower()
