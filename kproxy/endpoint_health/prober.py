"""Asks an endpoint directly, from this node.

A NetworkPolicy may drop a probe or reject it, so neither silence nor an ICMP error says anything.
"""

import asyncio
import errno
import socket
import struct
from contextlib import suppress

from kproxy.core.net import Address, Family, Protocol, format_ip
from kproxy.waiting import is_set_within

_RESET_ON_CLOSE = struct.pack("ii", 1, 0)
# IP_RECVERR and IPV6_RECVERR, which keep an ICMP error apart from a reset.
_RECEIVE_ERRORS = {Family.IPV4: (socket.IPPROTO_IP, 11), Family.IPV6: (socket.IPPROTO_IPV6, 25)}
# A query without a question, which a DNS server answers with an error and never forwards.
_DNS_QUERY = b"kp" + bytes(10)


async def probe(protocol: Protocol, target: Address, seconds: float) -> bool | None:
    """True if it accepts a connection or answers a DNS query, False on a reset, else None."""
    with suppress(OSError):
        return await _ask(protocol, target, seconds)
    return None


async def _ask(protocol: Protocol, target: Address, seconds: float) -> bool | None:
    is_tcp, loop, ready = protocol is Protocol.TCP, asyncio.get_running_loop(), asyncio.Event()
    kind = (socket.SOCK_STREAM if is_tcp else socket.SOCK_DGRAM) | socket.SOCK_NONBLOCK
    with socket.socket(Family.of(target.ip).socket_family, kind) as sock:
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)
        sock.setsockopt(*_RECEIVE_ERRORS[Family.of(target.ip)], 1)
        with suppress(BlockingIOError):
            sock.connect((format_ip(target.ip), target.port))
        if not is_tcp:
            sock.send(_DNS_QUERY)
        (loop.add_writer if is_tcp else loop.add_reader)(sock.fileno(), ready.set)
        try:
            await is_set_within(ready, seconds)
        finally:
            (loop.remove_writer if is_tcp else loop.remove_reader)(sock.fileno())
        # The socket decides, as a busy loop can time out although the answer is there.
        if code := sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
            return False if code == errno.ECONNREFUSED and not _got_icmp(sock) else None
        return bool(sock.getpeername() if is_tcp else sock.recv(1))


def _got_icmp(sock: socket.socket) -> bool:
    with suppress(BlockingIOError):
        sock.recvmsg(0, 0, socket.MSG_ERRQUEUE)
        return True
    return False
