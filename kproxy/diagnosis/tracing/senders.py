"""Sends a connection's first packet, from this node or on behalf of another client."""

import errno
import os
import random
import socket
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from kproxy.core.net import Family, Protocol, format_ip
from kproxy.core.plan import Frontend
from kproxy.diagnosis import dns
from kproxy.diagnosis.tracing.table import Selector
from kproxy.host.inject import inject
from kproxy.host.ping import checksum
from kproxy.host.routes import route_to

# Above Linux's ephemeral ports, so that none of the client's own connections has it.
_CLIENT_PORTS = range(61000, 65536)
_SYN = 0x5002  # with the header's length
_HOP_LIMIT = 64


class Sender(NamedTuple):
    """A packet that is ready to send, and the selector that matches it."""

    selector: Selector
    # Raises `OSError` if the kernel will not send.
    send: Callable[[], object]


@contextmanager
def from_node(frontend: Frontend) -> Iterator[Sender]:
    """Connect from an ordinary socket of this node."""
    family, is_tcp = Family.of(frontend.ip), frontend.protocol is Protocol.TCP
    kind = socket.SOCK_STREAM if is_tcp else socket.SOCK_DGRAM
    with socket.socket(family.socket_family, kind) as client:
        client.setblocking(False)
        client.bind(("", 0))

        def send() -> None:
            code = client.connect_ex((format_ip(frontend.ip), frontend.port))
            if code not in (0, errno.EINPROGRESS):
                raise OSError(code, os.strerror(code))
            if not is_tcp:
                client.send(_payload(frontend))

        yield Sender(Selector(family, [frontend], source_port=client.getsockname()[1]), send)


@contextmanager
def on_behalf_of(client: bytes, frontend: Frontend, *, contained: bool) -> Iterator[Sender]:
    """A packet with the client's address, which arrives by the interface that leads to it.

    Entering a pod's namespace would take SYS_ADMIN and the host's PIDs, which kproxy's pod lacks.
    """
    port = random.choice(_CLIENT_PORTS)
    yield Sender(
        Selector(Family.of(client), [frontend], client, port, contained),
        lambda: inject(_packet(client, port, frontend), route_to(client).interface),
    )


def _payload(frontend: Frontend) -> bytes:
    return dns.query(frontend.ip) if frontend.port == dns.PORT else b""


def _packet(source: bytes, port: int, frontend: Frontend) -> bytes:
    """A TCP SYN or a UDP datagram."""
    addresses, protocol = source + frontend.ip, frontend.protocol
    # `head` and `tail` are the transport bytes before and after the checksum field.
    head = struct.pack("!HH", port, frontend.port)
    if protocol is Protocol.TCP:
        head, tail = head + struct.pack("!I4xHH", random.getrandbits(32), _SYN, 0xFFFF), bytes(2)
    else:
        tail = _payload(frontend)
        head += struct.pack("!H", 8 + len(tail))
    length = len(head) + 2 + len(tail)
    # The pseudo-headers of both families have the same sum.
    summed = addresses + struct.pack("!HH", protocol, length) + head + tail
    rest = addresses + head + checksum(summed).to_bytes(2) + tail
    if Family.of(source) is Family.IPV6:
        return struct.pack("!B3xHBB", 0x60, length, protocol, _HOP_LIMIT) + rest
    header = struct.pack("!BxH4xBB", 0x45, 20 + length, _HOP_LIMIT, protocol)
    return header + checksum(header + addresses).to_bytes(2) + rest
