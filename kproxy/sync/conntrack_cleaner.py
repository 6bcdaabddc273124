"""Deletes the conntrack entries that syncs have made stale, off the sync path.

A UDP client waits for that, so the flows that a change concerns are looked for at once, by a filter
in the kernel. Whatever takes long goes in a second queue, where it holds up no other Service.

A process that is killed leaves no work undone for long: the next one's first pass judges every
entry, and knows the flows of a Service that has gone by the conntrack label that our rules set.
"""

import asyncio
import logging
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from itertools import chain, islice

from kproxy.core.applied import Applied, Synced, by_frontend
from kproxy.core.flows import End, Flow, Selector, StaleFlowFilter, maybe_stale
from kproxy.core.frontends import FrontendIndex
from kproxy.core.net import Address, Family, Protocol
from kproxy.core.pacing import CpuBudget
from kproxy.core.plan import Frontend
from kproxy.host import udp_sockets
from kproxy.host.addresses import LazyLocalIps
from kproxy.netfilter import conntrack
from kproxy.sync_in_progress import SyncInProgress

log = logging.getLogger(__name__)

# Entries read between deletes: this bounds memory, and the age of what a delete acts on.
_BATCH = 1024
# A pass of the quick queue has this many selectors at most, and this many batches of each.
_QUICK_SELECTORS, _QUICK_BATCHES = 16, 4
# With this many alike in one batch, it pays to have the kernel walk its table for the rest.
_MANY_ALIKE = _BATCH // 8
_MAX_REST_SECONDS, _FIRST_RETRY_SECONDS, _MAX_RETRY_SECONDS = 5.0, 0.4, 30.0
_LAST_PASS_SECONDS = 2.0
# How often the node's sockets are listed, unless that takes more than this share of a core.
_SOCKETS_SECONDS, _SOCKETS_SHARE = 1.0, 0.002


@dataclass
class _Work:
    """What a pass has to look at."""

    selectors: set[Selector] = field(default_factory=set)
    changed: set[Frontend] = field(default_factory=set)
    all_changed: bool = False
    gone: set[Frontend] = field(default_factory=set)


class _Queue:
    """Work that is done one pass at a time, within a share of a core."""

    def __init__(self, share: float, min_rest: float, max_batches: int | None = None) -> None:
        self.budget = CpuBudget(share, _MAX_REST_SECONDS)
        self.min_rest, self.max_batches = min_rest, max_batches
        self.work, self.wanted = _Work(), asyncio.Event()
        # When the running pass began its current batch.
        self.busy_since: float | None = None

    def add(self, more: _Work) -> None:
        if more.selectors:
            self.work.selectors |= more.selectors
            self.work.changed |= more.changed
            self.work.all_changed |= more.all_changed
            self.work.gone |= more.gone
            self.wanted.set()

    def take(self) -> _Work:
        self.wanted.clear()
        work, self.work = self.work, _Work()
        return work


