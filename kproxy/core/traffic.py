"""Adds what is counted for frontends and endpoints up, for each Service port that has traffic."""

import enum
from collections import Counter, deque
from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from msgspec import Struct

from kproxy.core.applied import Applied
from kproxy.core.net import format_ip
from kproxy.core.objects import Key
from kproxy.core.plan import Frontend, PortPlan, ServicePlan

# A port that has had no traffic for this long loses its totals.
IDLE_SECONDS = 15 * 60
RECENT_SECONDS = 30


class Measure(enum.StrEnum):
    """Something that is counted."""

    CONNECTIONS = "connections"
    BYTES_TO_ENDPOINTS = "bytes_to_endpoints"
    BYTES_FROM_ENDPOINTS = "bytes_from_endpoints"
    # Packets that the rules have refused.
    NO_ENDPOINTS = "no_endpoints"
    NO_LOCAL_ENDPOINT = "no_local_endpoint"
    SOURCE_RANGE = "source_range"
    # Connections that were sent to an endpoint, and failed.
    REFUSED = "refused"
    UNREACHABLE = "unreachable"
    NO_ANSWER = "no_answer"
    # Connections that an endpoint failed and a retry then opened.
    SAVED = "saved"
    # A sample of TCP handshakes, each under the first of these that holds.
    WITHIN_20MS = "within_20ms"
    WITHIN_100MS = "within_100ms"
    WITHIN_500MS = "within_500ms"
    SLOWER = "slower"


BYTES = (Measure.BYTES_TO_ENDPOINTS, Measure.BYTES_FROM_ENDPOINTS)
# A reject ends its connection, so those packets are connections too. Dropped ones are resent.
FAILURES = (Measure.REFUSED, Measure.UNREACHABLE, Measure.NO_ANSWER, Measure.NO_ENDPOINTS)
HANDSHAKE_MILLISECONDS = {
    Measure.WITHIN_20MS: 20,
    Measure.WITHIN_100MS: 100,
    Measure.WITHIN_500MS: 500,
}
HANDSHAKES = (*HANDSHAKE_MILLISECONDS, Measure.SLOWER)


class Locality(enum.StrEnum):
    """Where an endpoint is, as seen from this node. The values are a metric's labels."""

    NODE = "node"
    ZONE = "zone"
    OTHER_ZONE = "other_zone"
    # It is on another node, and it or this node has no zone.
    UNKNOWN = "unknown"


class Subject(NamedTuple):
    """What one counter counts. The endpoint's address is empty if there is none."""

    destination: Frontend
    endpoint_ip: bytes
    measure: Measure


Counts: TypeAlias = Mapping[Subject, int]


class Recent(Struct, frozen=True):
    """What was counted in the last `seconds`: by Service, then by the endpoint's address."""

    seconds: float
    services: dict[str, dict[str, dict[Measure, int]]]


@dataclass(slots=True)
class PortTotals:
    """One Service port's totals, over its frontends and both families."""

    uid: str
    used_at: float
    counts: Counter[Measure] = field(default_factory=Counter)
    sizes: Counter[Locality] = field(default_factory=Counter)
    # An endpoint that has left its slice can still carry traffic, so its place is remembered.
    localities: dict[bytes, Locality] = field(default_factory=dict)


class Growth:
    """Turns readings of the kernel's counters, which can start again, into their growth."""

    def __init__(self, *, from_zero: bool) -> None:
        """Unless the counters are known to be `from_zero`, the first reading counts for nothing."""
        self._counts_next = from_zero
        # The latest readings, newest first. A dump can skip a counter while others come and go,
        # and its whole value must not count as growth when it is back.
        self._earlier: deque[Counts] = deque(maxlen=4)

    def since_last(self, reading: Counts) -> Counts:
        grown, last = {}, self._earlier[0] if self._earlier else {}
        for subject, now in reading.items() if self._counts_next else ():
            then = last.get(subject) or next((r[subject] for r in self._earlier if subject in r), 0)
            if now != then:
                grown[subject] = now - then if now > then else now
        if not reading:
            self._earlier.clear()
        self._earlier.appendleft(reading)
        self._counts_next = True
        return grown

    def forget(self, frontends: Container[Frontend]) -> None:
        """Note that these frontends' counters were deleted, so that any new ones count in full."""
        for index, reading in enumerate(list(self._earlier)):
            kept = {each: n for each, n in reading.items() if each.destination not in frontends}
            self._earlier[index] = kept


