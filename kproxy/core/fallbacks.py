"""Fallbacks: reduced plans for a Service that this node cannot serve as written.

Each adds a warning that says what was changed and why.
"""

from collections.abc import Iterable

from msgspec.structs import replace

from kproxy.core import limits
from kproxy.core.balancing import SLOT_LIMIT
from kproxy.core.guards import closed
from kproxy.core.net import Family, Protocol
from kproxy.core.plan import (
    Algorithm,
    Capabilities,
    FrontendPlan,
    Pool,
    PortPlan,
    Refusal,
    ServicePlan,
    WarningEvent,
)
from kproxy.core.services import DEFAULT_AFFINITY_SECONDS


def within(plan: ServicePlan, capabilities: Capabilities) -> ServicePlan:
    """The plan without what the back end cannot do."""
    if capabilities.unavailable:
        family = Family.of(plan.cluster_ip)
        message = f"its {family} addresses are not served on this node: {capabilities.unavailable}"
        return _amended(replace(plan, health_check=None), (), "IPFamilyUnavailable", message)
    if not capabilities.sctp and any(port.protocol is Protocol.SCTP for port in plan.ports):
        ports = (port for port in plan.ports if port.protocol is not Protocol.SCTP)
        message = "this kernel lacks xt_sctp, so SCTP ports are not served"
        plan = _amended(plan, ports, "ProtocolUnavailable", message)
    if not capabilities.port_ranges and any(port.is_range for port in plan.ports):
        ports = (port for port in plan.ports if not port.is_range)
        message = "port ranges need Linux 5.6 in nftables mode, so they are not served"
        plan = _amended(plan, ports, "PortRangesUnavailable", message)
    if not capabilities.affinity and _uses(plan, Algorithm.LEAST_CONNECTIONS):
        message = "least-connections needs iptables' recent match; using round-robin instead"
        plan = _amended(plan, _round_robin(plan), "AlgorithmUnavailable", message)
    if not capabilities.affinity and any(port.affinity_seconds for port in plan.ports):
        ports = (replace(port, affinity_seconds=0) for port in plan.ports)
        message = "this kernel lacks xt_recent, so ClientIP affinity is off"
        plan = _amended(plan, ports, "AffinityUnavailable", message)
    if not capabilities.hashing and _uses(plan, Algorithm.CONSISTENT_HASH):
        seconds = DEFAULT_AFFINITY_SECONDS if capabilities.affinity else 0
        instead = "ClientIP affinity" if seconds else "random"
        message = f"consistent-hash needs nftables mode with nft_hash; using {instead} instead"
        plan = _amended(plan, _at_random(plan, seconds), "AlgorithmUnavailable", message)
    return plan


def within_rotations(plan: ServicePlan, capabilities: Capabilities) -> ServicePlan:
    """Fall back to a simpler algorithm if the frontends' rotations have too many endpoints."""
    if _rotated_endpoints(plan) <= limits.TARGETS:
        return plan
    limit = f"is for at most {limits.TARGETS:,} endpoints over all frontends"
    if capabilities.lists:
        message = f"served at random: a rotation in iptables mode {limit}"
        return _amended(plan, _at_random(plan, 0), limits.REASON, message)
    if _uses(plan, Algorithm.LEAST_CONNECTIONS):
        message = f"using round-robin: least-connections {limit}"
        return _amended(plan, _round_robin(plan), limits.REASON, message)
    return plan


def within_lists(plan: ServicePlan, default: Algorithm, most: int) -> ServicePlan:
    """Drop a Service's affinity or rotation if it needs over `most` iptables `recent` lists."""
    lists = sum(
        max((_size(pool) for pool in port.pools().values()), default=0)
        for port in plan.ports
        if port.affinity_seconds
    )
    limit = f"iptables mode gives a Service {most:,} recent lists"
    if lists > most:
        lists, ports = 0, (replace(port, affinity_seconds=0) for port in plan.ports)
        plan = _amended(plan, ports, limits.REASON, f"served without ClientIP affinity: {limit}")
    # Where round robin is the default algorithm, it counts packets and needs no list.
    if default is not Algorithm.ROUND_ROBIN:
        lists += _rotated_endpoints(plan)
    if lists > most:
        return _amended(plan, _at_random(plan, 0), limits.REASON, f"served at random: {limit}")
    return plan


