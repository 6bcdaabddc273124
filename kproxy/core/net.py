"""Addresses, ranges and protocols.

An IP is held as packed bytes. Those are small, quick to compare and in the kernel's format, and
they cannot inject text into a rule.
"""

import enum
import re
from bisect import bisect_right
from collections.abc import Iterable
from socket import AF_INET, AF_INET6, inet_ntop, inet_pton

from msgspec import Struct

DNS_PORT = 53

_DOTTED_QUAD = re.compile(r"(?:^|(?<=:))[0-9]{1,99}(?:\.[0-9]{1,99}){3}\Z")
_IPV4_MAPPED = bytes(10) + b"\xff\xff"


class Family(enum.StrEnum):
    """An IP family, under Kubernetes' name."""

    IPV4 = "IPv4"
    IPV6 = "IPv6"

    @staticmethod
    def of(ip: bytes) -> "Family":
        return Family.IPV4 if len(ip) == 4 else Family.IPV6

    @property
    def size(self) -> int:
        """The length of an address in bytes."""
        return 4 if self is Family.IPV4 else 16

    @property
    def socket_family(self) -> int:
        return AF_INET if self is Family.IPV4 else AF_INET6


class Protocol(enum.IntEnum):
    """A transport protocol, with Kubernetes' name and IANA's number."""

    TCP = 6
    UDP = 17
    SCTP = 132

    def __str__(self) -> str:
        return self.name.lower()


# By Kubernetes' name.
PROTOCOLS = dict(Protocol.__members__)


def parse_ip(text: str) -> bytes:
    """Read an address as Kubernetes does: leading zeros are decimal, IPv4-mapped is IPv4."""
    family = AF_INET6 if ":" in text else AF_INET
    try:
        ip = inet_pton(family, text)
    except (OSError, ValueError):
        try:
            ip = inet_pton(family, _DOTTED_QUAD.sub(_without_leading_zeros, text))
        except (OSError, ValueError):
            raise ValueError(f"{text!r} is not an IP address") from None
    return ip[12:] if ip.startswith(_IPV4_MAPPED) else ip


def _without_leading_zeros(quad: re.Match[str]) -> str:
    return ".".join(str(int(part)) for part in quad[0].split("."))


def format_ip(ip: bytes) -> str:
    return inet_ntop(AF_INET if len(ip) == 4 else AF_INET6, ip)


def is_port(number: int) -> bool:
    return 0 < number < 65536


class Address(Struct, frozen=True, order=True, gc=False):
    """An IP and a port. An endpoint of a port range has port 0: the client's port is kept."""

    ip: bytes
    port: int

    def __str__(self) -> str:
        host = format_ip(self.ip)
        if not self.port:
            return host
        return f"{host}:{self.port}" if len(self.ip) == 4 else f"[{host}]:{self.port}"


class Cidr(Struct, frozen=True, order=True, gc=False):
    """An address range. `ip` is its first address."""

    ip: bytes
    length: int

    @classmethod
    def parse(cls, text: str) -> "Cidr":
        """Read `ip/length`, ignoring spaces around it and bits past the prefix."""
        address, _, digits = text.strip().partition("/")
        try:
            ip = parse_ip(address)
        except ValueError:
            ip = b""
        length = int(digits) if re.fullmatch("[0-9]{1,99}", digits) else -1
        if len(ip) == 4 and ":" in address:
            length -= 8 * len(_IPV4_MAPPED)
        if not (ip and 0 <= length <= 8 * len(ip)):
            raise ValueError(f"{text!r} is not a CIDR such as 10.244.0.0/16")
        host_bits = 8 * len(ip) - length
        return cls((int.from_bytes(ip) >> host_bits << host_bits).to_bytes(len(ip)), length)

    @classmethod
    def host(cls, ip: bytes) -> "Cidr":
        return cls(ip, 8 * len(ip))

    @property
    def family(self) -> Family:
        return Family.of(self.ip)

    def __contains__(self, ip: bytes) -> bool:
        difference = int.from_bytes(ip) ^ int.from_bytes(self.ip)
        return len(ip) == len(self.ip) and not difference >> (8 * len(ip) - self.length)

    def __str__(self) -> str:
        return f"{format_ip(self.ip)}/{self.length}"


LOOPBACK = {Family.IPV4: Cidr.parse("127.0.0.0/8"), Family.IPV6: Cidr.parse("::1/128")}


def in_ranges(ip: bytes, ranges: tuple[Cidr, ...]) -> bool:
    """Whether the address is in one of the ranges, which must come from `ranges_of`."""
    index = bisect_right(ranges, Cidr.host(ip))
    return index > 0 and ip in ranges[index - 1]


def ranges_of(family: Family, cidrs: Iterable[Cidr]) -> tuple[Cidr, ...]:
    """The family's ranges in order, without those that another contains."""
    kept: list[Cidr] = []
    for cidr in sorted(cidr for cidr in cidrs if cidr.family is family):
        if not kept or cidr.ip not in kept[-1]:
            kept.append(cidr)
    return tuple(kept)
