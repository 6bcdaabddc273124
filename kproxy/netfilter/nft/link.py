"""One table over netlink: elements, deletions, and reading back.

libnftables needs seconds and hundreds of megabytes for a large cluster's elements, and reads
other programs' tables on the way. These messages parse nothing of theirs.
"""

import os
import re
import struct
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import islice, repeat
from typing import NamedTuple

from kproxy.core.net import Family
from kproxy.host import netlink
from kproxy.host.netlink import attribute, attributes, each_attribute, nested, string
from kproxy.netfilter import nf_tables
from kproxy.netfilter.nft import sets
from kproxy.netfilter.nft.objects import Chain, Elements, Jump, Set, Value

# Attribute numbers, from linux/netfilter/nf_tables.h.
_SET_NAME, _SET_FLAGS, _SET_ELEMENTS = 2, 3, 3
_TABLE_HANDLE = 4
_FLOWTABLE_NAME, _FLOWTABLE_HOOK, _FLOWTABLE_FLAGS, _HOOK_DEVICES, _DEVICE_NAME = 2, 3, 7, 3, 1
_LIST_ITEM = 1
_KEY, _DATA, _TIMEOUT, _EXPIRATION, _USER_DATA, _EXPRESSION = 1, 2, 4, 5, 6, 7
_KEY_END = 10
_VALUE, _VERDICT = 1, 2
_VERDICT_CODE, _VERDICT_CHAIN = 1, 2
_EXPRESSION_DATA, _COUNTER_BYTES, _COUNTER_PACKETS = 2, 1, 2

_JUMP = (-3).to_bytes(4, signed=True)
_ACCEPT = (1).to_bytes(4)
_HOOKS = ("prerouting", "input", "forward", "output", "postrouting")
_BASE_CHAIN = re.compile(r"type (\w+) hook (\w+) priority (-?\d+); policy accept;")
_ANONYMOUS = 0x1
_UPDATES_CONNTRACKS_COUNTERS = (0x2).to_bytes(4)
# Netlink flags.
_REPLACE, _APPEND = 0x100, 0x800
_COMMENT = 0
# An attribute holds 64 KiB. The largest element, a verdict with its comment, is under 320 bytes.
_ELEMENTS_PER_MESSAGE = 200
_HEADER, _HEADERS = struct.Struct("=HH"), struct.Struct("=HHHH")


class StoredChain(NamedTuple):
    """A chain as the kernel encodes it: good only for comparing with another reading."""

    hook: bytes
    rules: tuple[bytes, ...]

    @classmethod
    def of(cls, chain: Chain, rules: tuple[bytes, ...]) -> "StoredChain":
        """What a reading of that chain gives, once it has these encoded rules."""
        return cls(_hook(chain)[1] + _ACCEPT if chain.hook else b"", rules)


class Lifetime(NamedTuple):
    """An expiring element's timeout and what is left of it, in milliseconds."""

    timeout: int
    left: int
    # In a map.
    value: bytes = b""

    @property
    def age_seconds(self) -> float:
        return (self.timeout - self.left) / 1000


