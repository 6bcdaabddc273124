"""Deletes the conntrack entries that syncs have made stale, off the sync path.

A process that is killed leaves no work undone for long: the next one's first pass judges every
entry, and knows the flows of a Service that has gone by the conntrack label that our rules set.
"""

import asyncio
import logging
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from itertools import islice

from kproxy.core.applied import Applied, Synced, by_frontend
from kproxy.core.flows import Flow, StaleFlowFilter, change_stales_flows
from kproxy.core.frontends import FrontendIndex
from kproxy.core.net import Family, Protocol
from kproxy.core.plan import Frontend
from kproxy.host import udp_sockets
from kproxy.host.addresses import LazyLocalIps
from kproxy.netfilter import conntrack

log = logging.getLogger(__name__)

# Entries read between deletes: this bounds memory, and the age of what a delete acts on.
_BATCH = 1024
# Under churn, passes take a fifth of the time at most, unless they are very long.
_REST_FACTOR = 4
_MIN_REST_SECONDS, _MAX_REST_SECONDS = 0.2, 5.0
_MAX_RETRY_SECONDS = 30.0
_LAST_PASS_SECONDS = 2.0


class ConntrackCleaner:
    """Cleans one IP family. Call it on the event loop; its passes run in a worker thread."""

    def __init__(self, family: Family, observe: Callable[[float, int], None]) -> None:
        """`observe` is given each pass's seconds and the number of entries that it deleted."""
        self._family = family
        self._observe = observe
        # The loop replaces it, and a pass takes the latest for each batch.
        self._applied: Applied | None = None
        self._sync_ended = threading.Event()
        self._sync_ended.set()
        self._stopped = False
        # What the next pass has to look at.
        self._protocols: set[Protocol] = set()
        self._changed: set[Frontend] = set()
        self._gone: set[Frontend] = set()
        self._wanted = asyncio.Event()
        # When the running pass began its current batch.
        self._busy_since: float | None = None

    def busy_seconds(self) -> float:
        """How long the current batch has taken so far. A whole pass may rightly take long."""
        since = self._busy_since
        return 0 if since is None else time.monotonic() - since

    @contextmanager
    def syncing(self) -> Iterator[None]:
        """Enclose each write of the rules together with its call of `synced`.

        In between, the kernel is ahead of the plans here, and a valid new flow can look stale.
        """
        self._sync_ended = ended = threading.Event()
        try:
            yield
        finally:
            ended.set()

    def synced(self, synced: Synced) -> None:
        before, applied = self._applied or Applied(synced.applied.node), synced.applied
        self._applied = applied
        for frontend, (_, _, plan) in by_frontend(a for _, a in synced.changes if a).items():
            self._changed.add(frontend)
            if frontend.protocol not in self._protocols:
                old = before.frontends.get(frontend)
                if change_stales_flows(old.plan if old else None, plan):
                    self._protocols.add(frontend.protocol)
        for frontend in synced.gone.union(by_frontend(b for b, _ in synced.changes if b)):
            if not applied.frontends.get(frontend):
                self._gone.add(frontend)
                self._protocols.add(frontend.protocol)
        # A change to the node comes with a full sync too.
        if synced.full:
            self.recheck_all()
        elif self._protocols:
            self._wanted.set()

    def recheck_all(self) -> None:
        """Ask for a pass though no plan changed, as when flows began while the rules were gone."""
        if self._applied:
            self._protocols.update(Protocol)
            self._changed.update(self._applied.frontends)
            self._wanted.set()

    async def run(self) -> None:
        retry = _MIN_REST_SECONDS
        try:
            while True:
                await self._wanted.wait()
                try:
                    seconds = await self._pass()
                except OSError as error:
                    rest = retry = min(2 * retry, _MAX_RETRY_SECONDS)
                    text = "cannot clean up %s conntrack entries: %s; retrying in %g s"
                    log.warning(text, self._family, error, rest)
                else:
                    retry = _MIN_REST_SECONDS
                    rest = min(max(_REST_FACTOR * seconds, _MIN_REST_SECONDS), _MAX_REST_SECONDS)
                await asyncio.sleep(rest)
        except asyncio.CancelledError:
            # The next process could not recognise a deleted Service's flows if they have no label.
            if self._gone:
                with suppress(OSError):
                    await asyncio.wait_for(self._pass(), _LAST_PASS_SECONDS)
            raise
        finally:
            self._stopped = True

    async def _pass(self) -> float:
        self._wanted.clear()
        protocols, self._protocols = self._protocols, set()
        changed, self._changed = self._changed, set()
        gone, self._gone = self._gone, set()
        start = self._busy_since = time.monotonic()
        try:
            deleted = await asyncio.to_thread(self._clean, protocols, changed, gone)
        except (OSError, asyncio.CancelledError):
            self._protocols |= protocols
            self._changed |= changed
            self._gone |= gone
            self._wanted.set()
            raise
        finally:
            self._busy_since = None
        seconds = time.monotonic() - start
        self._observe(seconds, deleted)
        log.debug("deleted %d stale %s conntrack entries", deleted, self._family)
        return seconds

    def _clean(self, protocols: set[Protocol], changed: set[Frontend], gone: set[Frontend]) -> int:
        local_ips, bound_ports = LazyLocalIps(self._family), cache(udp_sockets.bound_ports)
        removed = FrontendIndex[bool]().changed(dict.fromkeys(gone, True))

        def stale_among(flows: Iterable[Flow]) -> list[Flow]:
            assert self._applied
            plans = StaleFlowFilter(
                self._applied, changed, removed, local_ips, conntrack.is_labelled, bound_ports
            )
            return list(filter(plans.is_stale, flows))

        deleted = 0
        # UDP goes first, because a client that cannot connect gives up by itself in the end.
        for protocol in sorted(protocols, key=lambda each: (each is not Protocol.UDP, each)):
            flows = conntrack.flows(self._family, protocol, unanswered=protocol is not Protocol.UDP)
            # The loop takes the first flow of each batch, and `islice` takes the rest of it.
            for first in flows:
                if self._stopped:
                    return deleted
                applied, self._busy_since = self._applied, time.monotonic()
                stale = stale_among([first]) + stale_among(islice(flows, _BATCH - 1))
                if stale and self._overtaken(applied):
                    stale = stale_among(self._current(stale))
                if stale:
                    deleted += conntrack.delete(self._family, stale)
        return deleted

    def _overtaken(self, applied: Applied | None) -> bool:
        """Wait until the plans are as new as every flow read so far; say if a sync came between."""
        ended = self._sync_ended
        waited = not ended.is_set()
        ended.wait()
        return waited or self._applied is not applied

    def _current(self, flows: Iterable[Flow]) -> Iterator[Flow]:
        """Read the flows again, as a handshake may have finished during the wait for a sync."""
        for flow in flows:
            if flow.destination.protocol is Protocol.UDP:
                yield flow
            elif current := conntrack.reread(self._family, flow):
                yield current
