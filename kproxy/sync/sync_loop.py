"""When one IP family's reconciler runs."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Sequence
from itertools import count
from typing import Protocol

from kproxy.core.applied import Synced
from kproxy.core.cluster import Batch, ClusterTracker
from kproxy.core.least_connections import CatchUp
from kproxy.core.net import Family
from kproxy.core.pacing import FLUSH_POLL_SECONDS, LogLimiter, Pacer, RepairLimiter
from kproxy.core.plan import Refusal, ServicePlan
from kproxy.metrics.daemon import FamilyMetrics
from kproxy.netfilter.errors import SyncError
from kproxy.sync.reconciler import Failed, Reconciler
from kproxy.sync_in_progress import SyncInProgress
from kproxy.waiting import is_set_within
from kproxy.worker import Worker

log = logging.getLogger(__name__)

SLOW_SYNC_SECONDS = 1.0
_POLLS_PER_REMOVAL = 2
# Trigger times pile up while syncs fail. They are only samples for a histogram, so old ones can go.
_MAX_TRIGGER_TIMES = 100_000
_FLUSHED = "they were flushed, or their hooks changed"


class SyncListener(Protocol):
    """Whatever has to keep up with the rules."""

    async def synced(self, synced: Synced) -> None:
        """The kernel has accepted these changes."""

    def repaired(self) -> None:
        """Some supporting rules were missing for a while, and are back."""


class SyncLoop:
    """The timers around a `Reconciler`: it batches changes into syncs, and polls for drift.

    It lives on the event loop, and makes every call to the reconciler through the worker.
    """

    def __init__(
        self,
        family: Family,
        reconciler: Reconciler,
        worker: Worker,
        metrics: FamilyMetrics,
        in_progress: SyncInProgress,
        *,
        sync_period: float,
        min_sync_period: float,
    ) -> None:
        self.family = family
        self._reconciler, self._worker, self._metrics = reconciler, worker, metrics
        self._in_progress, self._sync_period = in_progress, sync_period
        self._pacer = Pacer(min_sync_period, max_retry=sync_period)
        self._repairs, self._repairing = RepairLimiter(), asyncio.Lock()
        self._slow_lines, self._emptied_lines = LogLimiter(1), LogLimiter(10)
        self._wanted, self._urgent = asyncio.Event(), asyncio.Event()
        self._requested_at: float | None = None
        self._trigger_times: deque[float] = deque(maxlen=_MAX_TRIGGER_TIMES)
        # The monotonic time of the oldest request that no sync has served yet.
        self.waiting_since: float | None = None
        # The Unix time of the last sync.
        self.last_synced: float | None = None
        # Set once a sync has succeeded, and once one has ended in any way.
        self.first_sync, self.first_attempt = asyncio.Event(), asyncio.Event()

    def request(self, *, urgent: bool = False) -> None:
        """Ask for a sync. Requests that come before it starts share it.

        An urgent one is for a client that waits, and is paced only a little.
        """
        if urgent:
            self._urgent.set()
        self._metrics.last_queued.set_to_current_time()
        if not self._wanted.is_set():
            self._wanted.set()
            self._requested_at = time.monotonic()

    async def catch_up(self, lists: Sequence[CatchUp]) -> None:
        """Give turns to the kernel. If it refuses them, a full sync follows."""
        try:
            await self._worker.run(self._reconciler.catch_up, lists)
        except SyncError:
            self.request()
            raise

    async def run(self, tracker: ClusterTracker, listener: SyncListener) -> None:
        """Start once the tracker has whole lists."""
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._sync_on_request(tracker, listener))
            await self.first_sync.wait()
            tasks.create_task(self._poll(listener))
            tasks.create_task(self._audit_periodically())

    async def _sync_on_request(self, tracker: ClusterTracker, listener: SyncListener) -> None:
        self._wanted.clear()
        self.request()
        while True:
            await self._wanted.wait()
            self.waiting_since = self.waiting_since or self._requested_at
            if delay := self._pacer.delay(time.monotonic()):
                soonest = min(delay, self._pacer.urgent_delay(time.monotonic()))
                await asyncio.sleep(soonest)
                await is_set_within(self._urgent, delay - soonest)
            self._wanted.clear()
            self._urgent.clear()
            await self._sync(tracker.drain(), listener)

    async def _sync(self, batch: Batch, listener: SyncListener) -> None:
        """One attempt. Its batch and its old plans must not stay in memory until the next."""
        started = time.monotonic()
        self._trigger_times += batch.trigger_times
        with self._in_progress.running():
            result = await self._worker.run(self._reconciler.sync, batch)
            if isinstance(result, Synced):
                await listener.synced(result)
        self.first_attempt.set()
        if isinstance(result, Synced):
            self._succeeded(result, started)
        else:
            await self._failed(result, started)

    def _succeeded(self, synced: Synced, started: float) -> None:
        ended, self.last_synced, self.waiting_since = time.monotonic(), time.time(), None
        self._pacer.succeeded(started, ended)
        self._metrics.succeeded(ended - started, synced, self._trigger_times)
        self._metrics.refused_services.set(len(synced.applied.refused))
        self._trigger_times.clear()
        if self.first_sync.is_set():
            self._warn_of(synced, ended - started, ended)
        self.first_sync.set()
        log.log(
            logging.INFO if synced.full and synced.changes else logging.DEBUG,
            "%s sync: %d Services changed in %.1f ms",
            *(self.family, len(synced.changes), 1000 * (ended - started)),
        )

    def _warn_of(self, synced: Synced, seconds: float, now: float) -> None:
        """Log a slow sync, and each Service that has lost its last endpoint."""
        if seconds >= SLOW_SYNC_SECONDS and (ending := self._slow_lines.admit(now)) is not None:
            log.warning("%s sync took %.1f s: %s%s", self.family, seconds, _cost(synced), ending)
        for before, after in synced.changes:
            if not (before and after and (ports := _emptied_ports(before, after))):
                continue
            if (ending := self._emptied_lines.admit(now, after.key)) is not None:
                text = "Service %s lost its last %s endpoint for %s; clients are rejected%s"
                log.warning(text, after.key, self.family, ", ".join(ports), ending)

    async def _failed(self, failed: Failed, started: float) -> None:
        ended, keys = time.monotonic(), failed.refused
        more = f" and {len(keys) - 1} more" if keys[1:] else ""
        named = f" (Service {keys[0]}{more})" if keys else ""
        log.error("%s sync failed%s: %s", self.family, named, failed.error)
        self._metrics.failed(ended - started, partial=not failed.full)
        self._pacer.failed(ended, progressed=bool(keys))
        self._wanted.set()
        # Under churn a sync trips over a flush before the next poll can see it.
        if failed.flushed:
            await self._repair("flush", _FLUSHED)

    async def _poll(self, listener: SyncListener) -> None:
        for poll in count(1):
            await asyncio.sleep(FLUSH_POLL_SECONDS)
            if await self._worker.run(self._reconciler.flushed):
                await self._repair("flush", _FLUSHED)
            elif await self._worker.run(self._reconciler.maintain):
                self._metrics.repaired("flush")
                listener.repaired()
            elif poll % _POLLS_PER_REMOVAL == 0:
                try:
                    await self._worker.run(self._reconciler.remove_unused)
                except SyncError as error:
                    self._metrics.removal_failed()
                    log.debug("%s: %s", self.family, error)

    async def _audit_periodically(self) -> None:
        while True:
            # The rest of the period is for the audit and the repair.
            await asyncio.sleep(0.75 * self._sync_period)
            async for difference in self._worker.each(self._reconciler.audit()):
                if difference:
                    await self._repair("edit", difference)
                    break
            async for accepted in self._worker.each(self._reconciler.retry_refused()):
                if accepted:
                    self.request()

    async def _repair(self, cause: str, difference: str) -> None:
        # The poll and the audit can both find one change, and it needs one repair.
        under_way = self._repairing.locked()
        async with self._repairing:
            if under_way:
                return
            self._metrics.repaired(cause)
            delay = self._repairs.delay(time.monotonic())
            when = f"in {delay:g} s, as this keeps happening" if delay else "now"
            text = "another program changed the %s rules (%s); repairing %s"
            log.warning(text, self.family, difference, when)
            await asyncio.sleep(delay)
            await self._worker.run(self._reconciler.invalidate)
            self.request()


def _cost(synced: Synced) -> str:
    """What a sync spent its time on."""
    if synced.full or not synced.changes:
        return "it checked every Service's rules" if synced.full else "no Service changed"
    size, key = max((_size(plan), plan.key) for c in synced.changes for plan in filter(None, c))
    among = f", the largest of {len(synced.changes)} that changed" if synced.changes[1:] else ""
    return f"Service {key} has {size} endpoints across its frontends{among}"


def _size(plan: ServicePlan) -> int:
    return sum(len(pool.endpoints) for _, each in plan.frontends() for pool in each.pools)


def _emptied_ports(before: ServicePlan, after: ServicePlan) -> list[str]:
    empty = {(p.port, p.protocol) for p, f in after.frontends() if f.node is Refusal.NO_ENDPOINTS}
    return sorted(
        {
            f"{port.port}/{port.protocol}"
            for port, frontend in (before.frontends() if empty else ())
            if (port.port, port.protocol) in empty and frontend.node is not Refusal.NO_ENDPOINTS
        }
    )
