"""Services, reduced to what one IP family needs, and the changes to them."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from msgspec import Struct
from msgspec.structs import asdict, replace

from kproxy.core import limits, objects
from kproxy.core.annotations import Annotations, PortRange, ServiceOptions
from kproxy.core.net import PROTOCOLS, Cidr, Family, Protocol, is_port, parse_ip, ranges_of
from kproxy.core.objects import Key, Service
from kproxy.core.plan import Algorithm, TrafficPolicy, WarningEvent

DEFAULT_AFFINITY_SECONDS = 10800
_MAX_AFFINITY_SECONDS = 86400

_T = TypeVar("_T")


class PortInfo(Struct, frozen=True, order=True, gc=False):
    """One valid port of a Service."""

    name: str
    protocol: Protocol
    port: int
    node_port: int


class ServiceInfo(ServiceOptions, frozen=True, kw_only=True, gc=False):
    """What one family's plan needs of a Service."""

    uid: str
    # The creation time. It is RFC 3339 in UTC, so it sorts correctly as text.
    created: str
    cluster_ip: bytes
    ports: tuple[PortInfo, ...]
    external_ips: tuple[bytes, ...]
    load_balancer_ips: tuple[bytes, ...]
    source_ranges: tuple[Cidr, ...]
    internal_policy: TrafficPolicy
    external_policy: TrafficPolicy
    health_check_node_port: int
    affinity_seconds: int
    warnings: tuple[WarningEvent, ...]

    def count_frontends(self) -> int:
        addresses = 1 + len(self.external_ips) + len(self.load_balancer_ips)
        node_ports = len([port for port in self.ports if port.node_port])
        return addresses * (len(self.ports) + len(self.port_ranges)) + node_ports

    def frontends_per_port(self) -> int:
        """How many frontends a port has, on average and rounded up."""
        return math.ceil(self.count_frontends() / (len(self.ports) + len(self.port_ranges) or 1))


def why_unproxied(service: Service) -> str | None:
    """Why a Service gets no rules in any family, or None if it does get them."""
    labels, spec = service.metadata.labels, service.spec
    if objects.PROXY_NAME_LABEL in labels:
        return f"its label {objects.PROXY_NAME_LABEL} hands it to another proxy"
    if spec.type == "ExternalName":
        return "it is an ExternalName Service, which only DNS serves"
    if "None" in (spec.cluster_ip, *spec.cluster_ips):
        return "it is headless: DNS gives clients its pods' own addresses"
    if not (spec.cluster_ip or spec.cluster_ips):
        return "it has no ClusterIP yet"
    return None


def service_info(service: Service, family: Family, default: Algorithm) -> ServiceInfo | None:
    """What the family's rules need of a Service, or None if it gets none."""
    spec = service.spec
    texts = spec.cluster_ips or (spec.cluster_ip,)
    # Most Services have no IPv6 address, and a start should not parse them all to find that out.
    if (":" not in "".join(texts) and family is Family.IPV6) or why_unproxied(service):
        return None
    read = _Reader(family)
    cluster_ips = read.ips("clusterIP", texts, len(texts))
    if not cluster_ips:
        return None
    options = Annotations(service.metadata.annotations, read.warnings).service_options(default)
    ports = read.ports(spec.ports)
    room = _room_for_addresses(ports, options.port_ranges)
    ingress = [i.ip for i in service.status.load_balancer.ingress if i.ip and i.ip_mode == "VIP"]
    load_balancer_ips = read.ips("load balancer ingress", ingress, room)
    external_policy = _policy(spec.external_traffic_policy)
    checks_health = external_policy is TrafficPolicy.LOCAL and is_port(spec.health_check_node_port)
    info = ServiceInfo(
        uid=service.metadata.uid,
        created=service.metadata.creation_timestamp or "",
        cluster_ip=cluster_ips[0],
        ports=ports,
        external_ips=read.ips("externalIPs", spec.external_ips, room - len(load_balancer_ips)),
        load_balancer_ips=load_balancer_ips,
        source_ranges=read.source_ranges(spec.load_balancer_source_ranges),
        internal_policy=_policy(spec.internal_traffic_policy),
        external_policy=external_policy,
        health_check_node_port=spec.health_check_node_port if checks_health else 0,
        affinity_seconds=_affinity_seconds(spec),
        warnings=tuple(read.warnings),
        **asdict(options),
    )
    return _within_affinity_limit(info) if info.affinity_seconds else info


def _room_for_addresses(ports: Sequence[PortInfo], port_ranges: Sequence[PortRange]) -> int:
    """How many load balancer and external IPs fit beside the ClusterIP and the node ports."""
    node_ports = len([port for port in ports if port.node_port])
    fitting = (limits.FRONTENDS - node_ports) // (len(ports) + len(port_ranges) or 1) - 1
    return min(fitting, limits.ADDRESSES)


