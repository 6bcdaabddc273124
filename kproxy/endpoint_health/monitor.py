"""Keeps the records of failing endpoints, and hands them to the plan until they recover."""

import asyncio
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import islice

from kproxy.config.settings import EndpointHealthMode
from kproxy.core.applied import Applied, Synced
from kproxy.core.endpoint_health import Cause, Health, ServiceHealth, Severity
from kproxy.core.failures import Placement, Record, Records, placement_of
from kproxy.core.flows import Connection
from kproxy.core.net import Address, Family
from kproxy.core.objects import Key
from kproxy.endpoint_health import prober
from kproxy.endpoint_health.report import Report
from kproxy.endpoint_health.table import Reader
from kproxy.host.addresses import LazyLocalIps

_RECHECK_SECONDS = 0.5
# An endpoint that is down is probed less often, and one that answers clients not at all.
_DOWN_PROBE_GAP_SECONDS, _ANSWERING_SECONDS = 2, 1
_PROBES_PER_ROUND = 64
# How many of a pool's other endpoints are looked at for one that answers.
_PEERS = 32
# How long a retry waits for the rules to avoid an endpoint. After that it takes its chance.
_SYNC_SECONDS = 0.2

# Hands the plan what is known, and says whether a client is waiting for the rules to follow.
Publish = Callable[[Health, bool], None]


class Monitor:
    """The failing endpoints of one IP family. It runs on the event loop."""

    def __init__(
        self,
        family: Family,
        level: EndpointHealthMode,
        reader: Reader,
        report: Report,
        publish: Publish,
    ) -> None:
        self._family, self._level = family, level
        self._reader, self._report, self._publish = reader, report, publish
        self._applied: Applied | None = None
        self._local_ips = LazyLocalIps(family)
        self._records = Records()
        self._has_records, self._sync_ended = asyncio.Event(), asyncio.Event()
        self.health: Health = {}

    def synced(self, synced: Synced) -> None:
        self._applied = synced.applied
        changes = [change for change in synced.changes if change.key in self.health]
        for change in changes:
            self._records.keep_only_those_in(change.key, change.after)
        self._update(change.key for change in changes)
        self._sync_ended.set()
        self._sync_ended = asyncio.Event()

    def addresses_changed(self) -> None:
        self._local_ips = LazyLocalIps(self._family)

    def place(self, connection: Connection, target: Address) -> Placement | None:
        assert self._applied
        return placement_of(self._applied, connection, target, self._local_ips)

    def record_of(self, placement: Placement) -> Record | None:
        return self._records.get(placement)

    def last_answer(self, placement: Placement) -> float | None:
        """The seconds since the endpoint answered a client of this node, if that was lately."""
        return self._reader.last_answer(placement.port.protocol, placement.target)

    def failed(self, placement: Placement, cause: Cause, at: float, client: bytes = b"") -> None:
        """Note that an endpoint failed a client, or else a probe, at this monotonic time."""
        before = known.failure() if (known := self._records.get(placement)) else None
        record = self._records.add(placement, cause, at, int(time.time()))
        if not record:
            return
        if self._level is EndpointHealthMode.EJECT and client and not record.confirmed:
            record.confirmed = self._rules_out_policy(placement, cause, client)
        self._has_records.set()
        if record.failure() != before:
            self._update([placement.service.key])

    async def probe(self, placement: Placement, seconds: float) -> bool:
        """Whether the endpoint accepts a probe. An answer or a refusal goes on its record."""
        self._report.probed()
        accepts = await prober.probe(placement.port.protocol, placement.target, seconds)
        record, now = self._records.get(placement), time.monotonic()
        if record:
            record.refused_probe = accepts is False
        if record and accepts:
            record.note_answer(now)
        elif record and accepts is False:
            record.note_failure(now)
        elif accepts is False:
            self.failed(placement, Cause.REFUSED, now)
        return bool(accepts)

    async def in_force(self, keys: Iterable[Key]) -> None:
        """Wait a moment for the rules to follow what is known of these Services."""
        self._update(keys := set(keys))
        with suppress(TimeoutError):
            async with asyncio.timeout(_SYNC_SECONDS):
                while self._applied and any(
                    self._applied.health.get(key) != self.health.get(key) for key in keys
                ):
                    self._publish(self.health, True)
                    await self._sync_ended.wait()

    async def recheck(self) -> None:
        """Wait for any endpoint to fail, and take one look at whether each has recovered."""
        await self._has_records.wait()
        now = time.monotonic()
        for record in self._records:
            if (age := self.last_answer(record.placement)) is not None:
                record.note_answer(now - age)
        due = sorted((r for r in self._records if _needs_probe(r, now)), key=lambda r: r.probed)
        for record in (due := due[:_PROBES_PER_ROUND]):
            record.probed = now
        probes = (self.probe(record.placement, _RECHECK_SECONDS) for record in due)
        await asyncio.gather(*probes, asyncio.sleep(_RECHECK_SECONDS))
        for record in [each for each in self._records if each.has_lapsed(time.monotonic())]:
            self._records.remove(record)
        self._update(list(self.health))
        if not self._records:
            self._has_records.clear()

    def _rules_out_policy(self, placement: Placement, cause: Cause, client: bytes) -> bool:
        if self._reader.has_answered(placement.port.protocol, placement.target, client):
            return True
        # A policy can refuse too, but then the endpoint would be answering somebody else.
        return cause is Cause.REFUSED and self.last_answer(placement) is None

    def _update(self, keys: Iterable[Key]) -> None:
        """Publish the health of these Services, if it has changed."""
        fresh = {key: self._health_of(key) for key in keys}
        changed = {key: new for key, new in fresh.items() if new != self.health.get(key)}
        if changed and self._applied:
            for key, new in changed.items():
                self._report.changed(self._applied, self.health.get(key), new)
            self.health = {key: each for key, each in {**self.health, **changed}.items() if each}
            self._report.failing(len(self._records))
            if self._level.retries:
                self._publish(self.health, False)

    def _health_of(self, key: Key) -> ServiceHealth | None:
        if not (records := self._records.of_service(key)):
            return None
        # Each confirmed endpoint of one pool has the same peers.
        pools = {
            (each.placement.port.name, each.placement.pool.policy): each.placement
            for each in records
            if each.severity is Severity.CONFIRMED
        }
        answering = (peer.endpoint for each in pools.values() for peer in self._answering(each))
        failures = tuple(record.failure() for record in records)
        return ServiceHealth(key, self._family, failures, frozenset(answering))

    def _answering(self, placement: Placement) -> list[Placement]:
        peers = (peer for peer in placement.peers() if not self._records.get(peer))
        return [peer for peer in islice(peers, _PEERS) if self.last_answer(peer) is not None]


def _needs_probe(record: Record, now: float) -> bool:
    if record.has_recovered or now - record.answered < _ANSWERING_SECONDS:
        return False
    return record.severity < Severity.DOWN or now - record.probed >= _DOWN_PROBE_GAP_SECONDS
