"""Lists and destroys ipsets. Each start looks for them, and must not import pyroute2 for that."""

import errno
from collections.abc import Iterator
from typing import NamedTuple

from kproxy.host import netlink

# Names and numbers from linux/netfilter/ipset/ip_set.h.
_DESTROY, _LIST = 6 << 8 | 3, 6 << 8 | 7
_PROTOCOL, _SETNAME, _FLAGS, _ADT = 1, 2, 6, 8
_IP, _PORT, _PROTO = 1, 4, 7
_NETWORK_ORDER = 0x4000
_VERSION = netlink.attribute(_PROTOCOL, b"\x06")
_NAMES_ONLY = netlink.attribute(_FLAGS | _NETWORK_ORDER, (1 << 1).to_bytes(4))
_IN_USE = 4100


class Member(NamedTuple):
    """What a set's type lacks is empty or 0."""

    ip: bytes
    protocol: int
    port: int


def names() -> list[str]:
    try:
        return [netlink.text(each[_SETNAME]) for each in _list(_NAMES_ONLY)]
    except OSError as error:
        if error.errno == errno.EINVAL:  # This kernel has no ipsets.
            return []
        raise


def members(name: str) -> Iterator[Member]:
    for part in _list(netlink.string(_SETNAME, name)):
        for _, data in netlink.each_attribute(part.get(_ADT, b"")):
            fields = netlink.attributes(data)
            ip = b"".join(netlink.attributes(fields.get(_IP, b"")).values())
            yield Member(ip, *(int.from_bytes(fields.get(key, b"")) for key in (_PROTO, _PORT)))


def destroy(name: str) -> bool:
    """Return whether it went. One that a rule refers to cannot."""
    request = netlink.message(_DESTROY, netlink.ACK, 0, _VERSION + netlink.string(_SETNAME, name))
    with netlink.Socket() as socket:
        try:
            list(socket.query(request))
        except OSError as error:
            if error.errno not in (errno.ENOENT, _IN_USE):
                raise
            return error.errno == errno.ENOENT
    return True


def _list(body: bytes) -> Iterator[dict[int, bytes]]:
    with netlink.Socket() as socket:
        request = netlink.message(_LIST, netlink.DUMP, 0, _VERSION + body)
        yield from map(netlink.attributes, socket.query(request))
