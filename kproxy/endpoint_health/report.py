"""Tells people about failing endpoints: in the log, in metrics, in Events and in the commands."""

import logging
import time
from hashlib import blake2b

from kproxy.core.applied import Applied
from kproxy.core.endpoint_health import Cause, Failure, Intervention, ServiceHealth, Severity
from kproxy.core.failures import Placement
from kproxy.core.flows import Connection
from kproxy.core.net import Address, Family, format_ip
from kproxy.core.objects import Key
from kproxy.core.pacing import LogLimiter
from kproxy.core.traffic import Measure
from kproxy.metrics.daemon import EndpointMetrics
from kproxy.sources.api.events import EventRecorder
from kproxy.traffic.outcomes import Outcomes

log = logging.getLogger(__name__)

# Every node notices the same dead node, so only about this many of them post an Event.
_REPORTING_NODES = 8
_KEPT_INTERVENTIONS, _KEPT_SECONDS = 256, 600


class Report:
    """Reports on the endpoints of one IP family."""

    def __init__(
        self,
        family: Family,
        node_name: str,
        metrics: EndpointMetrics,
        events: EventRecorder | None,
        outcomes: Outcomes | None = None,
    ) -> None:
        self._node_name, self._events, self._outcomes = node_name, events, outcomes
        self._family, self._metrics = family, metrics
        self._lines, self._event_limiter = LogLimiter(10), LogLimiter(1)
        # The oldest comes first.
        self._interventions: dict[tuple[Key, Address, Cause | None], Intervention] = {}
        for metric in metrics:
            for cause in Cause if metric is metrics.retries else [None]:
                metric.labels(*filter(None, (family, cause)))

    def unanswered(self) -> None:
        self._metrics.unanswered.labels(self._family).inc()

    def probed(self) -> None:
        self._metrics.probes.labels(self._family).inc()

    def failing(self, count: int) -> None:
        self._metrics.failing.labels(self._family).set(count)

    def retried(self, connection: Connection, placement: Placement, cause: Cause) -> None:
        self._metrics.retries.labels(self._family, cause).inc()
        self._note(placement.service.key, placement.endpoint, cause)
        if self._outcomes:
            self._outcomes.retried(connection, placement.target.ip)

    def passed_on(self, connection: Connection, endpoint: Address, cause: Cause) -> None:
        if self._outcomes:
            failure = Measure.UNREACHABLE if cause is Cause.UNREACHABLE else Measure.REFUSED
            self._outcomes.passed_on(connection, endpoint.ip, failure)

    def reset(self, service: Key | None, endpoint: Address) -> None:
        self._metrics.resets.labels(self._family).inc()
        if (ending := self._lines.admit(time.monotonic(), endpoint)) is not None:
            text = "resetting connections to %s, which has left %s and no longer answers them%s"
            log.info(text, endpoint, f"Service {service}" if service else "its Service", ending)
        if service:
            self._note(service, endpoint, None)

    def interventions(self) -> list[Intervention]:
        oldest = time.time() - _KEPT_SECONDS
        return [each for each in self._interventions.values() if each.last > oldest]

    def changed(
        self, applied: Applied, before: ServiceHealth | None, after: ServiceHealth | None
    ) -> None:
        """Report the endpoints that have gone down."""
        known = {each.endpoint for each in _down(before)}
        for failure in (each for each in _down(after) if each.endpoint not in known):
            assert after
            self._gone_down(applied, after.key, failure)

    def ejected(self, before: Applied | None, after: Applied) -> None:
        """Count the addresses that the kernel has really stopped choosing."""
        if before and before.ejected is after.ejected:
            return
        ips = set[bytes]().union(*after.ejected.values())
        for ip in sorted(ips.difference(*before.ejected.values() if before else ())):
            self._metrics.ejections.labels(self._family).inc()
            if (ending := self._lines.admit(time.monotonic(), ip)) is not None:
                log.warning("ejected %s%s", format_ip(ip), ending)
        self._metrics.ejected.labels(self._family).set(len(ips))

    def _gone_down(self, applied: Applied, key: Key, failure: Failure) -> None:
        if (ending := self._lines.admit(time.monotonic(), (key, failure.endpoint))) is None:
            return
        endpoints = (each for info in applied.slices.get(key, ()) for each in info.endpoints)
        node = next((each.node_name for each in endpoints if each.ip == failure.endpoint.ip), "")
        text = f"{failure.endpoint}{f' on node {node}' if node else ''} {failure.cause.words}"
        log.warning("Service %s: %s%s", key, text, ending)
        if not (self._events and key in applied.plans):
            return
        if self._event_limiter.admit(time.monotonic()) is None:
            return
        if is_reporter(self._node_name, node, applied.count_nodes()):
            note = f"as seen from node {self._node_name}, {text}"
            self._events.service_warning(key, applied.plans[key].uid, "EndpointSilent", note)

    def _note(self, key: Key, endpoint: Address, cause: Cause | None) -> None:
        now, subject = int(time.time()), (key, endpoint, cause)
        earlier = self._interventions.pop(subject, None)
        count = earlier.count if earlier and earlier.last > now - _KEPT_SECONDS else 0
        self._interventions[subject] = Intervention(*subject, count + 1, now)
        if len(self._interventions) > _KEPT_INTERVENTIONS:
            del self._interventions[next(iter(self._interventions))]


def is_reporter(node_name: str, failing_node: str, nodes: int) -> bool:
    """Whether this node is one of the few that post Events about the failing one."""
    draw = blake2b(f"{node_name} {failing_node}".encode(), digest_size=8).digest()
    return int.from_bytes(draw) % max(nodes, 1) < _REPORTING_NODES


def _down(health: ServiceHealth | None) -> list[Failure]:
    return [each for each in health.failures if each.severity >= Severity.DOWN] if health else []
