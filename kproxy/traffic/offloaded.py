"""Counts the bytes of the connections on the fast path, which no rule sees."""

import threading
import time
from collections import Counter
from collections.abc import Iterable

from kproxy.core.flows import Connection
from kproxy.core.net import Family
from kproxy.core.pacing import CpuBudget
from kproxy.core.plan import OFFLOAD_LABEL
from kproxy.core.traffic import BYTES, Counts, Subject
from kproxy.netfilter import conntrack


class OffloadedBytes:
    """One family's, from conntrack's counters. Any thread may call it, and calls block.

    The rules count a connection until it is labelled, and this from then on. A closed connection's
    entry stays for ten seconds or more unless it is deleted, which is time for its last reading.
    """

    def __init__(self, family: Family) -> None:
        self._family, self._lock = family, threading.Lock()
        self._readings: dict[Connection, tuple[int, int]] = {}
        self._counts = Counter[Subject]()
        self._budget, self._due = CpuBudget(0.1), 0.0

    def follow(self, connections: Iterable[Connection]) -> None:
        with self._lock:
            found = conntrack.find(self._family, connections)
            self._readings |= {each: conntrack.sizes(flow) for each, flow in found.items()}

    def settle(self) -> None:
        """Count what has passed so far, and forget the connections that have lost their label."""
        with self._lock:
            readings = {}
            for each, flow in conntrack.find(self._family, self._readings).items():
                if conntrack.has_label(flow, OFFLOAD_LABEL):
                    readings[each] = now = conntrack.sizes(flow)
                    for measure, new, old in zip(BYTES, now, self._readings[each], strict=True):
                        self._counts[Subject(each.destination, flow.target.ip, measure)] += (
                            new - old
                        )
            self._readings = readings

    def take(self) -> Counts:
        """The bytes since the last call. Very many connections are not read at every call."""
        if time.monotonic() >= self._due:
            started = time.thread_time()
            self.settle()
            now = time.monotonic()
            self._due = now + self._budget.rest(now, time.thread_time() - started)
        with self._lock:
            counts, self._counts = self._counts, Counter()
        return +counts
