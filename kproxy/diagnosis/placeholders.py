"""Placeholders for the addresses and ports that a cluster would assign.

They let manifests from git be planned. Each is a valid value that no real object uses, and is the
same on both sides of a diff. `Placeholders.mark` replaces it with a name such as `<cluster IP>`.
"""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress

from msgspec.structs import replace

from kproxy.core import objects
from kproxy.core.net import Family, format_ip, parse_ip
from kproxy.core.objects import ApiObject, EndpointSlice, Key, Service, ServicePort
from kproxy.core.services import why_unproxied
from kproxy.diagnosis import gaps, overlay
from kproxy.diagnosis.comparison import Difference
from kproxy.sources.manifests import mirroring
from kproxy.sources.manifests.source import Manifests
from kproxy.sources.manifests.workloads import Workloads

# Placeholder IPs come from 0.0.0.0/8 and the discard prefix 100::/64, which no cluster assigns.
_FIRST_IP = {Family.IPV4: parse_ip("0.1.0.0"), Family.IPV6: parse_ip("100::1:0")}
_IP = re.compile(r"(?<![\d.])0(?:\.\d+){3}|\[(100::[0-9a-f:]+)\]")
_PORT = re.compile(r"(?:(?<=[*>]:)|(?<=port from )|(?<= to ))\d+(?![\d.:])")
_SHARES = re.compile(r" then has \d")


class _Side:
    """The objects on one side of a diff."""

    def __init__(self, own: Manifests, other: Manifests) -> None:
        self.services = {obj.key: obj for obj in own.objects if isinstance(obj, Service)}
        self.rest = [obj for obj in own.objects if not isinstance(obj, Service)]
        # A dump of a cluster's Services has no workloads, so it borrows those of the other side.
        self.workloads = own.workloads or other.workloads
        self.slices: dict[Key | None, list[ApiObject]] = {}
        for obj in self.rest:
            self.slices.setdefault(mirroring.owner(obj), []).append(obj)


