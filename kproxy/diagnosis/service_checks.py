"""`doctor TARGET`: why connections to one Service fail.

Each endpoint is tried directly as well as through the Service, which tells a fault of the rules
from one of the pod network or the pods.
"""

import asyncio
import errno
from collections import Counter
from collections.abc import Iterator
from itertools import chain

from kproxy.core.balancing import shares
from kproxy.core.net import Address, Family, Protocol, format_ip
from kproxy.core.plan import Forward, FrontendKind, FrontendPlan, Refusal
from kproxy.diagnosis import announcement, gaps, probes, words
from kproxy.diagnosis.endpoint_checks import Trial
from kproxy.diagnosis.findings import Finding, Status
from kproxy.diagnosis.probes import CONNECTED
from kproxy.diagnosis.targets import Match
from kproxy.diagnosis.view import PortView, View

MAX_PORTS = 4
MAX_FRONTENDS = 4
TRIES = 10

_HOST_CLIENTS = "host-network clients, such as an API server calling a webhook,"


async def check_service(view: View, match: Match, *, connects: bool) -> list[Finding]:
    if reason := gaps.why_no_rules(view, match.key):
        return [Finding("service", Status.NOTE, f"{match.key} has no rules: {reason}")]
    findings = [
        Finding("service", Status.WARN if gap.next_step else Status.NOTE, *gap)
        for gap in gaps.frontend_gaps(view, match.key)
    ]
    ports: dict[object, tuple[PortView, list[FrontendPlan]]] = {}
    for port, frontend in match.frontends:
        ports.setdefault((port.node.family, port.plan), (port, []))[1].append(frontend)
    tried = []
    for port, frontends in ports.values():
        if gap := gaps.endpoint_gap(port):
            findings.append(Finding("endpoints", Status.FAIL, *gap))
            continue
        findings += _local_policy(port, frontends)
        if port.plan.is_range:
            cause = f"{port} has endpoints; which ports of a range they listen on is not known"
            findings.append(Finding("endpoints", Status.NOTE, cause))
        elif port.plan.protocol is not Protocol.TCP:
            cause = f"{port}/{port.plan.protocol} has endpoints; only TCP ports are connected to"
            findings.append(Finding("endpoints", Status.NOTE, cause))
        else:
            tried.append((port, frontends))
    if not connects:
        return findings
    if len(tried) > MAX_PORTS:
        cause = f"only {MAX_PORTS} of {len(tried)} ports were tried"
        findings.append(Finding("connect", Status.NOTE, cause, "Name a port to try that one."))
    checks = [_check_port(port, frontends) for port, frontends in tried[:MAX_PORTS]]
    checks += [_check_health_port(view, match, family) for family in Family]
    external = (plan for _, plan in match.frontends if plan.kind is FrontendKind.LOAD_BALANCER)
    checks += map(announcement.check, sorted({p.frontend.ip for p in external})[:MAX_FRONTENDS])
    return list(dict.fromkeys(chain(findings, *await asyncio.gather(*checks))))


def _local_policy(port: PortView, frontends: list[FrontendPlan]) -> Iterator[Finding]:
    for frontend in frontends:
        if frontend.outside is not Refusal.NO_LOCAL_ENDPOINT:
            continue
        if frontend.kind is FrontendKind.CLUSTER_IP:
            yield Finding(
                "traffic policy",
                Status.FAIL,
                f"{port} has internalTrafficPolicy Local and no endpoint on this node, so "
                f"pods here and {_HOST_CLIENTS} are dropped",
                "Run one of its pods on every node, or set internalTrafficPolicy to Cluster.",
            )
        else:
            yield Finding(
                "traffic policy",
                Status.NOTE,
                f"{port} has externalTrafficPolicy Local and no endpoint on this node, so "
                "outside clients are dropped here; that is expected",
                "Send outside traffic only to the nodes that run its pods.",
            )


