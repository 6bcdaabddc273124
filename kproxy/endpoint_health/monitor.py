"""Decides which endpoint addresses are silent, and when they answer again.

An address is a suspect once a real client has waited for it and it has answered nobody since. It is
silent if direct probes get no answer either. If the evidence is incomplete, it is not silent.
"""

import asyncio
import logging
import random
import threading
import time
from collections.abc import Awaitable, Callable, Collection, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import islice

from kproxy.core.applied import Applied
from kproxy.core.ejection import EndpointHealth, Member, Silence
from kproxy.core.net import Address, Family, Protocol
from kproxy.endpoint_health import prober
from kproxy.endpoint_health.observer import MAX_WAITING, Observer, Waiting
from kproxy.endpoint_health.report import Report
from kproxy.errors import KproxyError
from kproxy.worker import Worker

log = logging.getLogger(__name__)

# A client resends its SYN after 1 s. These three steps, a sync and a conntrack clean-up must all
# fit in that time, so that the resent SYN goes to another endpoint.
_POLL_SECONDS, _SUSPECT_SECONDS, _PROBE_SECONDS = 0.1, 0.15, 0.4
_PEER_PROBE_SECONDS = 0.1
# A silent address is probed again with a longer timeout, which reveals paths that are only slow.
_RECHECK_GAP_SECONDS, _RECHECK_SECONDS = 1.0, 2.0
# A silent address gets real traffic again after this long, in case only our probes are blocked.
_MAX_SILENT_SECONDS = 300
# An address that falls silent again stays out at least this long, and twice as long each time.
_FLAP_SECONDS = 5
_HISTORY_SECONDS, _MAX_HISTORIES = 600, 4096

_FLOOD_PAUSE_SECONDS = 2
_MAX_NEW_SUSPECTS = 64
_MAX_INVESTIGATIONS = 8
_MIN_PROBE_GAP_SECONDS = 1
_PROBE_THREADS = 4
# How many of a silent endpoint's peers in a pool are probed at once. The endpoint is ejected only
# if a peer answers.
_PEERS_PROBED = 4
# With this many silent addresses on one node, the node's other endpoints are probed too.
_SILENT_TO_PROBE_NODE, _NODE_GAP_SECONDS = 2, 10
_DNS_PORT = 53


@dataclass(slots=True)
class _History:
    """What is remembered of an address that has been probed. Times are monotonic."""

    probed: float
    times_silent: int = 0
    stays_out_until: float = 0
    probe_seconds: float = _PROBE_SECONDS
    # Whether it has answered clients while it ignored probes. Probing it then proves nothing.
    blocks_probes: bool = False


