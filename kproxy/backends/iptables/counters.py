"""Reads what the kernel has counted."""

import re
from collections.abc import Iterator
from contextlib import suppress

from kproxy.backends.base import Tally
from kproxy.backends.iptables import layout
from kproxy.backends.iptables.saved import Chains
from kproxy.backends.iptables.services import COUNTER_RULES, refusal_counter
from kproxy.core.plan import Frontend, Refusal
from kproxy.host import netlink

_COUNTS = re.compile(r"-c (\d+) (\d+)")
_COUNTED = re.compile(rf"-g {layout.COUNTERS}(\w+)")

_NFACCT = 7 << 8
_NEW, _GET, _DELETE = _NFACCT | 0, _NFACCT | 1, _NFACCT | 3
_NAME, _PACKETS = 1, 2


def tallies(mangle: Chains, filter_: Chains) -> Iterator[tuple[tuple[Frontend, Tally], int]]:
    """Pick the counts out of tables that were listed with their counters."""
    for frontend, frontend_id in _counted(mangle):
        rules = mangle.get(layout.COUNTERS + frontend_id, ())
        for tally, rule in zip(COUNTER_RULES, rules, strict=False):
            if counts := _COUNTS.search(rule):
                yield (frontend, tally), int(counts[1 if tally is Tally.CONNECTIONS else 2])
        for refusal in Refusal:
            for rule in filter_.get(refusal_counter(refusal, frontend_id), ()):
                if counts := _COUNTS.search(rule):
                    yield (frontend, Tally[refusal.name]), int(counts[1])


def _counted(mangle: Chains) -> Iterator[tuple[Frontend, str]]:
    for name, rules in mangle.items():
        for rule in (
            rules if name.startswith((layout.COUNT_IP.root, layout.COUNT_PORT.root)) else ()
        ):
            if (jump := _COUNTED.search(rule)) and (frontend := layout.frontend_of(rule)):
                yield frontend, jump[1]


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
