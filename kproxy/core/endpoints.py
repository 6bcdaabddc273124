"""EndpointSlices, reduced to what one IP family needs, and the changes to them."""

from bisect import bisect_left
from datetime import datetime
from functools import lru_cache
from operator import attrgetter
from sys import intern
from typing import TypeAlias
from zlib import crc32

from msgspec import Struct
from msgspec.structs import asdict

from kproxy.core import objects
from kproxy.core.annotations import Annotations
from kproxy.core.net import PROTOCOLS, Family, Protocol, is_port, parse_ip
from kproxy.core.objects import EndpointSlice, Key
from kproxy.core.plan import WarningEvent

TRIGGER_TIME_ANNOTATION = "endpoints.kubernetes.io/last-change-trigger-time"
_NAME = attrgetter("name")
_POD_ID_SIZE, _FEW_PORTS = 4, 8


class Endpoint(Struct, frozen=True, gc=False):
    """One address in a slice, with its conditions and hints."""

    ip: bytes
    node_name: str = ""
    ready: bool = True
    serving: bool = True
    terminating: bool = False
    for_zones: tuple[str, ...] = ()
    for_nodes: tuple[str, ...] = ()
    zone: str = ""

    @property
    def weight(self) -> int:
        return 1

    @property
    def idle(self) -> str:
        return ""


class WeightedEndpoint(Endpoint, frozen=True, gc=False):
    """An endpoint that is weighted or steered. As a subclass, it costs the others no memory."""

    weight: int = 1
    # Why steering wants no new connection to go to it, if that is so.
    idle: str = ""


class SliceInfo(Struct, frozen=True, gc=False):
    """What the plan needs of one EndpointSlice."""

    name: str
    ports: tuple[tuple[str, Protocol, int], ...]
    endpoints: tuple[Endpoint, ...]
    warnings: tuple[WarningEvent, ...] = ()
    # The `pod_id` of each endpoint, one after another. The names would take five times the memory.
    pods: bytes = b""
    # The backing Service that it was taken from, if it stands among another Service's slices.
    backend: str = ""

    def pod_ids(self) -> list[bytes]:
        starts = range(0, _POD_ID_SIZE * len(self.endpoints), _POD_ID_SIZE)
        return [self.pods[start : start + _POD_ID_SIZE] for start in starts]


# All the slices of one Service, in order of name.
Slices: TypeAlias = tuple[SliceInfo, ...]


def pod_id(name: str) -> bytes:
    """Stands for a pod's name among the endpoints of one Service."""
    return crc32(name.encode(errors="replace")).to_bytes(_POD_ID_SIZE)


def _owner(endpoint_slice: EndpointSlice, family: Family) -> Key | None:
    """The Service that a slice gives endpoints to in this family."""
    if endpoint_slice.address_type != family:
        return None
    labels = endpoint_slice.metadata.labels
    name = labels.get(objects.SERVICE_NAME_LABEL)
    headless = objects.HEADLESS_LABEL in labels
    return Key(endpoint_slice.metadata.namespace, name) if name and not headless else None


def _slice_info(endpoint_slice: EndpointSlice, family: Family) -> SliceInfo:
    name, size = endpoint_slice.metadata.name, family.size
    listed = endpoint_slice.ports or ()
    ports = (_common_ports if len(listed) <= _FEW_PORTS else _usable_ports)(listed)
    endpoints: list[Endpoint] = []
    pods: list[str] = []
    warnings: list[WarningEvent] = []
    for entry in endpoint_slice.endpoints or ():
        if not entry.addresses:
            continue
        try:
            ip = parse_ip(entry.addresses[0])
        except ValueError:
            ip = b""
        if len(ip) != size:
            message = f"skipping {entry.addresses[0]!r:.80} in {name}: not an {family} address"
            warnings.append(WarningEvent("InvalidValue", message))
            continue
        pods.append(entry.target_ref.name)
        conditions, hints = entry.conditions, entry.hints
        endpoints.append(
            Endpoint(
                ip,
                intern(entry.node_name),
                conditions.ready is not False,
                conditions.serving is not False,
                conditions.terminating is True,
                _names(hints.for_zones) if hints else (),
                _names(hints.for_nodes) if hints else (),
                intern(entry.zone),
            )
        )
    weight = Annotations(endpoint_slice.metadata.annotations, warnings, name).weight()
    if weight is not None:
        endpoints = [WeightedEndpoint(**asdict(each), weight=weight) for each in endpoints]
    return SliceInfo(name, ports, tuple(endpoints), tuple(warnings), b"".join(map(pod_id, pods)))


