"""Applies Kubernetes' rules to one Service and its endpoints, to make its plan."""

from collections.abc import Iterator, Mapping

from kproxy.core import limits, steering
from kproxy.core.claims import Claims, claims_of, port_of, range_claims_of
from kproxy.core.endpoints import Slices, WeightedEndpoint
from kproxy.core.guards import guards_of
from kproxy.core.merging import MergedSlices, PortName
from kproxy.core.objects import Key
from kproxy.core.plan import (
    Forward,
    Frontend,
    FrontendKind,
    FrontendPlan,
    HealthCheck,
    NodePlan,
    Pool,
    PortPlan,
    Refusal,
    ServicePlan,
    TrafficPolicy,
    Verdict,
    WarningEvent,
)
from kproxy.core.selection import select, select_weighted
from kproxy.core.services import PortInfo, ServiceInfo


def plan_service(
    key: Key,
    service: ServiceInfo,
    merged: MergedSlices,
    node: NodePlan,
    claims: Claims,
) -> ServicePlan:
    warnings = set(service.warnings)
    # A backing Service reports the faults of its own slices.
    for info in (each for each in merged.slices if not each.backend):
        warnings.update(info.warnings)
    won: dict[PortInfo, dict[Frontend, FrontendKind]] = {port: {} for port in service.ports}
    for frontend, claim in claims_of(key, service):
        winner = claims.winner(frontend)
        if winner == claim:
            won[claim.port][frontend] = claim.kind
        elif winner.service != key:
            message = f"{claim.kind} {frontend} is served as a {winner.kind} of {winner.service}"
            warnings.add(WarningEvent("FrontendConflict", message))
    verdicts = _Verdicts(service, merged, node)
    ports = [verdicts.plan_port(port, frontends) for port, frontends in won.items()]
    if service.port_ranges:
        ports += _plan_ranges(key, service, claims, verdicts)
        warnings.update(_range_conflicts(key, service, claims))
    warnings.update(verdicts.guards.warnings)
    # Warnings about limits must survive the cut below, as a gauge counts the Services that have
    # one.
    ranked = sorted(warnings, key=lambda each: (each.reason != limits.REASON, each))
    return ServicePlan(
        key,
        service.uid,
        service.cluster_ip,
        tuple(ports),
        _health_check(service, merged.slices, node),
        tuple(sorted(ranked[: limits.WARNINGS])),
        service.health_checked,
        service.fast_path,
        _local_endpoints(merged.slices, node) if node.fast_path else (),
    )


def has_weights(service: ServiceInfo, slices: Slices) -> bool:
    for info in slices:
        if info.endpoints and isinstance(info.endpoints[0], WeightedEndpoint):
            return True
    return service.locality is not None


def _plan_ranges(
    key: Key, service: ServiceInfo, claims: Claims, verdicts: "_Verdicts"
) -> Iterator[PortPlan]:
    won: dict[PortInfo, dict[Frontend, FrontendKind]] = {}
    for ports, claim in range_claims_of(key, service):
        parts = sorted(claims.parts_won(ports, claim)) if claims.admits_range(ports, claim) else []
        won.setdefault(claim.port, {}).update(dict.fromkeys(parts, claim.kind))
    for each in service.port_ranges:
        yield verdicts.plan_port(port_of(each), won[port_of(each)], each.last)


def _range_conflicts(key: Key, service: ServiceInfo, claims: Claims) -> Iterator[WarningEvent]:
    for ports, claim in range_claims_of(key, service):
        if not claims.admits_range(ports, claim):
            message = f"{ports} is not served: its address has {limits.RANGE_CLAIMS} ranges already"
            yield limits.exceeded(message)
            continue
        for taken, winner in claims.winners_in(ports, claim):
            if winner.service != key:
                served = f"{winner.kind} {taken} of {winner.service}"
                yield WarningEvent("FrontendConflict", f"{claim.kind} {ports} yields to {served}")