class TableLink:
    """Reads one table, and builds the messages that change it."""

    def __init__(self, kernel: nf_tables.Connection, family: Family, name: str) -> None:
        self._kernel, self._family, self._name = kernel, family, name
        self._nfproto, self._table = netlink.NFPROTO[family], string(nf_tables.TABLE, name)

    def flags(self) -> int | None:
        """The table's flags, such as dormant, or None if it does not exist."""
        answers = self._ask(nf_tables.GET_TABLE, netlink.ACK)
        return int.from_bytes(answers[0][nf_tables.TABLE_FLAGS]) if answers else None

    def handle(self) -> bytes | None:
        """What tells this table from an earlier one of the same name."""
        answers = self._ask(nf_tables.GET_TABLE, netlink.ACK)
        return answers[0][_TABLE_HANDLE] if answers else None

    def chains(self) -> dict[str, bool]:
        """Each chain's name, and whether it is hooked. Only `chain` proves that one is absent."""
        return {
            netlink.text(each[nf_tables.CHAIN_NAME]): nf_tables.CHAIN_HOOK in each
            for each in self._kernel.ask_whole(self._message(nf_tables.GET_CHAIN, netlink.DUMP))
            if netlink.text(each[nf_tables.TABLE]) == self._name
        }

    def has_chain(self, name: str) -> bool:
        return bool(self._ask(nf_tables.GET_CHAIN, netlink.ACK, string(nf_tables.CHAIN_NAME, name)))

    def chain(self, name: str) -> StoredChain | None:
        for found in self._ask(
            nf_tables.GET_CHAIN, netlink.ACK, string(nf_tables.CHAIN_NAME, name)
        ):
            rules = self._dump(nf_tables.GET_RULE, string(nf_tables.RULE_CHAIN, name))
            return StoredChain(
                found.get(nf_tables.CHAIN_HOOK, b"") + found.get(nf_tables.CHAIN_POLICY, b""),
                tuple(rule.get(nf_tables.RULE_EXPRESSIONS, b"") for rule in rules),
            )
        return None

    def sets(self) -> dict[str, dict[int, bytes]]:
        """Each named set's attributes, by its name."""
        return {
            netlink.text(each[_SET_NAME]): each
            for each in self._dump(nf_tables.GET_SET)
            if not int.from_bytes(each.get(_SET_FLAGS, b"")) & _ANONYMOUS
        }

    def elements(self, name: str) -> Elements:
        return {_key_of(element): _value_of(element) for element in self._each_element(name)}

    def counters(self, name: str) -> Iterator[tuple[bytes, int, int]]:
        """Each element's key, packets and bytes."""
        for element in self._each_element(name):
            counter = attributes(attributes(element[_EXPRESSION])[_EXPRESSION_DATA])
            packets, size = counter[_COUNTER_PACKETS], counter[_COUNTER_BYTES]
            yield _key_of(element), int.from_bytes(packets), int.from_bytes(size)

    def lifetimes(self, name: str, most: int | None = None) -> dict[bytes, Lifetime]:
        """The elements of a set that expire. One that has its set's timeout has 0 for it."""
        elements = islice(self._each_element(name), most)
        found = ((each[_KEY][4:], _lifetime(each)) for each in elements)
        return {key: lifetime for key, lifetime in found if lifetime}

    def lifetime(self, name: str, key: bytes) -> Lifetime | None:
        """That of one element, if the set has it. This costs the same however large the set."""
        wanted = string(_SET_NAME, name), nested(_SET_ELEMENTS, _element(key, b""))
        for answer in self._ask(nf_tables.GET_ELEMENTS, netlink.ACK, *wanted):
            return _lifetime(attributes(attributes(answer[_SET_ELEMENTS])[_LIST_ITEM]))
        return None

    def create(self, new_sets: Iterable[Set]) -> list[bytes]:
        """Messages that add the table and these sets, unless they exist."""
        return [
            self._message(nf_tables.NEW_TABLE, netlink.CREATE),
            *(
                self._message(nf_tables.NEW_SET, netlink.CREATE, sets.attributes(s))
                for s in new_sets
            ),
        ]

    def create_chain(self, chain: Chain) -> bytes:
        body = [string(nf_tables.CHAIN_NAME, chain.name)]
        if chain.hook:
            kind, hook = _hook(chain)
            body += (string(nf_tables.CHAIN_TYPE, kind), nested(nf_tables.CHAIN_HOOK, hook))
            body.append(attribute(nf_tables.CHAIN_POLICY, _ACCEPT))
        return self._message(nf_tables.NEW_CHAIN, netlink.CREATE, *body)

    def add_to_flowtable(self, name: str, devices: Iterable[str]) -> bytes:
        """A message that hooks a flowtable to the ingress of devices, and creates it if need be."""
        place = (attribute(k, bytes(4)) for k in (nf_tables.HOOK_NUMBER, nf_tables.HOOK_PRIORITY))
        names = [attribute(_DEVICE_NAME, os.fsencode(each) + b"\0") for each in devices]
        return self._message(
            nf_tables.NEW_FLOWTABLE,
            netlink.CREATE,
            string(_FLOWTABLE_NAME, name),
            nested(_FLOWTABLE_HOOK, *place, nested(_HOOK_DEVICES, *names) * bool(names)),
            attribute(_FLOWTABLE_FLAGS, _UPDATES_CONNTRACKS_COUNTERS),
        )

    def fill_chain(self, chain: Chain, rules: Iterable[bytes]) -> bytes:
        """Messages that replace a chain's rules with these encoded ones.

        They create a base chain too, so that it is never hooked while it is empty.
        """
        name, flags = string(nf_tables.RULE_CHAIN, chain.name), netlink.CREATE | _APPEND
        bodies = (attribute(nf_tables.RULE_EXPRESSIONS | netlink.NESTED, rule) for rule in rules)
        added = [self._message(nf_tables.NEW_RULE, flags, name, body) for body in bodies]
        created = self.create_chain(chain) if chain.hook else b""
        return b"".join((created, self._message(nf_tables.DELETE_RULE, 0, name), *added))

    def restart_rules(self, name: str, using: Set) -> list[bytes]:
        """Messages that replace a chain's rules that use this set with themselves.

        Their `numgen inc` then counts from zero again, and the chain reads the same as before.
        """
        chain = string(nf_tables.RULE_CHAIN, name)
        return [
            self._message(
                nf_tables.NEW_RULE,
                _REPLACE,
                chain,
                attribute(nf_tables.RULE_HANDLE, rule[nf_tables.RULE_HANDLE]),
                nested(nf_tables.RULE_EXPRESSIONS, rule[nf_tables.RULE_EXPRESSIONS]),
            )
            for rule in self._dump(nf_tables.GET_RULE, chain)
            if f"{using.name}\0".encode() in rule.get(nf_tables.RULE_EXPRESSIONS, b"")
        ]

    def put_expiring(self, name: str, elements: Mapping[bytes, Lifetime]) -> Iterator[bytes]:
        for keys in _chunks(list(elements)):
            items = (_expiring_element(key, elements[key]) for key in keys)
            yield self._list(nf_tables.NEW_ELEMENTS, name, items)

    def replace_expiring(
        self, name: str, old: Mapping[bytes, Lifetime], new: Mapping[bytes, Lifetime]
    ) -> None:
        """Give the `new` elements their lifetimes, or delete them if they have no time left.

        The kernel refuses if a key has another value than it has in `old`.
        """
        groups = []
        for keys in _chunks(list(new)):
            # Each is added first, because deleting one that has just expired would fail.
            present = {key: Lifetime(1000, 1000, old.get(key, new[key]).value) for key in keys}
            kept = {key: new[key] for key in keys if new[key].left > 0}
            steps = (self.put_expiring(name, present), self.drop(name, keys))
            groups.append(b"".join((*steps[0], *steps[1], *self.put_expiring(name, kept))))
        self._kernel.commit(groups)

    def renew(self, name: str, key: bytes, seconds: int) -> None:
        """Have an element last this long from now, or with 0 not at all."""
        self.replace_expiring(name, {}, {key: Lifetime(1000 * seconds, 1000 * seconds)})

    def empty(self, name: str) -> bytes:
        return self._message(nf_tables.DELETE_ELEMENTS, 0, string(_SET_NAME, name))

    def put(self, name: str, elements: Elements, existing: Elements) -> Iterator[bytes]:
        """Groups of messages that add the elements, replacing those that exist."""
        for keys in _chunks(list(elements)):
            added = self._list(nf_tables.NEW_ELEMENTS, name, _elements(keys, elements))
            replaced = [key for key in keys if key in existing] if existing else ()
            yield b"".join((*self.drop(name, replaced), added))

    def change_intervals(self, where: Set, gone: Iterable[bytes], new: Elements) -> list[bytes]:
        """Messages that delete intervals and then add others, which may overlap the former."""
        deleted = [_interval(where, key, b"") for key in gone]
        added = [_interval(where, key, value) for key, value in new.items()]
        steps = ((nf_tables.DELETE_ELEMENTS, deleted), (nf_tables.NEW_ELEMENTS, added))
        return [
            self._list(kind, where.name, chunk) for kind, items in steps for chunk in _chunks(items)
        ]

    def drop(self, name: str, keys: Sequence[bytes]) -> Iterator[bytes]:
        for chunk in _chunks(keys):
            yield self._list(nf_tables.DELETE_ELEMENTS, name, (_element(key, b"") for key in chunk))

    def delete(self, chains: Sequence[str], set_names: Iterable[str] = ()) -> list[bytes]:
        """Messages that delete chains and sets, which may refer to each other."""
        return [
            *(
                self._message(nf_tables.DELETE_RULE, 0, string(nf_tables.RULE_CHAIN, name))
                for name in chains
            ),
            *(
                self._message(nf_tables.DELETE_SET, 0, string(_SET_NAME, name))
                for name in set_names
            ),
            *(
                self._message(nf_tables.DELETE_CHAIN, 0, string(nf_tables.CHAIN_NAME, name))
                for name in chains
            ),
        ]

    def delete_table(self) -> bool:
        """Delete the table now; return whether it existed."""
        return self._kernel.delete_table(self._family, self._name)

    def _each_element(self, name: str) -> Iterator[dict[int, bytes]]:
        request = self._message(nf_tables.GET_ELEMENTS, netlink.DUMP, string(_SET_NAME, name))
        for answer in self._kernel.stream(request):
            for _, item in each_attribute(answer.get(_SET_ELEMENTS, b"")):
                element = attributes(item)
                # A catch-all element has no key.
                element.setdefault(_KEY, b"")
                yield element

    def _list(self, kind: int, name: str, elements: Iterable[bytes]) -> bytes:
        flags = netlink.CREATE if kind == nf_tables.NEW_ELEMENTS else 0
        return self._message(kind, flags, string(_SET_NAME, name), nested(_SET_ELEMENTS, *elements))

    def _message(self, kind: int, flags: int, *body: bytes) -> bytes:
        return netlink.message(kind, flags, self._nfproto, b"".join((self._table, *body)))

    def _ask(self, kind: int, flags: int, *body: bytes) -> list[dict[int, bytes]]:
        return self._kernel.ask(self._message(kind, flags, *body))

    def _dump(self, kind: int, *body: bytes) -> list[dict[int, bytes]]:
        return self._ask(kind, netlink.DUMP, *body)