def _usable_ports(ports: tuple[objects.EndpointPort, ...]) -> tuple[tuple[str, Protocol, int], ...]:
    return tuple(
        (intern(port.name), PROTOCOLS[port.protocol], port.port)
        for port in ports
        if port.name is not None and port.port and is_port(port.port) and port.protocol in PROTOCOLS
    )


# Many slices list the same few ports, and can share one tuple.
_common_ports = lru_cache(maxsize=256)(_usable_ports)


def _names(hints: tuple[objects.Hint, ...]) -> tuple[str, ...]:
    return tuple(intern(hint.name) for hint in hints)


def _trigger_time(endpoint_slice: EndpointSlice) -> float:
    try:
        text = endpoint_slice.metadata.annotations[TRIGGER_TIME_ANNOTATION]
        return datetime.fromisoformat(text).timestamp()
    except (KeyError, ValueError, OverflowError):
        return 0.0


class EndpointsChangeTracker:
    """Collects EndpointSlice events between syncs, by Service. Slices may precede their Service."""

    def __init__(self, family: Family, started: float = 0.0) -> None:
        self._family = family
        # A change that was triggered before this Unix time is not timed, as its delay is not ours.
        self._started = started
        self._owners: dict[Key, Key] = {}
        self._previous: dict[Key, Slices] = {}
        self._current: dict[Key, Slices] = {}
        self._trigger_times: dict[Key, list[float]] = {}

    def __len__(self) -> int:
        """The number of Services with a change pending."""
        return len(self._current)

    def update(self, endpoint_slice: EndpointSlice) -> bool:
        """Record an added or modified slice; return whether it changed anything."""
        key, service = endpoint_slice.key, _owner(endpoint_slice, self._family)
        left_another = self._owners.get(key) != service and self.delete(key)
        if service is None:
            return left_another
        self._owners[key] = service
        changed = self._record(service, key.name, _slice_info(endpoint_slice, self._family))
        if service in self._current and changed:
            triggered = _trigger_time(endpoint_slice)
            if triggered > self._started:
                self._trigger_times.setdefault(service, []).append(triggered)
        return changed or left_another

    def delete(self, key: Key) -> bool:
        service = self._owners.pop(key, None)
        if service is None:
            return False
        self._trigger_times.pop(service, None)
        return self._record(service, key.name, None)

    def drain(self) -> tuple[dict[Key, Slices], list[float]]:
        """Hand over all slices of each changed Service, and when the changes were triggered."""
        changes, self._current = self._current, {}
        times, self._trigger_times = self._trigger_times, {}
        for service, slices in changes.items():
            if slices:
                self._previous[service] = slices
            else:
                del self._previous[service]
        return changes, [time for service in changes for time in times.get(service, ())]

    def _record(self, service: Key, name: str, info: SliceInfo | None) -> bool:
        previous = self._previous.get(service, ())
        before = self._current.get(service, previous)
        start = bisect_left(before, name, key=_NAME)
        end = start + (start < len(before) and before[start].name == name)
        after = before[:start] + ((info,) if info else ()) + before[end:]
        if after == previous:
            self._current.pop(service, None)
        else:
            self._current[service] = after
        return after != before
