"""Stores sets so that every nft can list them, and nft 1.0.6 and later can load that listing.

Firewall managers and network plugins run the host's nft, and `nft list ruleset` is how a firewall
is saved. A set has a key type, and a `typeof` in user data that the kernel ignores. nft 1.0.6 and
later list the `typeof`, which must be the rules' own expressions for the listing to load. Older
versions fall back on the key type where those are `numgen` or `@nh`, and crash on the plain integer
that libnftables would store there. So we store a mark or a protocol number of the same size. nft
0.9.8 also crashes on a `typeof` with a verdict, so a verdict map has none.
"""

import sys
from copy import copy
from functools import reduce
from typing import NamedTuple

from kproxy.host import netlink
from kproxy.host.netlink import attribute, nested, string
from kproxy.netfilter.nft.objects import Set

# Attributes and flags, from linux/netfilter/nf_tables.h.
_NAME, _FLAGS, _KEY_TYPE, _KEY_LENGTH, _DATA_TYPE, _DATA_LENGTH = 2, 3, 4, 5, 6, 7
_DESCRIPTION, _ID, _USER_DATA = 9, 10, 13
_SIZE = _LIST_ITEM = _FIELD_LENGTH = 1
_FIELDS = 2
_INTERVAL, _MAP, _TIMEOUT, _DYNAMIC, _CONCATENATED = 0x4, 0x8, 0x10, 0x20, 0x80
_VERDICT = 0xFFFFFF00

# nft's own numbers. They are stored in the kernel, so no version can change them.
_KEY_BYTE_ORDER, _DATA_BYTE_ORDER, _KEY_TYPEOF, _DATA_TYPEOF = 0, 1, 3, 4
_PAYLOAD, _META, _CONNTRACK, _CONCATENATION, _NUMGEN = 7, 9, 12, 13, 23
_INTEGER_TYPE, _PROTOCOL_TYPE, _PORT_TYPE, _MARK_TYPE = 4, 12, 13, 19
_TYPE_BITS, _HOST_ORDER, _NETWORK_HEADER = 6, 1, 2


class _Stored(NamedTuple):
    """How a field is stored: its data type, and an expression as a kind and its arguments."""

    datatype: int
    expression: tuple[int, ...]


_STORED = {
    "ip saddr": _Stored(7, (_PAYLOAD, 12, 11)),
    "ip daddr": _Stored(7, (_PAYLOAD, 12, 12)),
    "ip6 saddr": _Stored(8, (_PAYLOAD, 13, 8)),
    "ip6 daddr": _Stored(8, (_PAYLOAD, 13, 9)),
    "meta l4proto": _Stored(_PROTOCOL_TYPE, (_META, 16)),
    "th dport": _Stored(_PORT_TYPE, (_PAYLOAD, 11, 2)),
    "tcp dport": _Stored(_PORT_TYPE, (_PAYLOAD, 8, 2)),
    "udp dport": _Stored(_PORT_TYPE, (_PAYLOAD, 6, 2)),
    "sctp dport": _Stored(_PORT_TYPE, (_PAYLOAD, 10, 2)),
    "meta priority": _Stored(23, (_META, 2)),
    "ct id": _Stored(_INTEGER_TYPE, (_CONNTRACK, 23, 0xFFFFFFFF)),
    "numgen random mod 1": _Stored(_MARK_TYPE, (_NUMGEN, 1, 1, 0)),
    "@nh,96,8": _Stored(_PROTOCOL_TYPE, (_PAYLOAD, 0, 0, _NETWORK_HEADER, 96, 8)),
    "@nh,128,8": _Stored(_PROTOCOL_TYPE, (_PAYLOAD, 0, 0, _NETWORK_HEADER, 128, 8)),
}
# Here it is the `typeof` that spares older versions the integer: `meta mark` or `meta l4proto`.
_IN_TWINS = {
    "numgen random mod 1": _Stored(_INTEGER_TYPE, (_META, 3)),
    **dict.fromkeys(("@nh,96,8", "@nh,128,8"), _Stored(_INTEGER_TYPE, (_META, 16))),
}


