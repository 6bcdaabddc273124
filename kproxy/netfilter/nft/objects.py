"""nftables' chains, sets and elements, as values."""

import struct
import sys
from collections.abc import Callable, Mapping
from functools import cached_property, lru_cache
from itertools import accumulate
from typing import NamedTuple, TypeAlias

from kproxy.core.net import Family, Protocol

# nft's name for each family of table, which is also that of its IP header.
IP = {Family.IPV4: "ip", Family.IPV6: "ip6"}
# A number in a key or a value, which is in host order.
NUMBER = struct.Struct("=I")


class Jump(NamedTuple):
    """The value of a verdict map's element."""

    chain: str
    comment: str


# The value of a plain set's element is empty.
Value: TypeAlias = bytes | Jump
Elements: TypeAlias = dict[bytes, Value]
# A number, or the name of a set or a chain.
Argument: TypeAlias = int | str


class Chain(NamedTuple):
    """A chain, with its rules in nft's syntax."""

    name: str
    # Its rules. If it has `arguments`, each `%(name)s` stands for one of them.
    template: tuple[str, ...]
    # The declaration of a base chain, such as "type nat hook output priority -99; policy accept;".
    hook: str = ""
    # The sets that its rules name.
    sets: tuple["Set", ...] = ()
    arguments: Mapping[str, Argument] = {}

    @property
    def rules(self) -> tuple[str, ...]:
        if not self.arguments:
            return self.template
        return tuple((rule % self.arguments).replace(" offset 0", "") for rule in self.template)


def hook(kind: str, name: str, priority: int) -> str:
    return f"type {kind} hook {name} priority {priority}; policy accept;"


class Field(NamedTuple):
    """One part of a key or a value: the expression that gives it, and its padded size."""

    expression: str
    size: int
    show: Callable[[bytes], str]


class Set:
    """A set or a map. Two objects are never equal, so make one for each name."""

    def __init__(
        self,
        name: str,
        key: tuple[Field, ...],
        value: tuple[Field, ...] = (),
        *,
        expires: bool = False,
        dynamic_size: int = 0,
        holds_turns: bool = False,
        by_pool: bool = False,
        ranges_of: Protocol | None = None,
    ) -> None:
        self.name, self.key, self.value = name, key, value
        self.key_size = sum(field.size for field in key)
        self.keyword = "map" if value else "set"
        self.holds_verdicts = value == VERDICT
        self.expires = expires
        # Its elements are no part of the ruleset: they time out, or are least connections' turns.
        self.transient = expires or holds_turns
        # Its keys begin with a pool's ID, not with a frontend.
        self.by_pool = by_pool
        self.by_token, self.holds_tokens = key[-1] is TOKEN, value == (TOKEN,)
        # It holds this protocol's port ranges. A key's bytes are its first port's, then its last's.
        self.ranges_of = ranges_of
        self.intervals = ranges_of is not None
        # Unless zero, packets add up to this many elements.
        self.dynamic_size = dynamic_size
        options = "flags timeout;" if expires else ""
        if dynamic_size:
            options = f"size {dynamic_size}; flags dynamic,timeout;"
        if self.intervals:
            options = f"flags interval; {options}"
        types = " : ".join(" . ".join(f.expression for f in side) for side in (key, value) if side)
        self.declaration = f"typeof {types}; {options}".strip()

    def fits(self, key: bytes) -> bool:
        return len(key) == self.key_size * (1 + self.intervals)

    def show(self, key: bytes, value: Value) -> str:
        """An element in nft's syntax."""
        if not self.fits(key):
            text = key.hex() or "*"
        elif self.intervals:
            ends = (self._show_key(end).split(" . ") for end in (key, key[self.key_size :]))
            text = " . ".join(a if a == b else f"{a}-{b}" for a, b in zip(*ends, strict=True))
        else:
            text = self._show_key(key)
        if isinstance(value, Jump):
            return f'{text} comment "{value.comment}" : jump {value.chain}'
        return f"{text} : {self._show_value(value)}" if value else text

    @cached_property
    def _show_key(self) -> Callable[[bytes], str]:
        return _formatter(self.key)

    @cached_property
    def _show_value(self) -> Callable[[bytes], str]:
        return _formatter(self.value)


def _formatter(fields: tuple[Field, ...]) -> Callable[[bytes], str]:
    ends = accumulate(field.size for field in fields)
    # In a listing, all but the endpoints' addresses repeat from one element to the next.
    parts = [
        (slice(end - field.size, end), lru_cache(maxsize=64)(field.show))
        for field, end in zip(fields, ends, strict=True)
    ]
    return lambda data: " . ".join([show(data[part]) for part, show in parts])


def show_token(token: int) -> str:
    return f"{token >> 16:x}:{token & 0xFFFF:x}"


VERDICT = (Field("verdict", 0, str),)
TOKEN = Field("meta priority", 4, lambda data: show_token(int.from_bytes(data, sys.byteorder)))
