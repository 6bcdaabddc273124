"""Reads the kernel's counts into the totals, for scrapes and for `kproxy top`."""

import asyncio
import logging
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import TypeAlias

from kproxy.backends.base import CounterKind
from kproxy.core.applied import Applied, Synced
from kproxy.core.net import Family
from kproxy.core.objects import Key
from kproxy.core.plan import Frontend
from kproxy.core.traffic import (
    BYTES,
    Counts,
    Growth,
    Measure,
    Recent,
    Subject,
    Totals,
    plans_of,
    port_label,
)
from kproxy.errors import KproxyError
from kproxy.host.addresses import LazyLocalIps
from kproxy.netfilter import conntrack
from kproxy.sync_in_progress import SyncInProgress
from kproxy.traffic import page
from kproxy.traffic.offloaded import OffloadedBytes
from kproxy.traffic.outcomes import Outcomes
from kproxy.traffic.table import Table
from kproxy.waiting import is_set_within

log = logging.getLogger(__name__)

ReadCounters: TypeAlias = Callable[[Iterable[Frontend]], Mapping[tuple[Frontend, CounterKind], int]]

_READ_SECONDS, _READS_PER_COUNT = 5.0, 3
# How long a read waits for a sync that may have brought the Services and endpoints that it counted.
_SYNC_SECONDS = 1


class FamilyMeter:
    """Where one family's counts come from."""

    def __init__(
        self,
        family: Family,
        counters: ReadCounters,
        in_progress: SyncInProgress,
        *,
        counts_all: bool,
        fast_path: bool,
    ) -> None:
        """`counts_all` says that the back end counts connections and bytes, for every frontend.

        iptables mode does, as it must work without nftables. That is read only for a scrape.
        """
        self.table, self.outcomes = Table(family, fast_path=fast_path), Outcomes(family)
        self.offloaded = OffloadedBytes(family) if fast_path else None
        self.applied: Applied | None = None
        # The live connections of each Service port, by the port's label.
        self.active = Counter[tuple[Key, str]]()
        self._counters, self._in_progress, self._counts_all = counters, in_progress, counts_all
        # The back end's counters outlive a restart, and the table's do not.
        self._backend_growth, self._table_growth = Growth(from_zero=False), Growth(from_zero=True)
        # The frontends that have gone since the last read, and the back end's counters with them.
        self._removed: deque[Frontend] = deque()

    def synced(self, synced: Synced) -> None:
        if self._counts_all:
            old = (each for plan, _ in synced.changes if plan for _, each in plan.frontends())
            kept = synced.applied.frontends
            self._removed += (each.frontend for each in old if each.frontend not in kept)
        self.applied = synced.applied

    def read(self, totals: Totals, *, for_scrape: bool) -> None:
        if self.applied is None:
            return
        if self._removed:
            removed = {self._removed.popleft() for _ in range(len(self._removed))}
            self._backend_growth.forget(removed)
        reads_backend = for_scrape or not self._counts_all
        in_backend = self._read_backend(self.applied) if reads_backend else {}
        in_table = self.table.counts()
        before_dump = time.monotonic()
        from_table = Counter(self.outcomes.take(self.table.pending(), before_dump))
        offloaded = self.offloaded.take() if self.offloaded else {}
        # Growth is given only once, so it is taken after every read that can fail.
        from_backend = self._backend_growth.since_last(in_backend) if reads_backend else {}
        from_table.update(self._table_growth.since_last(in_table))
        if from_backend or from_table or offloaded:
            self._in_progress.wait(_SYNC_SECONDS)
        add = partial(totals.add, self.applied, LazyLocalIps(self.applied.node.family))
        now = time.monotonic()
        add(from_backend, now, is_recent=not self._counts_all)
        add(from_table, now, uncounted=(Measure.CONNECTIONS, *BYTES) if self._counts_all else ())
        add(offloaded, now)

    def _read_backend(self, applied: Applied) -> Counts:
        found = self._counters(applied.frontends).items()
        return {Subject(f, b"", Measure[kind.name]): n for (f, kind), n in found if n}


class ServiceTraffic:
    """The traffic of both families. Reads block, and so run on threads."""

    def __init__(self) -> None:
        self.families: dict[Family, FamilyMeter] = {}
        self._lock, self._totals = threading.Lock(), Totals(time.monotonic())
        self._new_family = asyncio.Event()

    def synced(self, synced: Synced) -> None:
        meter = self.families[synced.applied.node.family]
        if meter.applied is None:
            self._new_family.set()
        meter.synced(synced)

    async def run(self) -> None:
        await self._new_family.wait()
        while True:
            # Connections outlive a restart, so count them as soon as their Services are known.
            is_new = self._new_family.is_set()
            self._new_family.clear()
            await asyncio.to_thread(self.read, for_scrape=is_new)
            await asyncio.to_thread(self.count_active)
            for _ in range(_READS_PER_COUNT):
                if await is_set_within(self._new_family, _READ_SECONDS):
                    break
                await asyncio.to_thread(self.read)

    def read(self, *, for_scrape: bool = False) -> None:
        with self._lock:
            for family, meter in self.families.items():
                try:
                    meter.read(self._totals, for_scrape=for_scrape)
                except (OSError, KproxyError) as error:
                    log.warning("cannot read %s traffic counters: %s", family, error)
            self._totals.prune(self._applied(), time.monotonic())

    def count_active(self) -> None:
        for family, meter in self.families.items():
            try:
                meter.active = self._active(meter.applied) if meter.applied else Counter()
            except OSError as error:
                log.warning("cannot count active %s connections: %s", family, error)

    def scrape(self) -> bytes:
        """The series in Prometheus's text format."""
        self.read(for_scrape=True)
        with self._lock:
            rows, families = [], self._applied()
            for name, port in self._totals.ports.items():
                endpoints = sum(
                    len(set().union(*(pool.endpoints for pool in plan.pools().values())))
                    for plan in plans_of(name, port.uid, families)
                )
                active = sum(meter.active[name] for meter in self.families.values())
                rows.append(page.Row(page.labels(*name), port, active, endpoints))
            return page.render(rows)

    def recent(self) -> Recent:
        self.read()
        with self._lock:
            return self._totals.recent(time.monotonic())

    def _applied(self) -> list[Applied]:
        return [meter.applied for meter in self.families.values() if meter.applied]

    def _active(self, applied: Applied) -> Counter[tuple[Key, str]]:
        family, active = applied.node.family, Counter[tuple[Key, str]]()
        by_destination = Counter(flow.destination for flow in conntrack.active_flows(family))
        local_ips = LazyLocalIps(family)
        with self._lock:
            for destination, count in by_destination.items():
                if served := applied.frontend_at(destination, local_ips):
                    self._totals.used(served.service, served.port, time.monotonic())
                    active[served.service.key, port_label(served.service, served.port)] += count
        return active
