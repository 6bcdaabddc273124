"""Kubernetes objects as dictionaries, for an API server or a manifest file."""

from collections.abc import Iterable, Sequence
from typing import Any

from hack.testbed.api import Object
from hack.testbed.network import Family, Node

ZONE_LABEL = "topology.kubernetes.io/zone"


def node(host: Node) -> Object:
    addresses = [{"type": "InternalIP", "address": a} for a in host.addresses.values()]
    return {
        "apiVersion": "v1",
        "kind": "Node",
        "metadata": {"name": host.name, "labels": {ZONE_LABEL: host.zone}},
        "spec": {"podCIDRs": list(host.pod_cidrs.values())},
        "status": {"addresses": addresses},
    }


def port(number: int, protocol: str = "TCP", name: str = "", **fields: Any) -> Object:
    """A port of a Service or of a slice; the two are joined by name and protocol."""
    return {"name": name, "protocol": protocol, "port": number, **fields}


def service(name: str, families: Sequence[Family], ports: Sequence[Object], **spec: Any) -> Object:
    return {
        "apiVersion": "v1",
        "kind": "Service",
        "metadata": {"name": name, "namespace": "default"},
        "spec": {
            "ipFamilies": [family.value for family in families],
            "ipFamilyPolicy": "RequireDualStack" if len(families) > 1 else "SingleStack",
            "ports": list(ports),
            **spec,
        },
    }


def endpoint(
    address: str,
    node: str | None = None,
    *,
    zone: str | None = None,
    pod: str = "",
    ready: bool | None = True,
    serving: bool | None = None,
    terminating: bool | None = None,
    for_zones: Sequence[str] = (),
    for_nodes: Sequence[str] = (),
) -> Object:
    """None leaves a condition out. Left out, `serving` counts as true, whatever `ready` says."""
    conditions = {"ready": ready, "serving": serving, "terminating": terminating}
    hints = {"forZones": for_zones, "forNodes": for_nodes}
    fields = {
        "addresses": [address],
        "nodeName": node,
        "zone": zone,
        "targetRef": pod and {"kind": "Pod", "namespace": "default", "name": pod},
        "conditions": {key: value for key, value in conditions.items() if value is not None},
        "hints": {key: [{"name": n} for n in names] for key, names in hints.items() if names},
    }
    return {key: value for key, value in fields.items() if value}


def endpoint_slice(
    name: str, service: str, family: Family, ports: Sequence[Object], endpoints: Iterable[Object]
) -> Object:
    return {
        "apiVersion": "discovery.k8s.io/v1",
        "kind": "EndpointSlice",
        "metadata": {
            "name": name,
            "namespace": "default",
            "labels": {"kubernetes.io/service-name": service},
        },
        "addressType": family.value,
        "ports": list(ports),
        "endpoints": list(endpoints),
    }
