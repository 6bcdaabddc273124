"""Phrases that several commands share."""

from collections.abc import Iterable, Mapping

from kproxy.core.balancing import shares
from kproxy.core.net import Address
from kproxy.core.plan import Forward, PortPlan, Refusal, Verdict

_REFUSALS = {
    Refusal.NO_ENDPOINTS: "rejected: no endpoint is ready",
    Refusal.NO_LOCAL_ENDPOINT: "dropped: the policy is Local, and no endpoint is on this node",
    Refusal.SOURCE_RANGE: "dropped: not in loadBalancerSourceRanges",
}
MORE_SOURCE_PORTS = (
    "Add endpoints, or keep clients' own addresses with externalTrafficPolicy Local. "
    "`kproxy connections` shows who opens them."
)


def check_listener(target_port: object) -> str:
    return (
        f"Check that the program runs, that targetPort, now {target_port}, is its port, "
        "and that it listens on more than 127.0.0.1."
    )


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def some(items: Iterable[object], limit: int = 5) -> str:
    """Join the first `limit` items with commas, and count the rest."""
    listed = list(items)
    more = f" and {len(listed) - limit} more" if len(listed) > limit else ""
    return ", ".join(map(str, listed[:limit])) + more


def percent(share: float) -> str:
    return f"{100 * share:.3g}%"


def spread(by_endpoint: Mapping[Address, float]) -> str:
    """Describe the endpoints' shares, such as "50% each"."""
    low, high = percent(min(by_endpoint.values())), percent(max(by_endpoint.values()))
    if len(by_endpoint) == 1:
        return low
    return f"{low} each" if low == high else f"{low} to {high} each"


def balancing(port: PortPlan) -> str:
    sticky = f" with ClientIP affinity for {port.affinity_seconds} s"
    return f"{port.algorithm}{sticky if port.affinity_seconds else ''}"


def outcome(verdict: Verdict) -> str:
    if isinstance(verdict, Refusal):
        return _REFUSALS[verdict]
    source = "masqueraded" if verdict.masquerade else "client address kept"
    return f"forwarded to {verdict.pool.policy} endpoints, {source}"


def destination(verdict: Verdict, port: PortPlan) -> str:
    """Describe where a verdict sends connections, such as "2 endpoints, 50% each"."""
    if not isinstance(verdict, Forward):
        return "no endpoints (rejected)" if verdict.rejects else "no local endpoint (dropped)"
    endpoints = verdict.pool.endpoints
    return f"{count(len(endpoints), 'endpoint')}, {spread(shares(port, verdict.pool))}"
