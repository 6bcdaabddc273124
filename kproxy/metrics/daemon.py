"""The daemon's metrics. Those that kube-proxy has keep its names, labels and buckets."""

import time
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

import prometheus_client
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram
from prometheus_client.core import CounterMetricFamily
from prometheus_client.registry import Collector

from kproxy import __version__
from kproxy.config.settings import Mode
from kproxy.core import limits
from kproxy.core.applied import Synced
from kproxy.core.cluster import ClusterTracker
from kproxy.core.net import Family
from kproxy.core.objects import EndpointSlice, Kind, Service
from kproxy.core.plan import FrontendKind, Refusal, ServicePlan
from kproxy.host.sysctls import conntrack_usage
from kproxy.netfilter import conntrack

_RULES = "kubeproxy_sync_proxy_rules"
_DOUBLING = [0.001 * 2**power for power in range(15)]
_PROGRAMMING = [0, 0.25, 0.5, *range(1, 60), *range(60, 120, 5), *range(120, 301, 30)]
_BY_FAMILY = ("ip_family",)
_LOSSES = (
    ("insert_failures", "New connections whose addresses and ports were already in use."),
    ("drops", "Packets that conntrack dropped."),
    ("early_drops", "Entries that conntrack evicted from a full table."),
)
_UNKNOWN = (float("nan"),) * 2


class EndpointMetrics(NamedTuple):
    """The series of `--endpoint-health`."""

    ejected: Gauge
    ejections: Counter
    unanswered: Counter
    probes: Counter
    failing: Gauge
    retries: Counter
    resets: Counter


class ConntrackLosses(Collector):
    """conntrack's own counts of what it has lost. They are left out if it cannot be asked."""

    def collect(self) -> Iterator[CounterMetricFamily]:
        with suppress(OSError):
            for (name, text), count in zip(_LOSSES, conntrack.statistics(), strict=True):
                yield CounterMetricFamily(f"kproxy_conntrack_{name}", text, value=count)


class Metrics:
    """The series of the whole process, in one registry."""

    def __init__(self, registry: CollectorRegistry, mode: Mode) -> None:
        prometheus_client.disable_created_metrics()  # type: ignore[no-untyped-call]
        self.registry = registry
        prometheus_client.ProcessCollector(registry=self.registry)
        info = self._gauge("kproxy_build_info", "The version and the mode.", ("version", "mode"))
        info.labels(__version__, mode).set(1)

        self.sync = self._histogram(f"{_RULES}_duration_seconds", "Time that a sync takes.")
        self.full_sync, self.partial_sync = (
            self._histogram(
                f"kubeproxy_sync_{kind}_proxy_rules_duration_seconds",
                f"Time that a {kind} sync takes.",
            )
            for kind in ("full", "partial")
        )
        self.programming = self._histogram(
            "kubeproxy_network_programming_duration_seconds",
            "Time from the change of a pod or Service until the rules reflect it.",
            _PROGRAMMING,
        )
        self.conntrack_pass = self._histogram(
            "kubeproxy_conntrack_reconciler_sync_duration_seconds",
            "Time that a conntrack clean-up pass takes.",
        )
        self.conntrack_deleted = self._counter(
            "kubeproxy_conntrack_reconciler_deleted_entries", "Stale conntrack entries deleted."
        )
        self.last_sync = self._gauge(f"{_RULES}_last_timestamp_seconds", "The last good sync.")
        self.last_queued = self._gauge(
            f"{_RULES}_last_queued_timestamp_seconds", "The last request for a sync."
        )
        self.no_local_endpoints = self._gauge(
            f"{_RULES}_no_local_endpoints_total",
            "Service ports with a Local traffic policy and endpoints only on other nodes.",
            ("ip_family", "traffic_policy"),
        )
        self.healthz, self.livez = (
            self._counter(f"kubeproxy_proxy_{path}", f"Answers at /{path}.", ("code",))
            for path in ("healthz", "livez")
        )
        self.repairs = self._counter(
            "kproxy_rule_repairs",
            "Times that another program flushed or edited the rules.",
            ("ip_family", "cause"),
        )
        self.refused_services = self._gauge(
            "kproxy_services_set_aside", "Services whose latest rules the kernel refused."
        )
        self.limited_services = self._gauge(
            "kproxy_services_over_limit", "Services that a size limit lets be served only in part."
        )
        self._gauge("kproxy_conntrack_entries", "Conntrack entries in use.", ()).set_function(
            lambda: (conntrack_usage() or _UNKNOWN)[0]
        )
        self._gauge(
            "kproxy_conntrack_entries_limit", "The most that conntrack holds; 0 is no limit.", ()
        ).set_function(lambda: (conntrack_usage() or _UNKNOWN)[1])
        registry.register(ConntrackLosses())
        self.endpoints = EndpointMetrics(
            self._gauge(
                "kproxy_endpoints_ejected", "Addresses that this node has stopped choosing."
            ),
            self._counter("kproxy_endpoint_ejections", "Times that an address was ejected."),
            self._counter(
                "kproxy_unanswered_connections", "Clients that an endpoint kept waiting."
            ),
            self._counter("kproxy_endpoint_probes", "Times that an address was probed directly."),
            self._gauge("kproxy_endpoints_failing", "Endpoints that have failed clients lately."),
            self._counter(
                "kproxy_connection_retries",
                "Times that a connection was retried after its endpoint had failed it.",
                ("ip_family", "cause"),
            ),
            self._counter(
                "kproxy_dead_connections_reset", "Connections reset as their endpoint had gone."
            ),
        )
        self._events: dict[Kind, Counter] = {
            Service: self._counter(f"{_RULES}_service_changes", "Service events.", ()),
            EndpointSlice: self._counter(f"{_RULES}_endpoint_changes", "Slice events.", ()),
        }

        self.partial_failures = self.removal_failures = None
        if mode is Mode.NFTABLES:
            self.failures = self._counter(f"{_RULES}_nftables_sync_failures", "Failed syncs.")
            self.removal_failures = self._counter(
                f"{_RULES}_nftables_cleanup_failures", "Failed removals of unused chains."
            )
        else:
            self.failures = self._counter(f"{_RULES}_iptables_restore_failures", "Failed syncs.")
            self.partial_failures = self._counter(
                f"{_RULES}_iptables_partial_restore_failures", "Failed partial syncs."
            )

    def count_events(self, kind: Kind, count: int) -> None:
        if counter := self._events.get(kind):
            # kube-proxy counts each event once for each family.
            counter.inc(count * len(Family))

    def watch_pending(self, trackers: Collection[ClusterTracker]) -> None:
        self._gauge(
            f"{_RULES}_service_changes_pending", "Services whose change awaits a sync.", ()
        ).set_function(lambda: max(len(tracker.services) for tracker in trackers))
        self._gauge(
            f"{_RULES}_endpoint_changes_pending", "Services whose endpoints await a sync.", ()
        ).set_function(lambda: max(len(tracker.endpoints) for tracker in trackers))

    def _counter(self, name: str, text: str, labels: Iterable[str] = _BY_FAMILY) -> Counter:
        return Counter(name, text, labels, registry=self.registry)

    def _gauge(self, name: str, text: str, labels: Iterable[str] = _BY_FAMILY) -> Gauge:
        return Gauge(name, text, labels, registry=self.registry)

    def _histogram(self, name: str, text: str, buckets: list[float] = _DOUBLING) -> Histogram:
        return Histogram(name, text, _BY_FAMILY, buckets=buckets, registry=self.registry)


