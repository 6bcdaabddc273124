"""`nft list ruleset > /etc/nftables.conf`, and then a reboot."""

import re

import pytest

from hack.testbed import releases, rules, wait
from hack.testbed.network import Family
from tests.faults.support import FLAGS


def iptables_rules(proxy):
    saved = proxy.run("iptables-save") + proxy.run("ip6tables-save")
    return sorted(line for line in saved.splitlines() if line.startswith(("-A", "# Table")))


@pytest.mark.setups("unset")
def test_a_saved_ruleset_loads_and_the_next_start_repairs_it(fresh_cluster):
    cluster, proxy = fresh_cluster, fresh_cluster.proxy
    flags = (*FLAGS, "--service-metrics")
    proxy.restart(*flags)
    options = {"sessionAffinity": "ClientIP", "externalTrafficPolicy": "Local"}
    web = cluster.load_balancer("a1", "a2", "a3", families=list(Family), **options)
    targets = [web.frontend("node_port", family) for family in Family]

    def choices():
        clients = ("pod", "outside", "stranger")
        return [cluster.probe(client, target).outcome for client in clients for target in targets]

    before = choices()
    assert set(before) <= {"a1", "a2", "a3"}
    companions = iptables_rules(proxy)
    # The node's own nft, because listing iptables' rules takes the plugins of the same release.
    saved = proxy.run("nft", "list", "ruleset")

    def reboot():
        proxy.process.kill()
        proxy.run("nft", "-f", "-", input=f"flush ruleset\n{saved}")

    reboot()
    assert choices() == before
    proxy.restart(*flags)
    assert choices() == before
    later = cluster.load_balancer("b1")
    cluster.expect("outside", later.frontend("node_port", Family.IPV4), {"b1"}, masqueraded=True)
    assert rules.differences(proxy) == ""
    wait.eventually(lambda: iptables_rules(proxy), companions)
    assert not re.search("ERROR|WARNING (?!cannot set)", proxy.process.output())
    assert "table ip kproxy" in proxy.run(*releases.nft("0.9.8"), "list", "ruleset")

    reboot()
    assert rules.kproxy(proxy, "--cleanup").returncode == 0
    assert not re.search("kproxy|kube", proxy.run("nft", "list", "ruleset"), re.IGNORECASE)


@pytest.mark.setups("nftables")
def test_an_explicit_mode_leaves_a_host_without_iptables_no_rule_of_it(fresh_cluster, netns):
    proxy, nft = fresh_cluster.proxy, releases.nft("1.1.3")  # it has none of iptables' plugins
    netns.run(*nft, "-f", "-", input=proxy.run(*nft, "list", "ruleset"))
    assert "table ip kproxy" in netns.run(*nft, "list", "tables")
