"""Traffic metrics for each Service port, summed over its frontends and IP families."""

import asyncio
import logging
import threading
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TypeAlias

from kproxy.backends.base import CounterKind
from kproxy.core.applied import Applied, Synced
from kproxy.core.net import Family
from kproxy.core.objects import Key
from kproxy.core.plan import Change, Frontend, PortPlan, ServicePlan
from kproxy.errors import KproxyError
from kproxy.host.addresses import LazyLocalIps
from kproxy.metrics import traffic_page
from kproxy.netfilter import conntrack

log = logging.getLogger(__name__)

ReadCounters: TypeAlias = Callable[[Collection[Frontend]], dict[tuple[Frontend, CounterKind], int]]

REFRESH_SECONDS = 15.0


@dataclass(slots=True, eq=False)
class _Port:
    """One Service port's series."""

    uid: str
    labels: str
    totals: list[int] = field(default_factory=lambda: [0] * len(CounterKind))
    # The number of endpoints in each family in which the port exists.
    endpoints: dict[Family, int] = field(default_factory=dict)


@dataclass(slots=True)
class _Frontend:
    """A frontend's port, and the kernel's counts as last read."""

    port: _Port
    readings: list[int]


@dataclass(slots=True)
class _FamilyState:
    counters: ReadCounters
    applied: Applied | None = None
    frontends: dict[Frontend, _Frontend] = field(default_factory=dict)
    active: Counter[_Port] = field(default_factory=Counter)


class ServiceTraffic:
    """The traffic series. A total adds the growth of the kernel's counters, so it never falls."""

    def __init__(self) -> None:
        # The event loop only queues its changes, so that it never waits for a scrape.
        self._queued: deque[tuple[Family, Sequence[Change]]] = deque()
        self._lock = threading.Lock()
        self._families: dict[Family, _FamilyState] = {}
        self._ports: dict[tuple[Key, str], _Port] = {}
        self._new_family = asyncio.Event()

    def add_family(self, family: Family, counters: ReadCounters) -> None:
        """Call this before the family's first `synced`."""
        # The dict is replaced and not changed, because a scrape may be iterating over it.
        self._families = self._families | {family: _FamilyState(counters)}

    def synced(self, synced: Synced) -> None:
        state = self._families[family := synced.applied.node.family]
        self._queued.append((family, synced.changes))
        if state.applied is None:
            self._new_family.set()
        state.applied = synced.applied

    async def run(self) -> None:
        while True:
            # Connections outlive a restart, so count them as soon as their Services are known.
            with suppress(TimeoutError):
                await asyncio.wait_for(self._new_family.wait(), REFRESH_SECONDS)
            self._new_family.clear()
            await asyncio.to_thread(self.refresh)

    def refresh(self) -> None:
        """Count the active connections. This blocks for a conntrack dump in each family."""
        with self._lock:
            self._apply_queued()
        for family, state in self._families.items():
            try:
                state.active = _count_active(state)
            except OSError as error:
                log.warning("cannot count active %s connections: %s", family, error)

    def scrape(self) -> bytes:
        """The series in Prometheus's text format. This blocks to read the kernel's counters."""
        with self._lock:
            self._apply_queued()
            for family, state in self._families.items():
                try:
                    _add_counters(state)
                except (OSError, KproxyError) as error:
                    log.warning("cannot read %s traffic counters: %s", family, error)
            active = sum((state.active for state in self._families.values()), Counter[_Port]())
            return traffic_page.render(
                [
                    traffic_page.Row(
                        port.labels, port.totals, active[port], sum(port.endpoints.values())
                    )
                    for port in self._ports.values()
                ]
            )

    def _apply_queued(self) -> None:
        while self._queued:
            family, changes = self._queued.popleft()
            state = self._families[family]
            # The kernel counts by frontend, so the readings carry over if another port takes it.
            old: dict[Frontend, _Frontend] = {}
            for before, _ in changes:
                for _, plan in before.frontends() if before else ():
                    if counted := state.frontends.pop(plan.frontend, None):
                        old[plan.frontend] = counted
            for before, after in changes:
                ports = dict(_named_ports(after)) if after else {}
                for name, _ in _named_ports(before) if before else ():
                    if name not in ports:
                        self._remove_port(family, name)
                if after:
                    for name, port in ports.items():
                        self._add_port(family, name, after, port, old)

    def _add_port(
        self,
        family: Family,
        name: tuple[Key, str],
        service: ServicePlan,
        plan: PortPlan,
        old: dict[Frontend, _Frontend],
    ) -> None:
        port = self._ports.get(name)
        if port is None:
            port = self._ports[name] = _Port(service.uid, traffic_page.labels(*name))
        elif port.uid != service.uid:
            port.uid, port.totals = service.uid, [0] * len(CounterKind)
        pools = plan.pools().values()
        port.endpoints[family] = len(set().union(*(pool.endpoints for pool in pools)))
        for each in plan.frontends:
            counted = old.get(each.frontend)
            readings = counted.readings if counted else [0] * len(CounterKind)
            self._families[family].frontends[each.frontend] = _Frontend(port, readings)

    def _remove_port(self, family: Family, name: tuple[Key, str]) -> None:
        if port := self._ports.get(name):
            port.endpoints.pop(family, None)
            if not port.endpoints:
                del self._ports[name]


def _named_ports(service: ServicePlan) -> Iterator[tuple[tuple[Key, str], PortPlan]]:
    """Label each port by its name or number, or as `53/udp` where that could be ambiguous."""
    labels = [port.name or str(port.port) for port in service.ports]
    uses = Counter(labels)
    for label, port in zip(labels, service.ports, strict=True):
        ambiguous = uses[label] > 1 or "/" in label
        yield (service.key, f"{port.port}/{port.protocol}" if ambiguous else label), port


def _add_counters(state: _FamilyState) -> None:
    counts = state.counters(state.frontends.keys())
    if not counts:
        # The rules were flushed, and their counts will start again.
        for each in state.frontends.values():
            each.readings = [0] * len(CounterKind)
    for (frontend, kind), count in counts.items():
        if counted := state.frontends.get(frontend):
            last = counted.readings[kind]
            counted.port.totals[kind] += count - last if count >= last else count
            counted.readings[kind] = count


def _count_active(state: _FamilyState) -> Counter[_Port]:
    active = Counter[_Port]()
    if (applied := state.applied) is None:
        return active
    local_ips = LazyLocalIps(applied.node.family)
    for flow in conntrack.active_flows(applied.node.family):
        served = applied.frontend_at(flow.destination, local_ips)
        if served and (counted := state.frontends.get(served.plan.frontend)):
            active[counted.port] += 1
    return active
