"""The host's own nft may be any version, and other programs run it."""

import re

import pytest

from hack.testbed import releases
from kproxy.backends.nftables import render
from kproxy.backends.nftables.backend import NftablesBackend, Session
from kproxy.backends.nftables.render import parse_chains
from kproxy.config.settings import EndpointHealthMode
from kproxy.core.applied import Synced
from kproxy.core.net import Family
from kproxy.endpoint_health.table import Table
from kproxy.netfilter.nft import chains
from kproxy.sync.reconciler import Reconciler
from kproxy.traffic import table as traffic
from tests.histories import History

# What packets and the daemon add at run time, by the start of a set's name.
RUNTIME_ELEMENTS = {
    "lease": "0 timeout 1m",
    "priorities": "7 timeout 1m : 1:2",
    "sticky-clients-": "{client} timeout 1h : e123:4567",
    "refused-": "{ip} . tcp . 80 counter packets 1 bytes 60 timeout 1m",
    "bytes-": "{ip} . tcp . 80 . {ip} counter packets 1 bytes 60 timeout 1m",
    "pending": "{ip} . 1 . {ip} . 2 timeout 20s",
    "timing-limits": "{ip} . 80 limit rate 20/second burst 20 packets timeout 10s",
    "waiting": "{ip} . 1 . {ip} . 2 . {ip} timeout 1m",
    "refusal-counts": "{ip} . 1 . {ip} . 2 limit rate 1/minute burst 3 packets timeout 1m",
    "answering": "{ip} . 53 . udp timeout 1m",
    "answered": "{ip} . {ip} . 53 . udp timeout 1m",
    "retrying": "{ip} . {ip} . 53 timeout 1m",
    "keepalives": "7 timeout 1m : 6",
    "heartbeat": "{ip} timeout 1m",
}


def tables(listed):
    return re.findall(r"^table (.*?) \{(.*?)^\}", listed, re.MULTILINE | re.DOTALL)


def service_rules(listed):
    bodies = (body for name, body in tables(listed) if name.endswith(" kproxy"))
    return [chain.rules for body in bodies for chain in parse_chains(body)]


def fill(netns, seed):
    """Write every table of ours; return each family's back end, with its node and plans."""
    written = []
    for family in Family:
        history = History(seed, family, service_metrics=True)
        backend = NftablesBackend(family, Session())
        reconciler = Reconciler(backend)
        assert all(isinstance(reconciler.sync(history.batch()), Synced) for _ in range(20))
        written.append((backend, *history.fresh_start()))
        Table(family, EndpointHealthMode.EJECT).install()
        traffic.Table(family, fast_path=True).install()
    commands, listed = [], netns.run("nft", "--terse", "list", "ruleset")
    for table, body in tables(listed):
        ip = "2001:db8::1" if table.startswith("ip6") else "192.0.2.1"
        words = {"ip": ip, "client": ip if ":" in ip else f"{ip} . 1 . 2"}
        for start, element in RUNTIME_ELEMENTS.items():
            for name in re.findall(rf"^\t(?:set|map) ((?:{start})\S*)", body, re.MULTILINE):
                commands.append(f"add element {table} {name} {{ {element.format(**words)} }}")
    netns.run("nft", "-f", "-", input="\n".join(commands))
    return written


@pytest.mark.parametrize("seed", range(3))
def test_every_version_lists_the_tables_and_writes_its_own(netns, seed):
    with netns.entered():
        fill(netns, seed)
    ours = netns.run("nft", "list", "ruleset").split()
    # `diff` compares the text of rules, whichever library the image has.
    rules = service_rules(netns.run("nft", "list", "ruleset"))
    assert {"kproxy-traffic", "same-byte", "numgen", "update"} <= set(ours)

    for version in releases.NFT_SUITES:
        nft = releases.nft(version)
        assert version in netns.run(*nft, "--version")
        listed = netns.run(*nft, "list", "ruleset")
        assert listed.count("\tchain ") == ours.count("chain")
        if version != "0.9.8":
            assert service_rules(listed) == rules
        assert "10.96.0." in netns.run(*nft, "--json", "list", "ruleset")
        netns.run(
            *nft, "add table inet theirs; add chain inet theirs c; add rule inet theirs c drop"
        )
        netns.run(*nft, "delete table inet theirs")


@pytest.mark.parametrize("version", ["1.0.6", "1.1.3"])
def test_a_saved_ruleset_loads_and_is_then_repaired(netns, version):
    nft, oldest = releases.nft(version), releases.nft("0.9.8")

    def without_clocks(listed):
        return sorted(re.sub(r"expires \w+|elements = |[{},]", "", listed).split())

    with netns.entered():
        written = fill(netns, seed=167)
        saved = netns.run(*nft, "list", "ruleset")
        features = (
            "range-endpoints",
            "turns-for",
            "jhash",
            "chain health-",
            "e123:4567",
            "kproxy-health",
        )
        assert [feature for feature in features if feature not in saved] == []
        netns.run(*nft, "-f", "-", input=f"flush ruleset\n{saved}")
        assert without_clocks(netns.run(*nft, "list", "ruleset")) == without_clocks(saved)
        for backend, node, plans in written:
            assert backend.flushed()
            backend.resync(node, plans)
            assert backend.read() == render.listing(node, plans)
    assert "10.96.0." in netns.run(*oldest, "list", "ruleset")


def test_the_oldest_version_lists_a_table_while_its_chains_are_compiled(netns, monkeypatch):
    listings, declare = [], chains.declare

    def declare_and_list(*arguments):
        declare(*arguments)
        listings.append(netns.run(*releases.nft("0.9.8"), "list", "ruleset"))

    monkeypatch.setattr(chains, "declare", declare_and_list)
    with netns.entered():
        history = History(1, Family.IPV4, service_metrics=True)
        reconciler = Reconciler(NftablesBackend(Family.IPV4, Session()))
        assert all(isinstance(reconciler.sync(history.batch()), Synced) for _ in range(8))
    assert any("@STICKY-SLOTS" in listed for listed in listings)
