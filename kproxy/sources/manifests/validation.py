"""Refuses values that no version of the API server would store.

Values that older releases accepted, such as leading zeros or an address of the other family, pass.
"""

import re
from collections.abc import Callable, Collection, Iterable
from typing import TypeAlias

from kproxy.core.net import Cidr, Family, Protocol, is_port, parse_ip
from kproxy.core.objects import (
    ApiObject,
    EndpointPort,
    EndpointSlice,
    Node,
    Service,
    ServiceCIDR,
    ServiceSpec,
)
from kproxy.sources.manifests.mirroring import Endpoints

Field: TypeAlias = tuple[str | int, ...]

_NAMES = {
    "name": (re.compile("[a-z0-9.-]{0,253}"), "253 of a-z, 0-9, - and ."),
    "namespace": (re.compile("[a-z0-9-]{0,63}"), "63 of a-z, 0-9 and -"),
}
_SERVICE_TYPES = ("ClusterIP", "NodePort", "LoadBalancer", "ExternalName")
_POLICIES = ("Cluster", "Local")


class FieldError(Exception):
    """A wrong field, and the path to it."""

    def __init__(self, field: Field, cause: str) -> None:
        super().__init__(cause)
        self.field = field

    def within(self, *parents: str | int) -> "FieldError":
        return FieldError((*parents, *self.field), str(self))


def validate(obj: ApiObject | Endpoints) -> None:
    """Raise `FieldError` for the first wrong value."""
    if not obj.metadata.name:
        raise FieldError(("metadata", "name"), "is required")
    for field, (pattern, allowed) in _NAMES.items():
        if not pattern.fullmatch(text := getattr(obj.metadata, field)):
            cause = f"{text!r:.80} is not a valid name; use up to {allowed}"
            raise FieldError(("metadata", field), cause)
    match obj:
        case Service():
            _service(obj)
        case EndpointSlice():
            _slice(obj)
        case Endpoints():
            _endpoints(obj)
        case Node():
            _node(obj)
        case ServiceCIDR():
            _each(("spec", "cidrs"), obj.spec.cidrs, Cidr.parse)


def _service(service: Service) -> None:
    spec = service.spec
    _one_of(("spec", "type"), spec.type, _SERVICE_TYPES)
    _one_of(("spec", "internalTrafficPolicy"), spec.internal_traffic_policy, _POLICIES)
    _one_of(("spec", "externalTrafficPolicy"), spec.external_traffic_policy, _POLICIES)
    _one_of(("spec", "sessionAffinity"), spec.session_affinity, ("None", "ClientIP"))
    if spec.cluster_ip not in ("", "None"):
        _parses(("spec", "clusterIP"), spec.cluster_ip, parse_ip)
    if spec.cluster_ips != ("None",):
        _each(("spec", "clusterIPs"), spec.cluster_ips, parse_ip)
    if spec.cluster_ip and spec.cluster_ips and spec.cluster_ip != spec.cluster_ips[0]:
        raise FieldError(("spec", "clusterIP"), "differs from the first of clusterIPs")
    _each(("spec", "externalIPs"), spec.external_ips, parse_ip)
    _each(("spec", "loadBalancerSourceRanges"), spec.load_balancer_source_ranges, Cidr.parse)
    if spec.health_check_node_port:
        _port(("spec", "healthCheckNodePort"), spec.health_check_node_port)
    for index, ingress in enumerate(service.status.load_balancer.ingress):
        field = ("status", "loadBalancer", "ingress", index)
        _one_of((*field, "ipMode"), ingress.ip_mode, ("VIP", "Proxy"))
        if ingress.ip:
            _parses((*field, "ip"), ingress.ip, parse_ip)
    _service_ports(spec)


def _service_ports(spec: ServiceSpec) -> None:
    headless = "None" in (spec.cluster_ip, *spec.cluster_ips)
    if not spec.ports and not headless and spec.type != "ExternalName":
        raise FieldError(("spec", "ports"), "is required")
    names: set[str] = set()
    for index, port in enumerate(spec.ports):
        field = ("spec", "ports", index)
        _port((*field, "port"), port.port)
        _one_of((*field, "protocol"), port.protocol, Protocol.__members__)
        if port.node_port:
            _port((*field, "nodePort"), port.node_port)
        if port.target_port and isinstance(port.target_port, int):
            _port((*field, "targetPort"), port.target_port)
        if port.name in names:
            raise FieldError((*field, "name"), "each port needs a name of its own")
        names.add(port.name)


def _slice(endpoint_slice: EndpointSlice) -> None:
    address_type = endpoint_slice.address_type
    _one_of(("addressType",), address_type, (*Family, "FQDN"))
    _endpoint_ports(("ports",), endpoint_slice.ports or ())
    if address_type == "FQDN":
        return
    for index, endpoint in enumerate(endpoint_slice.endpoints or ()):
        if not endpoint.addresses:
            raise FieldError(("endpoints", index, "addresses"), "is required")
        field, address = ("endpoints", index, "addresses", 0), endpoint.addresses[0]
        _parses(field, address, parse_ip)
        if (":" in address) != (address_type == "IPv6") and "." not in address.partition(":")[2]:
            raise FieldError(field, f"{address!r} is not an {address_type} address")


def _endpoints(endpoints: Endpoints) -> None:
    for number, subset in enumerate(endpoints.subsets):
        _endpoint_ports(("subsets", number, "ports"), subset.ports)
        lists = {"addresses": subset.addresses, "notReadyAddresses": subset.not_ready_addresses}
        for name, addresses in lists.items():
            for index, address in enumerate(addresses):
                _parses(("subsets", number, name, index, "ip"), address.ip, parse_ip)


def _endpoint_ports(field: Field, ports: Iterable[EndpointPort]) -> None:
    for index, port in enumerate(ports):
        _one_of((*field, index, "protocol"), port.protocol, Protocol.__members__)
        if port.port:
            _port((*field, index, "port"), port.port)


def _node(node: Node) -> None:
    if node.spec.pod_cidr:
        _parses(("spec", "podCIDR"), node.spec.pod_cidr, Cidr.parse)
    _each(("spec", "podCIDRs"), node.spec.pod_cidrs, Cidr.parse)


def _one_of(field: Field, value: str, allowed: Collection[str]) -> None:
    if value not in allowed:
        raise FieldError(field, f"{value!r:.80} is not one of {', '.join(allowed)}")


def _port(field: Field, number: int) -> None:
    if not is_port(number):
        raise FieldError(field, f"{number} is not a port from 1 to 65535")


def _each(field: Field, texts: Iterable[str], parse: Callable[[str], object]) -> None:
    for index, text in enumerate(texts):
        _parses((*field, index), text, parse)


def _parses(field: Field, text: str, parse: Callable[[str], object]) -> None:
    try:
        parse(text[:100])
    except ValueError as error:
        raise FieldError(field, str(error)) from None
