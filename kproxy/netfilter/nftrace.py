"""The kernel's reports of traced packets, which `nft monitor trace` prints."""

import enum
import socket
import struct
from collections.abc import Iterator
from typing import NamedTuple, Self

from kproxy.core.net import Address, Protocol
from kproxy.host import netlink

# From linux/netfilter/nfnetlink.h and nf_tables.h.
_NETLINK_NETFILTER, _GROUP = 12, 9
_TABLE, _CHAIN, _HANDLE, _TYPE, _VERDICT, _ID = range(1, 7)
_NETWORK, _TRANSPORT, _IIF, _OIF, _MARK, _POLICY = 8, 9, 10, 12, 14, 16
_TYPE_POLICY, _VERDICT_CODE = 1, 1
_ICMP = (socket.IPPROTO_ICMP, socket.IPPROTO_ICMPV6)
_TCP_RST = 0x4
_RECEIVE_BUFFER = 1 << 20


class Verdict(enum.IntEnum):
    """The verdicts that end a chain."""

    DROP = 0
    ACCEPT = 1
    STOLEN = 2
    QUEUE = 3


class Packet(NamedTuple):
    """A traced packet's headers and metadata."""

    source: Address
    destination: Address
    protocol: int
    is_reset: bool = False
    # The type and code of an ICMP message.
    icmp: tuple[int, int] | None = None
    # Interface indexes, or 0.
    iif: int = 0
    oif: int = 0
    mark: int = 0


class Event(NamedTuple):
    """A traced packet has matched a rule, or has met a chain's end."""

    id: bytes
    nfproto: int
    table: str
    chain: str
    # None at a chain's end.
    handle: int | None
    verdict: Verdict | None
    # The kernel sends the headers only with the first event under each base chain.
    packet: Packet | None


class Listener:
    """Receives the events of every traced packet in this network namespace, not only ours."""

    def __init__(self) -> None:
        self._socket = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _NETLINK_NETFILTER)
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, _RECEIVE_BUFFER)
        self._socket.bind((0, 1 << _GROUP - 1))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._socket.close()

    def events(self, seconds: float) -> Iterator[Event]:
        """The next few events; none if there are none for this long."""
        self._socket.settimeout(max(seconds, 0.001))
        try:
            data = self._socket.recv(1 << 16)
        except TimeoutError:
            return
        for reply in netlink.each_reply(data):
            yield _event(reply.payload[0], netlink.attributes(reply.body))


def _event(nfproto: int, fields: dict[int, bytes]) -> Event:
    if int.from_bytes(fields[_TYPE]) == _TYPE_POLICY:
        code = int.from_bytes(fields[_POLICY])
    else:
        code = int.from_bytes(netlink.attributes(fields[_VERDICT])[_VERDICT_CODE], signed=True)
    return Event(
        fields[_ID],
        nfproto,
        netlink.text(fields[_TABLE]),
        netlink.text(fields[_CHAIN]),
        int.from_bytes(fields[_HANDLE]) if _HANDLE in fields else None,
        # Jumps and returns are negative. Higher bits hold a queue's number or an errno.
        Verdict(code & 0xFF) if code >= 0 and code & 0xFF <= Verdict.QUEUE else None,
        _packet(fields),
    )


def _packet(fields: dict[int, bytes]) -> Packet | None:
    network, transport = fields.get(_NETWORK, b""), fields.get(_TRANSPORT, b"").ljust(14, b"\0")
    if len(network) >= 20 and network[0] >> 4 == 4:
        protocol, source, destination = struct.unpack_from("9xB2x4s4s", network)
    elif len(network) >= 40 and network[0] >> 4 == 6:
        protocol, source, destination = struct.unpack_from("6xBx16s16s", network)
    else:
        return None
    ports = (0, 0) if protocol in _ICMP else struct.unpack_from("!HH", transport)
    return Packet(
        Address(source, ports[0]),
        Address(destination, ports[1]),
        protocol,
        protocol == Protocol.TCP and bool(transport[13] & _TCP_RST),
        (transport[0], transport[1]) if protocol in _ICMP else None,
        *(int.from_bytes(fields.get(name, b"")) for name in (_IIF, _OIF, _MARK)),
    )
