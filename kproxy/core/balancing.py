"""Slots: the list that a new connection picks its endpoint from."""

from collections import Counter
from functools import lru_cache
from hashlib import blake2b

from kproxy.core.net import Address
from kproxy.core.objects import Key
from kproxy.core.plan import Algorithm, ServicePlan

# How many slots consistent hashing may use on one node, for each IP family.
HASH_SLOT_LIMIT = 250_000

# Primes, so that every stride visits every slot. The steps are wide because growing the table
# moves most clients.
_TABLE_SIZES = (1021, 10_007, 65_521)
# With ten slots each, one more or less keeps a share within 10% of even.
_SLOTS_PER_ENDPOINT = 10


def slots(algorithm: Algorithm, endpoints: tuple[Address, ...]) -> tuple[Address, ...]:
    return _maglev(endpoints) if algorithm is Algorithm.CONSISTENT_HASH else endpoints


def shares(algorithm: Algorithm, endpoints: tuple[Address, ...]) -> dict[Address, float]:
    """The fraction of new connections, or of clients if they are hashed, that each gets."""
    table = slots(algorithm, endpoints)
    held = Counter(table)
    return {endpoint: held[endpoint] / len(table) for endpoint in endpoints}


def hash_slots_needed(plan: ServicePlan) -> int:
    pools = (pool for _, frontend in plan.frontends() for pool in frontend.pools)
    return sum(_table_size(len(pool.endpoints)) for pool in pools)


def _table_size(endpoints: int) -> int:
    if endpoints < 2:
        return endpoints
    wanted = endpoints * _SLOTS_PER_ENDPOINT
    return next((size for size in _TABLE_SIZES if size >= wanted), _TABLE_SIZES[-1])


@lru_cache(maxsize=64)
def _maglev(endpoints: tuple[Address, ...]) -> tuple[Address, ...]:
    """Let the endpoints take turns at their favourite free slot.

    Each one's order of preference depends on its address alone, so it keeps most of its slots when
    others come and go. Nodes must agree on the result across releases: never change the hash.
    """
    size = _table_size(len(endpoints))
    if size < 2:
        return endpoints
    cursors, strides = [], []
    for endpoint in endpoints:
        digest = blake2b(endpoint.ip + endpoint.port.to_bytes(2), digest_size=16).digest()
        cursors.append(int.from_bytes(digest[:8]) % size)
        strides.append(int.from_bytes(digest[8:]) % (size - 1) + 1)
    table: dict[int, Address] = {}
    for filled in range(size):
        turn = filled % len(endpoints)
        slot = cursors[turn]
        while slot in table:
            slot = (slot + strides[turn]) % size
        table[slot], cursors[turn] = endpoints[turn], slot
    return tuple(table[slot] for slot in range(size))


class SlotBudget:
    """Shares the hash slots out, oldest Service first, so that every node grants the same ones."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._requests: dict[Key, tuple[str, Key, int]] = {}
        self._stale = False
        self.denied: set[Key] = set()

    def request(self, key: Key, created: str, count: int) -> None:
        """Replace what a Service asks for."""
        before = self._requests.pop(key, None)
        if count:
            self._requests[key] = (created, key, count)
        self._stale |= before != self._requests.get(key)

    def settle(self) -> set[Key]:
        """Update `denied`; return the Services whose answer changed."""
        if not self._stale:
            return set()
        denied, left = set(), self._limit
        for _, key, count in sorted(self._requests.values()):
            if count > left:
                denied.add(key)
            else:
                left -= count
        flipped = denied ^ self.denied
        self.denied, self._stale = denied, False
        return flipped
