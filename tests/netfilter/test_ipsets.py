"""The kinds of ipset that kube-proxy's IPVS mode leaves, in a real kernel."""

import sys

from kproxy.core.net import parse_ip
from kproxy.netfilter import ipsets
from kproxy.netfilter.ipsets import Member

# Enough for the kernel to answer in several messages.
PORTS = range(1, 2001)
SETS = f"""
from socket import AF_INET6
from pyroute2.ipset import IPSet, PortEntry, PortRange
with IPSet() as sets:
    sets.create("V4", "hash:ip,port")
    sets.add("V4", ("10.96.0.1", PortRange({PORTS[0]}, {PORTS[-1]}, 6)), etype="ip,port")
    sets.create("V6", "hash:ip,port", AF_INET6)
    sets.add("V6", ("fd00::1", PortEntry(53, 17)), AF_INET6, etype="ip,port")
    sets.create("PORTS", "bitmap:port", bitmap_ports_range=(0, 65535))
    sets.add("PORTS", 30080, etype="port")
    sets.create("EMPTY", "hash:ip,port")
"""


def test_sets_are_listed_and_destroyed_unless_a_rule_uses_them(netns):
    netns.run(sys.executable, "-c", SETS)
    netns.run("iptables-nft", "-A", "INPUT", "-m", "set", "--match-set", "V4", "dst,dst")
    with netns.entered():
        assert ipsets.names() == ["V4", "V6", "PORTS", "EMPTY"]
        assert sorted(ipsets.members("V4")) == [Member(parse_ip("10.96.0.1"), 6, p) for p in PORTS]
        assert ipsets.members("V6") == [Member(parse_ip("fd00::1"), 17, 53)]
        assert ipsets.members("PORTS") == [Member(b"", 0, 30080)]
        assert ipsets.members("EMPTY") == []
        assert [ipsets.destroy(name) for name in ("V4", "V6", "V6")] == [False, True, True]
        assert ipsets.names() == ["V4", "PORTS", "EMPTY"]