def without_slots(plan: ServicePlan, default: Algorithm) -> ServicePlan:
    """Drop weights and Maglev hashing, for a Service that the slot budget has no room for."""
    limit = f"would pass this node's {SLOT_LIMIT} slots"
    if any(pool.weights for _, each in plan.frontends() for pool in each.pools):
        message = f"weights {limit}; those above 0 count as equal"
        equal = (port.with_pools(lambda pool: replace(pool, weights=())) for port in plan.ports)
        plan = _amended(plan, equal, "SlotLimitReached", message)
    if not _uses(plan, Algorithm.CONSISTENT_HASH):
        return plan
    if default is Algorithm.CONSISTENT_HASH:
        # In a large cluster few Services fit the budget. The default promises all of them that a
        # client keeps its endpoint, and a plain hash still does that.
        ports, instead = (replace(port, plain_hash=True) for port in plan.ports), "a plain hash"
        return _amended(
            plan, ports, "SlotLimitReached", f"consistent-hash {limit}; using {instead}"
        )
    message = f"consistent-hash {limit}; using random"
    return _amended(plan, _at_random(plan, 0), "SlotLimitReached", message)


def without_lists(plan: ServicePlan, most: int) -> ServicePlan:
    """Fall back from least connections to round robin, as the node's `recent` lists are used up."""
    limit = f"iptables mode's {most} endpoints on this node"
    message = f"least-connections would pass {limit}; using round-robin"
    return _amended(plan, _round_robin(plan), "AlgorithmUnavailable", message)


def when_refused(plan: ServicePlan, applied: ServicePlan | None, cause: str) -> list[ServicePlan]:
    """The plans to try when the kernel refuses this one, best first. The last has no rules."""
    choices = []
    if any(each.source_ranges for _, each in plan.frontends()):
        text = f"changes are not applied to its source ranges, which now admit nobody: {cause}"
        choices.append(_amended(plan, map(_guards_closed, plan.ports), "RulesRefused", text))
    plain = tuple(replace(p, algorithm=Algorithm.RANDOM, affinity_seconds=0) for p in plan.ports)
    if plain != plan.ports:
        text = f"served at random, without ClientIP affinity: {cause}"
        choices.append(_amended(plan, plain, "RulesRefused", text))
    text = f"changes are not applied: {cause}"
    if applied and applied.ports:
        choices.append(_amended(plan, _as_applied(plan, applied), "RulesRefused", text))
    # A load balancer must not choose a node that has no rules for the Service.
    unhealthy = plan.health_check and replace(plan.health_check, local_endpoints=0)
    return [*choices, _amended(replace(plan, health_check=unhealthy), (), "RulesRefused", text)]


def _guards_closed(port: PortPlan) -> PortPlan:
    frontends = (closed(each) if each.source_ranges else each for each in port.frontends)
    return replace(port, frontends=tuple(frontends))


def _as_applied(plan: ServicePlan, applied: ServicePlan) -> Iterable[PortPlan]:
    """The applied plan of each frontend that the Service still has, with its new source ranges."""
    wanted = {each.frontend: each for _, each in plan.frontends()}

    def guarded(old: FrontendPlan) -> FrontendPlan:
        new = wanted[old.frontend]
        if new.outside is Refusal.SOURCE_RANGE:
            return new
        return replace(old, source_ranges=new.source_ranges)

    for port in applied.ports:
        kept = (guarded(each) for each in port.frontends if each.frontend in wanted)
        yield replace(port, frontends=tuple(kept))


def _size(pool: Pool) -> int:
    return len(pool.endpoints) + len(pool.ejected)


def _rotated_endpoints(plan: ServicePlan) -> int:
    rotating = (port for port in plan.ports if port.algorithm.rotates)
    return sum(_size(pool) for port in rotating for each in port.frontends for pool in each.pools)


def _uses(plan: ServicePlan, algorithm: Algorithm) -> bool:
    return any(port.algorithm is algorithm for port in plan.ports)


def _round_robin(plan: ServicePlan) -> Iterable[PortPlan]:
    return (replace(port, algorithm=Algorithm.ROUND_ROBIN) for port in plan.ports)


def _at_random(plan: ServicePlan, affinity: int) -> Iterable[PortPlan]:
    return (
        replace(p, algorithm=Algorithm.RANDOM, affinity_seconds=p.affinity_seconds or affinity)
        for p in plan.ports
    )


def _amended(plan: ServicePlan, ports: Iterable[PortPlan], reason: str, text: str) -> ServicePlan:
    warnings = sorted((*plan.warnings, WarningEvent(reason, text)))
    return replace(plan, ports=tuple(ports), warnings=tuple(warnings))
