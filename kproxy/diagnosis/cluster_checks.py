"""`doctor`'s checks of what the API server, or the manifests, say."""

import asyncio
from collections.abc import Iterator

from kproxy.core.net import Address, Protocol
from kproxy.core.objects import Key
from kproxy.core.plan import Forward, FrontendKind, FrontendPlan
from kproxy.diagnosis import dns, gaps, probes, words
from kproxy.diagnosis.findings import Finding, Status
from kproxy.diagnosis.view import PortView, View
from kproxy.errors import KproxyError

_MAX_DNS_ENDPOINTS = 16


def unreadable(error: KproxyError) -> Finding:
    next_step = "Mend this first: drift, cluster DNS and Services cannot be checked without it."
    return Finding("api", Status.FAIL, str(error), next_step)


def check_cluster(view: View, *, from_api: bool, queries: bool = True) -> Iterator[Finding]:
    services, name = words.count(len(view.services), "Service"), view.config.node_name
    if not from_api:
        yield Finding("api", Status.NOTE, f"no API server is in use; the files have {services}")
    elif name in view.nodes:
        yield Finding("api", Status.OK, f"read {services} and Node {name}")
    else:
        yield Finding(
            "api",
            Status.FAIL,
            f"the cluster has no Node {name}, so no endpoint counts as local",
            "Set --hostname-override to this node's name in `kubectl get nodes`.",
        )
    if servers := dns_services(view):
        yield from (_check_dns(view, key, queries=queries) for key in servers)
    elif from_api:
        yield Finding(
            "dns",
            Status.WARN,
            "no cluster DNS Service was found, so pods may be unable to look Services up",
            "Install CoreDNS, unless pods resolve names in another way.",
        )


def dns_services(view: View) -> list[Key]:
    return [key for key in sorted(view.services) if _is_cluster_dns(view, key)]


def dns_frontends(view: View, key: Key) -> list[tuple[PortView, FrontendPlan]]:
    """A DNS Service's ClusterIP frontends for UDP port 53, where pods send their queries."""
    return [
        (port, plan)
        for port, plan in view.frontends(key)
        if plan.kind is FrontendKind.CLUSTER_IP
        and (plan.frontend.protocol, plan.frontend.port) == (Protocol.UDP, dns.PORT)
    ]


def _is_cluster_dns(view: View, key: Key) -> bool:
    service = view.services[key]
    labelled = service.metadata.labels.get("k8s-app") == "kube-dns"
    if not (labelled or key.namespace in ("kube-system", "openshift-dns")):
        return False
    return any(p.plan.port == dns.PORT and not p.plan.is_range for p in view.ports(key))


def _check_dns(view: View, key: Key, *, queries: bool) -> Finding:
    in_use = set()
    for port, frontend in view.frontends(key):
        if port.plan.port != dns.PORT or port.plan.is_range:
            continue
        if gap := gaps.endpoint_gap(port):
            return Finding("dns", Status.FAIL, *gap)
        if not frontend.pools:
            cause = f"queries to {port} are {words.outcome(frontend.pod)}"
            return Finding("dns", Status.FAIL, cause, "Run a DNS pod on this node.")
        in_use |= {address for pool in frontend.pools for address in pool.endpoints}
    cause = f"{key} has {words.count(len(in_use), 'endpoint')} in use"
    frontends = dns_frontends(view, key) if queries else []
    for port, plan in frontends:
        if finding := asyncio.run(_query(port, plan)):
            return finding
    return Finding("dns", Status.OK, f"{cause}, and answers over UDP" if frontends else cause)


async def _query(port: PortView, plan: FrontendPlan) -> Finding | None:
    """Send a DNS query through the Service and to each endpoint; return a finding if any fails."""
    front = Address(plan.frontend.ip, plan.frontend.port)
    pool = plan.node.pool.endpoints if isinstance(plan.node, Forward) else ()
    endpoints = pool[:_MAX_DNS_ENDPOINTS]
    through, *direct = await asyncio.gather(
        *(probes.ask_dns(server, front.ip) for server in (front, *endpoints))
    )
    if bad := [f"{a} ({why})" for a, why in zip(endpoints, direct, strict=True) if why]:
        # A server that answers with a DNS error is reachable, and may only lack the reverse zone.
        reached = all(why.removeprefix("answers ") in ("", *dns.ERRORS.values()) for why in direct)
        cause = f"a UDP query fails at {len(bad)} of {port}'s {len(endpoints)} endpoints"
        return Finding(
            "dns",
            Status.WARN if reached else Status.FAIL,
            f"{cause}: {words.some(bad)}",
            f"Read the DNS pods' logs, and run `kproxy trace {port}/udp`.",
        )
    if through:
        cause = f"a UDP query to {port} at {front} fails ({through}), though its endpoints answer"
        return Finding("dns", Status.FAIL, cause, f"Run `kproxy trace {port}/udp`.")
    return None
