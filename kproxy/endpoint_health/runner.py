"""Joins the parts of one family's endpoint health, and runs those that its level calls for."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, closing
from functools import partial

from kproxy.config.settings import EndpointHealthMode
from kproxy.core.applied import Applied, Synced
from kproxy.core.endpoint_health import HealthReport
from kproxy.core.net import Family, Protocol, parse_ip
from kproxy.endpoint_health import rules
from kproxy.endpoint_health.dead_connections import DeadConnections, EmptyFlowtable
from kproxy.endpoint_health.monitor import Monitor, Publish
from kproxy.endpoint_health.refusals import Refusal, Refusals, matched
from kproxy.endpoint_health.report import Report
from kproxy.endpoint_health.retry_counts import RetryCounts
from kproxy.endpoint_health.silence import Silence
from kproxy.endpoint_health.table import Table
from kproxy.errors import KproxyError
from kproxy.host import packets
from kproxy.netfilter import nflog
from kproxy.sync_in_progress import SyncInProgress
from kproxy.worker import Worker

log = logging.getLogger(__name__)

_HEARTBEAT_SECONDS, _PAUSE_SECONDS = 0.7, 2
_LOCALHOST = {Family.IPV4: parse_ip("127.0.0.1"), Family.IPV6: parse_ip("::1")}


class EndpointHealth:
    """All that `--endpoint-health` does for one IP family. It runs on the event loop."""

    def __init__(
        self,
        family: Family,
        level: EndpointHealthMode,
        worker: Worker,
        in_progress: SyncInProgress,
        report: Report,
        publish: Publish,
        empty_flowtable: EmptyFlowtable | None,
    ) -> None:
        self._family, self._level, self._worker, self._report = family, level, worker, report
        self.table = Table(family, level)
        self._reader, self._retries = self.table.reader(), RetryCounts()
        self._monitor = Monitor(family, level, self._reader, report, publish)
        self._raw: packets.RawSocket | None = None
        self._refusals = Refusals(
            family, in_progress, self._monitor, self._retries, report, self._send
        )
        add_keepalives = partial(worker.run, self.table.add_keepalives)
        self._dead = DeadConnections(
            family, self._reader, report, self._send, add_keepalives, empty_flowtable
        )
        self._applied: Applied | None = None
        self._is_needed = asyncio.Event()

    def synced(self, synced: Synced) -> None:
        self._report.ejected(self._applied, synced.applied)
        self._applied = synced.applied
        self._monitor.synced(synced)
        self._dead.synced(synced)
        if synced.applied.plans and self.table.chains:
            self._is_needed.set()

    def addresses_changed(self) -> None:
        self._monitor.addresses_changed()

    def report(self) -> HealthReport:
        services = tuple(self._monitor.health.values())
        return HealthReport(services, tuple(self._report.interventions()))

    async def run(self) -> None:
        await self._is_needed.wait()
        mark = partial(self._worker.run, self.table.mark_retrying) if self._level.retries else None
        parts = self._monitor, self._report, self._retries
        steps = [self._monitor.recheck]
        for protocol in (Protocol.TCP, Protocol.UDP):
            steps.append(Silence(self._family, protocol, self.table.reader(), *parts, mark).poll)
        with ExitStack() as stack:
            async with asyncio.TaskGroup() as tasks:
                if self._level.retries and self._listen(stack, tasks):
                    steps.append(self._heartbeat)
                    if rules.KEEPALIVE in self.table.chains:
                        steps += (self._dead.search, self._dead.check)
                for step in steps:
                    tasks.create_task(self._repeat(step))

    def _listen(self, stack: ExitStack, tasks: asyncio.TaskGroup) -> bool:
        """Open the sockets by which packets are read and sent; return whether that worked."""
        number = rules.LOG_GROUP[self._family]
        try:
            self._raw = stack.enter_context(closing(packets.RawSocket(self._family)))
            group = stack.enter_context(closing(nflog.Group(number)))
        except OSError as error:
            text = (
                "refused %s connections are not retried, nor dead ones reset, as that needs the "
                "capability NET_RAW and netfilter's log group %d: %s"
            )
            log.warning(text, self._family, number, error)
            return False
        loop, readable = asyncio.get_running_loop(), asyncio.Event()
        loop.add_reader(group.fileno(), readable.set)
        stack.callback(loop.remove_reader, group.fileno())
        tasks.create_task(self._repeat(partial(self._receive, group, readable, tasks)))
        return True

    async def _receive(
        self, group: nflog.Group, readable: asyncio.Event, tasks: asyncio.TaskGroup
    ) -> None:
        await readable.wait()
        readable.clear()
        refusals: list[Refusal] = []
        for packet in filter(None, (packets.parse(self._family, p) for p in group.packets())):
            if isinstance(packet, packets.Segment) and packet.flags == packets.ACK:
                self._dead.note_ack(packet)
            else:
                refusals.append(packet)
        for refusal, connection in matched(refusals, self._reader):
            tasks.create_task(self._attempt(partial(self._refusals.decide, refusal, connection)))

    async def _heartbeat(self) -> None:
        """The table holds refusals back only while these arrive, so a dead daemon delays none."""
        localhost = _LOCALHOST[self._family]
        self._send(packets.ip_packet(localhost, localhost, rules.HEARTBEAT_PROTOCOL, b""))
        await asyncio.sleep(_HEARTBEAT_SECONDS)

    def _send(self, packet: bytes) -> None:
        assert self._raw
        self._raw.send(packet)

    async def _repeat(self, step: Callable[[], Awaitable[None]]) -> None:
        while True:
            await self._attempt(step)

    async def _attempt(self, step: Callable[[], Awaitable[None]]) -> None:
        try:
            await step()
        except (KproxyError, OSError) as error:
            log.warning("cannot follow the health of %s endpoints: %s", self._family, error)
            await asyncio.sleep(_PAUSE_SECONDS)
