"""Counts conntrack's entries by Service, endpoint and client, in one pass."""

import enum
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping

from msgspec import Struct
from msgspec.structs import replace

from kproxy.core import steering
from kproxy.core.net import Address, format_ip, parse_ip
from kproxy.core.plan import FrontendPlan
from kproxy.diagnosis.view import PortView, View
from kproxy.host.addresses import LazyLocalIps
from kproxy.host.sysctls import conntrack_usage
from kproxy.netfilter import conntrack

BUSIEST = 5


class State(enum.StrEnum):
    """The current state of the endpoint that a flow goes to."""

    IN_USE = "in use"
    TERMINATING = "terminating"
    NOT_READY = "not ready"
    # Ready, but this node sends it no new connection.
    NOT_USED = "not used"
    # `kproxy/drain` names it. It is drained once it has no connection left on this node.
    DRAINING = "draining"
    DRAINED = "drained"
    LEFT = "left"
    # The flow goes to the frontend's own address.
    UNTRANSLATED = "untranslated"


class EndpointCount(Struct, frozen=True):
    service: str
    # A number, or a range such as 8000-9000.
    port: str
    protocol: str
    endpoint: str
    node: str
    state: State
    live: int
    # The number of live connections that have had no reply.
    unanswered: int


class ClientCount(Struct, frozen=True):
    address: str
    count: int


class Report(Struct, frozen=True, rename="camel", omit_defaults=True):
    # The entries in the whole conntrack table, and its limit, which is 0 if there is none.
    entries: int
    limit: int
    live: int
    unanswered: int
    to_left_endpoints: int
    closed: int
    endpoints: list[EndpointCount]
    # The clients with the most live connections.
    clients: list[ClientCount]
    # The sources with the most entries that are closed, or are not for these Services.
    other_sources: list[ClientCount]
    # For other nodes: those that were counted, and why each of the rest could not be asked.
    nodes: list[str] = []
    unasked: dict[str, str] = {}


class _Port:
    """The live flows of one Service port, by where they go."""

    def __init__(self, view: PortView) -> None:
        self.view = view
        self.live: dict[Address, int] = {}
        self.unanswered: dict[Address, int] = {}

    def counts(self, *, idle_too: bool) -> Iterator[EndpointCount]:
        if not (self.live or idle_too):
            return
        plan, known = self.view.plan, self.view.endpoints()
        in_use = {address for pool in plan.pools().values() for address in pool.endpoints}
        fronts = {
            e.frontend.endpoint_for(Address(e.frontend.ip, e.frontend.port)) for e in plan.frontends
        }
        drained = {a for a, each in known.items() if each.idle == steering.DRAINED} - in_use
        for address in sorted({*self.live, *(in_use | drained if idle_too else ())}):
            if not (endpoint := known.get(address)):
                is_front = address in fronts or Address(b"", address.port) in fronts
                state = State.UNTRANSLATED if is_front else State.LEFT
            elif address in drained:
                state = State.DRAINING if address in self.live else State.DRAINED
            elif endpoint.terminating:
                state = State.TERMINATING
            elif not endpoint.ready:
                state = State.NOT_READY
            else:
                state = State.IN_USE if address in in_use else State.NOT_USED
            yield EndpointCount(
                str(self.view.service.key),
                plan.port_text,
                str(plan.protocol),
                str(address),
                endpoint.node_name if endpoint else "",
                state,
                self.live.get(address, 0),
                self.unanswered.get(address, 0),
            )


def count(view: View, chosen: Iterable[tuple[PortView, FrontendPlan]], *, idle_too: bool) -> Report:
    """Count the flows of the chosen frontends. `idle_too` also lists endpoints that have none."""
    ports: dict[int, _Port] = {}
    counted = {
        (port.node.family, plan.frontend): ports.setdefault(id(port.plan), _Port(port))
        for port, plan in chosen
    }
    clients, others, closed = Counter[bytes](), Counter[bytes](), 0
    for family, (node, _, _) in view.families.items():
        index, local_ips = view.index(family), LazyLocalIps(family)
        for flow in conntrack.all_flows(family):
            found = index.find(flow.destination, node, local_ips)
            front = found and found[1].frontend
            port = front and counted.get((family, front))
            if not (front and port) or conntrack.is_closed(flow):
                closed += port is not None
                others[flow.source] = others.get(flow.source, 0) + 1
                continue
            target = front.endpoint_for(flow.target)
            clients[flow.source] = clients.get(flow.source, 0) + 1
            port.live[target] = port.live.get(target, 0) + 1
            if not flow.answered:
                port.unanswered[target] = port.unanswered.get(target, 0) + 1
    endpoints = [each for port in ports.values() for each in port.counts(idle_too=idle_too)]
    entries, limit = conntrack_usage() or (0, 0)
    return Report(
        entries,
        limit,
        clients.total(),
        sum(each.unanswered for each in endpoints),
        sum(each.live for each in endpoints if each.state is State.LEFT),
        closed,
        sorted(endpoints, key=_unusual_first),
        _busiest(clients),
        _busiest(others),
    )


def merged(reports: Mapping[str, Report], unasked: dict[str, str]) -> Report:
    """The sum of several nodes' reports."""
    endpoints: dict[tuple[str, ...], EndpointCount] = {}
    # An endpoint is in use if any node uses it. Otherwise its busiest node gives its state.
    for each in sorted((e for r in reports.values() for e in r.endpoints), key=lambda e: -e.live):
        key = each.service, each.port, each.protocol, each.endpoint
        first = endpoints.get(key) or replace(each, live=0, unanswered=0)
        live, unanswered = first.live + each.live, first.unanswered + each.unanswered
        state = State.IN_USE if each.state is State.IN_USE else first.state
        # A node that was not asked may still have connections to it.
        state = State.DRAINING if unasked and state is State.DRAINED else state
        endpoints[key] = replace(first, live=live, unanswered=unanswered, state=state)

    def total(name: str) -> int:
        return sum(getattr(report, name) for report in reports.values())

    def busiest(name: str) -> list[ClientCount]:
        sources = Counter[bytes]()
        for source in (each for report in reports.values() for each in getattr(report, name)):
            sources[parse_ip(source.address)] += source.count
        return _busiest(sources)

    return Report(
        entries=total("entries"),
        limit=total("limit"),
        live=total("live"),
        unanswered=total("unanswered"),
        to_left_endpoints=total("to_left_endpoints"),
        closed=total("closed"),
        endpoints=sorted(endpoints.values(), key=_unusual_first),
        clients=busiest("clients"),
        other_sources=busiest("other_sources"),
        nodes=list(reports),
        unasked=unasked,
    )


def _unusual_first(each: EndpointCount) -> tuple[bool, int, int]:
    states = (State.LEFT, State.UNTRANSLATED, State.DRAINING, State.DRAINED)
    is_unusual = each.state in states or 2 * each.unanswered > each.live
    return not is_unusual, -each.live, -each.unanswered


def _busiest(sources: Counter[bytes]) -> list[ClientCount]:
    return [ClientCount(format_ip(ip), number) for ip, number in sources.most_common(BUSIEST)]
