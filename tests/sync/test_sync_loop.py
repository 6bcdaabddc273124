"""The timers around the reconciler, over a back end that fails on demand."""

import asyncio
import threading
import time
from contextlib import nullcontext
from datetime import UTC, datetime
from functools import partial

import pytest
from prometheus_client import CollectorRegistry

from hack.testbed import wait
from kproxy.config.settings import Mode
from kproxy.core.endpoints import TRIGGER_TIME_ANNOTATION
from kproxy.core.net import Family
from kproxy.core.objects import EndpointSlice, ServiceCIDR
from kproxy.core.pacing import FIRST_RETRY, RepairLimiter
from kproxy.metrics.daemon import FamilyMetrics, Metrics
from kproxy.sync import sync_loop
from kproxy.sync.reconciler import Reconciler
from kproxy.sync_in_progress import SyncInProgress
from kproxy.worker import Worker
from tests.histories import make
from tests.objects import Objects
from tests.sync.fake_backend import FakeBackend

FULL = "kubeproxy_sync_full_proxy_rules_duration_seconds_count"
FAILURES = "kubeproxy_sync_proxy_rules_nftables_sync_failures_total"
REPAIRS = "kproxy_rule_repairs_total"


class Daemon(Objects):
    """A sync loop that serves Service a, and its listener."""

    def __init__(self, sync_period=0.02):
        super().__init__()
        self.add("a", 1)
        self.backend, self.worker, self.syncs = FakeBackend(), Worker(), []
        self._registry, self.in_progress = CollectorRegistry(), SyncInProgress()
        metrics = FamilyMetrics(Metrics(self._registry, Mode.NFTABLES), Family.IPV4)
        self.loop = sync_loop.SyncLoop(
            *(Family.IPV4, Reconciler(self.backend), self.worker, metrics, self.in_progress),
            sync_period=sync_period,
            min_sync_period=0,
        )

    async def synced(self, synced):
        self.syncs.append(synced)

    def metric(self, name, **labels):
        return self._registry.get_sample_value(name, {"ip_family": "IPv4", **labels}) or 0

    def change(self, *ips):
        self.set_endpoints("a", *ips)
        self.loop.request()

    def play(self, scenario):
        async def main():
            running = asyncio.create_task(self.loop.run(self.tracker, self))
            await self.loop.first_sync.wait()
            await scenario()
            assert running.cancel(), running.exception()

        asyncio.run(main())
        self.worker.close()


@pytest.fixture
def daemon(monkeypatch):
    monkeypatch.setattr(sync_loop, "FLUSH_POLL_SECONDS", 0.005)
    return Daemon()


eventually = partial(asyncio.to_thread, wait.eventually)


def test_changes_that_come_during_a_sync_share_the_next(daemon):
    @daemon.play
    async def _():
        entered, release = threading.Event(), threading.Event()
        daemon.backend.refuses = lambda _: entered.set() or not release.wait()
        daemon.change("10.244.0.3")
        await asyncio.to_thread(entered.wait)
        for host in range(4, 9):
            daemon.change(f"10.244.0.{host}")
            await asyncio.sleep(0)
        release.set()
        await eventually(lambda: len(daemon.syncs), 3)

    assert daemon.backend.writes == ["full", "partial", "partial"]


def test_a_failed_sync_is_retried_unasked_and_counts_as_waiting(daemon):
    @daemon.play
    async def _():
        daemon.backend.broken = True
        daemon.change("10.244.0.3")
        await eventually(lambda: daemon.metric(FAILURES) >= 2, True)
        since = daemon.loop.waiting_since
        # A change comes during each sync.
        daemon.in_progress.running = lambda: nullcontext(daemon.loop.request())
        failures = daemon.metric(FAILURES)
        await eventually(lambda: daemon.metric(FAILURES) >= failures + 2, True)
        assert since
        assert daemon.loop.waiting_since == since
        del daemon.in_progress.running
        daemon.backend.broken = False
        await eventually(lambda: daemon.loop.waiting_since, None)

    assert daemon.syncs[-1].changes


def test_retries_back_off():
    daemon = Daemon(sync_period=3600)

    @daemon.play
    async def _():
        daemon.backend.broken, started = True, time.monotonic()
        daemon.change("10.244.0.3")
        await eventually(lambda: daemon.metric(FAILURES) >= 2, True)
        assert time.monotonic() - started >= FIRST_RETRY


def test_a_flush_that_a_sync_trips_over_is_counted_and_its_repair_is_limited(monkeypatch):
    monkeypatch.setattr(sync_loop, "FLUSH_POLL_SECONDS", 3600)
    monkeypatch.setattr(RepairLimiter, "delay", lambda *_: 2 * FIRST_RETRY)
    daemon = Daemon(sync_period=3600)

    @daemon.play
    async def _():
        started = time.monotonic()
        daemon.backend.flush()
        daemon.change("10.244.0.3")
        await eventually(lambda: daemon.metric(FULL), 2)
        assert time.monotonic() - started >= 2 * FIRST_RETRY

    assert daemon.metric(REPAIRS, cause="flush") == 1


