"""A lean netfilter netlink client.

pyroute2 takes hundreds of microseconds for each message, and a sync or a conntrack pass handles
hundreds of thousands. These few functions take a few.
"""

import errno
import os
import socket
import struct
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple, Self

from kproxy.core.net import Family

NETFILTER = 12
REQUEST, ACK, DUMP, CREATE = 0x1, 0x4, 0x300, 0x400
NESTED = 0x8000
NFPROTO = {Family.IPV4: 2, Family.IPV6: 10}
# The family of a table that serves both.
NFPROTO_INET = 1

_SOL_NETLINK, _CAP_ACK = 270, 10
_SO_SNDBUFFORCE = 32
_ERROR, _DONE = 2, 3
_DUMP_INTERRUPTED = 0x10
_ATTRIBUTE_TYPE = 0x3FFF
# What the kernel keeps of a send buffer for itself.
_SEND_OVERHEAD = 32
_RECEIVE_SIZE = 1 << 17
_TIMEOUT_SECONDS = 30

_HEADER = struct.Struct("=IHHII")
_ATTRIBUTE = struct.Struct("=HH")
_NFGEN = struct.Struct("!BBH")
_ERRNO = struct.Struct("=i")


class Reply(NamedTuple):
    """One message from the kernel."""

    type: int
    flags: int
    sequence: int
    payload: bytes

    @property
    def body(self) -> bytes:
        """The attributes of a netfilter message."""
        return self.payload[_NFGEN.size :]

    @property
    def error(self) -> OSError | None:
        """The failure that an acknowledgement or the end of a dump reports."""
        if self.type not in (_ERROR, _DONE) or len(self.payload) < _ERRNO.size:
            return None
        code = abs(_ERRNO.unpack_from(self.payload)[0])
        return OSError(code, os.strerror(min(code, 4095))) if code else None


def attribute(kind: int, value: bytes) -> bytes:
    return _ATTRIBUTE.pack(len(value) + 4, kind) + value + bytes(-len(value) % 4)


def nested(kind: int, *children: bytes) -> bytes:
    return attribute(kind | NESTED, b"".join(children))


def string(kind: int, text: str) -> bytes:
    return attribute(kind, text.encode() + b"\0")


def message(
    kind: int, flags: int, family: int, body: bytes = b"", *, sequence: int = 0, resource: int = 0
) -> bytes:
    length = _HEADER.size + _NFGEN.size + len(body)
    header = _HEADER.pack(length, kind, REQUEST | flags, sequence, 0)
    return header + _NFGEN.pack(family, 0, resource) + body


def each_attribute(data: bytes) -> Iterator[tuple[int, bytes]]:
    offset, end = 0, len(data)
    while offset + 4 <= end:
        length, kind = _ATTRIBUTE.unpack_from(data, offset)
        if length < 4 or offset + length > end:
            raise OSError(errno.EBADMSG, "malformed netlink attribute")
        yield kind & _ATTRIBUTE_TYPE, data[offset + 4 : offset + length]
        offset += (length + 3) & ~3


def attributes(data: bytes) -> dict[int, bytes]:
    return dict(each_attribute(data))


def text(value: bytes) -> str:
    return value.rstrip(b"\0").decode(errors="replace")


def each_reply(data: bytes) -> Iterator[Reply]:
    offset, end = 0, len(data)
    while offset + _HEADER.size <= end:
        length, kind, flags, sequence, _ = _HEADER.unpack_from(data, offset)
        if length < _HEADER.size or offset + length > end:
            raise OSError(errno.EBADMSG, "malformed netlink message")
        yield Reply(kind, flags, sequence, data[offset + _HEADER.size : offset + length])
        offset += (length + 3) & ~3


class Socket:
    """A blocking socket in the network namespace of the thread that opens it.

    After an exception, or a dump that was not read to its end, close it and open another.
    """

    def __init__(self, protocol: int = NETFILTER) -> None:
        self._socket = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, protocol)
        self._socket.settimeout(_TIMEOUT_SECONDS)
        # Without this option, each error would carry a copy of the message that caused it.
        self._socket.setsockopt(_SOL_NETLINK, _CAP_ACK, 1)
        # Whether the last dump raced with a change, and so may have gaps or repeats.
        self.interrupted = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._socket.close()

    def query(self, request: bytes) -> Iterator[bytes]:
        """Send a message with DUMP or ACK set, and yield the attributes of each answer."""
        return (reply.body for reply in self.replies(request))

    def replies(self, request: bytes) -> Iterator[Reply]:
        self._socket.send(request)
        self.interrupted = False
        while True:
            for reply in each_reply(self._socket.recv(_RECEIVE_SIZE)):
                self.interrupted |= bool(reply.flags & _DUMP_INTERRUPTED)
                if reply.type not in (_ERROR, _DONE):
                    yield reply
                elif error := reply.error:
                    raise error
                else:
                    return

    def reserve(self, size: int) -> int:
        """Try to make room for one send of `size` bytes; return how much there is."""
        if size > self._room():
            try:
                self._socket.setsockopt(socket.SOL_SOCKET, _SO_SNDBUFFORCE, size + _SEND_OVERHEAD)
            except PermissionError:
                # In a user namespace the buffer stops at twice net.core.wmem_max.
                self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, size + _SEND_OVERHEAD)
        return self._room()

    def submit(self, messages: bytes) -> list[tuple[int, OSError]]:
        """Send messages that ask for no ACK; return the sequence number and error of each failure.

        The kernel handles them inside the call, so every error is queued when it returns. If the
        errors overflow the receive buffer, the first is ENOBUFS with sequence number 0.
        """
        self._socket.send(messages)
        failures: list[tuple[int, OSError]] = []
        self._socket.setblocking(False)
        with suppress(BlockingIOError):
            while True:
                failures += self._queued_failures()
        self._socket.settimeout(_TIMEOUT_SECONDS)
        return failures

    def _queued_failures(self) -> list[tuple[int, OSError]]:
        try:
            data = self._socket.recv(_RECEIVE_SIZE)
        except OSError as error:
            if error.errno != errno.ENOBUFS:
                raise
            return [(0, error)]
        return [(reply.sequence, failure) for reply in each_reply(data) if (failure := reply.error)]

    def _room(self) -> int:
        return self._socket.getsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF) - _SEND_OVERHEAD
