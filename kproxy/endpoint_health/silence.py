"""Retries the connections, and the DNS queries, that get no answer.

A resent SYN follows its conntrack entry to the same endpoint. So that entry is deleted just before
the client resends, which it first does after a second.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable, Collection, Mapping
from dataclasses import dataclass

from kproxy.core.endpoint_health import Cause, Severity
from kproxy.core.failures import Placement
from kproxy.core.flows import Connection
from kproxy.core.net import Address, Family, Protocol
from kproxy.core.objects import Key
from kproxy.endpoint_health import rules
from kproxy.endpoint_health.monitor import Monitor
from kproxy.endpoint_health.report import Report
from kproxy.endpoint_health.retry_counts import RetryCounts
from kproxy.endpoint_health.table import Attempt, Reader
from kproxy.netfilter import conntrack

_OVERDUE_SECONDS = {Protocol.TCP: 0.7, Protocol.UDP: 1.0}
# Deleting its entry loses a query's answer, which can rightly take a while. Resolvers ask again
# after 2.5 to 5 s.
_DNS_SECONDS = 2
# The least time before each move of a connection, from the one before. An answer that is only slow
# is lost by a move, so each endpoint gets longer than the last.
_PATIENCE_SECONDS = (0, 1.85, 3.85)
# After a late answer, a Service's connections skip their first move for this long.
_SLOW_SECONDS = 60
_GAP_SECONDS = 0.1
# In a flood, polls take a tenth of the time at most.
_REST_FACTOR = 10


@dataclass(slots=True)
class _Wait:
    """An attempt that is overdue."""

    placement: Placement | None
    # The monotonic time of its unanswered packet.
    sent: float
    moved: bool = False


class Silence:
    """Follows one family's unanswered attempts in one protocol. It runs on the event loop."""

    def __init__(
        self,
        family: Family,
        protocol: Protocol,
        reader: Reader,
        monitor: Monitor,
        report: Report,
        retries: RetryCounts,
        mark_retrying: Callable[[Collection[Connection]], Awaitable[None]] | None,
    ) -> None:
        """Without `mark_retrying` it only observes."""
        self._family, self._protocol, self._reader = family, protocol, reader
        self._monitor, self._report, self._retries = monitor, report, retries
        self._mark_retrying = mark_retrying
        self._overdue = _OVERDUE_SECONDS[protocol]
        self._waits: dict[Attempt, _Wait] = {}
        self._slow_until: dict[Key, float] = {}

    async def poll(self) -> None:
        """Take one look at the waiting attempts, and sleep until the next can be overdue."""
        started, cpu = time.monotonic(), time.thread_time()
        ages, is_whole = await asyncio.to_thread(self._reader.waiting, self._protocol)
        now = time.monotonic()
        self._forget_ended(ages, now, is_whole)
        overdue = {each: now - age for each, age in ages.items() if age >= self._overdue}
        # A resent SYN makes its element young again, and is a failure of its own.
        known = {each: wait.sent for each, wait in self._waits.items()}
        new = {each: at for each, at in overdue.items() if at > known.get(each, 0) + self._overdue}
        if new:
            await self._record(new)
        pending = [a for a in overdue if self._mark_retrying and self._could_move(self._waits[a])]
        if due := [each for each in pending if self._is_due(each, now)]:
            await self._move(due)
        oldest = max((age for age in ages.values() if age < self._overdue), default=0)
        gap = _GAP_SECONDS if len(pending) > len(due) else self._overdue
        spent = min(now - started + time.thread_time() - cpu, self._overdue)
        rest = _GAP_SECONDS if is_whole else _REST_FACTOR * spent
        await asyncio.sleep(max(now + min(self._overdue - oldest, gap) - time.monotonic(), rest))

    def _forget_ended(self, ages: Mapping[Attempt, float], now: float, is_whole: bool) -> None:
        self._slow_until = {key: until for key, until in self._slow_until.items() if until > now}
        for attempt in self._waits.keys() - ages.keys():
            wait = self._waits.pop(attempt)
            was_answered = is_whole and now - wait.sent < rules.WAITING_SECONDS - 0.1
            if was_answered and wait.placement and not wait.moved:
                self._slow_until[wait.placement.service.key] = now + _SLOW_SECONDS

    async def _record(self, sent: Mapping[Attempt, float]) -> None:
        # The set has no room for the endpoint's port. An attempt that this node itself has dropped
        # has no conntrack entry, and then the pool gives the port.
        flows = await asyncio.to_thread(conntrack.find, self._family, [a.connection for a in sent])
        for attempt, at in sent.items():
            connection, ip = attempt
            flow = flows.get(connection)
            target = flow.target if flow and flow.target.ip == ip else Address(ip, 0)
            placement = self._monitor.place(connection, target)
            if placement and self._protocol is Protocol.UDP and self._answers(placement, at):
                placement = None
            self._waits[attempt] = _Wait(placement, at)
            if placement:
                self._report.unanswered()
                self._monitor.failed(placement, Cause.NO_ANSWER, at, connection.client.ip)

    def _answers(self, placement: Placement, since: float) -> bool:
        age = self._monitor.last_answer(placement)
        return age is not None and time.monotonic() - age > since

    def _could_move(self, wait: _Wait) -> bool:
        """Whether it has not moved yet, and some other endpoint may do better."""
        if wait.moved or not wait.placement:
            return False
        return any(self._severity(peer) < Severity.FAILING for peer in wait.placement.peers())

    def _is_due(self, attempt: Attempt, now: float) -> bool:
        wait = self._waits[attempt]
        assert wait.placement
        severity = self._severity(wait.placement)
        if wait.placement.port.sticks:
            return severity >= Severity.DOWN
        if self._protocol is Protocol.UDP:
            return severity >= Severity.FAILING and now - wait.sent >= _DNS_SECONDS
        times, at = self._retries.of(attempt.connection, now)
        if not times and wait.placement.service.key in self._slow_until:
            self._retries.add(attempt.connection, now)
            return False
        return times < len(_PATIENCE_SECONDS) and now - at >= _PATIENCE_SECONDS[times]

    async def _move(self, attempts: Collection[Attempt]) -> None:
        assert self._mark_retrying
        now, keys = time.monotonic(), set()
        for attempt in attempts:
            wait = self._waits[attempt]
            assert wait.placement
            wait.moved = True
            keys.add(wait.placement.service.key)
            self._retries.add(attempt.connection, now)
            self._report.retried(attempt.connection, wait.placement, Cause.NO_ANSWER)
        await self._monitor.in_force(keys)
        await self._mark_retrying([each.connection for each in attempts])
        await asyncio.to_thread(conntrack.delete_unanswered, self._family, dict(attempts))

    def _severity(self, placement: Placement) -> Severity:
        record = self._monitor.record_of(placement)
        return record.severity if record else Severity.INTERMITTENT