def test_each_trigger_time_is_measured_once(daemon):
    @daemon.play
    async def _():
        metadata = {
            "labels": {"kubernetes.io/service-name": "a"},
            "annotations": {TRIGGER_TIME_ANNOTATION: datetime.now(UTC).isoformat()},
        }
        daemon.tracker.update(make(EndpointSlice, "a", metadata=metadata, addressType="IPv4"))
        daemon.loop.request()
        await eventually(lambda: len(daemon.syncs), 2)
        daemon.change("10.244.0.3")
        await eventually(lambda: len(daemon.syncs), 3)

    assert daemon.metric("kubeproxy_network_programming_duration_seconds_count") == 1


def test_a_refused_service_is_tried_again_each_period_with_no_full_sync(daemon):
    @daemon.play
    async def _():
        tried = []
        daemon.backend.refuses = lambda plan: not plan.warnings and not tried.append(plan)
        daemon.change("10.244.0.3")
        await eventually(lambda: len(tried) >= 3, True)
        await eventually(lambda: daemon.metric("kproxy_services_set_aside"), 1)
        assert daemon.metric(FAILURES) == 1
        daemon.backend.refuses = lambda _: False
        await eventually(lambda: daemon.metric("kproxy_services_set_aside"), 0)

    assert daemon.metric(FULL) == 1


@pytest.mark.parametrize("cause", ["flush", "edit"])
def test_another_programs_change_is_repaired_by_one_full_sync(daemon, cause):
    @daemon.play
    async def _():
        if cause == "flush":
            daemon.backend.flush()
        else:
            daemon.backend.edit = "chain x was changed"
        await eventually(lambda: daemon.metric(FULL), 2)

    assert daemon.backend.plans
    assert daemon.metric(REPAIRS, cause=cause) == 1


def test_a_change_to_the_node_is_measured_as_a_full_sync(daemon):
    @daemon.play
    async def _():
        daemon.tracker.update(make(ServiceCIDR, "main", spec={"cidrs": ["10.96.0.0/16"]}))
        daemon.loop.request()
        await eventually(lambda: daemon.metric(FULL), 2)


def test_unused_chains_that_cannot_be_removed_are_counted_and_stop_nothing(daemon):
    @daemon.play
    async def _():
        daemon.backend.broken = True
        name = "kubeproxy_sync_proxy_rules_nftables_cleanup_failures_total"
        await eventually(lambda: daemon.metric(name) >= 2, True)

    assert daemon.backend.writes == ["full"]


def test_a_slow_sync_is_logged_once_with_the_largest_service(daemon, caplog, monkeypatch):
    monkeypatch.setattr(sync_loop, "SLOW_SYNC_SECONDS", 0)

    @daemon.play
    async def _():
        assert not caplog.messages  # The first sync is allowed its time.
        daemon.add("b", 2)
        for count, ips in enumerate((["10.0.0.1", "10.0.0.2", "10.0.0.3"], ["10.0.0.4"]), 2):
            daemon.change(*ips)
            await eventually(lambda: len(daemon.syncs), count)

    [line] = caplog.messages
    assert line.startswith("IPv4 sync took")
    assert line.endswith("/a has 3 endpoints across its frontends, the largest of 2 that changed")


def test_losing_the_last_endpoint_is_logged_once_however_it_flaps(daemon, caplog, monkeypatch):
    monkeypatch.setattr(sync_loop, "SLOW_SYNC_SECONDS", 3600)

    @daemon.play
    async def _():
        steps = [
            (["10.0.0.7", "10.0.0.8"], 0),
            (["10.0.0.7"], 0),
            ([], 1),
            (["10.0.0.7"], 1),
            ([], 1),
        ]
        for count, (ips, lines) in enumerate(steps, 2):
            daemon.change(*ips)
            await eventually(lambda: len(daemon.syncs), count)
            assert len(caplog.messages) == lines

    assert "/a lost its last IPv4 endpoint for 80/tcp" in caplog.text


def test_a_change_that_the_poll_and_the_audit_both_find_is_repaired_once(daemon, monkeypatch):
    # Long enough for many polls and audits.
    monkeypatch.setattr(RepairLimiter, "delay", lambda *_: 0.2)

    @daemon.play
    async def _():
        daemon.backend.edit, daemon.backend.is_flushed = "a chain was changed", True
        await eventually(lambda: len(daemon.syncs), 2)

    assert sum(daemon.metric(REPAIRS, cause=cause) for cause in ("flush", "edit")) == 1
