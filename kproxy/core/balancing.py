"""Balancing: how a pool's endpoints become slots.

A new connection picks one slot, and goes to the endpoint in it. An endpoint with more slots gets
more connections.
"""

import random
from collections import Counter
from functools import lru_cache
from hashlib import blake2b
from itertools import cycle, islice
from typing import NamedTuple

from kproxy.core.net import Address
from kproxy.core.objects import Key
from kproxy.core.plan import Algorithm, Capabilities, Pool, PortPlan, ServicePlan

# How many slots consistent hashing and weights may use on one node, for each IP family.
SLOT_LIMIT = 250_000
# Up to these sizes, each frontend has its own copy of a pool's slots. That lets Services share
# their rules.
MOST_OWN_SLOTS, MOST_OWN_FRONTENDS = 100, 8

# The sizes of a Maglev table are prime, so that every stride visits every slot. There are few of
# them, because a change of size moves most clients to another endpoint.
_TABLE_SIZES = (1021, 10_007, 65_521)
# With ten slots for an endpoint, one slot more or less changes its share by only 10%.
_SLOTS_PER_ENDPOINT = 10
# Weights that add up to no more than this are always met exactly.
_EXACT_SLOTS = 1024


def slots(port: PortPlan, pool: Pool) -> tuple[Address, ...]:
    """The pool's slots in rotation order. Each endpoint appears in proportion to its share."""
    weights = pool.weights_in_use()
    if _uses_maglev(port):
        return _maglev(pool.endpoints, weights)
    if not weights:
        return pool.endpoints
    return tuple(pool.endpoints[turn] for turn in _turns(weights, _weighted_size(weights)))


def shares(port: PortPlan, pool: Pool) -> dict[Address, float]:
    """Each endpoint's fraction of the new connections or, with hashing, of the clients."""
    table = slots(port, pool)
    held = Counter(table)
    return {endpoint: held[endpoint] / len(table) for endpoint in pool.endpoints}


class Pick(NamedTuple):
    """An endpoint that was chosen, and the slot that it had."""

    endpoint: Address
    slot: int


def next_pick(port: PortPlan, pool: Pool, last: Pick | None) -> Pick:
    """Choose the endpoint for one client's next connection, as the kernel's rules would."""
    if last and port.sticks and last.endpoint in pool.endpoints:
        return last
    table = slots(port, pool)
    if port.algorithm.rotates:
        slot = (last.slot + 1) % len(table) if last else 0
    else:
        slot = random.randrange(len(table))
    return Pick(table[slot], slot)


def stored_once(port: PortPlan, slot_count: int) -> bool:
    """Whether all of a port's frontends use one copy of a pool that has this many slots."""
    is_large = slot_count > MOST_OWN_SLOTS or len(port.frontends) > MOST_OWN_FRONTENDS
    return is_large or bool(port.affinity_seconds)


def slots_needed(plan: ServicePlan, capabilities: Capabilities) -> int:
    """The number of slots that a Service needs from the `SlotBudget`.

    With weights, the first slot of each endpoint is not counted, as any pool has that one.
    """
    needed = 0
    for port in plan.ports:
        used = [pool for frontend in port.frontends for pool in frontend.pools]
        for pool in port.pools().values():
            size = free = 0
            if _uses_maglev(port):
                size = _table_size(len(pool.endpoints))
            elif weights := pool.weights_in_use():
                size, free = _weighted_size(weights), len(weights)
            # In iptables mode each frontend rotates through rules of its own.
            is_copied = capabilities.lists and port.algorithm.rotates
            if stored_once(port, size) and not is_copied:
                needed += size - free
            else:
                needed += (size - free) * sum(each.policy is pool.policy for each in used)
    return needed


def _uses_maglev(port: PortPlan) -> bool:
    return port.algorithm is Algorithm.CONSISTENT_HASH and not port.plain_hash


def _weighted_size(weights: tuple[int, ...]) -> int:
    return min(sum(weights), max(_EXACT_SLOTS, _SLOTS_PER_ENDPOINT * len(weights)))


@lru_cache(maxsize=64)
def _turns(weights: tuple[int, ...], size: int) -> tuple[int, ...]:
    """Return `size` indexes into `weights`, each in proportion to its weight and evenly spaced.

    The running total is rounded, not each count. So all the endpoints of one weight together are
    within one slot of their share, however many they are.
    """
    total, running, given = sum(weights), 0, 0
    places = []
    for weight, index in sorted((weight, index) for index, weight in enumerate(weights)):
        running += weight
        count = -(-running * size // total) - given
        given += count
        phase = (index + 0.5) / len(weights)
        places += [((turn + phase) / count, index) for turn in range(count)]
    return tuple(index for _, index in sorted(places))


def _table_size(endpoints: int) -> int:
    if endpoints < 2:
        return endpoints
    wanted = endpoints * _SLOTS_PER_ENDPOINT
    return next((size for size in _TABLE_SIZES if size >= wanted), _TABLE_SIZES[-1])


@lru_cache(maxsize=64)
def _maglev(endpoints: tuple[Address, ...], weights: tuple[int, ...]) -> tuple[Address, ...]:
    """Build a Maglev table: the endpoints take turns to fill the free slot that they prefer.

    An endpoint's order of preference depends only on its address, so it keeps most of its slots
    when others come and go. Nodes must agree on the result across releases: never change the hash.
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
    for turn in _turns(weights, size) if weights else islice(cycle(range(len(endpoints))), size):
        slot = cursors[turn]
        while slot in table:
            slot = (slot + strides[turn]) % size
        table[slot], cursors[turn] = endpoints[turn], slot
    return tuple(table[slot] for slot in range(size))


class SlotBudget:
    """Grants a limited number of slots, oldest Service first, so that all nodes agree."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self._requests: dict[Key, tuple[str, Key, int]] = {}
        self._stale = False
        self.denied: set[Key] = set()

    def request(self, key: Key, created: str, count: int) -> None:
        """Set how many slots a Service needs, in place of its earlier request."""
        before = self._requests.pop(key, None)
        if count:
            self._requests[key] = (created, key, count)
        self._stale |= before != self._requests.get(key)

    def settle(self) -> set[Key]:
        """Update `denied`; return the Services whose answer changed."""
        if not self._stale:
            return set()
        denied, left = set(), self.limit
        for _, key, count in sorted(self._requests.values()):
            if count > left:
                denied.add(key)
            else:
                left -= count
        flipped = denied ^ self.denied
        self.denied, self._stale = denied, False
        return flipped