def _hook(chain: Chain) -> tuple[str, bytes]:
    """A base chain's type, and the attributes of its hook."""
    declared = _BASE_CHAIN.fullmatch(chain.hook)
    assert declared, chain.hook
    number, priority = _HOOKS.index(declared[2]), int(declared[3])
    return declared[1], (
        attribute(nf_tables.HOOK_NUMBER, number.to_bytes(4))
        + attribute(nf_tables.HOOK_PRIORITY, priority.to_bytes(4, signed=True))
    )


def _chunks(keys: Sequence[bytes]) -> Iterator[Sequence[bytes]]:
    for start in range(0, len(keys), _ELEMENTS_PER_MESSAGE):
        yield keys[start : start + _ELEMENTS_PER_MESSAGE]


def _element(key: bytes, value: Value) -> bytes:
    if isinstance(value, Jump):
        comment = value.comment.encode() + b"\0"
        data = _jump(value.chain) + attribute(_USER_DATA, bytes((_COMMENT, len(comment))) + comment)
    else:
        data = _plain(_DATA, value) if value else b""
    body = _plain(_KEY, key) + data
    return _HEADER.pack(len(body) + 4, _LIST_ITEM | netlink.NESTED) + body


def _elements(keys: Sequence[bytes], elements: Elements) -> Iterable[bytes]:
    """`_element` for each key. In a set without verdicts all have the same headers."""
    key, value = keys[0], elements[keys[0]]
    if isinstance(value, Jump):
        return [_element(key, elements[key]) for key in keys]
    sample = _element(key, value)
    before_key, before_value = sample[:12], sample[12 + len(key) : len(sample) - len(value)]
    pack = struct.Struct(f"12s{len(key)}s{len(before_value)}s{len(value)}s").pack
    return map(pack, repeat(before_key), keys, repeat(before_value), map(elements.get, keys))


