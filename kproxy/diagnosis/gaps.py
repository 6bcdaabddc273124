"""Why a Service has fewer rules or endpoints than its owner expects."""

from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

from kproxy.core.balancing import shares
from kproxy.core.net import Family
from kproxy.core.objects import Key, Service
from kproxy.core.plan import Algorithm, Refusal
from kproxy.core.services import service_info, why_unproxied
from kproxy.diagnosis import words
from kproxy.diagnosis.view import PortView, View
from kproxy.sources.manifests.workloads import Workloads


class Gap(NamedTuple):
    """Something that a Service lacks, and what to do about it."""

    cause: str
    next_step: str


def notes(view: View, key: Key) -> Iterator[str]:
    """A sentence for each thing that a Service lacks, and for how it is split between others."""
    if reason := why_no_rules(view, key):
        yield f"{key} has no rules: {reason}"
    yield from (gap.cause for gap in frontend_gaps(view, key))
    gaps = (endpoint_gap(port) for port in view.ports(key))
    yield from dict.fromkeys(gap.cause for gap in gaps if gap)
    yield from dict.fromkeys(filter(None, map(_split, view.ports(key))))


def _split(port: PortView) -> str:
    """How the port's new connections are shared between its backing Services, if it has any."""
    pool = next(iter(port.plan.pools().values()), None)
    backends = {e.ip: info.backend for info in reversed(port.slices) for e in info.endpoints}
    if not (pool and any(info.backend for info in port.slices)):
        return ""
    totals: dict[str, float] = {}
    for address, share in shares(port.plan, pool).items():
        name = backends.get(address.ip) or "its own endpoints"
        totals[name] = totals.get(name, 0) + share
    parts = (f"{words.percent(share)} to {name}" for name, share in sorted(totals.items()))
    return f"{port} sends {', '.join(parts)}"


def why_no_rules(view: View, key: Key) -> str | None:
    if view.plans(key):
        return None
    service = view.services[key]
    return why_unproxied(service) or (
        "they are not written yet"
        if _has_cluster_ip(service)
        else "its ClusterIP is not an IP address"
    )


def _has_cluster_ip(service: Service) -> bool:
    return any(service_info(service, family, Algorithm.RANDOM) for family in Family)


def frontend_gaps(view: View, key: Key) -> Iterator[Gap]:
    plans, service = view.plans(key), view.services[key]
    if not plans:
        return
    for warning in sorted({warning for plan in plans for warning in plan.warnings}):
        yield Gap(f"{key}: {warning.message}", f"Correct it: {kubectl(service, 'edit')}")
    if service.spec.type == "NodePort" and not all(port.node_port for port in service.spec.ports):
        yield Gap(f"{key} has no node port yet", "Apply it to a cluster, or set nodePort.")
    if service.spec.type != "LoadBalancer":
        return
    ingress = service.status.load_balancer.ingress
    if not ingress:
        yield Gap(
            f"{key} has no rules for a load balancer IP: its load balancer is still pending",
            f"See what its controller says: {kubectl(service, 'describe')}",
        )
    for entry in ingress:
        if not entry.ip or entry.ip_mode != "VIP":
            why = f"its ipMode is {entry.ip_mode}" if entry.ip else "it is a host name"
            yield Gap(
                f"{key} has no rules for {entry.ip or entry.hostname}: {why}, "
                "so clients go through the load balancer itself",
                "",
            )


def endpoint_gap(port: PortView) -> Gap | None:
    """Why no node can serve this port, if that is so."""
    if all(frontend.node is not Refusal.NO_ENDPOINTS for frontend in port.plan.frontends):
        return None
    service, plan = port.service, port.plan
    selector = selector_of(service)
    get_pods = f"kubectl -n {service.key.namespace} get pods"
    if endpoints := port.endpoints():
        return Gap(
            f"{port} has {words.count(len(endpoints), 'endpoint')}, but none is ready",
            f"Check the readiness probes: {get_pods} -l {selector}"
            if selector
            else "Mark an endpoint ready in its EndpointSlice.",
        )
    if any(info.endpoints for info in port.slices):
        offered = sorted({f"{n!r}/{proto}" for info in port.slices for n, proto, _ in info.ports})
        return Gap(
            f"{port} has no endpoints: its EndpointSlices have no port {plan.name!r}/"
            f"{plan.protocol}{f', only {words.some(offered)}' if offered else ''}",
            "Give a container port the name that targetPort asks for."
            if selector
            else "Give the slice's port the name and protocol of the Service's.",
        )
    if not selector:
        return Gap(
            f"{port} has no endpoints: it has no selector, and no EndpointSlice lists any",
            "Add a selector, or an EndpointSlice labelled "
            f"kubernetes.io/service-name={service.key.name}.",
        )
    compare = f"Compare the selector with the pods' labels: {get_pods} --show-labels"
    # The controller writes an empty slice when it finds no pods.
    if port.slices:
        return Gap(f"{port} has no endpoints: its selector {selector} matches no pods", compare)
    return Gap(
        f"{port} has no endpoints yet: no EndpointSlice lists pods for its selector {selector}",
        compare,
    )


def workload_gaps(service: Service, workloads: Workloads) -> Iterator[str]:
    """A sentence for each way in which a Service does not match the workloads in the files."""
    if not (workloads and service.spec.selector) or service.spec.type == "ExternalName":
        return
    selected = workloads.selected_by(service)
    if not selected:
        yield f"{service.key}: its selector {selector_of(service)} matches no workload in the files"
    for port, workload in product(service.spec.ports, selected):
        if not workload.target(port):
            names = sorted(name for name, protocol in workload.ports if protocol == port.protocol)
            known = f", only {words.some(filter(None, names))}" if any(names) else ""
            yield (
                f"{service.key}:{port.port}: {workload} has no {port.protocol} port named "
                f"{port.target_port}{known}"
            )


def selector_of(service: Service) -> str:
    return ",".join(f"{name}={value}" for name, value in sorted(service.spec.selector.items()))


def kubectl(service: Service, verb: str) -> str:
    return f"kubectl -n {service.key.namespace} {verb} service {service.key.name}"
