"""Reads what the kernel has counted."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple, TypeAlias

from kproxy.backends.base import CounterKind
from kproxy.backends.iptables import layout
from kproxy.backends.iptables.services import COUNTER_RULES, refusal_counter
from kproxy.core.net import Family
from kproxy.core.plan import Frontend, Refusal
from kproxy.host import netlink
from kproxy.netfilter.iptables import kernel
from kproxy.netfilter.iptables.saved import Chains

_LISTED = re.compile(r"-c (\d+) (\d+)")
_COUNTING_CHAINS = (layout.COUNTERS, layout.REFUSAL_COUNTER)

# A rule's netlink attributes: its table, its chain, and later a counter expression. One pattern is
# several times quicker than taking them apart, and a scrape reads six rules for each frontend.
_COUNTING_RULE = re.compile(
    rb"""
    .... (?:mangle|filter)\0\0
    .... (?P<chain>(?:%b)[-\w]+)\0
    .*? counter\0 ....
    (?:\x04\0\x03\0)? .... (?P<bytes>.{8})  # Some processors need padding before each number.
    (?:\x04\0\x03\0)? .... (?P<packets>.{8})
    """
    % "|".join(_COUNTING_CHAINS).encode(),
    re.DOTALL | re.VERBOSE,
)

_NFACCT = 7 << 8
_NEW, _GET, _DELETE = _NFACCT | 0, _NFACCT | 1, _NFACCT | 3
_NAME, _PACKETS = 1, 2


class Count(NamedTuple):
    """What a rule has matched."""

    packets: int
    bytes: int


# The count of each rule, by chain.
Counts: TypeAlias = dict[str, list[Count]]


def by_frontend(
    frontends: Iterable[Frontend], counts: Counts
) -> Iterator[tuple[tuple[Frontend, CounterKind], int]]:
    for frontend in frontends:
        frontend_id = layout.frontend_id(frontend)
        traffic = counts.get(layout.COUNTERS + frontend_id, [])
        # A dump that races with a commit may repeat or skip a rule. The next will have them all.
        if len(traffic) == len(COUNTER_RULES):
            for kind, count in zip(COUNTER_RULES, traffic, strict=True):
                yield (
                    (frontend, kind),
                    count.packets if kind is CounterKind.CONNECTIONS else count.bytes,
                )
        for refusal in Refusal:
            for count in counts.get(refusal_counter(refusal, frontend_id), ()):
                yield (frontend, CounterKind[refusal.name]), count.packets


def listed_counts(chains: Chains) -> Counts:
    return {
        name: [Count(int(found[1]), int(found[2])) for found in map(_LISTED.search, rules) if found]
        for name, rules in chains.items()
        if name.startswith(_COUNTING_CHAINS)
    }


def nft_counts(family: Family, table: str) -> Counts:
    """Read the counts over netlink, because iptables would restart its listing at every sync."""
    counts: Counts = defaultdict(list)
    for rule in kernel.nft_rules(family, table):
        if found := _COUNTING_RULE.match(rule):
            count = Count(int.from_bytes(found["packets"]), int.from_bytes(found["bytes"]))
            counts[found["chain"].decode()].append(count)
    return counts


def create_nfacct(name: str) -> bool:
    """Make sure that a named counter exists; return False if the kernel has no such thing."""
    with suppress(OSError):  # It may exist already.
        _nfacct(_NEW, name, netlink.CREATE)
    return read_nfacct(name) is not None


def read_nfacct(name: str) -> int | None:
    try:
        (reply,) = _nfacct(_GET, name)
    except OSError:
        return None
    return int.from_bytes(netlink.attributes(reply)[_PACKETS])


def delete_nfacct(name: str) -> None:
    with suppress(OSError):  # It is gone, or the other family's rules still use it.
        _nfacct(_DELETE, name)


def _nfacct(kind: int, name: str, flags: int = 0) -> list[bytes]:
    request = netlink.message(kind, netlink.ACK | flags, 0, netlink.string(_NAME, name))
    with netlink.Socket() as connection:
        return list(connection.query(request))
