"""`doctor`'s checks of the way that packets take: from pods, outside and the node."""

import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

from msgspec.structs import replace

from kproxy.core.flows import MADE_UP_CLIENTS
from kproxy.core.net import Protocol, format_ip
from kproxy.core.objects import Key
from kproxy.core.plan import Forward, Frontend, FrontendKind, FrontendPlan
from kproxy.diagnosis import cluster_checks, probes, words
from kproxy.diagnosis.findings import Finding, Status
from kproxy.diagnosis.targets import Match
from kproxy.diagnosis.tracing import pods
from kproxy.diagnosis.tracing.outcome import Outcome, Result
from kproxy.diagnosis.tracing.tracer import Frontends, Tracer
from kproxy.diagnosis.view import PortView, View
from kproxy.errors import KproxyError

MAX_FRONTENDS = 4
MAX_PODS = 3
MAX_PINGED = 16

# A short wait is enough: the other checks wait longer, and report endpoints that do not answer.
_PATIENCE_SECONDS = 0.5
_API_SERVICE = Key("default", "kubernetes")
# The chains and tables of Calico, kube-router, Weave, Azure NPM and kube-network-policies.
_NETWORK_POLICY = re.compile(r"cali|KUBE-(POD-FW|NWPLCY)|WEAVE-NPC|AZURE-NPM|network-policies")


def check_paths(view: View, match: Match | None) -> list[Finding]:
    """Send test packets to the target's frontends or, with no target, to a few samples."""
    if match:
        # `view` is what the kernel holds, and `match` may have come from a file.
        asked = {plan.frontend for _, plan in match.frontends}
        frontends = _usable([e for e in view.frontends(match.key) if e[1].frontend in asked])
    else:
        frontends = _samples(view)
    if not frontends:
        cause = "not tried: no Service has an endpoint to send a packet to"
        return [] if match else [Finding("pod path", Status.NOTE, cause)]
    findings: list[Finding] = []
    try:
        findings += _mtu(frontends)
        tracer = Tracer(view.node.ips, _PATIENCE_SECONDS)
        findings += (_from_pods(view, tracer, *each) for each in frontends)
        for check in (_from_outside, _from_node):
            findings += filter(None, (check(tracer, *each) for each in frontends))
    except (KproxyError, OSError) as error:
        advice = "Connect to a Service from a pod on this node yourself."
        findings.append(Finding("pod path", Status.WARN, f"cannot be checked: {error}", advice))
    return list(_merged(findings))


def _usable(frontends: Frontends) -> Frontends:
    """The first few frontends that a test packet should get through, ClusterIPs first."""
    good = [
        (port, plan)
        for port, plan in frontends
        if isinstance(plan.pod, Forward) and isinstance(plan.node, Forward)
        if plan.frontend.protocol is not Protocol.SCTP and not plan.source_ranges
        if _address(port, plan).ip and not plan.frontend.is_range
    ]
    return sorted(good, key=lambda each: each[1].kind)[:MAX_FRONTENDS]


def _samples(view: View) -> Frontends:
    """For each family: the DNS Service, a TCP ClusterIP, and a frontend for outside clients."""
    chosen: dict[object, tuple[PortView, FrontendPlan]] = {}
    for key in cluster_checks.dns_services(view):
        for port, plan in _usable(cluster_checks.dns_frontends(view, key)):
            chosen.setdefault((port.node.family, "dns"), (port, plan))
    for key in sorted(view.services, key=lambda key: (key != _API_SERVICE, key)):
        for port, plan in _usable(list(view.frontends(key))):
            if plan.frontend.protocol is Protocol.TCP and isinstance(plan.outside, Forward):
                is_inside = plan.kind is FrontendKind.CLUSTER_IP
                chosen.setdefault((port.node.family, is_inside), (port, plan))
    return list(chosen.values())


def _address(port: PortView, plan: FrontendPlan) -> Frontend:
    return replace(plan.frontend, ip=plan.frontend.ip or port.node.node_port_ip)