async def _check_health_port(view: View, match: Match, family: Family) -> list[Finding]:
    node, plans, _ = view.families[family]
    health = plans[match.key].health_check if match.key in plans else None
    if not (health and node.node_port_ip):
        return []
    address = Address(node.node_port_ip, health.port)
    status = await probes.http_status(address)
    here = words.count(health.local_endpoints, "local endpoint")
    if status == (200 if health.local_endpoints else 503):
        effect = "uses" if health.local_endpoints else "passes over"
        cause = f"{address} answers {status} for {here}, so the load balancer {effect} this node"
        return [Finding("health port", Status.OK, cause)]
    cause = f"{address} answers {status or 'nothing'}, though there are {here}"
    return [Finding("health port", Status.FAIL, cause, "Look in kproxy's log for the reason.")]


async def _check_port(port: PortView, frontends: list[FrontendPlan]) -> list[Finding]:
    forwards = [(plan, plan.node) for plan in frontends if isinstance(plan.node, Forward)]
    if not forwards:
        return []
    in_use = {a for plan, _ in forwards for pool in plan.pools for a in pool.endpoints}
    endpoints = {a: endpoint for a, endpoint in port.endpoints().items() if a in in_use}
    trial = Trial(port, endpoints, shares(port.plan, forwards[0][1].pool))
    fronts = {a: forward for plan, forward in forwards if (a := _address_from_node(port, plan))}
    addresses = list(fronts)[:MAX_FRONTENDS]
    _, through = await asyncio.gather(
        trial.run(), asyncio.gather(*(probes.connect_all([a] * TRIES) for a in addresses))
    )
    findings = list(trial.findings())
    findings += [_untried(port, plan) for plan, _ in forwards if not _address_from_node(port, plan)]
    for address, results in zip(addresses, through, strict=True):
        explained = any(trial.outcomes.get(a) for a in fronts[address].pool.endpoints)
        findings.append(_frontend_finding(port, address, results, explained))
    return findings


def _address_from_node(port: PortView, plan: FrontendPlan) -> Address | None:
    """The address at which this node can connect to the frontend, or None if it may not."""
    ip = plan.frontend.ip or port.node.node_port_ip
    admitted = plan.admits(port.node.primary_ip or b"")
    return Address(ip, plan.frontend.port) if ip and admitted else None


def _untried(port: PortView, plan: FrontendPlan) -> Finding:
    if not port.node.primary_ip:
        why, next_step = "this node's address is not known", "Check that its Node has addresses."
    elif plan.frontend.ip:
        why = f"loadBalancerSourceRanges keeps this node out, and with it {_HOST_CLIENTS[:-1]}"
        next_step = f"If they need it, add a range that holds {format_ip(port.node.primary_ip)}."
    else:
        why = f"--nodeport-addresses leaves out {format_ip(port.node.primary_ip)}"
        next_step = "Try it yourself at an address that is in those ranges."
    cause = f"{port} was not tried at {plan.frontend}: {why}"
    return Finding("not tried", Status.NOTE, cause, next_step)


def _frontend_finding(
    port: PortView, address: Address, outcomes: list[int], explained: bool
) -> Finding:
    failures = Counter(outcome for outcome in outcomes if outcome != CONNECTED)
    where = f"{len(outcomes)} connections to {port} at {address}"
    if not failures:
        return Finding("connect", Status.OK, f"all {where} succeeded, by this node's own rules")
    errors = words.some(sorted(map(probes.describe, failures)))
    cause = f"{failures.total()} of {where} failed ({errors})"
    if explained and port.plan.sticks:
        cause += "; this node is one client, so its connections all go to one endpoint"
    elif failures.total() == len(outcomes):
        cause += f", so {_HOST_CLIENTS} cannot reach it from this node's own network"
    if explained:
        next_step = "Mend the endpoints above."
    elif set(failures) == {errno.ENETUNREACH}:
        # The kernel routes a local packet before any rule can translate it.
        cause += f". Its endpoints answer, but the node has no route to {format_ip(address.ip)}"
        next_step = "Add a default route, or a route for the Service range through any interface."
    else:
        cause += ". Its endpoints answer directly, so the fault is in this node's rules"
        next_step = f"`kproxy trace {address}` names the rule."
    return Finding("connect", Status.FAIL, cause, next_step)
