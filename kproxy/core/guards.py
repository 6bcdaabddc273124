"""loadBalancerSourceRanges: who may connect to each of a Service's load balancer IPs.

A guard is the check of a client's address against those ranges.
"""

from collections.abc import Mapping
from typing import NamedTuple

from msgspec.structs import replace

from kproxy.core import limits
from kproxy.core.net import Cidr, in_ranges, ranges_of
from kproxy.core.plan import FrontendKind, FrontendPlan, NodePlan, Refusal, WarningEvent
from kproxy.core.services import ServiceInfo


class Guards(NamedTuple):
    """The source ranges of each load balancer IP. An IP that has no entry admits nobody."""

    # None if the Service admits everybody.
    ranges: Mapping[bytes, tuple[Cidr, ...]] | None = None
    warnings: tuple[WarningEvent, ...] = ()

    def applied_to(self, plan: FrontendPlan) -> FrontendPlan:
        if self.ranges is None or plan.kind is not FrontendKind.LOAD_BALANCER:
            return plan
        ranges = self.ranges.get(plan.frontend.ip)
        return replace(plan, source_ranges=ranges) if ranges else closed(plan)


_OPEN = Guards()


def guards_of(service: ServiceInfo, node: NodePlan) -> Guards:
    """Give source ranges to as many load balancer IPs as the limit allows, lowest IP first."""
    ranges, ips = service.source_ranges, service.load_balancer_ips
    if not (ranges and ips):
        return _OPEN
    # iptables writes the ranges for each frontend, and nftables once.
    ports = len(service.ports) + len(service.port_ranges)
    is_copied = node.capabilities.lists is not None
    cost = max(ports * is_copied, (ports or 1) / limits.COMPARISONS_PER_WRITE)
    guarded = ips[: int(limits.GUARDS / (len(ranges) * cost))]
    by_ip = dict.fromkeys(guarded, ranges)
    if node.primary_ip and in_ranges(node.primary_ip, ranges):
        # The ranges admit this node. If the node holds a load balancer IP, it connects from that
        # IP, so those are admitted too.
        if is_copied and (len(ranges) + len(ips)) * cost * len(ips) > limits.GUARDS:
            # There is no room to list every address in every guard, so each lists its own.
            by_ip = {ip: ranges_of(node.family, (*ranges, Cidr.host(ip))) for ip in guarded}
        else:
            by_ip = dict.fromkeys(guarded, ranges_of(node.family, (*ranges, *map(Cidr.host, ips))))
    if len(guarded) == len(ips):
        return Guards(by_ip)
    message = (
        f"{len(ips) - len(guarded):,} of its load balancer IPs admit nobody: their source ranges "
        f"would pass the limit of {limits.GUARDS:,} over all frontends"
    )
    return Guards(by_ip, (limits.exceeded(message),))


def closed(plan: FrontendPlan) -> FrontendPlan:
    """A frontend whose source ranges cannot be written, and which therefore admits nobody."""
    refused = Refusal.SOURCE_RANGE
    return FrontendPlan(plan.frontend, plan.kind, refused, refused, refused)
