"""The companion rules in a real kernel. tests/faults has them with packets."""

import re
from unittest.mock import Mock

import pytest
from msgspec.structs import replace

from hack.testbed import wait
from kproxy.backends import coexistence
from kproxy.config.flags import parse_flags
from kproxy.config.load import load
from kproxy.core.net import Family
from kproxy.core.node import NodeInfo, plan_node
from kproxy.core.objects import Key
from kproxy.core.plan import Capabilities, HealthCheck, ServicePlan
from kproxy.netfilter.errors import SyncError
from kproxy.netfilter.iptables import kernel
from kproxy.netfilter.iptables.programs import Programs
from tests.flow_plans import Syncs

FLAGS = ("--hostname-override=a", "--iptables-sync-period=1h")


@pytest.fixture
def run(netns, monkeypatch):
    """Runs the first sync's work, and then polls until a condition holds."""
    monkeypatch.setattr(coexistence, "FLUSH_POLL_SECONDS", 0.01)

    def run(*flags, syncs=(), until=lambda: True):
        settings = load(parse_flags([*FLAGS, *flags]).flags).settings
        node = plan_node(Family.IPV4, settings.proxy, NodeInfo(), ())
        published = Syncs(replace(node, capabilities=Capabilities(labels=True)))

        def poll():
            subject.update(published.applied, thoroughly=False)
            return until()

        with netns.entered():
            subject = coexistence.Coexistence(Family.IPV4, settings)
            subject.update(published.applied, thoroughly=True)
            for change in syncs:
                subject.update(published(change).applied, thoroughly=True)
            wait.until(poll, "the polls")

    return run


def opened(netns, flavor="nft"):
    listed = netns.run(f"iptables-{flavor}", "-w", "-S")
    return {hook for hook in ("INPUT", "FORWARD") if f"-j KPROXY-NFT-{hook}" in listed}


def test_a_restart_over_the_right_rules_writes_nothing(run, monkeypatch):
    run()
    monkeypatch.setattr(Programs, "restore", restore := Mock())
    run()
    restore.assert_not_called()


def test_a_health_check_port_is_open_while_any_service_has_it(netns, run):
    ports = {"a": 30001, "b": 30001, "c": 30002}
    a, b, c = (ServicePlan(Key("", n), n, b"", (), HealthCheck(p, 1)) for n, p in ports.items())
    run(syncs=[(None, a), (None, b), (None, c), (a, None), (c, None)])
    assert re.findall(r"--dport (\d+)", netns.run("iptables-nft", "-S")) == ["30001"]


def test_a_write_that_races_with_a_reload_is_soon_tried_again(netns, run, monkeypatch, caplog):
    restore = Programs.restore

    def reload_first(programs, transactions):
        monkeypatch.setattr(Programs, "restore", restore)
        netns.run("iptables-nft", "-F")
        restore(programs, transactions)

    run()
    netns.run("iptables-nft", "-I", "FORWARD", "-j", "KPROXY-NFT-FORWARD")
    monkeypatch.setattr(Programs, "restore", reload_first)
    monkeypatch.setattr(coexistence, "_MAX_RETRY_SECONDS", 3600)
    run(until=lambda: opened(netns) == {"INPUT", "FORWARD"})
    assert "cannot keep" not in caplog.text


def test_without_iptables_the_gate_is_in_nftables_until_iptables_works(netns, run, monkeypatch):
    def has_gate():
        return "kube-proxy" in netns.run("nft", "list tables")

    with monkeypatch.context() as patch:
        patch.setattr(Programs, "restore", Mock(side_effect=SyncError("it is missing")))
        run(until=has_gate)
    run()
    assert "kube-proxy" not in netns.run("nft", "list tables")
    assert "KPROXY-NFT-GATE" in netns.run("iptables-nft", "-t", "nat", "-S", "KUBE-SERVICES")


@pytest.mark.parametrize("stub", [[], ["-N KUBE-SERVICES"]])
def test_an_upgrade_gets_its_gate_first_and_keeps_the_old_rules_meanwhile(netns, stub):
    old = ["-N KPROXY-NFT-SERVICES", "-A OUTPUT -m mark --mark 0x8000 -j KPROXY-NFT-SERVICES"]
    netns.run("iptables-nft-restore", input="\n".join(["*nat", *old, *stub, "COMMIT\n"]))
    netns.run("nft", "add table ip kproxy")
    settings = load(parse_flags(FLAGS).flags).settings
    node = plan_node(Family.IPV4, settings.proxy, NodeInfo(), ())
    for _ in range(2):
        with netns.entered():
            subject = coexistence.Coexistence(Family.IPV4, settings)
            subject.prepare(replace(node, capabilities=Capabilities(labels=True)))
    listed = netns.run("iptables-nft", "-t", "nat", "-S")
    assert re.findall(r"-A (OUTPUT|KUBE-SERVICES) .* -j (\S+)", listed) == [
        ("OUTPUT", "KPROXY-NFT-SERVICES"),
        ("OUTPUT", "KUBE-SERVICES"),
        ("KUBE-SERVICES", "KPROXY-NFT-GATE"),
    ]


def test_the_other_flavour_is_opened_only_where_it_refuses_everything(netns, run):
    netns.run("iptables-legacy", "-w", "-A", "FORWARD", "-s", "192.0.2.1", "-j", "DROP")
    run("--iptables-flavor=nft")
    assert opened(netns, "legacy") == set()
    netns.run("iptables-legacy", "-w", "-A", "INPUT", "-j", "REJECT")
    run("--iptables-flavor=nft")
    assert opened(netns, "legacy") == {"INPUT"}
    netns.run("iptables-legacy", "-w", "-F")
    run("--iptables-flavor=nft")
    assert "KPROXY" not in netns.run("iptables-legacy", "-w", "-S")


def test_a_user_who_may_not_list_the_legacy_tables_gets_a_warning(run, monkeypatch, caplog):
    """NET_ADMIN does not open /proc/net/ip_tables_names."""
    denied = PermissionError(13, "Permission denied")
    monkeypatch.setattr(kernel, "legacy_tables", Mock(side_effect=denied))
    run(until=lambda: "Permission denied" in caplog.text)
