"""Resets the connections to an endpoint that the API has given up, once it no longer answers them.

The question has to travel inside the connection, or a NetworkPolicy could block it and have a
draining pod's connections cut. So the client is made to ask:

1. It is sent a stray SYN-ACK, and answers with a bare ACK, as TCP requires.
2. The table logs that ACK, and turns it into a keepalive. Any live socket answers a keepalive.
3. If many go unanswered, the client is sent a reset, with the numbers from its own ACK.

A client that does not answer the SYN-ACK gives no evidence, and is left alone.
"""

import asyncio
import random
import time
from collections.abc import Awaitable, Callable, Collection
from dataclasses import dataclass
from typing import TypeAlias

from kproxy.backends import labels
from kproxy.core import orphans
from kproxy.core.applied import Applied, Synced
from kproxy.core.flows import Flow
from kproxy.core.net import Address, Family, Protocol
from kproxy.core.objects import Key
from kproxy.core.plan import OFFLOAD_LABEL
from kproxy.endpoint_health.report import Report
from kproxy.endpoint_health.table import Reader
from kproxy.host.addresses import LazyLocalIps
from kproxy.host.packets import ACK, RST, SYN, Segment
from kproxy.netfilter import conntrack
from kproxy.waiting import is_set_within

# Linux answers one such segment of a connection in half a second. With a fifth of all packets
# lost, twelve keepalives go unanswered about five times in a million.
_ROUND_SECONDS, _KEEPALIVES, _MAX_ROUNDS = 0.55, 12, 40
# An ACK that takes longer counts for the next round.
_ACK_SECONDS = 0.1
_MAX_CHECKS, _SENDS_PER_TURN = 4096, 32
# Connections that were left alone are checked again this often, as their pod may yet vanish.
_AGAIN_SECONDS = 30
# Under churn, searches of conntrack take a twentieth of the time at most.
_MIN_REST_SECONDS, _REST_FACTOR = 1, 19
_LABELS = (labels.CHECKED, labels.ANSWERED_CHECK)

EmptyFlowtable: TypeAlias = Callable[[], Awaitable[None]]


@dataclass(slots=True)
class _Check:
    """A connection under check."""

    flow: Flow
    service: Key | None
    started: float
    rounds: int = 0
    keepalives: int = 0
    # The client's latest ACK, if it has sent one in this round.
    ack: Segment | None = None
    # The sequence number that the table makes a keepalive of.
    sequence: int | None = None