class ConntrackCleaner:
    """Cleans one IP family. Call it on the event loop; its passes run in worker threads."""

    def __init__(
        self, family: Family, in_progress: SyncInProgress, observe: Callable[[float, int], None]
    ) -> None:
        """`observe` is given each pass's seconds and the number of entries that it deleted."""
        self._family, self._in_progress, self._observe = family, in_progress, observe
        # The loop replaces it, and a pass takes the latest for each batch.
        self._applied: Applied | None = None
        self._stopped = False
        self._udp_ports, self._has_external_udp = udp_sockets.Ports(), asyncio.Event()
        self._quick = _Queue(share=0.1, min_rest=0.002, max_batches=_QUICK_BATCHES)
        # Its passes read all the entries of a protocol.
        self._slow = _Queue(share=0.15, min_rest=0.2)

    def busy_seconds(self) -> float:
        """How long the current batch has taken so far. A whole pass may rightly take long."""
        now = time.monotonic()
        return now - min(queue.busy_since or now for queue in (self._quick, self._slow))

    def synced(self, synced: Synced) -> None:
        self._applied = synced.applied
        if synced.applied.external_udp:
            self._has_external_udp.set()
        else:
            self._has_external_udp.clear()
        old = by_frontend(before for before, _ in synced.changes if before)
        gone = {each for each in (*synced.gone, *old) if each not in synced.applied.frontends}
        # A change to the node comes with a full sync too.
        if synced.full:
            self._slow.add(_Work(set(map(Selector, Protocol)), all_changed=True, gone=gone))
            return
        new = by_frontend(after for _, after in synced.changes if after)
        udp, others = _Work(changed=set(new), gone=gone), _Work(gone=gone)
        for frontend in (*new, *(gone & old.keys())):
            if Selector(frontend.protocol) not in others.selectors:
                plans = (side[frontend].plan if frontend in side else None for side in (old, new))
                if frontend.protocol is Protocol.UDP:
                    udp.selectors.update(maybe_stale(*plans))
                elif any(maybe_stale(*plans)):
                    others.selectors.add(Selector(frontend.protocol))
        self._slow.add(others)
        self._add_udp(udp)

    def recheck_all(self) -> None:
        """Ask for a pass though no plan changed, as when flows began while the rules were gone."""
        if self._applied:
            self._slow.add(_Work(set(map(Selector, Protocol)), all_changed=True))

    async def run(self) -> None:
        try:
            async with asyncio.TaskGroup() as tasks:
                for queue in (self._quick, self._slow):
                    tasks.create_task(self._serve(queue))
                tasks.create_task(self._follow_sockets())
        except asyncio.CancelledError:
            # The next process could not recognise a deleted Service's flows if they have no label.
            with suppress(OSError):
                async with asyncio.timeout(_LAST_PASS_SECONDS):
                    for queue in (self._quick, self._slow):
                        if queue.work.gone:
                            await self._pass(queue)
            raise
        finally:
            self._stopped = True

    def _add_udp(self, work: _Work) -> None:
        if len(work.selectors | self._quick.work.selectors) > _QUICK_SELECTORS:
            self._defer(work)
        else:
            self._quick.add(work)

    def _defer(self, work: _Work) -> None:
        self._slow.add(_Work({Selector(Protocol.UDP)}, work.changed, gone=work.gone))

    async def _follow_sockets(self) -> None:
        """Look for flows *from* a frontend when a program on the node lets go of its port."""
        budget = CpuBudget(_SOCKETS_SHARE)
        while True:
            await self._has_external_udp.wait()
            freed, cost = await asyncio.to_thread(self._freed_frontends)
            self._add_udp(_Work({Selector.at(each, End.SOURCE) for each in freed}, freed))
            await asyncio.sleep(max(budget.rest(time.monotonic(), cost), _SOCKETS_SECONDS))

    def _freed_frontends(self) -> tuple[set[Frontend], float]:
        """Returns those whose port has closed since the last look, and the CPU time."""
        assert self._applied
        started, freed = time.thread_time(), set[Frontend]()
        with suppress(OSError):  # The next look will find the same ports.
            if closed := self._udp_ports.closed():
                external = chain.from_iterable(self._applied.external_udp.values())
                freed = {each for each in external if any(map(each.has_port, closed))}
        return freed, time.thread_time() - started

    async def _serve(self, queue: _Queue) -> None:
        retry = _FIRST_RETRY_SECONDS
        while True:
            await queue.wanted.wait()
            try:
                cost = await self._pass(queue)
            except OSError as error:
                rest, retry = retry, min(2 * retry, _MAX_RETRY_SECONDS)
                text = "cannot clean up %s conntrack entries: %s; retrying in %g s"
                log.warning(text, self._family, error, rest)
            else:
                retry = _FIRST_RETRY_SECONDS
                rest = queue.budget.rest(time.monotonic(), cost)
            await asyncio.sleep(max(rest, queue.min_rest))

    async def _pass(self, queue: _Queue) -> float:
        """Do the queue's work; return the CPU time that it took."""
        work = queue.take()
        start = queue.busy_since = time.monotonic()
        try:
            deleted, is_whole, cost = await asyncio.to_thread(self._clean, queue, work)
        except (OSError, asyncio.CancelledError):
            queue.add(work)
            raise
        finally:
            queue.busy_since = None
        if not is_whole:
            self._defer(work)
        self._observe(time.monotonic() - start, deleted)
        log.debug("deleted %d stale %s conntrack entries", deleted, self._family)
        return cost

    def _clean(self, queue: _Queue, work: _Work) -> tuple[int, bool, float]:
        """Returns how many entries were deleted, whether all were read, and the CPU time."""
        started, deleted, is_whole = time.thread_time(), 0, True
        local_ips, bound_ports = LazyLocalIps(self._family), cache(self._udp_ports.bound)
        gone = FrontendIndex[bool]().changed(dict.fromkeys(work.gone, True))

        def latest_plans() -> StaleFlowFilter:
            applied = self._applied
            assert applied
            changed = applied.frontends if work.all_changed else work.changed
            labelled = conntrack.is_labelled
            return StaleFlowFilter(applied, changed, gone, local_ips, labelled, bound_ports)

        for wanted in sorted(work.selectors, key=_rank):
            unanswered = wanted.protocol is not Protocol.UDP
            flows = conntrack.flows(self._family, wanted, unanswered=unanswered)
            # The loop takes the first flow of each batch, and `islice` takes the rest of it.
            for batches, first in enumerate(flows):
                if self._stopped or batches == queue.max_batches:
                    is_whole = False
                    break
                plans, queue.busy_since = latest_plans(), time.monotonic()
                stale = list(filter(plans.is_stale, (first, *islice(flows, _BATCH - 1))))
                if stale and self._overtaken(plans.applied):
                    plans = latest_plans()
                    stale = list(filter(plans.is_stale, self._current(stale)))
                deleted += self._delete(stale, plans)
        return deleted, is_whole, time.thread_time() - started

    def _delete(self, stale: list[Flow], plans: StaleFlowFilter) -> int:
        alike: dict[tuple[Frontend, Address], list[Flow]] = {}
        for flow in stale:
            alike.setdefault((flow.destination, flow.target), []).append(flow)
        deleted, rest = 0, []
        for flows in alike.values():
            count = None
            if len(flows) >= _MANY_ALIKE and plans.is_stale_from_any_source(flows[0]):
                count = conntrack.delete_alike(self._family, flows[0])
            if count is None:
                rest += flows
            else:
                deleted += max(count, len(flows))
        return deleted + conntrack.delete(self._family, rest) if rest else deleted

    def _overtaken(self, applied: Applied) -> bool:
        """Wait until the plans are as new as every flow read so far; say if a sync came between."""
        return self._in_progress.wait() or self._applied is not applied

    def _current(self, flows: Iterable[Flow]) -> Iterator[Flow]:
        """Read the flows again, as a handshake may have finished during the wait for a sync."""
        for flow in flows:
            if flow.destination.protocol is Protocol.UDP:
                yield flow
            elif current := conntrack.reread(self._family, flow):
                yield current


def _rank(wanted: Selector) -> tuple[bool, Protocol, bool]:
    """UDP goes first, as other clients give up by themselves. Flows from a frontend are rare."""
    return wanted.protocol is not Protocol.UDP, wanted.protocol, wanted.end is End.SOURCE
