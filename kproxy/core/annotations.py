"""Parses kproxy's annotations.

An invalid entry is skipped with a warning, and the other entries still apply.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from difflib import get_close_matches
from typing import NamedTuple, TypeVar

from msgspec import Struct

from kproxy.core import limits
from kproxy.core.net import Protocol, is_port
from kproxy.core.plan import Algorithm, WarningEvent

ALGORITHM = "kproxy/algorithm"
BACKENDS = "kproxy/backends"
DRAIN = "kproxy/drain"
ENDPOINT_HEALTH = "kproxy/endpoint-health"
FAST_PATH = "kproxy/fast-path"
LOCALITY_WEIGHTS = "kproxy/locality-weights"
PORT_RANGES = "kproxy/port-ranges"
WEIGHT = "kproxy/weight"
_OF_SERVICES = ALGORITHM, BACKENDS, DRAIN, ENDPOINT_HEALTH, FAST_PATH, LOCALITY_WEIGHTS, PORT_RANGES
_BELONGS_ON = dict.fromkeys(_OF_SERVICES, "a Service") | {WEIGHT: "an EndpointSlice"}

MAX_WEIGHT = 1000
MAX_PORT_RANGES = MAX_BACKENDS = 16
_MAX_ENTRIES = 256

_MEANT_FOR_US = re.compile(r"k-?proxy[/._-]", re.IGNORECASE)
_NUMBER = re.compile(r"[+-]?([0-9]+(\.[0-9]*)?|\.[0-9]+)")
_RANGE = re.compile(r"([A-Za-z]+)\s*:\s*([0-9]{1,9})(?:\s*-\s*([0-9]{1,9}))?")
_SERVICE_NAME = re.compile(r"[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?")
_DRAINED = re.compile(r"(pod|node|zone)s?\s*/\s*(\w[\w.-]{0,252})", re.ASCII | re.IGNORECASE)

_T = TypeVar("_T")


class LocalityWeights(NamedTuple):
    """The weight of an endpoint on this node, elsewhere in its zone, and anywhere else."""

    node: int
    zone: int
    other: int


class PortRange(NamedTuple):
    """A range of ports, both ends included. A connection keeps its port at the endpoint."""

    protocol: Protocol
    first: int
    last: int

    def __str__(self) -> str:
        return f"{self.protocol}:{self.first}-{self.last}"


class Drain(NamedTuple):
    """The names of the pods, nodes and zones whose endpoints get no new connections."""

    pods: frozenset[str]
    nodes: frozenset[str]
    zones: frozenset[str]


class ServiceOptions(Struct, frozen=True, kw_only=True, gc=False):
    """What a Service's annotations ask for. `ServiceInfo` inherits these fields."""

    algorithm: Algorithm
    locality: LocalityWeights | None = None
    port_ranges: tuple[PortRange, ...] = ()
    # Whether `--endpoint-health` and `--fast-path` apply to it.
    health_checked: bool = True
    fast_path: bool = True
    # The names of the Services that share its new connections, each with its share.
    backends: tuple[tuple[str, int], ...] = ()
    drain: Drain | None = None


