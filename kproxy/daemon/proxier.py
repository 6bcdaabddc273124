"""Joins the parts that serve one IP family."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial

from kproxy.backends import kube_proxy
from kproxy.backends.base import Backend
from kproxy.config.settings import EndpointHealthMode, Settings
from kproxy.core.cluster import ClusterTracker
from kproxy.core.ejection import EndpointHealth
from kproxy.core.net import Family
from kproxy.core.plan import ServicePlan, Synced, WarningEvent
from kproxy.endpoint_health.monitor import Monitor
from kproxy.endpoint_health.report import Report
from kproxy.host import sysctls
from kproxy.metrics.daemon import FamilyMetrics, Metrics
from kproxy.metrics.traffic import ServiceTraffic
from kproxy.serving.health_checks import HealthCheckPorts
from kproxy.serving.localhost_relay import LocalhostRelay
from kproxy.sources.api.events import EventRecorder
from kproxy.sync.coexistence import Coexistence
from kproxy.sync.connection_counter import ConnectionCounter
from kproxy.sync.conntrack_cleaner import ConntrackCleaner
from kproxy.sync.reconciler import Reconciler
from kproxy.sync.sync_loop import SyncLoop
from kproxy.sync.worker import Worker

log = logging.getLogger(__name__)


class Proxier:
    """The proxy for one IP family: its sync loop, and all that has to follow each sync."""

    def __init__(
        self,
        family: Family,
        backend: Backend,
        *,
        settings: Settings,
        worker: Worker,
        metrics: Metrics,
        traffic: ServiceTraffic | None,
        events: EventRecorder | None,
        healthy: Callable[[], bool],
        coexists: bool,
    ) -> None:
        self._family, self._backend, self._settings = family, backend, settings
        self._worker, self._traffic, self._events = worker, traffic, events
        family_metrics = FamilyMetrics(metrics, family)
        reconciler = self._reconciler = Reconciler(backend)
        self.loop = SyncLoop(
            family,
            reconciler,
            worker,
            family_metrics,
            sync_period=settings.sync_period,
            min_sync_period=settings.min_sync_period,
        )
        self.conntrack = ConntrackCleaner(family, family_metrics.cleaned)
        self._connections = ConnectionCounter(family, self.loop.catch_up)
        self._health_checks = HealthCheckPorts(healthy, self._warn)
        relays = settings.proxy.relay_ipv6_localhost and family is Family.IPV6
        self._relay = LocalhostRelay(self._warn) if relays else None
        self.coexistence = (
            Coexistence(family, settings, worker, family_metrics, self.conntrack.recheck_all)
            if coexists
            else None
        )
        self._ejects = settings.endpoint_health is EndpointHealthMode.EJECT
        self._report: Report | None = None
        self.monitor: Monitor | None = None
        if settings.endpoint_health is not EndpointHealthMode.OFF:
            count_nodes = partial(worker.run, reconciler.planner.count_nodes)
            name = settings.proxy.node_name
            self._report = Report(family, name, metrics.endpoints, events, count_nodes)
            self.monitor = Monitor(family, worker, reconciler, self._report)
        if traffic:
            traffic.add_family(family, backend.counters)

    async def run(self, tracker: ClusterTracker) -> None:
        def eject(health: EndpointHealth) -> None:
            if self._ejects:
                tracker.health = health
                self.loop.request()

        if self.monitor and not await self.monitor.start(eject):
            self.monitor = None
        if self.coexistence:
            await self.coexistence.start(self._settings.proxy.capabilities[self._family])
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self.loop.run(tracker, self))
            await self.loop.first_sync.wait()
            tasks.create_task(self._health_checks.run())
            if self._relay:
                tasks.create_task(self._relay.run())
            tasks.create_task(self.conntrack.run())
            if self.monitor:
                tasks.create_task(self.monitor.run())
            tasks.create_task(self._connections.run())
            if self.coexistence:
                tasks.create_task(self.coexistence.run())

    def addresses_changed(self) -> None:
        self._health_checks.addresses_changed()
        self.conntrack.recheck_all()

    def take_over(self, has_leftovers: bool) -> None:
        """Put our rules in force in place of a stopped kube-proxy's.

        This is one call on the worker, so that no repair sees both and gives way to kube-proxy's.
        """
        if has_leftovers:
            self._reconciler.adopt_clients()
        with self.coexistence.taking_over() if self.coexistence else nullcontext():
            self._backend.take_over()
            if has_leftovers:
                kube_proxy.disable(self._family)

    async def others_removed(self) -> None:
        """Another proxy's rules have gone, and left their flows and their place to ours."""
        self.conntrack.recheck_all()
        if self.coexistence:
            await self.coexistence.refresh()

    def syncing(self) -> AbstractContextManager[None]:
        return self.conntrack.syncing()

    async def synced(self, synced: Synced) -> None:
        if self.coexistence:
            await self.coexistence.synced(synced)
        # Rules first: a flow deleted earlier could have returned to the same dead endpoint.
        self.conntrack.synced(synced.node, synced.changes, synced.gone)
        if synced.full:
            self.conntrack.recheck_all()
        self._connections.synced(synced)
        self._health_checks.synced(synced)
        if self._relay:
            self._relay.synced(synced)
        if self._report:
            self._report.synced(synced)
        if self._traffic:
            self._traffic.synced(synced.node, synced.changes)
        for before, after in synced.changes:
            for warning in after.warnings if after else ():
                if after and not (before and warning in before.warnings):
                    self._warn(after, warning)
        # Only now, because the rules hold the guard that makes it safe.
        if synced.node.localhost_node_ports and not self.loop.first_sync.is_set():
            await self._worker.run(sysctls.enable_route_localnet)

    def _warn(self, service: ServicePlan, warning: WarningEvent) -> None:
        log.warning("Service %s: %s", service.key, warning.message)
        if self._events:
            self._events.service_warning(service.key, service.uid, warning.reason, warning.message)
