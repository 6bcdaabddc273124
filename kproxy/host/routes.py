"""Questions about routes and links. Each function blocks, and raises `OSError` if it fails."""

import socket
from typing import NamedTuple

from kproxy.core.net import format_ip, parse_ip
from kproxy.host import iproute

_RTN_LOCAL = 2
# The states in which a neighbour's link-layer address is known.
_NUD_VALID = 0xDE
NUD_INCOMPLETE, NUD_REACHABLE, NUD_FAILED = 0x01, 0x02, 0x20
# The address is from an old answer, and the kernel is about to ask again.
NUD_UNCONFIRMED = 0x1C


class Route(NamedTuple):
    """Where the kernel sends a packet. `interface` is an index."""

    interface: int
    gateway: bytes | None
    is_local: bool


def route_to(ip: bytes, mark: int = 0) -> Route:
    """The route to an address. A missing, blackhole or prohibit route raises the kernel's errno."""
    marked = {"mark": mark} if mark else {}
    [route] = iproute.dump(lambda routes: routes.route("get", dst=format_ip(ip), **marked))
    gateway = route.get("RTA_GATEWAY")
    return Route(route.get("RTA_OIF"), gateway and parse_ip(gateway), route["type"] == _RTN_LOCAL)


def neighbours() -> dict[bytes, bool]:
    """The addresses in the ARP and NDP caches, and whether each has ever answered."""
    return {ip: bool(state & _NUD_VALID) for ip, state in neighbour_states().items()}


def neighbour_states() -> dict[bytes, int]:
    entries = iproute.dump(lambda routes: routes.get_neighbours())
    return {
        parse_ip(entry.get("NDA_DST")): entry["state"]
        for entry in entries
        if entry["family"] in (socket.AF_INET, socket.AF_INET6)
    }


def link_kind(index: int) -> str:
    """An interface's kind, such as "veth" or "bridge". It is empty for hardware."""
    [link] = iproute.dump(lambda routes: routes.get_links(index))
    return link.get(("IFLA_LINKINFO", "IFLA_INFO_KIND")) or ""


def link_name(index: int) -> str:
    try:
        return socket.if_indextoname(index) if index else ""
    except OSError:
        return f"interface {index}"
