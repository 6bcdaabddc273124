"""When the table translates ahead of other tables. tests/faults has it with packets."""

import re

import pytest

from kproxy.backends.nftables.backend import NftablesBackend, Session
from kproxy.backends.nftables.lease import Leases
from kproxy.core.net import Family
from kproxy.netfilter.nf_tables import Connection
from kproxy.sync.reconciler import Reconciler
from tests.objects import Objects


@pytest.fixture
def lease(netns):
    with netns.entered():
        Reconciler(NftablesBackend(Family.IPV4, Session())).sync(Objects().tracker.drain())
        yield Leases(Family.IPV4, Connection())


def add_chain(netns, table, chain="theirs", hook="nat hook prerouting priority -100"):
    netns.run("nft", f"add table {table}; add chain {table} {chain} {{ type {hook}; }}")


def seconds_left(netns):
    found = re.search(
        r"\b(0x0+|0) timeout \w+ expires (\d+)s", netns.run("nft", "list set ip kproxy lease")
    )
    return int(found[2]) if found else 0


@pytest.mark.parametrize(
    ("chain", "taken"),
    [
        (("ip theirs",), True),
        (("inet theirs", "theirs", "nat hook postrouting priority 100"), True),
        (("ip nat", "prerouting"), True),
        (("ip nat", "PREROUTING"), False),
        (("ip6 theirs",), False),
        (("ip theirs", "theirs", "nat hook prerouting priority -90"), False),
        (("ip theirs", "theirs", "filter hook prerouting priority -100"), False),
    ],
)
def test_only_another_tables_nat_chain_at_a_standard_priority_needs_it(netns, lease, chain, taken):
    lease.renew(ahead_of_iptables=False)
    add_chain(netns, *chain)
    lease.renew(ahead_of_iptables=False)
    assert bool(seconds_left(netns)) == taken


def test_it_is_taken_where_no_iptables_rule_keeps_later_nat_off_services(netns, lease):
    lease.renew(ahead_of_iptables=True)
    assert seconds_left(netns)


def test_it_is_renewed_before_it_runs_out_and_can_be_given_up(netns, lease):
    add_chain(netns, "ip theirs")
    netns.run("nft", "add element ip kproxy lease { 0 timeout 10s }")
    lease.renew(ahead_of_iptables=False)
    assert seconds_left(netns) > 10
    lease.release()
    assert "expires" not in netns.run("nft", "list set ip kproxy lease")
