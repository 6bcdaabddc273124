"""Assembles the daemon from its parts."""

import asyncio
import logging
from collections.abc import Mapping, Sequence
from functools import partial

from kproxy import kube_proxy
from kproxy.backends import side_table
from kproxy.backends.base import Backend
from kproxy.backends.modes import Choice, remove_all_but
from kproxy.config.settings import EndpointHealthMode, Settings
from kproxy.core.endpoint_health import HealthReport
from kproxy.core.net import Family
from kproxy.core.objects import Kind
from kproxy.core.snapshot import Snapshot
from kproxy.core.traffic import Recent
from kproxy.daemon import memory
from kproxy.daemon.proxier import Proxier
from kproxy.fast_path.table import why_unsupported
from kproxy.host.addresses import watch_addresses
from kproxy.kube_proxy.ipvs_drain import IpvsDrain
from kproxy.kube_proxy.takeover import Takeover
from kproxy.metrics.daemon import Metrics
from kproxy.serving.health import Health, Thread
from kproxy.serving.http import HttpServer
from kproxy.serving.own_loop import EventLoopWatch, on_own_loop
from kproxy.serving.status import StatusPages
from kproxy.sources.api.events import EventRecorder
from kproxy.sources.feed import Feed
from kproxy.traffic.meter import ServiceTraffic
from kproxy.worker import Worker

log = logging.getLogger(__name__)


class NodeProxy:
    """The whole proxy. Every task is in one group, so if any of them dies the process does."""

    def __init__(
        self,
        settings: Settings,
        choice: Choice,
        backends: Mapping[Family, Backend],
        feed: Feed,
        worker: Worker,
        metrics: Metrics,
        events: EventRecorder | None,
    ) -> None:
        self._settings, self._choice, self._metrics = settings, choice, metrics
        self._worker, config = worker, settings.proxy
        self._feed = feed
        for tracker in feed.trackers.values():
            tracker.limit_to(config.capabilities)
        self._traffic = ServiceTraffic() if config.service_metrics else None
        self._fast_path = config.fast_path
        if self._fast_path and (reason := why_unsupported()):
            log.warning("--fast-path has no effect, as %s", reason)
            self._fast_path = False
        self._proxiers = {
            family: Proxier(
                family,
                backend,
                feed.trackers[family],
                settings=settings,
                worker=worker,
                metrics=metrics,
                traffic=self._traffic,
                events=events,
                healthy=self._healthy,
                mode=choice.mode,
                fast_path=self._fast_path,
            )
            for family, backend in backends.items()
        }
        loops = [proxier.loop for proxier in self._proxiers.values()]
        threads: list[Thread] = [
            worker,
            EventLoopWatch(),
            *(proxier.conntrack for proxier in self._proxiers.values()),
        ]
        self._health = Health(loops, threads, 2 * settings.sync_period, self._eligible, metrics)
        metrics.watch_pending(self._feed.trackers.values())

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            metrics_server = self._serve_http(tasks)
            tasks.create_task(watch_addresses(self._addresses_changed))
            await self._feed.complete(self._on_events)
            for proxier in self._proxiers.values():
                tasks.create_task(proxier.run())
            if self._traffic:
                tasks.create_task(self._traffic.run())
            tasks.create_task(self._take_over(metrics_server))
            for proxier in self._proxiers.values():
                await proxier.loop.first_sync.wait()
            log.info("serving")
            tasks.create_task(memory.settle())
            if self._settings.endpoint_health is EndpointHealthMode.OFF:
                await self._worker.run(side_table.remove, side_table.HEALTH)
            if not self._traffic:
                await self._worker.run(side_table.remove, side_table.TRAFFIC)
            if not self._fast_path:
                await self._worker.run(side_table.remove, side_table.FAST_PATH)

    def snapshot(self) -> Snapshot:
        """What the commands explain. It is whole once `has_synced`."""
        families = filter(None, (each.reconciler.applied for each in self._proxiers.values()))
        node = self._feed.trackers[Family.IPV4].node if self._feed.has_node else None
        return Snapshot(list(families), node, list(self._feed.services.values()))

    def recent_traffic(self) -> Recent | None:
        """It blocks. There is none without --service-metrics."""
        return self._traffic.recent() if self._traffic else None

    def has_synced(self) -> bool:
        return all(each.has_synced() for each in self._proxiers.values())

    def has_yielded(self) -> bool:
        return any(each.has_yielded() for each in self._proxiers.values())

    def endpoint_health(self) -> HealthReport:
        """What both families know of failing endpoints."""
        parts = filter(None, (each.endpoint_health for each in self._proxiers.values()))
        reports = [each.report() for each in parts]
        return HealthReport(
            tuple(each for report in reports for each in report.services),
            tuple(each for report in reports for each in report.interventions),
        )

    def close(self) -> None:
        """Call it once the worker has stopped, and before the node's lock is released."""
        for proxier in self._proxiers.values():
            proxier.reconciler.close()
        kube_proxy.give_way()

    def _serve_http(self, tasks: asyncio.TaskGroup) -> HttpServer:
        """Start the health server and the metrics server; return the latter."""
        settings = self._settings
        status = StatusPages(
            self._metrics.registry, self._traffic, self._choice.mode, settings.configz
        )
        health, metrics = HttpServer(self._health.handle), HttpServer(status.handle)
        hard_fail = settings.bind_address_hard_fail
        if address := settings.healthz_address:
            tasks.create_task(on_own_loop(health.serve("health", address, hard_fail=hard_fail)))
        if address := settings.metrics_address:
            tasks.create_task(metrics.serve("metrics", address, hard_fail=hard_fail))
        return metrics

    def _on_events(self, kind: Kind, count: int, changed: Sequence[Family]) -> None:
        self._metrics.count_events(kind, count)
        for family in changed:
            self._proxiers[family].loop.request()

    def _healthy(self) -> bool:
        return self._health.healthy()

    def _eligible(self) -> bool:
        return self._feed.trackers[Family.IPV4].node.eligible

    def _node_ips(self) -> tuple[bytes, ...]:
        return self._feed.trackers[Family.IPV4].node.ips

    def _addresses_changed(self, family: Family) -> None:
        self._proxiers[family].addresses_changed()

    async def _take_over(self, metrics_server: HttpServer) -> None:
        # A family whose sync fails must not leave the other to a stopped kube-proxy's rules.
        for proxier in self._proxiers.values():
            await proxier.loop.first_attempt.wait()
        ipvs = IpvsDrain(self._worker, self._settings.ipvs.exclude_cidrs, self._node_ips)
        other_modes = partial(remove_all_but, self._choice)
        takeover = Takeover(
            other_modes, self._worker, self._proxiers, metrics_server.released, ipvs
        )
        await takeover.run(self._settings.sync_period)
