"""The API server's defaults, where they are not those of the structs in `core.objects`."""

from typing import TypeVar

from msgspec.structs import replace

from kproxy.core.objects import (
    EndpointPort,
    EndpointSlice,
    NamedObject,
    Node,
    Service,
    ServiceCIDR,
    ServiceSpec,
)
from kproxy.sources.manifests.mirroring import Endpoints

_Object = TypeVar("_Object", bound=NamedObject)


def with_defaults(obj: _Object, namespace: str) -> _Object:
    """Apply the API server's defaults. As in Go, empty text counts as an absent field."""
    cluster_wide = isinstance(obj, Node | ServiceCIDR)
    namespace = "" if cluster_wide else obj.metadata.namespace or namespace
    changes: dict[str, object] = {"metadata": replace(obj.metadata, namespace=namespace)}
    match obj:
        case Service():
            changes["spec"] = _service_spec(obj.spec)
        case EndpointSlice():
            changes["ports"] = _ports(obj.ports or ())
        case Endpoints():
            changes["subsets"] = tuple(replace(s, ports=_ports(s.ports)) for s in obj.subsets)
    return replace(obj, **changes)


def _service_spec(spec: ServiceSpec) -> ServiceSpec:
    return replace(
        spec,
        type=spec.type or "ClusterIP",
        internal_traffic_policy=spec.internal_traffic_policy or "Cluster",
        external_traffic_policy=spec.external_traffic_policy or "Cluster",
        session_affinity=spec.session_affinity or "None",
        ports=tuple(
            replace(
                port, protocol=port.protocol or "TCP", target_port=port.target_port or port.port
            )
            for port in spec.ports
        ),
    )


def _ports(ports: tuple[EndpointPort, ...]) -> tuple[EndpointPort, ...]:
    return tuple(replace(p, name=p.name or "", protocol=p.protocol or "TCP") for p in ports)
