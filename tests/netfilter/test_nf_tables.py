"""Telling other programs' commits from ours."""

from contextlib import closing

from kproxy.core.net import Family
from kproxy.host import netlink
from kproxy.netfilter import nf_tables


def test_a_commit_of_ours_that_changes_nothing_hides_no_other_programs(netns):
    add_table = nf_tables.message(nf_tables.NEW_TABLE, netlink.CREATE, Family.IPV4, "ours")
    with netns.entered(), closing(nf_tables.Connection()) as connection:
        before = connection.foreign_commits()
        for _ in range(2):
            connection.commit([add_table])
            assert connection.foreign_commits() == before
        netns.run("nft", "add table ip theirs")
        assert connection.foreign_commits() == before + 1
