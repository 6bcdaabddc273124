"""What a cluster would hold after `kubectl apply`."""

from collections.abc import Sequence

from msgspec.structs import replace

from kproxy.core.objects import ApiObject, Node, Service, ServiceSpec, ServiceStatus
from kproxy.sources.manifests import mirroring


def overlay(cluster: Sequence[ApiObject], applied: Sequence[ApiObject]) -> list[ApiObject]:
    """Replace cluster objects with applied ones of the same name, keeping assigned values."""
    # An Endpoints object lists all of a Service's endpoints, so it replaces all its slices.
    relisted = {mirroring.owner(obj) for obj in applied if mirroring.is_mirrored(obj)}
    objects = {(type(obj), obj.key): obj for obj in cluster if mirroring.owner(obj) not in relisted}
    for obj in applied:
        name = type(obj), obj.key
        match obj, objects.get(name):
            case Service() as new, Service() as old:
                objects[name] = _service(new, old)
            case Node() as new_node, Node() as old_node:
                objects[name] = _node(new_node, old_node)
            case _:
                objects[name] = obj
    return list(objects.values())


def _service(new: Service, old: Service) -> Service:
    # The creation time is kept, because the older of two Services wins a frontend that both claim.
    metadata = replace(
        new.metadata, uid=old.metadata.uid, creation_timestamp=old.metadata.creation_timestamp
    )
    status = ServiceStatus()
    if new.spec.type == "LoadBalancer":
        status = old.status if old.status.load_balancer.ingress else new.status
    return Service(metadata, keep_allocations(new.spec, old.spec), status)


def keep_allocations(new: ServiceSpec, old: ServiceSpec) -> ServiceSpec:
    """As the API server does, keep the addresses and ports that `new` leaves open."""
    if not new.cluster_ips and new.cluster_ip in ("", old.cluster_ip):
        new = replace(new, cluster_ip=old.cluster_ip, cluster_ips=old.cluster_ips)
    if new.type in ("NodePort", "LoadBalancer"):
        taken = {port.node_port for port in new.ports}
        kept = {port.name: port.node_port for port in old.ports if port.node_port not in taken}
        ports = (replace(p, node_port=p.node_port or kept.get(p.name, 0)) for p in new.ports)
        new = replace(new, ports=tuple(ports))
    if new.type == "LoadBalancer" and not new.health_check_node_port:
        new = replace(new, health_check_node_port=old.health_check_node_port)
    return new


def _node(new: Node, old: Node) -> Node:
    spec = new.spec
    if not (spec.pod_cidr or spec.pod_cidrs):
        spec = replace(spec, pod_cidr=old.spec.pod_cidr, pod_cidrs=old.spec.pod_cidrs)
    return Node(new.metadata, spec, old.status)


def reselected(cluster: Sequence[ApiObject], applied: Sequence[ApiObject]) -> list[Service]:
    """The Services whose selector or ports change. Their new slices cannot be predicted."""
    before = {obj.key: selection(obj) for obj in cluster if isinstance(obj, Service)}
    return [
        obj
        for obj in applied
        if isinstance(obj, Service) and obj.spec.selector and obj.key in before
        if before[obj.key] != selection(obj)
    ]


def selection(service: Service) -> object:
    """The fields of a Service that determine its EndpointSlices."""
    return service.spec.selector, {(p.name, p.protocol, p.target_port) for p in service.spec.ports}
