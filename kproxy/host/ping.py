"""ICMP echoes. They need the capability NET_RAW."""

import random
import select
import socket
import struct
import time
from collections.abc import Collection
from contextlib import suppress
from typing import NamedTuple

from kproxy.core.net import Family, format_ip


class _Icmp(NamedTuple):
    domain: int
    protocol: int
    request: int
    reply: int
    ip_header_size: int
    # Socket options, from linux/in.h and in6.h.
    level: int
    mtu_discover: int
    mtu: int


_ICMP = {
    Family.IPV4: _Icmp(socket.AF_INET, socket.IPPROTO_ICMP, 8, 0, 20, 0, 10, 14),
    Family.IPV6: _Icmp(socket.AF_INET6, socket.IPPROTO_ICMPV6, 128, 129, 40, 41, 23, 24),
}
_DONT_FRAGMENT = 2
_MAX_READS = 1000
_HEADER = struct.Struct("!BxHHH")


def checksum(data: bytes) -> int:
    """The Internet checksum. It is never 0, which to UDP would mean that there is none."""
    return -int.from_bytes(data + bytes(len(data) % 2)) % 0xFFFF or 0xFFFF


class Pinger:
    """Sends echo requests to one address. Close it after use."""

    def __init__(self, ip: bytes) -> None:
        self._icmp = icmp = _ICMP[Family.of(ip)]
        self._peer = format_ip(ip), 0
        self._id = random.getrandbits(16)
        self._socket = socket.socket(icmp.domain, socket.SOCK_RAW, icmp.protocol)
        try:
            self._socket.setsockopt(icmp.level, icmp.mtu_discover, _DONT_FRAGMENT)
            self._socket.connect(self._peer)
        except OSError:
            self.close()
            raise

    def close(self) -> None:
        self._socket.close()

    def path_mtu(self) -> int:
        """The kernel's current path MTU, which an ICMP "packet too big" lowers."""
        self._socket.connect(self._peer)
        return self._socket.getsockopt(self._icmp.level, self._icmp.mtu)

    def _send(self, data: bytes, sequence: int) -> None:
        unsummed = _HEADER.pack(self._icmp.request, 0, self._id, sequence) + data
        header = _HEADER.pack(self._icmp.request, checksum(unsummed), self._id, sequence)
        self._socket.send(header + data)

    def answered_sizes(self, sizes: Collection[int], seconds: float) -> set[int]:
        """Send an IP packet of each size, unfragmented; return the sizes that come back."""
        for size in sizes:
            with suppress(OSError):
                self._send(bytes(size - self._icmp.ip_header_size - _HEADER.size), size)
        answered: set[int] = set()
        poll = select.poll()
        poll.register(self._socket, select.POLLIN)
        deadline = time.monotonic() + seconds
        # Queued replies are read even if this process was held up past the deadline.
        for _ in range(_MAX_READS):
            left = 0 if max(sizes) in answered else deadline - time.monotonic()
            if not poll.poll(1000 * max(left, 0)):
                break
            # An ICMP error shows as a failed call.
            with suppress(OSError, struct.error):
                data = self._socket.recv(128, socket.MSG_DONTWAIT)
                # Only IPv4 raw sockets hand over the IP header.
                start = 4 * (data[0] & 0xF) if self._icmp.domain == socket.AF_INET else 0
                kind, _, identifier, size = _HEADER.unpack_from(data, start)
                if (kind, identifier) == (self._icmp.reply, self._id):
                    answered.add(size)
        return answered
