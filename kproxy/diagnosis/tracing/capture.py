"""Collects the kernel's reports on one packet and on its answer."""

import errno
import socket
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from kproxy.core.flows import Connection
from kproxy.core.net import Family, Protocol
from kproxy.core.plan import Frontend
from kproxy.diagnosis.tracing import table
from kproxy.diagnosis.tracing.table import Selector
from kproxy.errors import KproxyError
from kproxy.host import netlink
from kproxy.netfilter import conntrack, nftrace
from kproxy.netfilter.nft.library import Library
from kproxy.netfilter.nftrace import Event, Packet, Verdict

# How long to wait for a packet's next event. It comes at once, unless a program queues the packet.
_CROSSING_SECONDS = 0.2


class TraceEntry(NamedTuple):
    """A trace event, with the hook that the packet was in and the packet's latest headers."""

    event: Event
    hook: str
    # START, TRACKED or END in the trace's own chains, and empty in any other.
    point: str
    packet: Packet


class PacketTrace(list[TraceEntry]):
    """All the events of one packet, in order."""

    @property
    def dropped(self) -> bool:
        return self[-1].event.verdict in (Verdict.DROP, Verdict.STOLEN)

    @property
    def completed(self) -> bool:
        """Whether it has left the node, or has been delivered to it."""
        _, hook, point, packet = self[-1]
        left = hook == "postrouting" and packet.oif != socket.if_nametoindex("lo")
        return point == table.END and (left or hook == "input")


class Capture(NamedTuple):
    """The traces of a connection's first packet and of its answer. Either may be empty."""

    request: PacketTrace
    answer: PacketTrace
    send_error: OSError | None = None
    # Whether conntrack refused the request's entry, which it does after the last rule.
    is_uninserted: bool = False


def capture(
    library: Library,
    selectors: Sequence[Selector],
    start: Callable[[], object],
    *,
    wait: float,
    answer_timeout: float,
) -> Capture:
    """Call `start`, then wait `wait` seconds for a packet and `answer_timeout` for its answer."""
    request, answer, send_error = PacketTrace(), PacketTrace(), None
    try:
        failed_inserts = conntrack.statistics().insert_failed
        with nftrace.Listener() as listener, table.installed(library, selectors) as name:
            try:
                start()
            except OSError as error:
                # A rule that drops a local packet fails the call, and the events say which.
                send_error, wait = error, _CROSSING_SECONDS
            sorter = _Sorter(name, request, answer)
            deadline = time.monotonic() + wait
            # Queued events are read even if this process was held up past the deadline.
            while True:
                if sum(map(sorter.take, listener.events(deadline - time.monotonic()))):
                    deadline = time.monotonic() + _seconds_to_wait(request, answer, answer_timeout)
                elif time.monotonic() >= deadline:
                    break
        is_uninserted = bool(request and not answer) and _is_uninserted(request, failed_inserts)
    except OSError as error:
        flood = ", as another trace floods this one" if error.errno == errno.ENOBUFS else ""
        raise KproxyError(f"cannot follow the kernel's trace{flood}: {error.strerror}") from None
    return Capture(request, answer, send_error, is_uninserted)


def _is_uninserted(request: PacketTrace, failed_before: int) -> bool:
    packet = request[0].packet
    to = Frontend(packet.destination.ip, Protocol(packet.protocol), packet.destination.port)
    has_entry = conntrack.find(Family.of(to.ip), [Connection(packet.source, to)])
    return not has_entry and conntrack.statistics().insert_failed > failed_before


def _seconds_to_wait(request: PacketTrace, answer: PacketTrace, answer_timeout: float) -> float:
    # The kernel reports a reject's ICMP error before the rule, so an answer alone is not the end.
    if request.dropped or (request.completed and answer and (answer.dropped or answer.completed)):
        return 0
    queued = (answer or request)[-1].event.verdict is Verdict.QUEUE
    return answer_timeout if queued or (request.completed and not answer) else _CROSSING_SECONDS


class _Sorter:
    """Tells our two packets' events from those of other traces."""

    def __init__(self, name: str, request: PacketTrace, answer: PacketTrace) -> None:
        self._name, self._request, self._answer = name, request, answer
        self._by_id: dict[bytes, PacketTrace] = {}

    def take(self, event: Event) -> bool:
        """Add an event to its packet's trace; return whether the packet is one of ours."""
        trace = self._trace_of(event)
        packet = event.packet or (trace[-1].packet if trace else None)
        if trace is None or packet is None:
            return False
        self._by_id[event.id] = trace
        hook, point = trace[-1].hook if trace else "", ""
        if event.table == self._name and "-" in event.chain:
            hook, point = event.chain.split("-")
        elif event.table.startswith(table.PREFIX) and trace:
            return True
        trace.append(TraceEntry(event, hook, point, packet))
        return True

    def _trace_of(self, event: Event) -> PacketTrace | None:
        request, answer = self._request, self._answer
        if event.table == self._name and event.chain == table.REQUEST and not request:
            return request
        if event.table == self._name and event.chain == table.ANSWER and request and not answer:
            family = Family.of(request[0].packet.source.ip)
            return answer if event.nfproto == netlink.NFPROTO[family] else None
        if event.id in self._by_id:
            return self._by_id[event.id]
        # A packet gets a new ID when it is copied, or comes back in through loopback.
        for trace in filter(None, (request, answer)):
            if event.packet and event.packet[:2] == trace[-1].packet[:2]:
                return trace
        return None
