"""The few IP packets that kproxy reads or makes itself, and a raw socket to send them."""

import socket
import struct
from contextlib import suppress
from typing import NamedTuple

from kproxy.core.net import Address, Family, format_ip

SYN, RST, ACK = 0x02, 0x04, 0x10
_ICMP = {Family.IPV4: socket.IPPROTO_ICMP, Family.IPV6: socket.IPPROTO_ICMPV6}
_UNREACHABLE = {Family.IPV4: 3, Family.IPV6: 1}
# The codes of "destination unreachable" that say that a network or a host cannot be reached.
_ROUTING_CODES = {Family.IPV4: (0, 1, 6, 7), Family.IPV6: (0, 3)}
_TTL, _ICMP_HEADER_SIZE = 64, 8
_TCP = struct.Struct("!HHIIBBH4x")
_TCP_CHECKSUM, _ICMP_CHECKSUM, _IPV4_CHECKSUM = 16, 2, 10


class Segment(NamedTuple):
    """A TCP segment without options or data."""

    source: Address
    destination: Address
    flags: int
    sequence: int
    acknowledgement: int = 0

    def packed(self) -> bytes:
        ports = self.source.port, self.destination.port
        numbers = self.sequence % 2**32, self.acknowledgement % 2**32
        header = _TCP.pack(*ports, *numbers, _TCP.size << 2, self.flags, 0)
        ends = self.source.ip, self.destination.ip
        summed = _with_checksum(header, _TCP_CHECKSUM, _pseudo(*ends, socket.IPPROTO_TCP, header))
        return ip_packet(*ends, socket.IPPROTO_TCP, summed)


class Unreachable(NamedTuple):
    """ICMP's "destination unreachable", about a SYN."""

    code: int
    syn: Segment

    @property
    def is_from_router(self) -> bool:
        """Whether it reports a fault of the network. Any other code comes from a firewall."""
        return self.code in _ROUTING_CODES[Family.of(self.syn.source.ip)]

    def packed(self) -> bytes:
        """It comes from the SYN's destination, as it does after NAT."""
        family = Family.of(self.syn.source.ip)
        ends = self.syn.destination.ip, self.syn.source.ip
        body = struct.pack("!BB6x", _UNREACHABLE[family], self.code) + self.syn.packed()
        pseudo = _pseudo(*ends, _ICMP[family], body) if family is Family.IPV6 else b""
        return ip_packet(*ends, _ICMP[family], _with_checksum(body, _ICMP_CHECKSUM, pseudo))


def parse(family: Family, packet: bytes) -> Segment | Unreachable | None:
    """None for any other kind of packet, and for one that is cut short."""
    with suppress(struct.error, IndexError):
        protocol, source, destination, payload = _split(family, packet)
        if protocol == socket.IPPROTO_TCP:
            first, second, sequence, acknowledgement, _, flags, _ = _TCP.unpack_from(payload)
            ends = Address(source, first), Address(destination, second)
            return Segment(*ends, flags, sequence, acknowledgement)
        if protocol == _ICMP[family] and payload[0] == _UNREACHABLE[family]:
            _, source, destination, quoted = _split(family, payload[_ICMP_HEADER_SIZE:])
            # An error need not quote more than the ports and the sequence number.
            first, second, sequence = struct.unpack_from("!HHI", quoted)
            syn = Segment(Address(source, first), Address(destination, second), SYN, sequence)
            return Unreachable(payload[1], syn)
    return None


def ip_packet(source: bytes, destination: bytes, protocol: int, payload: bytes) -> bytes:
    if Family.of(source) is Family.IPV6:
        header = struct.pack("!IHBB", 6 << 28, len(payload), protocol, _TTL)
        return header + source + destination + payload
    header = struct.pack("!BxH4xBB2x", 0x45, 20 + len(payload), _TTL, protocol)
    return _with_checksum(header + source + destination, _IPV4_CHECKSUM) + payload


class RawSocket:
    """Sends whole IP packets, with any source address. Opening one needs NET_RAW."""

    def __init__(self, family: Family) -> None:
        self._family = family
        self._socket = socket.socket(family.socket_family, socket.SOCK_RAW, socket.IPPROTO_RAW)
        self._socket.setblocking(False)

    def send(self, packet: bytes) -> None:
        """A packet that cannot be sent is lost, as it could be anywhere on its way."""
        _, _, destination, _ = _split(self._family, packet)
        with suppress(OSError):
            self._socket.sendto(packet, (format_ip(destination), 0))

    def close(self) -> None:
        self._socket.close()


def _split(family: Family, packet: bytes) -> tuple[int, bytes, bytes, bytes]:
    """The protocol, source, destination and payload."""
    if family is Family.IPV6:
        return packet[6], packet[8:24], packet[24:40], packet[40:]
    return packet[9], packet[12:16], packet[16:20], packet[4 * (packet[0] & 0xF) :]


def _pseudo(source: bytes, destination: bytes, protocol: int, payload: bytes) -> bytes:
    """Words that have the sum of either family's pseudo-header."""
    return source + destination + struct.pack("!HH", protocol, len(payload))


def _with_checksum(data: bytes, offset: int, pseudo_header: bytes = b"") -> bytes:
    # The ones' complement sum of 16-bit words is the whole number modulo 0xFFFF.
    checksum = -int.from_bytes(pseudo_header + data) % 0xFFFF
    return data[:offset] + checksum.to_bytes(2) + data[offset + 2 :]