class Annotations:
    """Reads the annotations of a Service, or of the named slice, and adds to `warnings`."""

    def __init__(
        self, values: Mapping[str, str], warnings: list[WarningEvent], slice_name: str = ""
    ) -> None:
        self._values, self._warnings, self._slice_name = values, warnings, slice_name
        self._ours = list(filter(_MEANT_FOR_US.match, values))
        if self._ours:
            self._check_names(sorted(self._ours)[: limits.WARNINGS])

    def service_options(self, default: Algorithm) -> ServiceOptions:
        if not self._ours:
            return ServiceOptions(algorithm=default)
        return ServiceOptions(
            algorithm=self.algorithm(default),
            locality=self.locality_weights(),
            port_ranges=self.port_ranges(),
            health_checked=self.health_checked(),
            fast_path=self.fast_path(),
            backends=self.backends(),
            drain=self.drain(),
        )

    def algorithm(self, default: Algorithm) -> Algorithm:
        text = self._values.get(ALGORITHM)
        try:
            return default if text is None else Algorithm(text.strip().lower())
        except ValueError:
            message = (
                f"annotation {ALGORITHM} is {text!r:.80}; "
                f"use one of {', '.join(Algorithm)}. Using {default}"
            )
            self._warnings.append(WarningEvent("InvalidAlgorithm", message))
            return default

    def health_checked(self) -> bool:
        return not self._is_off(ENDPOINT_HEALTH)

    def fast_path(self) -> bool:
        return not self._is_off(FAST_PATH)

    def weight(self) -> int | None:
        if WEIGHT not in self._values:
            return None
        try:
            return self._weight(WEIGHT, self._values[WEIGHT])
        except ValueError as error:
            self._warn(WEIGHT, f"{error}; skipping it")
            return None

    def locality_weights(self) -> LocalityWeights | None:
        """Parse the weights. `node` defaults to `zone`, `zone` to `other`, and `other` to 1."""
        if LOCALITY_WEIGHTS not in self._values:
            return None
        given: dict[str, int] = {}
        for place, weight in self._entries(LOCALITY_WEIGHTS, self._place):
            if given.setdefault(place, weight) != weight:
                self._warn(LOCALITY_WEIGHTS, f"{place} is given twice; using {given[place]}")
        other = given.get("other", 1)
        zone = given.get("zone", other)
        return LocalityWeights(given.get("node", zone), zone, other)

    def port_ranges(self) -> tuple[PortRange, ...]:
        """Parse and sort the ranges. Overlaps are joined, and any past the limit are dropped."""
        if PORT_RANGES not in self._values:
            return ()
        ranges: tuple[PortRange, ...] = ()
        for each in self._entries(PORT_RANGES, _port_range):
            if len(joined := _joined((*ranges, each))) <= MAX_PORT_RANGES:
                ranges = joined
            else:
                message = f"{each} is not served: a Service may have {MAX_PORT_RANGES} port ranges"
                self._warnings.append(limits.exceeded(message))
        return ranges

    def backends(self) -> tuple[tuple[str, int], ...]:
        if BACKENDS not in self._values:
            return ()
        given: dict[str, int] = {}
        for name, share in self._entries(BACKENDS, self._backend):
            if name not in given and len(given) == MAX_BACKENDS:
                message = f"{name} gets no share: a Service may have {MAX_BACKENDS} backends"
                self._warnings.append(limits.exceeded(message))
            elif given.setdefault(name, share) != share:
                self._warn(BACKENDS, f"{name} is given twice; using {given[name]}")
        return tuple(sorted(given.items()))

    def drain(self) -> Drain | None:
        entries = list(self._entries(DRAIN, _drained)) if DRAIN in self._values else []
        if not entries:
            return None
        kinds = ("pod", "node", "zone")
        return Drain(*(frozenset(name for k, name in entries if k == kind) for kind in kinds))

    def _is_off(self, name: str) -> bool:
        text = self._values.get(name)
        if text is not None and text.strip().lower() != "off":
            self._warn(name, f'{text!r:.80} is not "off"; skipping it')
            return False
        return text is not None

    def _check_names(self, names: Iterable[str]) -> None:
        kind = "an EndpointSlice" if self._slice_name else "a Service"
        for name in names:
            if name not in _BELONGS_ON:
                [nearest] = get_close_matches(name.lower()[:80], _BELONGS_ON, n=1, cutoff=0)
                self._warn(f"{name!r:.80}", f"it is unknown; the nearest is {nearest}")
            elif _BELONGS_ON[name] != kind:
                self._warn(name, f"it has an effect only on {_BELONGS_ON[name]}")

    def _entries(self, name: str, parse: Callable[[str], _T]) -> Iterator[_T]:
        entries = [entry for entry in map(str.strip, self._values[name].split(",")) if entry]
        if len(entries) > _MAX_ENTRIES:
            self._warn(name, f"it has over {_MAX_ENTRIES} entries; skipping the rest")
        for entry in entries[:_MAX_ENTRIES]:
            try:
                yield parse(entry)
            except ValueError as error:
                self._warn(name, f"{error}; skipping that entry")

    def _place(self, entry: str) -> tuple[str, int]:
        place, equals, weight = (part.strip() for part in entry.lower().partition("="))
        if not equals or place not in LocalityWeights._fields:
            raise ValueError(f"{entry!r:.40} is not node=N, zone=N or other=N")
        return place, self._weight(LOCALITY_WEIGHTS, weight)

    def _backend(self, entry: str) -> tuple[str, int]:
        name, equals, share = (part.strip() for part in entry.lower().partition("="))
        if not (equals and _SERVICE_NAME.fullmatch(name)):
            raise ValueError(f"{entry!r:.40} is not a Service's name and a share, such as web=95")
        return name, self._weight(BACKENDS, share.removesuffix("%"))

    def _weight(self, name: str, text: str) -> int:
        """Round a number to a valid weight. A positive one never becomes 0, which would drain."""
        problem = f"{text!r:.40} is not a whole number from 0 to {MAX_WEIGHT}"
        if not _NUMBER.fullmatch(text.strip()):
            raise ValueError(problem)
        number = float(text.strip())
        weight = round(min(max(number, 1), MAX_WEIGHT)) if number > 0 else 0
        if weight != number:
            self._warn(name, f"{problem}; using {weight}")
        return weight

    def _warn(self, name: str, problem: str) -> None:
        owner = f" of {self._slice_name}" if self._slice_name else ""
        self._warnings.append(WarningEvent("InvalidValue", f"annotation {name}{owner}: {problem}"))


def _drained(entry: str) -> tuple[str, str]:
    if not (match := _DRAINED.fullmatch(entry)):
        raise ValueError(f"{entry!r:.40} is not pod/NAME, node/NAME or zone/NAME")
    return match[1].lower(), match[2]


def _port_range(entry: str) -> PortRange:
    match = _RANGE.fullmatch(entry)
    if not match:
        raise ValueError(f"{entry!r:.40} is not a range such as udp:10000-20000")
    protocol = Protocol.__members__.get(match[1].upper())
    first, last = int(match[2]), int(match[3] or match[2])
    if protocol is None:
        raise ValueError(f"the protocol of {entry!r:.40} is not tcp, udp or sctp")
    if not (is_port(first) and is_port(last)):
        raise ValueError(f"{entry!r:.40} has a port that is not from 1 to 65535")
    if last < first:
        raise ValueError(f"{entry!r:.40} ends before it starts")
    return PortRange(protocol, first, last)


def _joined(ranges: Iterable[PortRange]) -> tuple[PortRange, ...]:
    joined: list[PortRange] = []
    for each in sorted(ranges):
        if joined and joined[-1].protocol is each.protocol and each.first <= joined[-1].last:
            joined[-1] = joined[-1]._replace(last=max(joined[-1].last, each.last))
        else:
            joined.append(each)
    return tuple(joined)