class FamilyMetrics:
    """One IP family's series."""

    def __init__(self, metrics: Metrics, family: Family) -> None:
        self._all, self._family = metrics, family
        self.last_queued = metrics.last_queued.labels(family)
        self.refused_services = metrics.refused_services.labels(family)
        self._limited_services = metrics.limited_services.labels(family)
        self._dropping = {
            policy: metrics.no_local_endpoints.labels(family, policy)
            for policy in ("internal", "external")
        }
        # The counters start at 0, because rate() misses the step of one that first appears at 1.
        for counter in (metrics.failures, metrics.partial_failures, metrics.removal_failures):
            self._add(counter, 0)
        for cause in ("flush", "edit"):
            metrics.repairs.labels(family, cause)

    def succeeded(self, seconds: float, synced: Synced, trigger_times: Iterable[float]) -> None:
        now = time.time()
        self._timed(seconds, partial=not synced.full)
        self._all.last_sync.labels(self._family).set(now)
        for triggered in trigger_times:
            self._all.programming.labels(self._family).observe(now - triggered)
        for before, after in synced.changes:
            if growth := _is_limited(after) - _is_limited(before):
                self._limited_services.inc(growth)
            for policy in _dropping(before):
                self._dropping[policy].dec()
            for policy in _dropping(after):
                self._dropping[policy].inc()

    def failed(self, seconds: float, *, partial: bool) -> None:
        self._timed(seconds, partial=partial)
        self._add(self._all.failures, 1)
        self._add(self._all.partial_failures, partial)

    def removal_failed(self) -> None:
        self._add(self._all.removal_failures, 1)

    def repaired(self, cause: str) -> None:
        self._all.repairs.labels(self._family, cause).inc()

    def cleaned(self, seconds: float, deleted: int) -> None:
        self._all.conntrack_pass.labels(self._family).observe(seconds)
        self._add(self._all.conntrack_deleted, deleted)

    def _timed(self, seconds: float, *, partial: bool) -> None:
        for histogram in (
            self._all.sync,
            self._all.partial_sync if partial else self._all.full_sync,
        ):
            histogram.labels(self._family).observe(seconds)

    def _add(self, counter: Counter | None, amount: int) -> None:
        if counter:
            counter.labels(self._family).inc(amount)


def _is_limited(plan: ServicePlan | None) -> bool:
    return plan is not None and any(each.reason == limits.REASON for each in plan.warnings)


def _dropping(plan: ServicePlan | None) -> Iterator[str]:
    """For each port, the traffic policies under which it drops for want of a local endpoint."""
    for port in plan.ports if plan else ():
        yield from {
            "internal" if each.kind is FrontendKind.CLUSTER_IP else "external"
            for each in port.frontends
            if each.outside is Refusal.NO_LOCAL_ENDPOINT
        }