class Totals:
    """The totals of the ports in use. They never fall. Times are monotonic."""

    def __init__(self, now: float) -> None:
        self.ports: dict[tuple[Key, str], PortTotals] = {}
        self._recent: deque[tuple[float, Counter[tuple[Key, bytes, Measure]]]] = deque()
        self._recent_from = now

    def add(
        self,
        applied: Applied,
        local_ips: Container[bytes],
        counts: Counts,
        now: float,
        *,
        uncounted: Container[Measure] = (),
        is_recent: bool = True,
    ) -> None:
        """Add growth. The `uncounted` measures reach the ports' counts by another way."""
        recent = Counter[tuple[Key, bytes, Measure]]()
        for destination, grown in _by_destination(counts).items():
            served = applied.frontends.get(destination)
            if not (served := served or applied.frontend_at(destination, local_ips)):
                continue
            key, port = served.service.key, self.used(served.service, served.port, now)
            if any(ip and ip not in port.localities for ip, _, _ in grown):
                _locate(port, applied, key, [ip for ip, _, _ in grown if ip])
            for ip, measure, count in grown:
                recent[key, ip, measure] += count
                if measure not in uncounted:
                    port.counts[measure] += count
                if ip and measure in BYTES:
                    port.sizes[port.localities[ip]] += count
        if is_recent:
            self._recent.append((now, recent))
            while self._recent[0][0] < now - RECENT_SECONDS:
                self._recent_from = self._recent.popleft()[0]

    def used(self, service: ServicePlan, plan: PortPlan, now: float) -> PortTotals:
        """The totals of a port that is in use now."""
        name = service.key, port_label(service, plan)
        port = self.ports.get(name)
        if port is None or port.uid != service.uid:
            port = self.ports[name] = PortTotals(service.uid, now)
        port.used_at = now
        return port

    def prune(self, families: list[Applied], now: float) -> None:
        """Forget the ports that are idle or gone."""
        self.ports = {
            name: port
            for name, port in self.ports.items()
            if now - port.used_at < IDLE_SECONDS and any(plans_of(name, port.uid, families))
        }

    def recent(self, now: float) -> Recent:
        services: dict[str, dict[str, dict[Measure, int]]] = {}
        for _, counts in self._recent:
            for (key, ip, measure), count in counts.items():
                own = services.setdefault(str(key), {}).setdefault(format_ip(ip) if ip else "", {})
                own[measure] = own.get(measure, 0) + count
        return Recent(now - self._recent_from, services)


def port_label(service: ServicePlan, port: PortPlan) -> str:
    """A port's name or number, or such as `53/udp` where that could be ambiguous."""
    label = port.name or str(port.port)
    uses = sum((each.name or str(each.port)) == label for each in service.ports)
    return f"{port.port}/{port.protocol}" if uses > 1 or "/" in label else label


def plans_of(name: tuple[Key, str], uid: str, families: list[Applied]) -> Iterator[PortPlan]:
    """The plan of the port with this label, in each family that has it."""
    key, label = name
    for service in filter(None, (applied.plans.get(key) for applied in families)):
        for port in service.ports if service.uid == uid else ():
            is_candidate = label in (port.name, str(port.port), f"{port.port}/{port.protocol}")
            if is_candidate and port_label(service, port) == label:
                yield port


def _by_destination(counts: Counts) -> dict[Frontend, list[tuple[bytes, Measure, int]]]:
    grouped: dict[Frontend, list[tuple[bytes, Measure, int]]] = {}
    for (destination, ip, measure), count in counts.items():
        grouped.setdefault(destination, []).append((ip, measure, count))
    return grouped


def _locate(port: PortTotals, applied: Applied, key: Key, in_use: list[bytes]) -> None:
    """Find where the Service's endpoints are, and forget those that are gone and not `in_use`."""
    node, known = applied.node, port.localities
    places = {ip: place for ip, place in known.items() if len(ip) != node.family.size}
    places |= {ip: known.get(ip, Locality.UNKNOWN) for ip in in_use}
    for endpoint in (each for info in applied.slices.get(key, ()) for each in info.endpoints):
        if endpoint.node_name == node.name:
            places[endpoint.ip] = Locality.NODE
        elif endpoint.zone and node.zone:
            is_near = endpoint.zone == node.zone
            places[endpoint.ip] = Locality.ZONE if is_near else Locality.OTHER_ZONE
    port.localities = places
