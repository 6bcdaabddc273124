"""Counts the connections of least-connections Services, and has lagging endpoints catch up."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field

from kproxy.core.applied import Applied, Synced
from kproxy.core.least_connections import CatchUp, Turns, counted_pools, turns_to_level
from kproxy.core.net import Address, Family
from kproxy.core.pacing import CpuBudget
from kproxy.core.plan import Algorithm, Frontend, Pool
from kproxy.host.addresses import LazyLocalIps
from kproxy.netfilter import conntrack
from kproxy.netfilter.errors import SyncError
from kproxy.waiting import is_set_within

log = logging.getLogger(__name__)

PERIOD_SECONDS = 1.0
# The largest share of a core for the periodic counts, and for those and the counts after changes.
_TIMER_SHARE, _WHOLE_SHARE = 0.05, 0.1
_RETRY_SECONDS = 30.0


@dataclass(slots=True)
class _Count:
    """One frontend's entries in conntrack."""

    active: Counter[Address] = field(default_factory=Counter)
    # Every connection seen. A closed one lingers long enough to show that it used up a turn.
    seen: set[int] = field(default_factory=set)


class ConnectionCounter:
    """Counts one IP family's connections. After a restart, conntrack tells it all again."""

    def __init__(
        self, family: Family, catch_up: Callable[[Sequence[CatchUp]], Awaitable[None]]
    ) -> None:
        self._family, self._catch_up = family, catch_up
        self._applied: Applied | None = None
        self._stopped = False
        # Only frontends that have connections, or turns in the kernel, are in these.
        self._counts: dict[Frontend, _Count] = {}
        self._turns: dict[Frontend, dict[Pool, Turns]] = {}
        self._changed = asyncio.Event()
        # The frontends that changed after the running count began. They wait for the next count.
        self._newer: set[Frontend] = set()

    def synced(self, synced: Synced) -> None:
        """Forget the turns that the sync dropped: those of changed Services, or all of them."""
        self._applied = synced.applied
        for before, after in synced.changes:
            for frontend, _ in counted_pools(before) if before else ():
                self._turns.pop(frontend, None)
            for frontend, _ in counted_pools(after) if after else ():
                self._newer.add(frontend)
                self._changed.set()
        if synced.full:
            self._turns.clear()
            self._changed.set()

    async def run(self) -> None:
        cost, budget = 0.0, CpuBudget(_WHOLE_SHARE)
        try:
            while True:
                in_use = self._applied and self._applied.least_connections
                period = max(PERIOD_SECONDS, cost / _TIMER_SHARE) if in_use else None
                await is_set_within(self._changed, period)
                self._changed.clear()
                try:
                    cost = await self._pass()
                except (OSError, SyncError) as error:
                    text = "cannot balance %s connections: %s; rotating for %g s"
                    log.warning(text, self._family, error, _RETRY_SECONDS)
                    self._turns.clear()
                    await asyncio.sleep(_RETRY_SECONDS)
                await asyncio.sleep(budget.rest(time.monotonic(), cost))
        finally:
            self._stopped = True

    async def _pass(self) -> float:
        """Count, and give the kernel new turns; return the CPU time that counting took."""
        self._newer = set()
        if not (self._applied and self._applied.least_connections):
            self._counts = {}
            return 0.0
        counts, cost = await asyncio.to_thread(self._count, self._applied)
        before, self._counts = self._counts, counts
        lists = []
        for frontend in (counts.keys() | self._turns.keys()) - self._newer:
            if not (served := self._applied.frontends.get(frontend)):
                continue
            service, count = served.service, counts.get(frontend) or _Count()
            arrivals = len(count.seen - before[frontend].seen if frontend in before else count.seen)
            given = self._turns.pop(frontend, {})
            for pool in (pool for each, pool in counted_pools(service) if each == frontend):
                turns = turns_to_level(pool, count.active)
                if given.setdefault(pool, Turns()).revise(turns, arrivals):
                    lists.append(CatchUp(service, frontend, pool, turns))
            if any(given.values()):
                self._turns[frontend] = given
        if lists:
            await self._catch_up(lists)
        return cost

    def _count(self, applied: Applied) -> tuple[dict[Frontend, _Count], float]:
        started, local_ips = time.thread_time(), LazyLocalIps(self._family)
        counts: dict[Frontend, _Count] = {}
        for flow in conntrack.translated_flows(self._family):
            if self._stopped:
                break
            served = applied.frontend_at(flow.destination, local_ips)
            if not (served and served.port.algorithm is Algorithm.LEAST_CONNECTIONS):
                continue
            found = served.plan.frontend
            if found.last_port and flow.target.port != flow.destination.port:
                continue
            count = counts.get(found) or counts.setdefault(found, _Count())
            count.seen.add(conntrack.identity(flow))
            if conntrack.is_active(flow):
                count.active[found.endpoint_for(flow.target)] += 1
        return counts, time.thread_time() - started
