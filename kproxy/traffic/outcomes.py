"""Counts the outcomes that no packet shows: silence, and what the daemon did with a failure."""

import time
from collections import Counter, deque
from collections.abc import Mapping

from kproxy.core.flows import Connection
from kproxy.core.net import Family
from kproxy.core.traffic import Counts, Measure, Subject
from kproxy.netfilter import conntrack

# By then a connection has had all its retries.
GIVEN_UP_SECONDS = 10
# Linux goes on resending a SYN for this much longer.
_RESENDING_SECONDS = 120
_MAX_QUEUED = 1 << 16


class Outcomes:
    """One family's. The event loop tells it of connections, and any one thread takes the counts."""

    def __init__(self, family: Family) -> None:
        self._family = family
        self._queued: deque[tuple[Connection, bytes, Measure, float]] = deque(maxlen=_MAX_QUEUED)
        # The endpoint that last failed each connection that is being retried, and when.
        self._retried: dict[Connection, tuple[bytes, float]] = {}
        # A connection that has waited since before this time has been counted.
        self._counted_until: dict[Connection, float] = {}

    def retried(self, connection: Connection, endpoint_ip: bytes) -> None:
        self._queued.append((connection, endpoint_ip, Measure.SAVED, time.monotonic()))

    def passed_on(self, connection: Connection, endpoint_ip: bytes, failure: Measure) -> None:
        """Note that the daemon has handed a client a refusal."""
        self._queued.append((connection, endpoint_ip, failure, time.monotonic()))

    def take(self, pending: Mapping[Connection, float], now: float) -> Counts:
        """The outcomes since the last call. `pending` has ages that were read after `now`."""
        counts = Counter[Subject]()
        while self._queued:
            connection, ip, measure, at = self._queued.popleft()
            if measure is Measure.SAVED:
                self._retried[connection] = ip, at
            else:
                counts[Subject(connection.destination, ip, measure)] += 1
                self._retried.pop(connection, None)
                # The kernel gives ages in whole ticks.
                self._counted_until[connection] = at + 0.1
        silent = [
            each
            for each, age in pending.items()
            if age >= GIVEN_UP_SECONDS and now - age > self._counted_until.get(each, 0)
            if not each.is_made_up
        ]
        flows = conntrack.find(self._family, [*silent, *self._retried])
        for each in silent:
            ip = flows[each].target.ip if each in flows else b""
            counts[Subject(each.destination, ip, Measure.NO_ANSWER)] += 1
            self._counted_until[each] = now + _RESENDING_SECONDS
        for each, (ip, at) in list(self._retried.items()):
            is_saved = each in flows and flows[each].answered
            if is_saved:
                counts[Subject(each.destination, ip, Measure.SAVED)] += 1
            if is_saved or now - at > GIVEN_UP_SECONDS:
                del self._retried[each]
        self._counted_until = {
            each: until
            for each, until in self._counted_until.items()
            if until > now or each in pending
        }
        return counts
