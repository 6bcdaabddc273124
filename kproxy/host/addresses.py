"""The addresses of this node's interfaces. Each read blocks, and raises `OSError` if it fails."""

import asyncio
import errno
import socket
from collections.abc import Callable
from functools import cached_property
from typing import Any

from kproxy.core.net import Family, parse_ip
from kproxy.host import iproute, netlink

_RTMGRP_IPV4_IFADDR, _RTMGRP_IPV6_IFADDR = 0x10, 0x100
_GET_ADDRESSES, _HEADER_SIZE, _ADDRESS, _LOCAL = 22, 8, 1, 2
_DUMP_ATTEMPTS = 3
# Where a notification has its address's family and scope, and the scope of a link-local address.
_FAMILY_AT, _SCOPE_AT, _LINK_SCOPE = 16, 19, 253


def local_ips(family: Family) -> frozenset[bytes]:
    """The family's addresses on all interfaces.

    The daemon needs it on most nodes, so it does without pyroute2 and its 13 MB.
    """
    number = family.socket_family
    # `message` writes the family and three zeros, which are the first half of an ifaddrmsg.
    request = netlink.message(_GET_ADDRESSES, netlink.DUMP, number, bytes(_HEADER_SIZE // 2))
    with netlink.Socket(socket.NETLINK_ROUTE) as routes:
        for _ in range(_DUMP_ATTEMPTS):
            payloads = [reply.payload for reply in routes.replies(request)]
            if not routes.interrupted:
                break
    # A kernel that lacks the family answers with the other families' addresses.
    entries = (netlink.attributes(each[_HEADER_SIZE:]) for each in payloads if each[0] == number)
    return frozenset(entry.get(_LOCAL) or entry[_ADDRESS] for entry in entries)


def bridge_ips() -> dict[str, list[bytes]]:
    """The addresses of each Linux bridge, by name."""
    entries = iproute.dump(lambda routes: routes.get_addr())
    return {
        link.get("IFLA_IFNAME"): [_ip(e) for e in entries if e["index"] == link["index"]]
        for link in iproute.dump(lambda routes: routes.get_links())
        if link.get(("IFLA_LINKINFO", "IFLA_INFO_KIND")) == "bridge"
    }


def interface_ips(name: str) -> frozenset[bytes]:
    """One interface's addresses, if it exists."""
    indexes = iproute.dump(lambda routes: routes.link_lookup(ifname=name))
    return frozenset(_ip(e) for e in iproute.dump(lambda r: r.get_addr()) if e["index"] in indexes)


def link_ips(index: int) -> set[bytes]:
    """The addresses of the interface with this index."""
    return set(map(_ip, iproute.dump(lambda routes: routes.get_addr(index=index))))


def global_ips() -> list[bytes]:
    """The addresses of global scope, by interface."""
    return [
        _ip(entry) for entry in iproute.dump(lambda routes: routes.get_addr()) if not entry["scope"]
    ]


def _ip(entry: Any) -> bytes:
    # On a point-to-point link, IFA_ADDRESS is the peer's.
    return parse_ip(entry.get("IFA_LOCAL") or entry.get("IFA_ADDRESS"))


class LazyLocalIps:
    """The node's addresses, which are read only when the first one is looked up."""

    def __init__(self, family: Family) -> None:
        self._family = family

    @cached_property
    def _ips(self) -> frozenset[bytes]:
        return local_ips(self._family)

    def __contains__(self, ip: object) -> bool:
        return ip in self._ips


async def watch_addresses(on_change: Callable[[Family], None]) -> None:
    """Call back after addresses are added or removed, once for each burst, until cancelled.

    Link-local addresses do not count: one comes and goes with every pod. The socket is a plain
    one, because pyroute2's asynchronous sockets do not open on uvloop.
    """
    loop = asyncio.get_running_loop()
    readable = asyncio.Event()
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, socket.NETLINK_ROUTE) as events:
        events.setblocking(False)
        events.bind((0, _RTMGRP_IPV4_IFADDR | _RTMGRP_IPV6_IFADDR))
        try:
            while True:
                # uvloop stops polling a socket that has overflowed, so register each time.
                loop.add_reader(events.fileno(), readable.set)
                await readable.wait()
                loop.remove_reader(events.fileno())
                readable.clear()
                for family in _drain(events):
                    on_change(family)
        finally:
            loop.remove_reader(events.fileno())


def _drain(events: socket.socket) -> set[Family]:
    """Read the queued notifications; return the families that they are about."""
    families: set[Family] = set()
    while True:
        try:
            start = events.recv(_SCOPE_AT + 1)
        except BlockingIOError:
            return families
        except OSError as error:
            if error.errno != errno.ENOBUFS:
                raise
            families.update(Family)
        else:
            if start[_SCOPE_AT] != _LINK_SCOPE:
                families.add(Family.IPV4 if start[_FAMILY_AT] == socket.AF_INET else Family.IPV6)