class Placeholders:
    """Fills in both sides of a diff. `before` and `after` are their objects with placeholders."""

    def __init__(self, before: Manifests, after: Manifests, node_name: str) -> None:
        self._node_name = node_name
        self._values: dict[object, str] = {}
        self._names: dict[str, str] = {}
        # The Services that have any placeholder, and those whose endpoints are placeholders.
        self._services: set[str] = set()
        self._without_endpoints: set[str] = set()
        old, new = _Side(before, after), _Side(after, before)
        taken = {number for side in (old, new) for number in _port_numbers(side)}
        self._free_ports = (port for port in range(65535, 0, -1) if port not in taken)
        self.before = list(self._fill(old, new, is_later=False))
        self.after = list(self._fill(new, old, is_later=True))

    def mark(self, differences: Sequence[Difference]) -> list[Difference]:
        """Name the placeholders, and leave out the rules and shares that depend on their values."""
        if not any(each.service in self._services for each in differences):
            return list(differences)
        return [self._marked(each) for each in differences if each.service]

    def name_in(self, text: str) -> str:
        text = _IP.sub(lambda ip: self._names.get(ip[1] or ip[0], ip[0]), text)
        return _PORT.sub(lambda port: self._names.get(port[0], port[0]), text)

    def _marked(self, difference: Difference) -> Difference:
        if difference.service not in self._services:
            return difference
        uncounted = difference.service in self._without_endpoints
        summary = (line for line in difference.summary if not (uncounted and _SHARES.search(line)))
        return replace(
            difference,
            summary=list(map(self.name_in, summary)),
            losses=list(map(self.name_in, difference.losses)),
            removed=[],
            added=[],
        )

    def _fill(self, side: _Side, other: _Side, *, is_later: bool) -> Iterator[ApiObject]:
        yield from side.rest
        for key, written in sorted(side.services.items()):
            # A Service's twin is the Service of the same name on the other side.
            service, twin = written, other.services.get(key)
            from_git = _awaits_cluster_ip(written) or bool(twin and _awaits_cluster_ip(twin))
            # The later side keeps what was assigned to the earlier one, as on `kubectl apply`.
            # Either side takes what was assigned to a Service from a real cluster, which has a UID.
            if twin and not why_unproxied(twin) and (is_later or twin.metadata.uid):
                service = _inheriting(written, twin)
            if _awaits_cluster_ip(service) or not why_unproxied(service):
                service = self._assigned(service, twin, from_git=from_git)
            yield service
            if key in side.slices or why_unproxied(service):
                continue
            selector = service.spec.selector
            if twin and key in other.slices:
                if not selector:
                    continue
                if from_git and overlay.selection(twin) == overlay.selection(service):
                    yield from other.slices[key]
                    continue
            if from_git or (selector and side.workloads):
                had_pods = bool(is_later and twin and other.workloads.selected_by(twin))
                yield from self._slices(service, side.workloads, had_pods=had_pods)

    def _assigned(self, service: Service, twin: Service | None, *, from_git: bool) -> Service:
        key, spec, status = service.key, service.spec, service.status
        if _awaits_cluster_ip(service):
            families = [family for family in Family if family in spec.ip_families] or [Family.IPV4]
            ips = tuple(self._ip(key, "cluster IP", family) for family in families)
            spec = replace(spec, cluster_ips=ips)
        balanced = spec.type == "LoadBalancer"
        if spec.type == "NodePort" or (balanced and spec.allocate_load_balancer_node_ports):
            ports = (
                replace(port, node_port=port.node_port or self._port(key, "node port", port.name))
                for port in spec.ports
            )
            spec = replace(spec, ports=tuple(ports))
        # A Service that was already a LoadBalancer in the cluster gets no placeholder for these: if
        # it lacks them, they are really pending.
        was_balanced = twin and twin.spec.type == "LoadBalancer" and not from_git
        if balanced and not was_balanced and not status.load_balancer.ingress:
            ips = tuple(self._ip(key, "load balancer IP", f) for f in _families(spec))
            ingress = map(objects.LoadBalancerIngress, _requested_ip(spec) or ips)
            status = objects.ServiceStatus(objects.LoadBalancerStatus(tuple(ingress)))
        was_local = was_balanced and twin and twin.spec.external_traffic_policy == "Local"
        if balanced and spec.external_traffic_policy == "Local" and not was_local:
            port = spec.health_check_node_port or self._port(key, "node port", None)
            spec = replace(spec, health_check_node_port=port)
        return replace(service, spec=spec, status=status)

    def _slices(
        self, service: Service, workloads: Workloads, *, had_pods: bool
    ) -> Iterator[EndpointSlice]:
        """One placeholder endpoint here for each workload, or for pods not in the files."""
        key, ports = service.key, service.spec.ports
        selected = workloads.selected_by(service)
        targets = {
            f"pods of {each}": [each.target(port) for port in ports]
            for each in selected
            if not each.scaled_to_zero
        }
        if not service.spec.selector:
            targets["endpoints listed elsewhere"] = [self._target(key, port) for port in ports]
        elif not selected and not had_pods:
            targets[f"pods with {gaps.selector_of(service)}"] = [
                self._target(key, p) for p in ports
            ]
        self._without_endpoints.add(str(key))
        labels = {objects.SERVICE_NAME_LABEL: key.name}
        for name, numbers in targets.items():
            listed = tuple(
                objects.EndpointPort(port.name, port.protocol, number)
                for port, number in zip(ports, numbers, strict=True)
                if number
            )
            for family in _families(service.spec):
                metadata = objects.ObjectMeta(
                    f"{key.name} {name} {family}", key.namespace, labels=labels
                )
                address = self._ip(key, name, family)
                endpoint = objects.SliceEndpoint((address,), node_name=self._node_name)
                yield EndpointSlice(metadata, family.value, (endpoint,), listed)

    def _target(self, key: Key, port: ServicePort) -> int:
        target = port.target_port
        return target if isinstance(target, int) else self._port(key, f"port {target}", "")

    def _ip(self, key: Key, name: str, family: Family) -> str:
        if (key, name, family) not in self._values:
            number = int.from_bytes(_FIRST_IP[family]) + len(self._values)
            shown = name if family is Family.IPV4 else f"IPv6 {name}"
            self._add(key, (key, name, family), format_ip(number.to_bytes(family.size)), shown)
        return self._values[key, name, family]

    def _port(self, key: Key, name: str, service_port: str | None) -> int:
        if (key, name, service_port) not in self._values:
            self._add(key, (key, name, service_port), str(next(self._free_ports, 0)), name)
        return int(self._values[key, name, service_port])

    def _add(self, key: Key, identity: object, value: str, name: str) -> None:
        self._values[identity], self._names[value] = value, f"<{name}>"
        self._services.add(str(key))


def _awaits_cluster_ip(service: Service) -> bool:
    """Whether a cluster would assign the Service a ClusterIP, and has not yet."""
    spec = service.spec
    with_ip = replace(service, spec=replace(spec, cluster_ip="0.0.0.1"))
    return not (spec.cluster_ip or spec.cluster_ips or why_unproxied(with_ip))


def _inheriting(service: Service, twin: Service) -> Service:
    status = service.status
    if _awaits_cluster_ip(service) and service.spec.type == "LoadBalancer":
        same_request = _requested_ip(service.spec) in ((), _requested_ip(twin.spec))
        status = twin.status if same_request else status
    return replace(service, spec=overlay.keep_allocations(service.spec, twin.spec), status=status)


def _requested_ip(spec: objects.ServiceSpec) -> tuple[str, ...]:
    with suppress(ValueError):
        return (format_ip(parse_ip(spec.load_balancer_ip)),)
    return ()


def _families(spec: objects.ServiceSpec) -> list[Family]:
    return [Family.of(parse_ip(ip)) for ip in spec.cluster_ips or (spec.cluster_ip,)]


def _port_numbers(side: _Side) -> Iterator[object]:
    for service in side.services.values():
        yield service.spec.health_check_node_port
        for port in service.spec.ports:
            yield from (port.port, port.target_port, port.node_port)
            yield from (each.target(port) for each in side.workloads.selected_by(service))
