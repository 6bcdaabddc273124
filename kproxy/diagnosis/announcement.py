"""`doctor TARGET`: whether anybody answers ARP or NDP for a load balancer's address.

This node translates that address itself, so its own connections succeed in any case.
"""

import asyncio
import socket
import time
from contextlib import suppress
from pathlib import Path

from kproxy.core.net import Family, format_ip
from kproxy.diagnosis import probes
from kproxy.diagnosis.findings import Finding, Status
from kproxy.host import routes

_CHECK = "load balancer"
# The kernel waits 5 s before it doubts an old answer, and then asks three times.
_CONFIRMING_SECONDS, _POLL_SECONDS = 10, 0.2
_ARP = "0806"


async def check(ip: bytes) -> list[Finding]:
    """There is no finding for an address behind a router, which cannot be checked from here."""
    try:
        route = routes.route_to(ip)
        if route.gateway or route.is_local:
            return []
        link, address = routes.link_name(route.interface), format_ip(ip)
        state = await _resolve(ip)
    except OSError:
        return []
    if state == routes.NUD_REACHABLE:
        return [Finding(_CHECK, Status.OK, f"a host on {link} announces {address}")]
    if state not in (routes.NUD_INCOMPLETE, routes.NUD_FAILED):  # Such as on a tunnel.
        return []
    next_step = "Read the log of the load balancer's speaker, and check its address pools."
    if _may_announce(Family.of(ip)):
        cause = f"no other host on {link} announces {address}; a program on this node may"
        return [Finding(_CHECK, Status.NOTE, cause, f"If every node says so: {next_step}")]
    cause = f"nobody on {link} announces {address}, so outside clients cannot reach it"
    return [Finding(_CHECK, Status.FAIL, cause, next_step)]


async def _resolve(ip: bytes) -> int:
    """Have the kernel ask for the neighbour, and return the state that results."""
    with socket.socket(Family.of(ip).socket_family, socket.SOCK_DGRAM) as sender:
        # No rule translates this port.
        sender.sendto(b"", (format_ip(ip), probes.DISCARD_PORT))
    started = time.monotonic()
    while True:
        state = routes.neighbour_states().get(ip, 0)
        patience = probes.TIMEOUT_SECONDS * (state == routes.NUD_INCOMPLETE)
        patience += _CONFIRMING_SECONDS * bool(state & routes.NUD_UNCONFIRMED)
        if time.monotonic() - started >= patience:
            return state
        await asyncio.sleep(_POLL_SECONDS)


def _may_announce(family: Family) -> bool:
    """Whether a program here listens to ARP or ICMPv6. It cannot hear this node's queries."""
    with suppress(OSError):
        if family is Family.IPV4:
            return f" {_ARP} " in Path("/proc/thread-self/net/packet").read_text()
        return f":{socket.IPPROTO_ICMPV6:04X} " in Path("/proc/thread-self/net/raw6").read_text()
    return True
