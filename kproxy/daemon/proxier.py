"""Joins the parts that serve one IP family."""

import asyncio
import logging
from collections.abc import Callable
from functools import partial

from kproxy import kube_proxy
from kproxy.backends.base import Backend, SupportingRules
from kproxy.backends.coexistence import Coexistence
from kproxy.backends.unavailable import UnavailableBackend
from kproxy.config.settings import EndpointHealthMode, Mode, Settings
from kproxy.core.applied import Synced
from kproxy.core.cluster import ClusterTracker
from kproxy.core.endpoint_health import Health
from kproxy.core.net import Family
from kproxy.core.plan import ServicePlan, WarningEvent
from kproxy.endpoint_health.report import Report
from kproxy.endpoint_health.runner import EndpointHealth
from kproxy.fast_path.runner import FastPath
from kproxy.host import sysctls
from kproxy.metrics.daemon import FamilyMetrics, Metrics
from kproxy.serving.health_checks import HealthCheckPorts
from kproxy.serving.localhost_relay import LocalhostRelay
from kproxy.sources.api.events import EventRecorder
from kproxy.sync.connection_counter import ConnectionCounter
from kproxy.sync.conntrack_cleaner import ConntrackCleaner
from kproxy.sync.reconciler import Reconciler
from kproxy.sync.sync_loop import SyncLoop
from kproxy.sync_in_progress import SyncInProgress
from kproxy.traffic.meter import FamilyMeter, ServiceTraffic
from kproxy.worker import Worker

log = logging.getLogger(__name__)


class Proxier:
    """The proxy for one IP family: its sync loop, and all that has to follow each sync."""

    def __init__(
        self,
        family: Family,
        backend: Backend,
        tracker: ClusterTracker,
        *,
        settings: Settings,
        worker: Worker,
        metrics: Metrics,
        traffic: ServiceTraffic | None,
        events: EventRecorder | None,
        healthy: Callable[[], bool],
        mode: Mode,
        fast_path: bool,
    ) -> None:
        self._family, self._tracker, self._worker = family, tracker, worker
        self._traffic, self._events = traffic, events
        family_metrics, in_progress = FamilyMetrics(metrics, family), SyncInProgress()
        is_available = not isinstance(backend, UnavailableBackend)
        supporting: list[SupportingRules] = []
        if is_available and mode is Mode.NFTABLES:
            supporting.append(Coexistence(family, settings))
        outcomes = offloaded = None
        if traffic:
            counts_all = mode is Mode.IPTABLES
            meter = FamilyMeter(
                family, backend.counters, in_progress, counts_all=counts_all, fast_path=fast_path
            )
            traffic.families[family], outcomes, offloaded = meter, meter.outcomes, meter.offloaded
            supporting += [meter.table] * is_available
        self._fast_path = (
            FastPath(family, worker, offloaded) if fast_path and is_available else None
        )
        if self._fast_path:
            supporting.append(self._fast_path.table)
        self.endpoint_health: EndpointHealth | None = None
        level = settings.endpoint_health
        if level is not EndpointHealthMode.OFF and is_available:
            # By default no Event is posted, as a client that a policy denies could cause them.
            recorder = None if level is EndpointHealthMode.RETRY else events
            report = Report(family, settings.proxy.node_name, metrics.endpoints, recorder, outcomes)
            empty = self._fast_path.empty if self._fast_path else None
            self.endpoint_health = EndpointHealth(
                family, level, worker, in_progress, report, self._plan_for, empty
            )
            supporting.append(self.endpoint_health.table)
        self.reconciler = Reconciler(backend, supporting)
        self.loop = SyncLoop(
            family,
            self.reconciler,
            worker,
            family_metrics,
            in_progress,
            sync_period=settings.sync_period,
            min_sync_period=settings.min_sync_period,
        )
        self.conntrack = ConntrackCleaner(family, in_progress, family_metrics.cleaned)
        self._connections = ConnectionCounter(family, self.loop.catch_up)
        self._health_checks = HealthCheckPorts(healthy, self._warn)
        relays = settings.proxy.relay_ipv6_localhost and family is Family.IPV6
        self._relay = LocalhostRelay(self._warn) if relays else None

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self.loop.run(self._tracker, self))
            await self.loop.first_sync.wait()
            tasks.create_task(self._health_checks.run())
            if self._relay:
                tasks.create_task(self._relay.run())
            tasks.create_task(self.conntrack.run())
            if self.endpoint_health:
                tasks.create_task(self.endpoint_health.run())
            if self._fast_path:
                tasks.create_task(self._fast_path.run())
            tasks.create_task(self._connections.run())

    def addresses_changed(self) -> None:
        self._health_checks.addresses_changed()
        if self.endpoint_health:
            self.endpoint_health.addresses_changed()
        self.conntrack.recheck_all()

    def has_synced(self) -> bool:
        return self.loop.first_sync.is_set()

    def has_yielded(self) -> bool:
        return self.reconciler.has_yielded()

    async def take_over(self, *, has_leftovers: bool) -> None:
        disable = partial(kube_proxy.disable, self._family) if has_leftovers else None
        await self._worker.run(self.reconciler.take_over, disable)

    async def others_removed(self) -> None:
        """Another proxy's rules have gone, and left their flows and their place to ours."""
        await self._worker.run(self.reconciler.maintain, True)
        self.conntrack.recheck_all()

    def repaired(self) -> None:
        self.conntrack.recheck_all()

    async def synced(self, synced: Synced) -> None:
        # Rules first: a flow deleted earlier could have returned to the same dead endpoint.
        self.conntrack.synced(synced)
        self._connections.synced(synced)
        self._health_checks.synced(synced.applied)
        if self._relay:
            self._relay.synced(synced)
        if self.endpoint_health:
            self.endpoint_health.synced(synced)
        if self._fast_path:
            self._fast_path.synced(synced)
        if self._traffic:
            self._traffic.synced(synced)
        for before, after in synced.changes:
            for warning in after.warnings if after else ():
                if after and not (before and warning in before.warnings):
                    self._warn(after, warning)
        # route_localnet is set only now, because the rules hold the guard that makes it safe.
        if synced.applied.node.localhost_node_ports and not self.has_synced():
            await self._worker.run(sysctls.enable_route_localnet)

    def _plan_for(self, health: Health, urgent: bool) -> None:
        self._tracker.health = health
        self.loop.request(urgent=urgent)

    def _warn(self, service: ServicePlan, warning: WarningEvent) -> None:
        log.warning("Service %s: %s", service.key, warning.message)
        if self._events:
            self._events.service_warning(service.key, service.uid, warning.reason, warning.message)
