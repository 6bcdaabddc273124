"""Lists and destroys ipsets. Each function blocks, and raises `OSError` if it fails."""

import errno
from typing import Any, NamedTuple

from kproxy.core.net import parse_ip
from kproxy.host import iproute, netlink

# Names and numbers from linux/netfilter/ipset/ip_set.h.
_LIST = 6 << 8 | 7
_PROTOCOL, _SETNAME, _FLAGS = 1, 2, 6
_NETWORK_ORDER = 0x4000
_VERSION = netlink.attribute(_PROTOCOL, b"\x06")
_NAMES_ONLY = netlink.attribute(_FLAGS | _NETWORK_ORDER, (1 << 1).to_bytes(4))
_IN_USE = 4100


class Member(NamedTuple):
    """An entry of a set. A field that the set's type lacks is empty or 0."""

    ip: bytes
    protocol: int
    port: int


def names() -> list[str]:
    """The sets' names. Every start reads them, so this does without pyroute2 and its 13 MB."""
    request = netlink.message(_LIST, netlink.DUMP, 0, _VERSION + _NAMES_ONLY)
    try:
        with netlink.Socket() as socket:
            return [netlink.text(netlink.attributes(s)[_SETNAME]) for s in socket.query(request)]
    except OSError as error:
        if error.errno == errno.EINVAL:  # This kernel has no ipsets.
            return []
        raise


def members(name: str) -> list[Member]:
    parts = iproute.request(lambda sets: list(sets.list(name)), "IPSet")
    lists = filter(None, (part.get("IPSET_ATTR_ADT") for part in parts))
    return [_member(entry) for each in lists for entry in each.get_attrs("IPSET_ATTR_DATA")]


def destroy(name: str) -> bool:
    """Return whether the set is gone. One that a rule refers to cannot be destroyed."""
    try:
        iproute.request(lambda sets: sets.destroy(name), "IPSet")
    except OSError as error:
        if error.errno not in (errno.ENOENT, _IN_USE):
            raise
        return error.errno == errno.ENOENT
    return True


def _member(entry: Any) -> Member:
    ipv4, ipv6 = (entry.get(("IPSET_ATTR_IP_FROM", f"IPSET_ATTR_IPADDR_IPV{n}")) for n in (4, 6))
    ip = parse_ip(ipv4 or ipv6) if ipv4 or ipv6 else b""
    return Member(ip, entry.get("IPSET_ATTR_PROTO", 0), entry.get("IPSET_ATTR_PORT_FROM", 0))