def twin_of(where: Set) -> Set | None:
    """A set for libnftables to compile rules against, if the library cannot declare this one.

    The kernel refuses a second declaration with another key type. So a twin has the library's key
    type, and the name in capital letters. It exists only while a rule is compiled.
    """
    if not any(field.expression in _IN_TWINS for field in where.key):
        return None
    twin = copy(where)
    twin.name = where.name.upper()
    return twin


def is_stored_as(where: Set, found: dict[int, bytes]) -> bool:
    """Whether a set with these attributes is worded as we word it. One that nft loaded is not."""
    wanted = netlink.attributes(attributes(where))
    return all(found.get(kind) == wanted.get(kind) for kind in (_KEY_TYPE, _USER_DATA))


def attributes(where: Set) -> bytes:
    """The body of the message that creates the set."""
    words = _STORED | _IN_TWINS if where.name.isupper() else _STORED
    key = [words[field.expression] for field in where.key]
    value = [] if where.holds_verdicts else [words[field.expression] for field in where.value]
    flags = _MAP * bool(where.value) | _TIMEOUT * where.expires
    flags |= (_INTERVAL | _CONCATENATED) * where.intervals
    numbers = {
        _FLAGS: flags | _DYNAMIC * bool(where.dynamic_size),
        _KEY_TYPE: _datatype(key),
        _KEY_LENGTH: where.key_size,
        _ID: 1,
    }
    if where.holds_verdicts:
        numbers[_DATA_TYPE] = _VERDICT
    elif where.value:
        numbers[_DATA_TYPE] = _datatype(value)
        numbers[_DATA_LENGTH] = sum(field.size for field in where.value)
    parts = [attribute(kind, number.to_bytes(4)) for kind, number in numbers.items()]
    if where.dynamic_size:
        parts.append(nested(_DESCRIPTION, attribute(_SIZE, where.dynamic_size.to_bytes(4))))
    if where.intervals:
        # An address and a port, without padding.
        lengths = (attribute(_FIELD_LENGTH, size.to_bytes(4)) for size in (where.key[0].size, 2))
        fields = nested(_FIELDS, *(nested(_LIST_ITEM, length) for length in lengths))
        parts.append(nested(_DESCRIPTION, fields))
    if not where.holds_verdicts:
        parts.append(attribute(_USER_DATA, _user_data(where, key, value)))
    return b"".join((string(_NAME, where.name), *parts))


def _user_data(where: Set, key: list[_Stored], value: list[_Stored]) -> bytes:
    data = _item(_KEY_BYTE_ORDER, _number(0)) + _item(_KEY_TYPEOF, _typeof(key))
    if where.value:
        order = _number(_HOST_ORDER * where.holds_tokens)
        data += _item(_DATA_BYTE_ORDER, order) + _item(_DATA_TYPEOF, _typeof(value))
    return data


def _datatype(fields: list[_Stored]) -> int:
    return reduce(lambda whole, field: whole << _TYPE_BITS | field.datatype, fields, 0)


def _typeof(fields: list[_Stored]) -> bytes:
    expressions = (field.expression for field in fields)
    parts = [_expression(kind, *map(_number, arguments)) for kind, *arguments in expressions]
    return _expression(_CONCATENATION, *parts) if len(parts) > 1 else parts[0]


def _expression(kind: int, *arguments: bytes) -> bytes:
    return _item(0, _number(kind)) + _item(
        1, b"".join(map(_item, range(len(arguments)), arguments))
    )


def _item(kind: int, value: bytes) -> bytes:
    return bytes((kind, len(value))) + value


def _number(value: int) -> bytes:
    return value.to_bytes(4, sys.byteorder)