def _lifetime(element: dict[int, bytes]) -> Lifetime | None:
    if _EXPIRATION not in element:
        return None
    timeout, left = int.from_bytes(element.get(_TIMEOUT, b"")), int.from_bytes(element[_EXPIRATION])
    return Lifetime(timeout, left, element.get(_DATA, b"")[4:])


def _interval(where: Set, key: bytes, value: Value) -> bytes:
    first, last = key[: where.key_size], key[where.key_size :]
    return nested(_LIST_ITEM, _element(first, value)[4:], _plain(_KEY_END, last) if last else b"")


def _key_of(element: dict[int, bytes]) -> bytes:
    return element[_KEY][4:] + element.get(_KEY_END, b"")[4:]


def _expiring_element(key: bytes, lifetime: Lifetime) -> bytes:
    timeout = attribute(_TIMEOUT, lifetime.timeout.to_bytes(8))
    left = attribute(_EXPIRATION, max(lifetime.left, 1).to_bytes(8))
    return nested(_LIST_ITEM, _element(key, lifetime.value)[4:], timeout, left)


@lru_cache(maxsize=256)
def _jump(chain: str) -> bytes:
    verdict = nested(_VERDICT, attribute(_VERDICT_CODE, _JUMP), string(_VERDICT_CHAIN, chain))
    return nested(_DATA, verdict)


def _plain(kind: int, value: bytes) -> bytes:
    """`nested(kind, attribute(_VALUE, value))` in one step, for values that need no padding."""
    return _HEADERS.pack(len(value) + 8, kind | netlink.NESTED, len(value) + 4, _VALUE) + value


def _value_of(element: dict[int, bytes]) -> Value:
    data = attributes(element.get(_DATA, b""))
    if _VERDICT not in data:
        return data.get(_VALUE, b"")
    verdict, user_data = attributes(data[_VERDICT]), element.get(_USER_DATA, b"")
    chain = netlink.text(verdict[_VERDICT_CHAIN]) if verdict[_VERDICT_CODE] == _JUMP else ""
    return Jump(chain, netlink.text(user_data[2:]))
