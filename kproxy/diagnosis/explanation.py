"""Describes a Service's plan. These structs are also the JSON of `explain` and `services`."""

from collections.abc import Container, Iterable, Mapping

from msgspec import Struct, field

from kproxy.core.balancing import shares
from kproxy.core.endpoints import Endpoint
from kproxy.core.net import Address, Family, format_ip
from kproxy.core.plan import (
    Client,
    Forward,
    FrontendPlan,
    NodePlan,
    PodRanges,
    Refusal,
    TrafficPolicy,
    Verdict,
)
from kproxy.core.selection import candidates, select, why_left_out
from kproxy.diagnosis import gaps, words
from kproxy.diagnosis.targets import Match
from kproxy.diagnosis.view import PortView, View
from kproxy.errors import KproxyError


class _Json(Struct, kw_only=True, rename="camel", gc=False):
    pass


class Used(_Json):
    """An endpoint that gets new connections."""

    address: str
    node: str
    share: float


class LeftOut(_Json):
    """An endpoint that gets no new connections, and why."""

    address: str
    node: str
    reason: str


class VerdictExplanation(_Json):
    """What happens to some kinds of client at a frontend."""

    clients: list[Client]
    # "forward", "reject" or "drop".
    action: str
    summary: str
    policy: TrafficPolicy
    # The rule that chose the endpoints.
    basis: str | None
    client_address_kept: bool
    endpoints: list[Used]
    left_out: list[LeftOut]


class FrontendExplanation(_Json):
    """One frontend, with what happens to each kind of client."""

    port: int
    port_name: str
    family: Family
    frontend: str
    type: str
    algorithm: str
    affinity_seconds: int
    source_ranges: list[str]
    verdicts: list[VerdictExplanation] = field(name="routes")


class Explanation(_Json):
    """One Service, as this node serves it."""

    service: str
    node: str
    frontends: list[FrontendExplanation]
    notes: list[str]


def explain(
    view: View, match: Match, client: Client | bytes | None, node_ips: Container[bytes]
) -> Explanation:
    """Explain the matched frontends for a kind of client, one address, or (None) every kind."""
    notes, frontends = list(gaps.notes(view, match.key)), match.frontends
    if isinstance(client, bytes) and frontends:
        family = Family.of(client)
        frontends = [(port, plan) for port, plan in frontends if port.node.family is family]
        if not frontends:
            raise KproxyError(f"the client is {family}, but the target has no {family} address")
        if any(a.ip == client for port, _ in frontends for a in port.endpoints()):
            notes.append(f"{format_ip(client)} is an endpoint: sent to itself, it is masqueraded")
    explained = [
        _frontend(port, plan, _verdicts(port, plan, client, node_ips)) for port, plan in frontends
    ]
    return Explanation(str(match.key), view.config.node_name, explained, notes)


def _verdicts(
    port: PortView, plan: FrontendPlan, client: Client | bytes | None, node_ips: Container[bytes]
) -> dict[Verdict, list[Client]]:
    clients: Iterable[Client] = Client
    if isinstance(client, bytes):
        clients = port.node.clients_at(client, node_ips)
        if not plan.admits(client):
            return {Refusal.SOURCE_RANGE: list(clients)}
    elif client:
        clients = (client,)
    verdicts: dict[Verdict, list[Client]] = {}
    for each in clients:
        excluded = not isinstance(client, bytes) and _out_of_range(port.node, plan, each)
        verdict = Refusal.SOURCE_RANGE if excluded else plan.verdict(each)
        verdicts.setdefault(verdict, []).append(each)
    return verdicts


def _out_of_range(node: NodePlan, plan: FrontendPlan, client: Client) -> bool:
    """Whether the source ranges exclude every known address of this kind of client."""
    if client is Client.NODE and node.primary_ip:
        return not plan.admits(node.primary_ip)
    if client is Client.POD and isinstance(node.pods, PodRanges):
        return not any(
            plan.admits(pods.ip) or any(cidr.ip in pods for cidr in plan.source_ranges)
            for pods in node.pods.cidrs
        )
    return False


def _frontend(
    port: PortView, plan: FrontendPlan, verdicts: Mapping[Verdict, list[Client]]
) -> FrontendExplanation:
    endpoints = port.endpoints()
    return FrontendExplanation(
        port=port.plan.port,
        port_name=port.plan.name,
        family=port.node.family,
        frontend=str(plan.frontend),
        type=str(plan.kind),
        algorithm=port.plan.algorithm,
        affinity_seconds=port.plan.affinity_seconds,
        source_ranges=[str(cidr) for cidr in plan.source_ranges],
        verdicts=[
            _verdict(port, endpoints, verdict, clients) for verdict, clients in verdicts.items()
        ],
    )


def _verdict(
    port: PortView, endpoints: Mapping[Address, Endpoint], verdict: Verdict, clients: list[Client]
) -> VerdictExplanation:
    if isinstance(verdict, Forward):
        action, pool = "forward", verdict.pool
    else:
        action = "reject" if verdict.rejects else "drop"
        local = verdict is Refusal.NO_LOCAL_ENDPOINT
        if verdict is Refusal.SOURCE_RANGE:
            endpoints = {}
        policy = TrafficPolicy.LOCAL if local else TrafficPolicy.CLUSTER
        pool = select(candidates(endpoints, port.node), policy)
    used = shares(port.plan, pool)
    node_names = {address: endpoint.node_name for address, endpoint in endpoints.items()}
    return VerdictExplanation(
        clients=clients,
        action=action,
        summary=words.outcome(verdict),
        policy=pool.policy,
        basis=pool.basis if used else None,
        client_address_kept=isinstance(verdict, Forward) and not verdict.masquerade,
        endpoints=[Used(str(a), node_names.get(a, ""), share) for a, share in used.items()],
        left_out=[
            LeftOut(str(address), endpoint.node_name, why_left_out(endpoint, pool, port.node))
            for address, endpoint in endpoints.items()
            if address not in used
        ],
    )
