"""The slots of pools that are stored once, for all their frontends.

Those are the large pools, whose changes must not cost their size, and those with affinity, which
need a chain of their own in any case. Where the order of the slots does not matter, the last slot
fills the gap that an endpoint leaves. So the order depends on history, and `render` sorts it away.
"""

from collections.abc import Iterable, Iterator
from hashlib import blake2b
from itertools import count, zip_longest
from typing import NamedTuple, TypeAlias
from zlib import crc32

from kproxy.backends.nftables import layout as nft
from kproxy.core.net import Address, Family
from kproxy.core.objects import Key
from kproxy.core.plan import PortPlan
from kproxy.core.sorted_addresses import Addresses, difference
from kproxy.netfilter.nft.objects import NUMBER, Elements, Set

# A set, with some of its old elements and what replaces them.
Edit: TypeAlias = tuple[Set, Elements, Elements]


class SharedPool(NamedTuple):
    """What the maps hold under one pool's ID."""

    port: PortPlan
    endpoints: Addresses
    # Each slot's endpoint, or None for one slot each, in any order.
    slots: tuple[Address, ...] | None
    slots_map: Set
    # With affinity the slots hold tokens, and this map gives each token's endpoint.
    tokens_map: Set | None


def identifier(*parts: object, size: int = nft.POOL_ID_SIZE) -> bytes:
    """What stands for these parts in a key."""
    return blake2b(repr(parts).encode(), digest_size=size).digest()


def port_id(service: Key, port: PortPlan) -> bytes:
    """What clients are remembered under. Never change it: they must survive an upgrade."""
    scope = () if port.shares_affinity else (port.name, int(port.protocol))
    return identifier(*service, *scope, size=Family.IPV6.size)


def timeout_key(service: Key, port: PortPlan) -> bytes:
    """The port's element in the set of affinity timeouts."""
    return port_id(service, port)[: nft.POOL_ID_SIZE] + NUMBER.pack(port.affinity_seconds)


def deal_tokens(port: PortPlan, endpoints: Iterable[Address]) -> dict[bytes, Address]:
    """The holder of each token in a pool of these endpoints."""
    holders: dict[bytes, Address] = {}
    for endpoint in sorted(endpoints):
        holders[next(t for t in tokens_for(port, endpoint) if t not in holders)] = endpoint
    return holders


def tokens_for(port: PortPlan, endpoint: Address) -> Iterator[bytes]:
    """An endpoint gets the first of these that no lesser one has. Never change them either."""
    known_as = port.remembered_as(endpoint)
    yield _token(crc32(known_as.ip + known_as.port.to_bytes(2)))
    # Addresses can be chosen to share a CRC, and must not then try each other's next tokens too.
    for attempt in count():
        yield _token(int.from_bytes(identifier(endpoint.ip, endpoint.port, attempt, size=4)))


def _token(number: int) -> bytes:
    return NUMBER.pack(nft.TOKEN_TAG | number & ~nft.TOKEN_MASK)


class PoolSlots:
    """Which endpoint has which slot and which token, in one shared pool."""

    __slots__ = ("_contested", "_holders", "_id", "_numbers", "_pool", "_slots")

    def __init__(self, pool_id: bytes, pool: SharedPool) -> None:
        self._id, self._pool = pool_id, pool._replace(endpoints=(), slots=())
        self._slots: list[Address] = []
        # The slot of each endpoint, once a change has needed it.
        self._numbers: dict[Address, int] = {}
        self._holders: dict[bytes, Address] = {}
        # The tokens that an endpoint has had to pass over.
        self._contested: set[bytes] = set()

    def value(self, endpoint: Address) -> bytes:
        """What a slot holds for one of the pool's endpoints."""
        if not self._pool.tokens_map:
            return nft.endpoint_value(endpoint)
        tokens = tokens_for(self._pool.port, endpoint)
        return next(token for token in tokens if self._holders.get(token) == endpoint)

    def change_to(self, pool: SharedPool | None) -> list[Edit]:
        """Become that pool, or none; return the elements that this changes."""
        empty = self._pool._replace(endpoints=(), slots=())
        pool = pool or empty
        removed, added = difference(self._pool.endpoints, pool.endpoints)
        if not self._disturbs_tokens(removed, added):
            return self._become(pool, removed, added)
        # All are dealt again, so that a restart, and every other pool, finds the same holders.
        olds = self._become(empty, list(self._pool.endpoints), [])
        news = self._become(pool, [], list(pool.endpoints))
        return [(where, old, new) for (where, old, _), (_, _, new) in zip(olds, news, strict=True)]

    def _disturbs_tokens(self, removed: list[Address], added: list[Address]) -> bool:
        """Whether the change can give another token to an endpoint that stays."""
        if not self._holders:
            return False
        wanted = {next(tokens_for(self._pool.port, endpoint)) for endpoint in added}
        if len(wanted) < len(added) or not self._holders.keys().isdisjoint(wanted):
            return True
        return bool(self._contested) and not self._contested.isdisjoint(map(self.value, removed))

    def _become(self, pool: SharedPool, removed: list[Address], added: list[Address]) -> list[Edit]:
        if pool.slots is None and self._pool.slots is None:
            former = self._exchange(removed, added)
        else:
            former = self._arrange(pool.endpoints if pool.slots is None else pool.slots)
        self._pool, prefix, slots = pool, self._id, self._slots
        old: Elements = {prefix + NUMBER.pack(n): self.value(e) for n, e in former.items() if e}
        edits = [(pool.tokens_map, *self._pass_tokens(removed, added))] if pool.tokens_map else []
        new: Elements = {
            prefix + NUMBER.pack(n): self.value(slots[n]) for n in former if n < len(slots)
        }
        return [*edits, (pool.slots_map, old, new)]

    def _arrange(self, slots: tuple[Address, ...]) -> dict[int, Address | None]:
        """Returns what each slot that changes has held."""
        pairs = enumerate(zip_longest(self._slots, slots))
        former = {number: old for number, (old, new) in pairs if old != new}
        self._slots, self._numbers = list(slots), {}
        return former

    def _exchange(self, removed: list[Address], added: list[Address]) -> dict[int, Address | None]:
        slots, numbers = self._slots, self._numbers
        if (removed or added) and not numbers:
            numbers.update(zip(slots, count()))
        former: dict[int, Address | None] = {}
        for endpoint in added:
            former[len(slots)], numbers[endpoint] = None, len(slots)
            slots.append(endpoint)
        for endpoint in removed:
            gap, last = numbers.pop(endpoint), slots.pop()
            former.setdefault(len(slots), last)
            if gap < len(slots):
                former.setdefault(gap, endpoint)
                slots[gap], numbers[last] = last, gap
        return former

    def _pass_tokens(
        self, removed: list[Address], added: list[Address]
    ) -> tuple[Elements, Elements]:
        old: Elements = {}
        new: Elements = {}
        for endpoint in removed:
            del self._holders[token := self.value(endpoint)]
            self._contested.discard(token)
            old[self._id + token] = nft.endpoint_value(endpoint)
        for endpoint in added:
            tokens = tokens_for(self._pool.port, endpoint)
            while (token := next(tokens)) in self._holders:
                self._contested.add(token)
            self._holders[token], new[self._id + token] = endpoint, nft.endpoint_value(endpoint)
        return old, new
