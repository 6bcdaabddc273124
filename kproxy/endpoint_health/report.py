"""Tells people about silent endpoints: in the log, in metrics and in Events."""

import logging
import time
from collections.abc import Collection
from hashlib import blake2b

from kproxy.core.applied import Applied
from kproxy.core.ejection import Member
from kproxy.core.net import Family, format_ip
from kproxy.core.pacing import LogLimiter
from kproxy.metrics.daemon import EndpointMetrics
from kproxy.sources.api.events import EventRecorder

log = logging.getLogger(__name__)

# Every node notices the same dead node, so only about this many of them post an Event.
_REPORTING_NODES = 8
_NAMED = 5


class Report:
    """Reports on the endpoints of one IP family."""

    def __init__(
        self,
        family: Family,
        node_name: str,
        metrics: EndpointMetrics,
        events: EventRecorder | None,
    ) -> None:
        self._node_name, self._events = node_name, events
        self._family, self._metrics = family, metrics
        # This admits one Event and one warning of an overflow in each minute.
        self._limiter = LogLimiter(2)
        for metric in metrics:
            metric.labels(family)

    def unanswered(self, count: int) -> None:
        self._metrics.unanswered.labels(self._family).inc(count)

    def probed(self, count: int) -> None:
        self._metrics.probes.labels(self._family).inc(count)

    def overflowed(self) -> None:
        if self._is_due("overflow"):
            log.warning("too many %s clients to follow; ejecting nothing new for now", self._family)

    def silent(self, members: Collection[Member], cause: str, nodes: int) -> None:
        """Report newly silent endpoints. `nodes` is how many nodes might report the same ones."""
        first, services = next(iter(members)), len({each.service.key for each in members})
        text = f"no answer from {_some({str(each) for each in members})}: {cause}"
        log.warning("%s; Services affected: %d, such as %s", text, services, first.service.key)
        reports = is_reporter(self._node_name, first.node_name, nodes)
        if self._events and reports and self._is_due("event"):
            service, note = first.service, f"node {self._node_name} gets {text}"
            self._events.service_warning(service.key, service.uid, "EndpointSilent", note)

    def cleared(self, ips: Collection[bytes]) -> None:
        log.info("no longer counted as silent: %s", _some(set(map(format_ip, ips))))

    def ejected(self, before: Applied | None, after: Applied) -> None:
        """Count the addresses that the kernel has really stopped choosing."""
        if before and before.ejected is after.ejected:
            return
        ips = set[bytes]().union(*after.ejected.values())
        if new := ips.difference(*before.ejected.values() if before else ()):
            log.warning("ejected %s", _some(set(map(format_ip, new))))
            self._metrics.ejections.labels(self._family).inc(len(new))
        self._metrics.ejected.labels(self._family).set(len(ips))

    def _is_due(self, kind: str) -> bool:
        return self._limiter.admit(time.monotonic(), kind) is not None


def is_reporter(node_name: str, silent_node: str, nodes: int) -> bool:
    """Whether this node is one of the few that post Events about the silent one."""
    draw = blake2b(f"{node_name} {silent_node}".encode(), digest_size=8).digest()
    return int.from_bytes(draw) % max(nodes, 1) < _REPORTING_NODES


def _some(names: set[str]) -> str:
    more = f" and {len(names) - _NAMED} more" if len(names) > _NAMED else ""
    return ", ".join(sorted(names)[:_NAMED]) + more
