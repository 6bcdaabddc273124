"""Least connections: sends extra connections to the endpoints that have the fewest.

Netfilter cannot compare counts. So the rules use round robin, and the daemon puts a list of extra
turns ahead of it. A turn sends one new connection to one endpoint. The kernel uses each turn once,
so a burst cannot overload an endpoint, and a list that a stopped daemon leaves behind does no harm.
"""

import heapq
from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import NamedTuple

from kproxy.core.net import Address
from kproxy.core.plan import Algorithm, Frontend, Pool, PortPlan, ServicePlan

# The longest list of turns. A larger imbalance is corrected over several lists.
MAX_TURNS = 4096


class CatchUp(NamedTuple):
    """The extra turns for one pool of a frontend. They replace any earlier list."""

    service: ServicePlan
    frontend: Frontend
    pool: Pool
    turns: tuple[Address, ...]

    @property
    def port(self) -> PortPlan:
        return next(
            port for port, plan in self.service.frontends() if plan.frontend == self.frontend
        )


def counted_pools(service: ServicePlan) -> Iterator[tuple[Frontend, Pool]]:
    """The pools that use least connections and have more than one endpoint."""
    for port in service.ports:
        if port.algorithm is Algorithm.LEAST_CONNECTIONS:
            for plan in port.frontends:
                yield from ((plan.frontend, p) for p in plan.pools if len(p.endpoints) > 1)


def lists_needed(service: ServicePlan) -> int:
    return sum(len(pool.endpoints) for _, pool in counted_pools(service))


def turns_to_level(pool: Pool, connections: Mapping[Address, int]) -> tuple[Address, ...]:
    """The turns that bring each endpoint up to the busiest one's load, least loaded first.

    An endpoint's load is its number of connections divided by its weight.
    """
    weights = pool.weights_in_use() or (1,) * len(pool.endpoints)
    loads = [(e, connections.get(e, 0), w) for e, w in zip(pool.endpoints, weights, strict=True)]
    _, most, its_weight = max(loads, key=lambda load: load[1] / load[2])

    def lacking(endpoint: Address, count: int, weight: int) -> Iterator[tuple[float, Address]]:
        return ((n / weight, endpoint) for n in range(count, most * weight // its_weight))

    turns = heapq.merge(*(lacking(*load) for load in loads))
    return tuple(endpoint for _, endpoint in islice(turns, MAX_TURNS))


class Turns:
    """The list of turns that the kernel last got for one pool, and how many it has used."""

    def __init__(self) -> None:
        self._given: tuple[Address, ...] = ()
        self._taken = 0

    def __bool__(self) -> bool:
        return bool(self._given)

    def revise(self, wanted: tuple[Address, ...], arrivals: int) -> bool:
        """Whether to send the kernel `wanted`, given `arrivals` connections since the last call."""
        self._taken += arrivals
        left, lacking = Counter(self._given[self._taken :]), Counter(wanted)
        # While connections arrive, a count is outdated by the time that it is used, so a new list
        # would repeat turns that the kernel has used meanwhile. The current list is therefore kept
        # as long as all its remaining turns are still wanted.
        if left and (left <= lacking if arrivals else left == lacking):
            return False
        if not (wanted or self._given):
            return False
        self._given, self._taken = wanted, 0
        return True
