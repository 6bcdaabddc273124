"""What `top` shows: the load on Services, endpoints and clients, which adds up over nodes."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from operator import add
from statistics import median
from typing import TypeVar

from msgspec import Struct, field
from msgspec.structs import replace

from kproxy.core.traffic import HANDSHAKES

# An endpoint or a client is odd if this share of its connections are bad, and this many times
# the share that is usual among the others.
_ODD_SHARE, _ODD_FACTOR = 0.2, 4
# Fewer connections than this prove nothing.
ENOUGH = 3


class Load(Struct, kw_only=True, rename="camel"):
    """Live connections from conntrack, and with --service-metrics the last half minute's counts."""

    live: int = 0
    unanswered: int = 0
    connections_per_second: float = 0
    failures_per_second: float = 0
    saved_per_second: float = 0
    bytes_per_second: float = 0
    # How many of a sample took up to 20, 100 and 500 ms, and longer.
    handshakes: list[int] = field(default_factory=lambda: [0] * len(HANDSHAKES))

    def add(self, other: "Load") -> None:
        self.live += other.live
        self.unanswered += other.unanswered
        self.connections_per_second += other.connections_per_second
        self.failures_per_second += other.failures_per_second
        self.saved_per_second += other.saved_per_second
        self.bytes_per_second += other.bytes_per_second
        self.handshakes = list(map(add, self.handshakes, other.handshakes))

    def slowest_bucket(self, share: float) -> int | None:
        """The first bucket by which this share of the handshakes were done."""
        left = share * sum(self.handshakes)
        for index, count in enumerate(self.handshakes):
            if count and (left := left - count) <= 0:
                return index
        return None


class Peer(Load, kw_only=True):
    """An endpoint or a client. A client's node is the one that translates its connections."""

    address: str
    node: str = ""
    pod: str = ""
    workload: str = ""
    # The number of nodes whose endpoint health sees it fail.
    failing_on: int = 0
    # How it differs from the others, if it does.
    odd: str = ""


class ServiceLoad(Load, kw_only=True):
    """One Service. It has endpoints and clients only if it was asked about by name."""

    service: str
    endpoints: list[Peer] = []
    clients: list[Peer] = []


class Top(Struct, kw_only=True, rename="camel"):
    """The answer of one node, or of many."""

    nodes: list[str] = []
    services: list[ServiceLoad] = []
    without_service_metrics: list[str] = []
    # Nodes with so many conntrack entries that `live` comes from a sample of them.
    sampled: list[str] = []
    # Why each of the other nodes could not be asked.
    unasked: dict[str, str] = {}
    notes: list[str] = []


ORDERS: Mapping[str, Callable[[Load], tuple[float, ...]]] = {
    "connections": lambda load: (load.connections_per_second, load.live),
    "failures": lambda load: (load.failures_per_second, load.saved_per_second, load.unanswered),
    "latency": lambda load: (load.slowest_bucket(0.9) or 0, sum(load.handshakes[1:])),
    "bytes": lambda load: (load.bytes_per_second,),
}

_Load = TypeVar("_Load", bound=Load)


def in_order(loads: Iterable[_Load], order: str) -> list[_Load]:
    return sorted(loads, key=lambda each: (ORDERS[order](each), each.live), reverse=True)


def merged(answers: Iterable[Top]) -> Top:
    """The sum of the nodes' answers, with the odd ones out marked."""
    total, services = Top(), dict[str, ServiceLoad]()
    for answer in answers:
        total.nodes += answer.nodes
        total.without_service_metrics += answer.without_service_metrics
        total.sampled += answer.sampled
        total.unasked |= answer.unasked
        for each in answer.services:
            if not (service := services.get(each.service)):
                service = services[each.service] = ServiceLoad(service=each.service)
            service.add(each)
            service.endpoints += each.endpoints
            service.clients += each.clients
    for service in services.values():
        service.endpoints, service.clients = _summed(service.endpoints), _summed(service.clients)
        _mark_odd(service)
    total.services = in_order(services.values(), "connections")
    return total


def _summed(peers: Iterable[Peer]) -> list[Peer]:
    by_address: dict[str, Peer] = {}
    for peer in peers:
        if known := by_address.get(peer.address):
            known.add(peer)
            known.failing_on += peer.failing_on
            known.node = known.node or peer.node
        else:
            by_address[peer.address] = replace(peer)
    return in_order(by_address.values(), "connections")


def _mark_odd(service: ServiceLoad) -> None:
    endpoints, clients = service.endpoints, service.clients
    _mark(endpoints, "slow", _slow_share)
    _mark(endpoints, "fails", lambda peer: 1 if peer.failing_on else _failed_share(peer))
    for client in clients if len(clients) >= ENOUGH else ():
        client.odd = "has most connections" * (2 * client.live > max(service.live, 2 * ENOUGH))
    _mark(clients, "gets no answer", _failed_share)


def _mark(peers: Sequence[Peer], word: str, share_of: Callable[[Peer], float | None]) -> None:
    shares = [(peer, share) for peer in peers if (share := share_of(peer)) is not None]
    # The better half says what is usual, so that several can be odd at once.
    better = sorted(share for _, share in shares)[: len(shares) // 2]
    for peer, share in shares if better else ():
        if share >= max(_ODD_SHARE, _ODD_FACTOR * median(better)):
            peer.odd = word


def _failed_share(peer: Peer) -> float | None:
    if peer.connections_per_second:
        return (peer.failures_per_second + peer.saved_per_second) / peer.connections_per_second
    return peer.unanswered / peer.live if peer.unanswered >= ENOUGH else 0


def _slow_share(peer: Peer) -> float | None:
    timed = sum(peer.handshakes)
    return sum(peer.handshakes[1:]) / timed if timed >= ENOUGH else None
