"""One node's answer to `top`, from conntrack and from what its daemon has applied and counted."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from kproxy.core.applied import Applied
from kproxy.core.endpoint_health import HealthReport
from kproxy.core.net import Protocol, format_ip
from kproxy.core.objects import Key
from kproxy.core.traffic import BYTES, FAILURES, HANDSHAKES, Measure, Recent
from kproxy.diagnosis.top import ENOUGH, Load, Peer, ServiceLoad, Top, in_order
from kproxy.host.addresses import LazyLocalIps
from kproxy.host.sysctls import conntrack_usage
from kproxy.netfilter import conntrack

# Of a larger table, about this many entries are read.
MAX_ENTRIES = 50_000
MAX_CLIENTS = 200


def read(
    families: Sequence[Applied], recent: Recent | None, health: HealthReport, only: Key | None
) -> Top:
    """Every Service that has traffic, or `only` one with its endpoints and clients."""
    node, every = families[0].node.name, 1 + (conntrack_usage() or (0, 0))[0] // MAX_ENTRIES
    services: dict[str, ServiceLoad] = {}
    endpoints = {peer.address: peer for peer in _known(families, only)} if only else {}
    clients: dict[str, Peer] = {}

    def add(service: str, load: Load, endpoint: str, client: str = "") -> None:
        if only and service != str(only):
            return
        services.setdefault(service, ServiceLoad(service=service)).add(load)
        if only and endpoint:
            endpoints.setdefault(endpoint, Peer(address=endpoint)).add(load)
        if client:
            clients.setdefault(client, Peer(address=client, node=node)).add(load)

    for applied in families:
        for (key, endpoint, client, waits), count in _live(applied, only, every).items():
            # A sample must not make many of one handshake that happened to be under way.
            scale = 1 if waits and count < ENOUGH else every
            load = Load(live=count * scale, unanswered=count * scale * waits)
            add(str(key), load, *(format_ip(ip) if ip else "" for ip in (endpoint, client)))
    for service, by_endpoint in recent.services.items() if recent else ():
        for address, counts in by_endpoint.items():
            add(service, _rates(counts, max(recent.seconds if recent else 0, 1)), address)
    if only:
        own = services.setdefault(str(only), ServiceLoad(service=str(only)))
        failures = (f for each in health.services if each.key == only for f in each.failures)
        for address in endpoints.keys() & {format_ip(each.endpoint.ip) for each in failures}:
            endpoints[address].failing_on = 1
        own.endpoints = list(endpoints.values())
        own.clients = in_order(clients.values(), "connections")[:MAX_CLIENTS]
    return Top(
        nodes=[node],
        services=list(services.values()),
        without_service_metrics=[node] * (recent is None),
        sampled=[node] * (every > 1),
    )


def _known(families: Sequence[Applied], key: Key) -> Iterator[Peer]:
    for applied in families:
        for endpoint in (each for info in applied.slices.get(key, ()) for each in info.endpoints):
            yield Peer(address=format_ip(endpoint.ip), node=endpoint.node_name)


def _live(
    applied: Applied, only: Key | None, every: int
) -> Counter[tuple[Key, bytes, bytes, bool]]:
    """The live entries by Service, for `only` by endpoint and client, and by whether they wait."""
    family, live = applied.node.family, Counter[tuple[Key, bytes, bytes, bool]]()
    local_ips = LazyLocalIps(family)
    for flow in conntrack.translated_flows(family, every) if applied.plans else ():
        served = applied.frontend_at(flow.destination, local_ips)
        if served and only in (None, key := served.service.key) and not conntrack.is_closed(flow):
            # A UDP flow needs no answer.
            waits = not flow.answered and flow.destination.protocol is not Protocol.UDP
            ends = (flow.target.ip, flow.source) if only else (b"", b"")
            live[key, *ends, waits] += 1
    return live


def _rates(counts: Mapping[Measure, int], seconds: float) -> Load:
    def rate(*measures: Measure) -> float:
        return sum(counts.get(each, 0) for each in measures) / seconds

    return Load(
        connections_per_second=rate(Measure.CONNECTIONS),
        failures_per_second=rate(*FAILURES),
        saved_per_second=rate(Measure.SAVED),
        bytes_per_second=rate(*BYTES),
        handshakes=[counts.get(each, 0) for each in HANDSHAKES],
    )