class _Verdicts:
    """Decides what happens to the clients of one Service."""

    def __init__(self, service: ServiceInfo, merged: MergedSlices, node: NodePlan) -> None:
        self._service, self._merged, self._node = service, merged, node
        self._weighted = has_weights(service, merged.slices)
        # Each backing Service is selected from by itself, and so are the Service's own slices.
        self._backends = {
            name: MergedSlices(tuple(each for each in merged.slices if each.backend == name), node)
            for name in (("", *dict(service.backends)) if service.backends else ())
        }
        self.guards = guards_of(service, node)

    def plan_port(
        self, port: PortInfo, frontends: Mapping[Frontend, FrontendKind], last_port: int = 0
    ) -> PortPlan:
        service, name = self._service, None if last_port else (port.name, port.protocol)
        cluster = self._pool(name, TrafficPolicy.CLUSTER)
        # Frontends share their verdicts, so each pool is one object however many frontends there
        # are.
        internal = external = None
        plans = []
        for frontend, kind in frontends.items():
            if kind is FrontendKind.CLUSTER_IP:
                internal = internal or self._internal(name, cluster)
                plans.append(FrontendPlan(frontend, kind, *internal))
            else:
                external = external or self._external(name, cluster)
                plan = FrontendPlan(frontend, kind, *external)
                plans.append(self.guards.applied_to(plan))
        return PortPlan(
            port.name,
            port.protocol,
            port.port,
            tuple(plans),
            service.algorithm,
            service.affinity_seconds,
            last_port,
            bool(service.port_ranges),
        )

    def _pool(self, port: PortName, policy: TrafficPolicy) -> Pool:
        service, node = self._service, self._node
        if service.backends:
            found = {name: each.endpoints(port) for name, each in self._backends.items()}
            pools = {
                n: select_weighted(e, policy, node, service.locality) for n, e in found.items()
            }
            return steering.split(pools, found, dict(service.backends))
        if self._weighted:
            return select_weighted(self._merged.endpoints(port), policy, node, service.locality)
        return select(self._merged.candidates(port), policy)

    def _internal(self, port: PortName, cluster: Pool) -> tuple[Verdict, Verdict, Verdict]:
        policy, everyone = self._service.internal_policy, self._node.masquerade_all
        pool = cluster if policy is cluster.policy else self._pool(port, policy)
        # A reply passes back through this node only if the client is one of its pods, so other
        # clients are masqueraded. As with kube-proxy, that needs a way to recognise pods.
        other = _verdict(pool, cluster, masquerade=everyone or self._node.pods is not None)
        return self._pod(_verdict(pool, cluster, masquerade=everyone), other), other, other

    def _external(self, port: PortName, cluster: Pool) -> tuple[Verdict, Verdict, Verdict]:
        masqueraded = _verdict(cluster, cluster, masquerade=True)
        if self._service.external_policy is TrafficPolicy.CLUSTER:
            return masqueraded, masqueraded, masqueraded
        # The Local policy binds only outside clients. Pods and the node may use any endpoint, as
        # they could if they went out through the load balancer.
        outside = _verdict(self._pool(port, TrafficPolicy.LOCAL), cluster, masquerade=False)
        pod = _verdict(cluster, cluster, masquerade=False)
        return self._pod(pod, outside), masqueraded, outside

    def _pod(self, verdict: Verdict, outside: Verdict) -> Verdict:
        """The verdict for pods, which is that for outside clients if pods cannot be recognised."""
        return outside if self._node.pods is None else verdict


def _verdict(pool: Pool, cluster: Pool, *, masquerade: bool) -> Verdict:
    if pool.endpoints:
        return Forward(pool, masquerade)
    return Refusal.NO_LOCAL_ENDPOINT if cluster.endpoints else Refusal.NO_ENDPOINTS


def _local_endpoints(slices: Slices, node: NodePlan) -> tuple[Frontend, ...]:
    found = {
        Frontend(endpoint.ip, protocol, port)
        for info in slices
        for endpoint in info.endpoints
        if endpoint.node_name == node.name
        for _, protocol, port in info.ports
    }
    return tuple(sorted(found))


def _health_check(service: ServiceInfo, slices: Slices, node: NodePlan) -> HealthCheck | None:
    if not service.health_check_node_port:
        return None
    listed, name = [info.endpoints for info in slices if info.ports], node.name
    here = [e for endpoints in listed for e in endpoints if e.node_name == name and e.ready]
    # A node whose endpoints are all weighted or steered away asks for no traffic.
    if any(e.ready and e.weight and not e.idle for endpoints in listed for e in endpoints):
        here = [endpoint for endpoint in here if endpoint.weight and not endpoint.idle]
    return HealthCheck(service.health_check_node_port, len({endpoint.ip for endpoint in here}))
