"""Test connections from this node's network namespace, bounded in number and time."""

import asyncio
import errno
import os
import socket
import time
from collections.abc import Sequence
from contextlib import closing, suppress

from kproxy.core.net import Address, Family, format_ip
from kproxy.diagnosis import dns
from kproxy.host.ping import Pinger

TIMEOUT_SECONDS = 2.0
# Hardly anything listens here.
DISCARD_PORT = 9

# An outcome is 0 for a connection that was accepted, and otherwise its errno.
CONNECTED = 0
# The MTUs of Ethernet and of the usual tunnels over it, and IPv6's minimum.
_USUAL_MTUS = (8951, 1500, 1480, 1450, 1440, 1420, 1400, 1280)
_NO_ROUTE = (errno.ENETUNREACH, errno.EHOSTUNREACH, errno.EINVAL, errno.EACCES)
_SMALL_PING = 84
_PING_ROUNDS, _PING_SECONDS = 3, 0.3


async def connect_all(addresses: Sequence[Address]) -> list[int]:
    """Open a TCP connection to each, all at once, and close it without sending anything."""
    return await asyncio.gather(*map(_connect, addresses))


async def seconds_to_react(address: Address) -> float:
    """The time until the program speaks or closes a connection on which nothing will be sent.

    The kernel completes a handshake by itself, so only this shows a program that is slow to accept.
    """
    started = time.monotonic()
    with suppress(OSError):
        async with asyncio.timeout(TIMEOUT_SECONDS):
            reader, writer = await asyncio.open_connection(format_ip(address.ip), address.port)
            with closing(writer):
                writer.write_eof()
                await reader.read(1)
    return time.monotonic() - started


def describe(outcome: int) -> str:
    if outcome == errno.ETIMEDOUT:
        return f"no answer in {TIMEOUT_SECONDS:g} s"
    return os.strerror(outcome)


async def http_status(address: Address) -> int | None:
    """The status of `GET /healthz`, or None if nothing gives one."""
    try:
        async with asyncio.timeout(TIMEOUT_SECONDS):
            reader, writer = await asyncio.open_connection(format_ip(address.ip), address.port)
            try:
                writer.write(b"GET /healthz HTTP/1.0\r\n\r\n")
                return int((await reader.readline()).split()[1])
            finally:
                writer.close()
    except (OSError, ValueError, IndexError):
        return None


async def ask_dns(server: Address, about: bytes) -> str:
    """Send one query over UDP; return what went wrong, or nothing."""
    loop = asyncio.get_running_loop()
    try:
        with socket.socket(Family.of(server.ip).socket_family, socket.SOCK_DGRAM) as probe:
            probe.setblocking(False)
            probe.connect((format_ip(server.ip), server.port))
            probe.send(dns.query(about))
            async with asyncio.timeout(TIMEOUT_SECONDS):
                problem = dns.problem(await loop.sock_recv(probe, 512))
    except OSError as error:
        return describe(error.errno or errno.ETIMEDOUT)
    return problem and f"answers {problem}"


def mtu_black_hole(ip: bytes) -> tuple[int, int] | None:
    """Detect that packets of the route's MTU are lost without an ICMP error.

    If so, return the largest size that got through, and that MTU.
    """
    passed: set[int] = set()
    try:
        with closing(Pinger(ip)) as pinger:
            for _ in range(_PING_ROUNDS):
                # An ICMP "packet too big" lowers the path MTU, so it is read again in each round.
                mtu = min(pinger.path_mtu(), 0xFFFF)
                sizes = [_SMALL_PING, *(size for size in _USUAL_MTUS if size < mtu), mtu]
                passed |= pinger.answered_sizes(sizes, _PING_SECONDS)
                if mtu in passed or not passed:
                    return None
    except OSError as error:
        if error.errno in _NO_ROUTE:  # Other checks report that.
            return None
        raise
    return max(passed), mtu


async def _connect(address: Address) -> int:
    try:
        with socket.socket(Family.of(address.ip).socket_family) as probe:
            probe.setblocking(False)
            async with asyncio.timeout(TIMEOUT_SECONDS):
                target = format_ip(address.ip), address.port
                await asyncio.get_running_loop().sock_connect(probe, target)
    except OSError as error:
        return error.errno or errno.ETIMEDOUT
    return CONNECTED