def _from_pods(view: View, tracer: Tracer, port: PortView, plan: FrontendPlan) -> Finding:
    """Test from a few local pods. One success is enough, as a NetworkPolicy may stop the rest."""
    to, stopped = _address(port, plan), []
    for pod in islice(pods.local_pods(view, port.node.family), MAX_PODS):
        outcome = tracer.send(port, plan, to, pod).outcome
        if outcome.result is Result.UNSEEN:
            return Finding("pod path", Status.WARN, outcome.cause, outcome.next_step)
        if not outcome.result.blames_node:
            return Finding("pod path", Status.OK, f"{port}/{to.protocol}")
        stopped.append(_fault("pod path", f"pod {format_ip(pod)}", port, to, outcome))
    cause = f"not tried: no {port.node.family} pod was found on this node"
    return stopped[0] if stopped else Finding("pod path", Status.NOTE, cause)


def _from_outside(tracer: Tracer, port: PortView, plan: FrontendPlan) -> Finding | None:
    """Test from a made-up outside client. A failure only warns: a firewall may admit others."""
    to, client = _address(port, plan), MADE_UP_CLIENTS[port.node.family]
    if plan.kind is FrontendKind.CLUSTER_IP or not isinstance(plan.outside, Forward):
        return None
    outcome = tracer.send(port, plan, to, client, contained=True).outcome
    if outcome.result is Result.UNSEEN:
        return Finding("outside path", Status.NOTE, outcome.cause, outcome.next_step)
    if not outcome.result.blames_node:
        return Finding("outside path", Status.OK, f"{port}/{to.protocol}")
    fault = _fault("outside path", f"a client such as {format_ip(client)}", port, to, outcome)
    return replace(fault, status=Status.WARN)


def _from_node(tracer: Tracer, port: PortView, plan: FrontendPlan) -> Finding | None:
    """Test from the node, and report only a rule that stops or diverts the packet."""
    to = _address(port, plan)
    outcome = tracer.send(port, plan, to, None).outcome
    return _fault("node path", "this node", port, to, outcome) if outcome.rules else None


def _fault(check: str, client: str, port: PortView, to: Frontend, outcome: Outcome) -> Finding:
    cause = f"from {client} to {port} at {to}: {outcome.cause}"
    if any(_NETWORK_POLICY.search(f"{rule.table} {rule.chain}") for rule in outcome.rules):
        return Finding(check, Status.WARN, cause, "Check that a NetworkPolicy means to do that.")
    return Finding(check, Status.FAIL, cause, outcome.next_step)


def _merged(findings: list[Finding]) -> Iterator[Finding]:
    """For each check, one line for all that pass, and one for each different fault."""
    for check in dict.fromkeys(each.check for each in findings):
        own = [each for each in findings if each.check == check]
        if passed := dict.fromkeys(each.cause for each in own if each.status is Status.OK):
            yield Finding(check, Status.OK, f"a packet is forwarded to {words.some(passed)}")
        faults = {e.cause.partition(": ")[2]: e for e in reversed(own) if e.status is not Status.OK}
        yield from reversed(faults.values())


def _mtu(frontends: Frontends) -> Iterator[Finding]:
    """Look for an MTU black hole, by pinging one endpoint on each node."""
    by_node: dict[object, bytes] = {}
    for port, plan in frontends:
        in_use = {address for pool in plan.pools for address in pool.endpoints}
        for address, endpoint in port.endpoints().items():
            if address in in_use and endpoint.node_name:
                by_node.setdefault((port.node.family, endpoint.node_name), address.ip)
    ips = list(by_node.values())[:MAX_PINGED]
    with ThreadPoolExecutor(MAX_PINGED) as threads:
        found = dict(zip(ips, threads.map(probes.mtu_black_hole, ips), strict=True))
    holes = {ip: hole for ip, hole in found.items() if hole}
    if holes:
        passes, mtu = min(holes.values())
        yield Finding(
            "mtu",
            Status.FAIL,
            f"packets of {passes} bytes reach {words.some(map(format_ip, holes))}, but "
            f"those of the route's MTU, {mtu}, vanish: connections open, and then hang",
            "Make the MTUs on that path agree, less any tunnel's header, "
            'and let ICMP "packet too big" through.',
        )
