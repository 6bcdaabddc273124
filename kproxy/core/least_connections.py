"""Least connections: which endpoints are behind, and the turns that let them catch up.

Netfilter cannot compare counts. So the rules rotate, which keeps level endpoints level, and the
daemon puts a list of extra turns ahead of the rotation. The kernel takes each turn once, so no
burst can send an endpoint more than it lacks, and a list that is left behind does no harm.
"""

import heapq
from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import NamedTuple

from kproxy.core.net import Address
from kproxy.core.plan import Algorithm, Frontend, Pool, PortPlan, ServicePlan

# The longest list of turns. A wider gap closes over several counts.
MAX_TURNS = 4096


class CatchUp(NamedTuple):
    """Where the next connections to one pool of a frontend go. It replaces any earlier list."""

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
    """The pools in which least connections has a choice to make."""
    for port in service.ports:
        if port.algorithm is Algorithm.LEAST_CONNECTIONS:
            for plan in port.frontends:
                yield from ((plan.frontend, p) for p in plan.pools if len(p.endpoints) > 1)


def lists_needed(service: ServicePlan) -> int:
    return sum(len(pool.endpoints) for _, pool in counted_pools(service))


def turns_to_level(pool: Pool, connections: Mapping[Address, int]) -> tuple[Address, ...]:
    """Turns for the least loaded first, until all have as many for their weight as the busiest."""
    weights = pool.weights_in_use() or (1,) * len(pool.endpoints)
    loads = [(e, connections.get(e, 0), w) for e, w in zip(pool.endpoints, weights, strict=True)]
    _, most, its_weight = max(loads, key=lambda load: load[1] / load[2])

    def lacking(endpoint: Address, count: int, weight: int) -> Iterator[tuple[float, Address]]:
        return ((n / weight, endpoint) for n in range(count, most * weight // its_weight))

    turns = heapq.merge(*(lacking(*load) for load in loads))
    return tuple(endpoint for _, endpoint in islice(turns, MAX_TURNS))


class Turns:
    """The list that the kernel was last given for one pool, and how much of it is left."""

    def __init__(self) -> None:
        self._given: tuple[Address, ...] = ()
        self._taken = 0

    def __bool__(self) -> bool:
        return bool(self._given)

    def revise(self, wanted: tuple[Address, ...], arrivals: int) -> bool:
        """Say whether to give the kernel `wanted`, after this many more connections."""
        self._taken += arrivals
        left, lacking = Counter(self._given[self._taken :]), Counter(wanted)
        # While connections arrive, a count is old before it is used, and a new list would repeat
        # the turns that were taken meanwhile. So one that is still right runs to its end.
        if left and (left <= lacking if arrivals else left == lacking):
            return False
        if not (wanted or self._given):
            return False
        self._given, self._taken = wanted, 0
        return True
