"""Retries the connections that get a reset or an ICMP error in answer to their SYN.

The table drops the refusal and logs it. If another endpoint may do better, the rules are made to
avoid this one, and the client sends its SYN again. Otherwise the client gets the refusal after all.

A Linux client that gets a reset with a wrong acknowledgement number resends its SYN within a few
ticks, but only once for a connection. Later, and for other clients, a retry takes a second.
"""

import asyncio
import time
from collections.abc import Callable, Sequence
from itertools import islice

from kproxy.core.endpoint_health import Cause, Severity
from kproxy.core.failures import Placement
from kproxy.core.flows import Connection
from kproxy.core.net import Address, Family
from kproxy.endpoint_health.monitor import Monitor
from kproxy.endpoint_health.report import Report
from kproxy.endpoint_health.retry_counts import RetryCounts
from kproxy.endpoint_health.table import Reader
from kproxy.host.packets import ACK, RST, SYN, Segment, Unreachable
from kproxy.netfilter import conntrack
from kproxy.sync_in_progress import SyncInProgress

# Before a client is made to wait, this many other endpoints get this long to accept a probe.
_PEERS, _PROBE_SECONDS = 8, 0.04
# The connections to one pool share a round of probes for this long.
_SHARED_SECONDS = 0.5
_RECENT_SECONDS = 1
# How long a refusal waits for a sync that may have brought its endpoint, or another one.
_SYNC_SECONDS = 0.2

Refusal = Segment | Unreachable


class Refusals:
    """Decides on one family's refusals. It runs on the event loop."""

    def __init__(
        self,
        family: Family,
        in_progress: SyncInProgress,
        monitor: Monitor,
        retries: RetryCounts,
        report: Report,
        send: Callable[[bytes], None],
    ) -> None:
        self._family, self._monitor, self._retries = family, monitor, retries
        self._in_progress, self._report, self._send = in_progress, report, send
        self._probing: dict[object, asyncio.Task[bool]] = {}

    async def decide(self, refusal: Refusal, connection: Connection) -> None:
        syn, cause, now = _syn_of(refusal), _cause_of(refusal), time.monotonic()
        frontend = Address(connection.destination.ip, connection.destination.port)
        reset = Segment(frontend, syn.source, RST | ACK, 0, syn.sequence + 1)
        placement = await self._place(connection, syn.destination)
        if placement:
            self._monitor.failed(placement, cause, now, connection.client.ip)
        if not (placement and await self._is_worth_retrying(placement, cause, connection)):
            self._report.passed_on(connection, syn.destination, cause)
            if isinstance(refusal, Unreachable):
                self._send(refusal._replace(syn=syn._replace(destination=frontend)).packed())
            else:
                self._send(reset.packed())
            return
        self._retries.add(connection, now)
        self._report.retried(connection, placement, cause)
        await self._monitor.in_force([placement.service.key])
        if isinstance(refusal, Unreachable):
            # Only a reset has conntrack forget the connection.
            wanted = {connection: syn.destination.ip}
            await asyncio.to_thread(conntrack.delete_unanswered, self._family, wanted)
        if not self._stays(placement):
            self._send(reset._replace(acknowledgement=syn.sequence).packed())

    async def _place(self, connection: Connection, target: Address) -> Placement | None:
        placement = self._monitor.place(connection, target)
        is_known = placement and placement.is_in_pool and any(placement.peers())
        if not is_known and await self._in_progress.ended(_SYNC_SECONDS):
            return self._monitor.place(connection, target)
        return placement

    async def _is_worth_retrying(
        self, placement: Placement, cause: Cause, connection: Connection
    ) -> bool:
        is_quick = not self._retries.of(connection, time.monotonic()).times
        is_quick &= not self._stays(placement)
        if is_quick and any(map(self._is_clear, placement.peers())):
            return True
        # A firewall is likely to reject this client everywhere, and a port of a range is likely to
        # be closed everywhere, so neither is worth a second's wait.
        if cause is Cause.REJECTED or placement.port.is_range:
            return False
        pool = placement.service.key, placement.port.name, placement.pool.policy
        if pool not in self._probing:
            self._probing[pool] = asyncio.create_task(self._any_accepts(placement))
            asyncio.get_running_loop().call_later(_SHARED_SECONDS, self._probing.pop, pool)
        return await self._probing[pool] and any(map(self._is_clear, placement.peers()))

    async def _any_accepts(self, placement: Placement) -> bool:
        """Whether there is a sign that some other endpoint would accept the connection."""
        peers = sorted(islice(placement.peers(), 32 * _PEERS), key=self._is_clear, reverse=True)
        probes = (self._monitor.probe(peer, _PROBE_SECONDS) for peer in peers[:_PEERS])
        if any(await asyncio.gather(*probes)):
            return True
        # A policy may have blocked the probes, and let clients through.
        unrefuted = filter(self._is_clear, peers[:_PEERS])
        ages = [age for age in map(self._monitor.last_answer, unrefuted) if age is not None]
        # A pinned client's peers can be idle. For others, an old answer would only delay a refusal.
        return any(placement.port.sticks or age < _RECENT_SECONDS for age in ages)

    def _is_clear(self, placement: Placement) -> bool:
        record = self._monitor.record_of(placement)
        return record is None or record.has_recovered

    def _stays(self, placement: Placement) -> bool:
        """Whether the client must try its own endpoint again, as that may be back in a moment."""
        record = self._monitor.record_of(placement)
        return placement.port.sticks and record is not None and record.severity < Severity.DOWN


def matched(refusals: Sequence[Refusal], reader: Reader) -> list[tuple[Refusal, Connection]]:
    """Each logged refusal with its connection, whose frontend the packet does not show."""
    pairs = [(syn.source, syn.destination.ip) for syn in map(_syn_of, refusals)]
    found = reader.refused(pairs)
    return [
        (each, found[pair]) for each, pair in zip(refusals, pairs, strict=True) if pair in found
    ]


def _syn_of(refusal: Refusal) -> Segment:
    if isinstance(refusal, Unreachable):
        return refusal.syn
    return Segment(refusal.destination, refusal.source, SYN, refusal.acknowledgement - 1)


def _cause_of(refusal: Refusal) -> Cause:
    if isinstance(refusal, Segment):
        return Cause.REFUSED
    return Cause.UNREACHABLE if refusal.is_from_router else Cause.REJECTED
