"""`doctor TARGET`: whether anybody answers ARP or NDP for a load balancer's address.

This node translates that address itself, so its own connections succeed in any case.
"""

import asyncio
import socket
from contextlib import suppress
from pathlib import Path

from kproxy.core.net import Family, format_ip
from kproxy.diagnosis import probes
from kproxy.diagnosis.findings import Finding, Status
from kproxy.host import routes

_CHECK = "load balancer"
_LOOKS = 5
_ARP = "0806"


async def check(ip: bytes) -> list[Finding]:
    """There is no finding for an address behind a router, which cannot be checked from here."""
    try:
        route = routes.route_to(ip)
        if route.gateway or route.is_local:
            return []
        link, address, is_known = routes.link_name(route.interface), format_ip(ip), None
        with socket.socket(Family.of(ip).socket_family, socket.SOCK_DGRAM) as sender:
            # No rule translates this port, so the kernel has to ask for the neighbour.
            sender.sendto(b"", (address, probes.DISCARD_PORT))
        for _ in range(_LOOKS):
            if is_known := routes.neighbours().get(ip):
                return [Finding(_CHECK, Status.OK, f"a host on {link} announces {address}")]
            await asyncio.sleep(probes.TIMEOUT_SECONDS / _LOOKS)
    except OSError:
        return []
    if is_known is None:  # The link has no neighbours, as a tunnel has none.
        return []
    next_step = "Read the log of the load balancer's speaker, and check its address pools."
    if _may_announce(Family.of(ip)):
        cause = f"no other host on {link} announces {address}; a program on this node may"
        return [Finding(_CHECK, Status.NOTE, cause, f"If every node says so: {next_step}")]
    cause = f"nobody on {link} announces {address}, so outside clients cannot reach it"
    return [Finding(_CHECK, Status.FAIL, cause, next_step)]


def _may_announce(family: Family) -> bool:
    """Whether a program here listens to ARP or ICMPv6. It cannot hear this node's queries."""
    with suppress(OSError):
        if family is Family.IPV4:
            return f" {_ARP} " in Path("/proc/thread-self/net/packet").read_text()
        return f":{socket.IPPROTO_ICMPV6:04X} " in Path("/proc/thread-self/net/raw6").read_text()
    return True