class Monitor:
    """Tracks the silent addresses of one IP family. It runs on the event loop."""

    def __init__(
        self,
        family: Family,
        worker: Worker,
        observer: Observer,
        report: Report,
    ) -> None:
        self._family, self._worker = family, worker
        self._observer, self._report = observer, report
        self._applied: Applied | None = None
        self._probers, self._stop = ThreadPoolExecutor(_PROBE_THREADS, "probe"), threading.Event()
        self._poller = ThreadPoolExecutor(1, "observe")
        self.health = EndpointHealth()
        self._silent: dict[bytes, Silence] = {}
        self._answering: set[bytes] = set()
        self._histories: dict[bytes, _History] = {}
        # The overdue clients at the last poll, with their ages, and those whose endpoints were
        # probed.
        self._counted: dict[Waiting, float] = {}
        self._examined: set[Waiting] = set()
        self._investigations = 0
        self._node_probes: dict[str, float] = {}

    async def start(self, publish: Callable[[EndpointHealth], None]) -> bool:
        """Install the observer before the first sync, and return whether the monitor can run.

        `publish` is called now with an earlier daemon's findings, and later with each change.
        """
        self._publish = publish
        try:
            await self._worker.run(self._observer.install)
            earlier = await self._worker.run(self._observer.load)
        except (KproxyError, OSError) as error:
            log.warning("no %s endpoint health, which needs nftables: %s", self._family, error)
            return False
        self._silent, self._answering = dict(earlier.silent), set(earlier.answering)
        self.health = earlier
        self._publish(earlier)
        return True

    def synced(self, applied: Applied) -> None:
        self._report.ejected(self._applied, applied)
        self._applied = applied

    async def run(self) -> None:
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._repeat(self._recheck, _RECHECK_GAP_SECONDS))
                await self._repeat(lambda: self._watch(tasks), _POLL_SECONDS)
        finally:
            self._stop.set()

    async def _repeat(self, step: Callable[[], Awaitable[None]], gap: float) -> None:
        while True:
            await asyncio.sleep(gap)
            try:
                await step()
            except (KproxyError, OSError) as error:
                log.warning("cannot follow the health of %s endpoints: %s", self._family, error)
                await asyncio.sleep(_FLOOD_PAUSE_SECONDS)

    def _poll_until_overdue(self) -> dict[Waiting, float]:
        """Poll until a client is overdue. It blocks a thread, so the event loop can sleep."""
        while True:
            waiting = self._observer.waiting()
            overdue = max(waiting.values(), default=0) >= _SUSPECT_SECONDS
            if overdue or len(waiting) > MAX_WAITING or self._stop.wait(_POLL_SECONDS):
                return waiting

    async def _watch(self, tasks: asyncio.TaskGroup) -> None:
        poll = self._observer.waiting if self._counted else self._poll_until_overdue
        waiting = await asyncio.get_running_loop().run_in_executor(self._poller, poll)
        overdue = {each: age for each, age in waiting.items() if age >= _SUSPECT_SECONDS}
        # If a client's wait is shorter than at the last poll, the client has begun a new one.
        known = {each for each, age in overdue.items() if age >= self._counted.get(each, age + 1)}
        self._report.unanswered(len(overdue) - len(known))
        self._counted, self._examined = overdue, self._examined & known
        if len(waiting) > MAX_WAITING:
            self._report.overflowed()
            await self._worker.run(self._observer.forget_waiting)
            await asyncio.sleep(_FLOOD_PAUSE_SECONDS)
        elif self._investigations < _MAX_INVESTIGATIONS and (suspects := await self._suspects()):
            self._investigations += 1
            tasks.create_task(self._investigate(suspects))

    async def _suspects(self) -> dict[bytes, list[Waiting]]:
        waits: dict[bytes, list[Waiting]] = {}
        now = time.monotonic()
        for each in self._counted.keys() - self._examined:
            history = self._histories.get(each.endpoint)
            may_probe = not history or now - history.probed > _MIN_PROBE_GAP_SECONDS
            if may_probe and each.endpoint not in self._silent:
                waits.setdefault(each.endpoint, []).append(each)
        if not waits:
            return {}
        some = list(islice(waits, _MAX_NEW_SUSPECTS))
        answers = await asyncio.to_thread(self._observer.last_answers, some)
        suspects = {ip: waits[ip] for ip in some if answers.get(ip, 1) >= _SUSPECT_SECONDS}
        for ip, its_waits in suspects.items():
            self._history(ip).probed = now
            self._examined.update(its_waits)
        return suspects

    async def _investigate(self, suspects: Mapping[bytes, list[Waiting]]) -> None:
        try:
            # The observer also sees other programs' DNAT, and Services that are exempt from health
            # checks. Neither has members, so neither is probed.
            members = await self._members(suspects)
            started = time.monotonic()
            seconds = max(self._history(ip).probe_seconds for ip in suspects)
            answered = await self._probe((each.address for each in members), seconds)
            unanswered = [each for each in members if each.address.ip not in answered]
            if unanswered and (found := await self._confirm(unanswered, suspects, started)):
                await self._add_silent(found, "its clients and direct probes got no answer")
                await self._probe_nodes({each.node_name for each in found} - {""})
        except (KproxyError, OSError) as error:
            log.warning("cannot probe %s endpoints: %s", self._family, error)
            self._examined.difference_update(*suspects.values())
        finally:
            self._investigations -= 1

    async def _confirm(
        self, members: list[Member], suspects: Mapping[bytes, list[Waiting]], started: float
    ) -> list[Member]:
        """The members whose silence is not due to a policy that blocks a client and our probes."""
        observer, by_ip = self._observer, {each.address.ip: each for each in members}
        if await asyncio.to_thread(observer.overflowed):
            self._report.overflowed()
            return []
        answers, confirmed = await asyncio.to_thread(observer.last_answers, by_ip), set()
        for ip, member in by_ip.items():
            history, waits = self._history(ip), suspects[ip]
            history.blocks_probes |= ip in answers and answers[ip] < time.monotonic() - started
            if history.blocks_probes:
                continue
            # If the endpoint used to answer a client that now waits, no policy blocks that client.
            # Otherwise the endpoint must have answered nobody lately, and be one that should
            # answer.
            if await asyncio.to_thread(observer.has_answered, waits) or (
                ip not in answers and await self._should_answer(member, waits)
            ):
                confirmed.add(ip)
        return [each for each in members if each.address.ip in confirmed]

    async def _should_answer(self, member: Member, waits: list[Waiting]) -> bool:
        """Whether the endpoint is expected to answer. Some UDP servers, like syslog, never do."""
        if member.port.port == _DNS_PORT or any(each.protocol != Protocol.UDP for each in waits):
            return True
        return await asyncio.to_thread(self._observer.answers_udp, member.pool[:_MAX_NEW_SUSPECTS])

    async def _probe_nodes(self, names: set[str]) -> None:
        """Probe the other endpoints of nodes that seem down, before clients wait for them."""
        now = time.monotonic()
        self._node_probes = {
            name: at for name, at in self._node_probes.items() if now - at < _NODE_GAP_SECONDS
        }
        on_nodes = await self._members((), names - self._node_probes.keys())
        for name in names:
            members = [each for each in on_nodes if each.node_name == name]
            rest = [each for each in members if each.address.ip not in self._silent]
            silent = {each.address.ip for each in members} & self._silent.keys()
            if name in self._node_probes or not rest or len(silent) < _SILENT_TO_PROBE_NODE:
                continue
            self._node_probes[name] = started = time.monotonic()
            if await self._probe((each.address for each in rest), _PROBE_SECONDS):
                continue
            ips = {each.address.ip for each in rest}
            answers = await asyncio.to_thread(self._observer.last_answers, ips)
            if all(age > time.monotonic() - started for age in answers.values()):
                await self._add_silent(rest, f"nothing on node {name} answers")

    async def _add_silent(self, members: list[Member], cause: str) -> None:
        new = dict.fromkeys(m.address.ip for m in members if m.address.ip not in self._silent)
        for ip in islice(new, prober.MAX_ADDRESSES - len(self._silent)):
            history = self._history(ip)
            back_off = history.times_silent and _FLAP_SECONDS * 2 ** (history.times_silent - 1)
            history.stays_out_until = time.monotonic() + back_off
            history.times_silent += 1
            self._silent[ip] = Silence(int(time.time()), cause)
            self._answering.discard(ip)
        members = [each for each in members if each.address.ip in self._silent]
        await self._probe_peers(members, _PEER_PROBE_SECONDS)
        await self._changed()
        if members and self._applied:
            self._report.silent(members, cause, await asyncio.to_thread(self._applied.count_nodes))

    async def _probe_peers(self, members: Iterable[Member], seconds: float) -> None:
        """Probe a few other endpoints of each pool in which none is known to answer."""
        asked: list[Address] = []
        for pool in {each.pool for each in members}:
            if not any(address.ip in self._answering for address in pool):
                others = [address for address in pool if address.ip not in self._silent]
                asked += random.sample(others, min(len(others), _PEERS_PROBED))
        answered = await self._probe(asked, seconds)
        self._answering |= answered.keys() - self._silent.keys()

    async def _recheck(self) -> None:
        if not self._silent:
            return
        silent, peers = dict(self._silent), set(self._answering)
        members = await self._members(silent)
        in_pools = {a.ip: a for pool in {each.pool for each in members} for a in pool}
        answered, still_answering = await asyncio.gather(
            self._probe((each.address for each in members), _RECHECK_SECONDS),
            self._probe((in_pools[ip] for ip in peers & in_pools.keys()), _RECHECK_SECONDS),
        )
        # A late answer may only mean that it came back while the probe waited, so ask again.
        late = (m.address for m in members if answered.get(m.address.ip, 0) > _PROBE_SECONDS / 2)
        answered |= await self._probe(late, _RECHECK_SECONDS)
        clients_answered = await asyncio.to_thread(self._observer.last_answers, silent)
        self._answering -= peers - still_answering.keys()
        back = []
        for ip, silence in silent.items():
            history, seconds = self._history(ip), time.time() - silence.since
            history.probed = time.monotonic()
            if answered.get(ip, 0) > history.probe_seconds / 2:
                # The address was only slow. It gets longer to answer, and no back-off.
                history.probe_seconds, history.times_silent = 3 * answered[ip], 0
            answers = ip in answered or clients_answered.get(ip, seconds) < seconds - 1
            lapsed = ip not in in_pools or seconds > _MAX_SILENT_SECONDS
            if lapsed or (answers and time.monotonic() >= history.stays_out_until):
                back.append(ip)
                del self._silent[ip]
        if back:
            self._report.cleared(back)
            await self._worker.run(self._observer.forget_waiting)
        if not self._silent:
            self._answering.clear()
        remaining = (each for each in members if each.address.ip in self._silent)
        await self._probe_peers(remaining, _RECHECK_SECONDS)
        await self._changed()

    async def _changed(self) -> None:
        health = EndpointHealth(dict(self._silent), frozenset(self._answering))
        if health != self.health:
            self.health = health
            self._publish(health)
            await self._worker.run(self._observer.save, health)

    async def _members(self, ips: Collection[bytes], nodes: Collection[str] = ()) -> list[Member]:
        if not (self._applied and (ips or nodes)):
            return []
        return await asyncio.to_thread(self._applied.members, ips, nodes)

    async def _probe(self, addresses: Iterable[Address], seconds: float) -> dict[bytes, float]:
        targets = list({each.ip: each for each in addresses}.values())[: prober.MAX_ADDRESSES]
        if not targets:
            return {}
        self._report.probed(len(targets))
        loop = asyncio.get_running_loop()
        return await loop.run_in_executor(self._probers, prober.probe, targets, seconds, self._stop)

    def _history(self, ip: bytes) -> _History:
        """An address's history, which lapses when it has not been probed for a while."""
        now, history = time.monotonic(), self._histories.pop(ip, None)
        if history is None or now - history.probed > _HISTORY_SECONDS:
            history = _History(now)
        if len(self._histories) >= _MAX_HISTORIES:
            del self._histories[next(iter(self._histories))]
        self._histories[ip] = history
        return history
