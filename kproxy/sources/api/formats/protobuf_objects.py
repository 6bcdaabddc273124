"""Converts protobuf messages to the same objects that decoding their JSON gives.

Go writes an empty string or a zero where its JSON leaves the field out, so those stand for the
default. Only a field that is a pointer in Go can be absent.

A repeated field is read as `field[:]`, which is faster than iterating over it.
"""

import time
from collections.abc import Callable
from functools import lru_cache
from sys import intern
from typing import Any

from google.protobuf.message import DecodeError

from kproxy.core import objects
from kproxy.core.objects import ApiObject, Kind
from kproxy.sources.api.formats.base import Metadata, Undecodable
from kproxy.sources.api.formats.protobuf_schema import parse

# This caches the decoding of parts that are small, immutable and the same in many objects.
_shared = lru_cache(maxsize=256)


def decode(kind: Kind, data: bytes) -> ApiObject | Undecodable:
    try:
        return _DECODERS[kind](parse(kind.kind, data))
    except (DecodeError, ValueError, OverflowError, OSError) as error:
        # All but the first of these errors come from a timestamp that is out of range.
        return Undecodable(_name(data), str(error))


def _name(data: bytes) -> Metadata:
    try:
        meta = parse("PartialObjectMetadata", data).metadata
    except DecodeError:
        return Metadata()
    return Metadata(meta.name, meta.namespace, meta.resource_version)


def _metadata(meta: Any) -> objects.ObjectMeta:
    return objects.ObjectMeta(
        name=meta.name,
        namespace=intern(meta.namespace),
        uid=meta.uid,
        resource_version=meta.resource_version,
        creation_timestamp=_time(meta.creation_timestamp),
        deletion_timestamp=_time(meta.deletion_timestamp),
        labels=_map(meta.labels),
        annotations=_map(meta.annotations),
    )


def _map(entries: Any) -> dict[str, str]:
    return {entry.key: entry.value for entry in entries[:]}


def _optional(message: Any, name: str, default: Any = None) -> Any:
    return getattr(message, name) if message.HasField(name) else default


@_shared
def _time(data: bytes) -> str | None:
    if not data:
        return None
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(parse("Time", data).seconds))


def _service(service: Any) -> objects.Service:
    return objects.Service(
        _metadata(service.metadata), _service_spec(service.spec), _service_status(service.status)
    )


def _service_spec(spec: Any) -> objects.ServiceSpec:
    return objects.ServiceSpec(
        type=spec.type or "ClusterIP",
        ports=tuple(map(_service_port, spec.ports[:])),
        selector=_map(spec.selector),
        cluster_ip=spec.cluster_ip,
        cluster_ips=tuple(spec.cluster_ips[:]),
        external_ips=tuple(spec.external_ips[:]),
        external_name=spec.external_name,
        ip_families=tuple(spec.ip_families[:]),
        load_balancer_ip=spec.load_balancer_ip,
        allocate_load_balancer_node_ports=_optional(
            spec, "allocate_load_balancer_node_ports", default=True
        ),
        internal_traffic_policy=spec.internal_traffic_policy or "Cluster",
        external_traffic_policy=spec.external_traffic_policy or "Cluster",
        health_check_node_port=spec.health_check_node_port,
        load_balancer_source_ranges=tuple(spec.load_balancer_source_ranges[:]),
        session_affinity=spec.session_affinity or "None",
        session_affinity_config=_affinity(spec.session_affinity_config),
    )


@_shared
def _service_port(data: bytes) -> objects.ServicePort:
    port = parse("ServicePort", data)
    target = port.target_port
    return objects.ServicePort(
        port=port.port,
        name=port.name,
        protocol=port.protocol or "TCP",
        target_port=target.text if target.is_string else target.number,
        node_port=port.node_port,
    )


@_shared
def _affinity(data: bytes) -> objects.SessionAffinityConfig:
    client_ip = parse("SessionAffinityConfig", data).client_ip
    if not client_ip.HasField("timeout_seconds"):
        return objects.SessionAffinityConfig()
    return objects.SessionAffinityConfig(objects.ClientIPConfig(client_ip.timeout_seconds))


@_shared
def _service_status(data: bytes) -> objects.ServiceStatus:
    ingress = tuple(
        objects.LoadBalancerIngress(each.ip, each.hostname, each.ip_mode or "VIP")
        for each in parse("ServiceStatus", data).load_balancer.ingress[:]
    )
    return objects.ServiceStatus(objects.LoadBalancerStatus(ingress))


def _endpoint_slice(message: Any) -> objects.EndpointSlice:
    return objects.EndpointSlice(
        metadata=_metadata(message.metadata),
        address_type=message.address_type,
        endpoints=tuple(map(_endpoint, message.endpoints[:])) or None,
        ports=tuple(map(_endpoint_port, message.ports[:])) or None,
    )


def _endpoint(endpoint: Any) -> objects.SliceEndpoint:
    return objects.SliceEndpoint(
        tuple(endpoint.addresses[:]) or None,
        _conditions(endpoint.conditions),
        endpoint.node_name,
        endpoint.zone,
        _hints(endpoint.hints) if endpoint.HasField("hints") else None,
        objects.TargetRef(endpoint.target_ref.name),
    )


@_shared
def _conditions(data: bytes) -> objects.EndpointConditions:
    conditions = parse("EndpointConditions", data)
    return objects.EndpointConditions(
        ready=_optional(conditions, "ready"),
        serving=_optional(conditions, "serving"),
        terminating=_optional(conditions, "terminating"),
    )


@_shared
def _hints(data: bytes) -> objects.EndpointHints:
    hints = parse("EndpointHints", data)
    return objects.EndpointHints(
        for_zones=tuple(objects.Hint(zone.name) for zone in hints.for_zones[:]),
        for_nodes=tuple(objects.Hint(node.name) for node in hints.for_nodes[:]),
    )


@_shared
def _endpoint_port(data: bytes) -> objects.EndpointPort:
    port = parse("EndpointPort", data)
    return objects.EndpointPort(
        name=_optional(port, "name"), protocol=port.protocol or "TCP", port=_optional(port, "port")
    )


def _node(node: Any) -> objects.Node:
    taints = tuple(objects.Taint(taint.key) for taint in node.spec.taints[:])
    addresses = tuple(objects.NodeAddress(a.type, a.address) for a in node.status.addresses[:])
    spec = objects.NodeSpec(node.spec.pod_cidr, tuple(node.spec.pod_cidrs[:]), taints)
    return objects.Node(_metadata(node.metadata), spec, objects.NodeStatus(addresses))


def _service_cidr(message: Any) -> objects.ServiceCIDR:
    spec = objects.ServiceCIDRSpec(tuple(message.spec.cidrs[:]))
    return objects.ServiceCIDR(_metadata(message.metadata), spec)


_DECODERS: dict[Kind, Callable[[Any], ApiObject]] = {
    objects.Service: _service,
    objects.EndpointSlice: _endpoint_slice,
    objects.Node: _node,
    objects.ServiceCIDR: _service_cidr,
}
