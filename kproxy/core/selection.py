"""Which of a Service port's endpoints each traffic policy may use from this node."""

from collections.abc import Mapping

from msgspec import Struct
from msgspec.structs import astuple, replace

from kproxy.core.annotations import LocalityWeights
from kproxy.core.endpoints import Endpoint
from kproxy.core.net import Address
from kproxy.core.plan import Basis, NodePlan, Pool, TrafficPolicy
from kproxy.core.sorted_addresses import Addresses, replaced


class Candidates(Struct, frozen=True, gc=False):
    """One Service port's endpoints, in the groups that a pool can be."""

    ready: Addresses
    # Terminating, but still serving.
    draining: Addresses
    local_ready: Addresses
    local_draining: Addresses
    # The ready ones whose hints point here.
    for_node: Addresses
    for_zone: Addresses
    # The ready ones that have hints at all.
    with_node_hints: Addresses
    with_zone_hints: Addresses

    def replaced(self, old: "Candidates", new: "Candidates") -> "Candidates":
        """These candidates with their part `old` exchanged for `new`."""
        return Candidates(*map(replaced, astuple(self), astuple(old), astuple(new)))


def candidates(endpoints: Mapping[Address, Endpoint], node: NodePlan) -> Candidates:
    groups: list[list[Address]] = [[], [], [], [], [], [], [], []]
    ready, draining, local_ready, local_draining, for_node, for_zone, by_node, by_zone = groups
    for address in sorted(endpoints):
        endpoint = endpoints[address]
        if not endpoint.ready:
            if _is_draining(endpoint):
                draining.append(address)
                if endpoint.node_name == node.name:
                    local_draining.append(address)
            continue
        ready.append(address)
        if endpoint.node_name == node.name:
            local_ready.append(address)
        if endpoint.for_nodes:
            by_node.append(address)
            if node.name in endpoint.for_nodes:
                for_node.append(address)
        if endpoint.for_zones:
            by_zone.append(address)
            if node.zone in endpoint.for_zones:
                for_zone.append(address)
    return Candidates(*map(tuple, groups))


def select(among: Candidates, policy: TrafficPolicy) -> Pool:
    """Prefer ready endpoints; fall back to those still draining. The pool may be empty."""
    local = policy is TrafficPolicy.LOCAL
    ready = among.local_ready if local else among.ready
    draining = among.local_draining if local else among.draining
    if not ready:
        return Pool(policy, Basis.TERMINATING, draining)
    # Hints count only if every ready endpoint has them and one of them points here.
    if among.for_node and not local and len(among.with_node_hints) == len(ready):
        return Pool(policy, Basis.NODE_HINTS, among.for_node, draining)
    if among.for_zone and not local and len(among.with_zone_hints) == len(ready):
        return Pool(policy, Basis.ZONE_HINTS, among.for_zone, draining)
    return Pool(policy, Basis.READY, ready, draining)


def select_weighted(
    endpoints: Mapping[Address, Endpoint],
    policy: TrafficPolicy,
    node: NodePlan,
    locality: LocalityWeights | None,
) -> Pool:
    """Like `select`, with weights. Endpoints of weight 0 are used only if no others can be."""
    pool = select(candidates(endpoints, node), policy)
    idle = [address for address in pool.endpoints if not endpoints[address].weight]
    # Select again without the endpoints of weight 0, so that hints cannot tie a zone to them.
    others = select(candidates({a: e for a, e in endpoints.items() if e.weight}, node), policy)
    if others.endpoints and (others.basis is not Basis.TERMINATING or pool.basis is others.basis):
        pool = replace(others, draining=pool.draining)
    weights = {address: endpoints[address].weight or 1 for address in pool.endpoints}
    if locality:
        placed = {a: w * _by_place(endpoints[a], node, locality) for a, w in weights.items()}
        weights = {a: w for a, w in placed.items() if w} or weights
    draining = {*pool.draining, *idle, *pool.endpoints}.difference(weights)
    uneven = tuple(weights.values()) if len(set(weights.values())) > 1 else ()
    return Pool(policy, pool.basis, tuple(weights), tuple(sorted(draining)), weights=uneven)


def _by_place(endpoint: Endpoint, node: NodePlan, locality: LocalityWeights) -> int:
    if endpoint.node_name == node.name:
        return locality.node
    return locality.zone if node.zone and endpoint.zone == node.zone else locality.other


def why_left_out(endpoint: Endpoint, pool: Pool, node: NodePlan) -> str:
    """The reason that `select` did not put this endpoint in the pool."""
    if any(address.ip == endpoint.ip for address in pool.ejected):
        return "ejected: it fails connections"
    if not endpoint.ready and not _is_draining(endpoint):
        return "terminating and no longer serving" if endpoint.terminating else "not ready"
    if pool.policy is TrafficPolicy.LOCAL and endpoint.node_name != node.name:
        return "not on this node, and the traffic policy is Local"
    if not endpoint.ready and pool.basis is not Basis.TERMINATING:
        return "terminating, while others are ready"
    if endpoint.idle:
        return endpoint.idle
    if not endpoint.weight:
        return "its slice has weight 0"
    if any(address.ip == endpoint.ip for address in pool.draining):
        return "its locality has weight 0"
    if pool.basis is Basis.NODE_HINTS:
        return f"hinted for node {', '.join(endpoint.for_nodes)}"
    return f"hinted for zone {', '.join(endpoint.for_zones)}"


def _is_draining(endpoint: Endpoint) -> bool:
    return endpoint.serving and endpoint.terminating