class DeadConnections:
    """Checks one family's connections. It runs on the event loop."""

    def __init__(
        self,
        family: Family,
        reader: Reader,
        report: Report,
        send: Callable[[bytes], None],
        add_keepalives: Callable[[Collection[int]], Awaitable[None]],
        empty_flowtable: EmptyFlowtable | None,
    ) -> None:
        self._family, self._reader, self._report = family, reader, report
        self._send, self._add_keepalives = send, add_keepalives
        self._empty_flowtable = empty_flowtable
        self._applied: Applied | None = None
        self._wanted, self._has_checks = asyncio.Event(), asyncio.Event()
        # By the client and the endpoint.
        self._checks: dict[tuple[Address, Address], _Check] = {}
        # The Services that had such connections at the last search. None is any deleted one.
        self._affected: set[Key | None] = set()
        # Whether that search found more connections than could be checked at once.
        self._some_wait = False
        # When each endpoint last answered a check.
        self._alive: dict[Address, float] = {}

    def synced(self, synced: Synced) -> None:
        is_first, self._applied = self._applied is None, synced.applied
        slices = synced.applied.slices
        if is_first or any(
            key in self._affected or orphans.lost_endpoints(old, slices.get(key, ()))
            for key, old in synced.old_slices.items()
        ):
            self._wanted.set()

    def note_ack(self, ack: Segment) -> None:
        if check := self._checks.get((ack.source, ack.destination)):
            check.ack = ack

    async def search(self) -> None:
        """Wait until some connection may have lost its endpoint, and begin to check those."""
        await is_set_within(self._wanted, _AGAIN_SECONDS if self._affected else None)
        self._wanted.clear()
        started = time.monotonic()
        found = await asyncio.to_thread(self._find)
        self._affected = set(found.values())
        await self._begin(found)
        await asyncio.sleep(max(_REST_FACTOR * (time.monotonic() - started), _MIN_REST_SECONDS))

    async def check(self) -> None:
        """Wait for any connection to be under check, and take one round of all checks."""
        await self._has_checks.wait()
        next_round = time.monotonic() + _ROUND_SECONDS
        for number, check in enumerate(list(self._checks.values()), start=1):
            numbers = random.getrandbits(32), random.getrandbits(32)
            self._send(_to_client(check.flow, SYN | ACK, *numbers))
            if number % _SENDS_PER_TURN == 0:
                await asyncio.sleep(0)  # The ACKs have to be read before they fill the buffer.
        await asyncio.sleep(_ACK_SECONDS)
        await self._judge(list(self._checks.values()))
        await asyncio.sleep(next_round - time.monotonic())
        if not self._checks:
            self._has_checks.clear()
            self._alive.clear()

    def _find(self) -> dict[Flow, Key | None]:
        assert self._applied
        active = conntrack.active_flows(self._family)
        tcp = (flow for flow in active if flow.destination.protocol is Protocol.TCP)
        local_ips = LazyLocalIps(self._family)
        return dict(orphans.among(self._applied, tcp, local_ips, conntrack.is_labelled))

    async def _begin(self, found: dict[Flow, Key | None]) -> None:
        # One client port can reach an endpoint through two frontends. Their ACKs look alike, so
        # they take turns.
        new = list({_key(flow): flow for flow in found if _key(flow) not in self._checks}.values())
        new = random.sample(new, min(len(new), _MAX_CHECKS - len(self._checks)))
        begun = {flow.connection for flow in (*new, *(c.flow for c in self._checks.values()))}
        self._some_wait = any(flow.connection not in begun for flow in found)
        changes = {labels.CHECKED: True, labels.ANSWERED_CHECK: False}
        await asyncio.to_thread(conntrack.change_labels, self._family, new, changes)
        self._checks |= {_key(flow): _Check(flow, found[flow], time.monotonic()) for flow in new}
        if self._checks:
            self._has_checks.set()

    async def _judge(self, checks: list[_Check]) -> None:
        wanted = [check.flow.connection for check in checks]
        current = await asyncio.to_thread(conntrack.find, self._family, wanted)
        spared, dead, sequences, in_our_flowtable = [], [], {}, False
        for check, connection in zip(checks, wanted, strict=True):
            flow, ack = current.get(connection), check.ack
            check.rounds, check.ack = check.rounds + 1, None
            if not (
                flow and conntrack.is_active(flow) and conntrack.has_label(flow, labels.CHECKED)
            ):
                del self._checks[_key(check.flow)]
            elif conntrack.has_label(flow, labels.ANSWERED_CHECK):
                self._alive[flow.target] = time.monotonic()
                spared.append(check)
            elif check.rounds > _MAX_ROUNDS or self._alive.get(flow.target, 0) > check.started:
                spared.append(check)
            elif conntrack.is_offloaded(flow):
                # The endpoint's answers would pass the table unseen.
                in_our_flowtable |= conntrack.has_label(flow, OFFLOAD_LABEL)
            elif ack and not self._was_keepalive(check, ack):
                sequences[_key(flow)] = ack.sequence
            elif ack:
                check.keepalives += 1
                if check.keepalives >= _KEEPALIVES:
                    self._send(_to_client(flow, RST | ACK, ack.acknowledgement, ack.sequence))
                    self._report.reset(check.service, flow.target)
                    dead.append(check)
        for check in (*spared, *dead):
            del self._checks[_key(check.flow)]
        await asyncio.to_thread(self._end, [c.flow for c in spared], [c.flow for c in dead])
        if dead and self._some_wait:
            self._wanted.set()
        if in_our_flowtable and self._empty_flowtable:
            await self._empty_flowtable()
        if sequences:
            await self._add_keepalives(set(sequences.values()))
        for key, sequence in sequences.items():
            self._checks[key].sequence = sequence

    def _was_keepalive(self, check: _Check, ack: Segment) -> bool:
        # A flush empties the table's map, and nobody answers a plain ACK.
        return ack.sequence == check.sequence and self._reader.makes_keepalive_of(ack.sequence)

    def _end(self, spared: list[Flow], dead: list[Flow]) -> None:
        conntrack.change_labels(self._family, spared, dict.fromkeys(_LABELS, False))
        conntrack.delete(self._family, dead)


def _key(flow: Flow) -> tuple[Address, Address]:
    return flow.connection.client, flow.target


def _to_client(flow: Flow, flags: int, sequence: int, acknowledgement: int) -> bytes:
    """A segment from the frontend. Conntrack finds it invalid, so it passes without NAT."""
    frontend = Address(flow.destination.ip, flow.destination.port)
    return Segment(frontend, flow.connection.client, flags, sequence, acknowledgement).packed()