def _within_affinity_limit(info: ServiceInfo) -> ServiceInfo:
    """Limit the chains of affinity: one for each port or, with a rotation, for each frontend."""
    most = limits.PORTS_WITH_AFFINITY
    if len(info.ports) > most:
        info = replace(info, affinity_seconds=0)
        message = f"served without ClientIP affinity, which is for at most {most:,} ports"
    elif info.algorithm.rotates and info.count_frontends() > most:
        info = replace(info, algorithm=Algorithm.RANDOM)
        message = f"new clients are placed at random: affinity rotates at most {most:,} frontends"
    else:
        return info
    return replace(info, warnings=(*info.warnings, limits.exceeded(message)))


def _policy(text: str) -> TrafficPolicy:
    return TrafficPolicy.LOCAL if text == "Local" else TrafficPolicy.CLUSTER


def _affinity_seconds(spec: objects.ServiceSpec) -> int:
    if spec.session_affinity != "ClientIP":
        return 0
    seconds = spec.session_affinity_config.client_ip.timeout_seconds
    return min(seconds, _MAX_AFFINITY_SECONDS) if seconds > 0 else DEFAULT_AFFINITY_SECONDS


class _Reader:
    """Parses a Service's values, turning each unusable one into a warning."""

    def __init__(self, family: Family) -> None:
        self._family, self._size = family, family.size
        self.warnings: list[WarningEvent] = []

    def _each(self, field: str, texts: Iterable[str], parse: Callable[[str], _T]) -> list[_T]:
        values = []
        for text in texts:
            try:
                values.append(parse(text))
            except ValueError as error:
                self._skip(f"{field}: {error}")
        return values

    def ips(self, field: str, texts: Sequence[str], most: int) -> tuple[bytes, ...]:
        if not texts:
            return ()
        ips = {ip: None for ip in self._each(field, texts, parse_ip) if len(ip) == self._size}
        return tuple(sorted(self._first(most, list(ips), f"addresses of {field}")))

    def source_ranges(self, texts: tuple[str, ...]) -> tuple[Cidr, ...]:
        if not texts:
            return ()
        # If every range is invalid, an empty list would admit everyone. So use a range that no
        # client is in.
        nobody = Cidr.host(bytes(self._size))
        ranges = self._each("loadBalancerSourceRanges", texts, Cidr.parse) or [nobody]
        if len(ranges_of(self._family, ranges)) > limits.SOURCE_RANGES:
            ranges = [cidr for cidr in ranges if cidr.family is self._family]
            ranges = self._first(limits.SOURCE_RANGES, ranges, "source ranges")
        # A /0 contains every other range and admits everyone, so it gives an empty list.
        return tuple(cidr for cidr in ranges_of(self._family, ranges) if cidr.length)

    def ports(self, ports: Iterable[objects.ServicePort]) -> tuple[PortInfo, ...]:
        usable = []
        for port in ports:
            protocol = PROTOCOLS.get(port.protocol)
            if protocol and is_port(port.port) and is_port(port.node_port or 1):
                usable.append(PortInfo(port.name, protocol, port.port, port.node_port))
            else:
                self._skip(f"port {port.port}: not a TCP, UDP or SCTP port from 1 to 65535")
        return tuple(sorted(self._first(limits.PORTS, usable, "ports")))

    def _first(self, most: int, values: list[_T], what: str) -> list[_T]:
        """The first `most` values in the Service's own order, so that appending evicts none."""
        if len(values) > most:
            message = f"only the first {most:,} of its {len(values):,} {what} are served"
            self.warnings.append(limits.exceeded(message))
        return values[:most]

    def _skip(self, what: str) -> None:
        self.warnings.append(WarningEvent("InvalidValue", f"skipping {what}"))


class ServiceChangeTracker:
    """Collects Service events between syncs.

    Only the difference between the last drain and now is kept, so label edits, A to B to A, and
    create then delete all vanish.
    """

    def __init__(self, family: Family, default_algorithm: Algorithm = Algorithm.RANDOM) -> None:
        self._family, self._algorithm = family, default_algorithm
        self._previous: dict[Key, ServiceInfo] = {}
        self._current: dict[Key, ServiceInfo | None] = {}

    def __len__(self) -> int:
        """The number of Services with a change pending."""
        return len(self._current)

    def update(self, service: Service) -> bool:
        """Record an added or modified Service; return whether any change is pending."""
        return self._record(service.key, service_info(service, self._family, self._algorithm))

    def delete(self, key: Key) -> bool:
        return self._record(key, None)

    def drain(self) -> dict[Key, ServiceInfo | None]:
        """Hand over the changed Services; None stands for one that is gone."""
        changes, self._current = self._current, {}
        for key, info in changes.items():
            if info is None:
                del self._previous[key]
            else:
                self._previous[key] = info
        return changes

    def _record(self, key: Key, info: ServiceInfo | None) -> bool:
        if info == self._previous.get(key):
            self._current.pop(key, None)
        else:
            self._current[key] = info
        return bool(self._current)
