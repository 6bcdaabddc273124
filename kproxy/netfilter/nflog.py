"""Receives the packets that a rule's `log group` statement copies."""

import socket
import struct
from collections.abc import Iterator
from contextlib import suppress

from kproxy.host import netlink
from kproxy.host.netlink import attribute

# Messages and attributes, from linux/netfilter/nfnetlink_log.h.
_PACKET, _CONFIG = 0x400, 0x401
_COMMAND, _MODE, _THRESHOLD, _PAYLOAD = 1, 2, 5, 9
_BIND, _COPY_PACKET = 1, 2
# This holds an ICMPv6 error as far as the TCP header that it quotes.
_COPIED_BYTES = 128
_BUFFER_BYTES = 4 << 20
_SO_RCVBUFFORCE, _SOL_NETLINK, _NO_ENOBUFS = 33, 270, 5


class Group:
    """One group's listener. Raises `OSError` if another program has the group."""

    def __init__(self, number: int) -> None:
        self._socket = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, netlink.NETFILTER)
        try:
            self._bind(number)
        except OSError:
            self.close()
            raise

    def fileno(self) -> int:
        return self._socket.fileno()

    def close(self) -> None:
        self._socket.close()

    def packets(self) -> Iterator[bytes]:
        """The start of each packet that has arrived. Those that overflow the buffer are lost."""
        with suppress(BlockingIOError):
            while True:
                for reply in netlink.each_reply(self._socket.recv(1 << 16)):
                    if reply.type == _PACKET:
                        yield netlink.attributes(reply.body).get(_PAYLOAD, b"")

    def _bind(self, number: int) -> None:
        self._socket.setsockopt(_SOL_NETLINK, _NO_ENOBUFS, 1)
        with suppress(PermissionError):  # A rootless node keeps the default size.
            self._socket.setsockopt(socket.SOL_SOCKET, _SO_RCVBUFFORCE, _BUFFER_BYTES)
        settings = (
            attribute(_COMMAND, bytes([_BIND]))
            + attribute(_MODE, struct.pack("!IBx", _COPIED_BYTES, _COPY_PACKET))
            # By default the kernel gathers packets for up to a second.
            + attribute(_THRESHOLD, (1).to_bytes(4))
        )
        self._socket.send(netlink.message(_CONFIG, netlink.ACK, 0, settings, resource=number))
        for reply in netlink.each_reply(self._socket.recv(1 << 16)):
            if error := reply.error:
                raise error
        self._socket.setblocking(False)
