"""Which tracked flows the plan no longer allows.

Only a flow's first packet meets the rules. The rest follow its conntrack entry, which a steady
sender keeps alive for ever, even when it leads nowhere.
"""

import enum
from collections.abc import Callable, Container, Iterator
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from kproxy.core.applied import Applied
from kproxy.core.frontends import FrontendIndex
from kproxy.core.net import Address, Family, Protocol, parse_ip
from kproxy.core.plan import Forward, Frontend, FrontendPlan, Pool, Verdict
from kproxy.core.sorted_addresses import contains, difference

# Each selector costs a walk of conntrack's table, so more endpoints are found by their frontend.
_MOST_TARGETS = 4

# The outside clients that `doctor` sends as. They are from the documentation ranges.
MADE_UP_CLIENTS = {
    Family.IPV4: parse_ip("198.51.100.251"),
    Family.IPV6: parse_ip("2001:db8:ffff::fb"),
}


class Connection(NamedTuple):
    """A connection, as its client sees it."""

    client: Address
    destination: Frontend

    @property
    def is_made_up(self) -> bool:
        """Whether `doctor` sent it and then dropped it, so that no endpoint could answer."""
        return self.client.ip in MADE_UP_CLIENTS.values()


class Flow(Struct, frozen=True, gc=False):
    """A conntrack entry."""

    source: bytes
    source_port: int
    # What the client asked for, which need not be any Service's.
    destination: Frontend
    # Where its packets go.
    target: Address
    answered: bool
    # The kernel's own description, by which it finds the entry again.
    handle: bytes = b""

    @property
    def connection(self) -> Connection:
        return Connection(Address(self.source, self.source_port), self.destination)

    @property
    def translated(self) -> bool:
        return self.target.ip != self.destination.ip or self.target.port != self.destination.port


class End(enum.Enum):
    """One of a flow's addresses."""

    SOURCE = enum.auto()
    DESTINATION = enum.auto()
    TARGET = enum.auto()


class Selector(NamedTuple):
    """A protocol's flows: all, or those with this address at one end. No IP or no port is any."""

    protocol: Protocol
    end: End | None = None
    ip: bytes = b""
    port: int = 0

    @classmethod
    def at(cls, frontend: Frontend, end: End) -> "Selector":
        return cls(frontend.protocol, end, frontend.ip, 0 if frontend.is_range else frontend.port)


class StaleFlowFilter(Struct, frozen=True):
    """Judges flows by one family's plans. It asks about the host only when it must."""

    applied: Applied
    # Frontends whose rules may be newer than their flows.
    changed: Container[Frontend]
    # Frontends whose rules were removed. A flow that kube-proxy translated has no label, so only
    # this shows that it was a Service's.
    gone: FrontendIndex[bool]
    local_ips: Container[bytes]
    # Whether a flow has the conntrack label that our rules set when they translate.
    labelled: Callable[[Flow], bool]
    # The UDP ports that the node's own sockets have.
    bound_ports: Callable[[], Container[int]]

    def is_stale(self, flow: Flow) -> bool:
        destination = flow.destination
        if flow.answered and destination.protocol is not Protocol.UDP:
            return False
        plan = self._plan_at(destination)
        if plan is None:
            return self._lost_its_frontend(flow) if flow.translated else self._hides_frontend(flow)
        if flow.answered and not flow.translated and not self._takes_over(plan):
            return False
        if plan.frontend.last_port:
            as_pooled = replace(flow, target=plan.frontend.endpoint_for(flow.target))
            return flow.target.port != destination.port or not self._allows(plan, as_pooled)
        return not self._allows(plan, flow)

    def is_stale_from_any_source(self, flow: Flow) -> bool:
        """Whether every UDP flow with this one's destination and target is stale."""
        if not (flow.translated and flow.destination.protocol is Protocol.UDP):
            return False
        if plan := self._plan_at(flow.destination):
            target = plan.frontend.endpoint_for(flow.target)
            return not any(_leads_to(verdict, target) for verdict in _verdicts(plan))
        return bool(self.gone.find(flow.destination, self.applied.node, self.local_ips))

    def _plan_at(self, destination: Frontend) -> FrontendPlan | None:
        served = self.applied.frontend_at(destination, self.local_ips)
        return served.plan if served else None

    def _hides_frontend(self, flow: Flow) -> bool:
        """Whether a program on the node, since stopped, began this UDP flow *from* a frontend.

        Its peer's packets to that frontend count as replies, and never meet the rules.
        """
        if flow.destination.protocol is not Protocol.UDP:
            return False
        plan = self._plan_at(Frontend(flow.source, Protocol.UDP, flow.source_port))
        return (
            plan is not None
            and self._takes_over(plan)
            and flow.source in self.local_ips
            and flow.source_port not in self.bound_ports()
        )

    def _takes_over(self, plan: FrontendPlan) -> bool:
        """Whether UDP flows that another server has had should now move to the Service.

        Under rules that have not changed, such a flow is one that another program exempts.
        """
        forwards = any(isinstance(verdict, Forward) for verdict in _verdicts(plan))
        return forwards and plan.frontend in self.changed

    def _lost_its_frontend(self, flow: Flow) -> bool:
        """Whether a translated flow of no frontend was a Service's, and not another program's."""
        node, destination = self.applied.node, flow.destination
        if self.gone.find(destination, node, self.local_ips):
            return True
        served = self.applied.frontends.get(destination.as_node_port())
        if served and any(_leads_to(verdict, flow.target) for verdict in _verdicts(served.plan)):
            # An address that only a route makes local is not in `local_ips`, but is still served.
            if node.serves_node_ports_on(destination.ip):
                return False
            return node.is_local(destination.ip, self.local_ips) or self.labelled(flow)
        return self.labelled(flow)

    def _allows(self, plan: FrontendPlan, flow: Flow) -> bool:
        if not plan.admits(flow.source):
            return False
        target = flow.target
        verdict = _leads_to(plan.pod, target)
        if verdict == _leads_to(plan.node, target) == _leads_to(plan.outside, target):
            return verdict
        clients = self.applied.node.clients_at(flow.source, self.local_ips)
        return any(_leads_to(plan.verdict(client), target) for client in clients)


def maybe_stale(before: FrontendPlan | None, after: FrontendPlan | None) -> Iterator[Selector]:
    """The flows that this change to a frontend can leave stale."""
    plan = after or before
    assert plan
    front = plan.frontend
    to_it, from_it = (Selector.at(front, end) for end in (End.DESTINATION, End.SOURCE))
    if before is None or after is None or before.source_ranges != after.source_ranges:
        yield from (to_it, from_it) if after else (to_it,)
        return
    for old, new in zip(_verdicts(before), _verdicts(after), strict=True):
        if isinstance(old, Forward) and isinstance(new, Forward):
            left = _left(old.pool, new.pool)
            if len(left) > _MOST_TARGETS:
                yield to_it
            else:
                yield from (Selector(front.protocol, End.TARGET, e.ip, e.port) for e in left)
        elif isinstance(new, Forward):
            yield from (to_it, from_it)
        elif isinstance(old, Forward):
            yield to_it


def _left(old: Pool, new: Pool) -> list[Address]:
    left = difference(old.endpoints, new.endpoints)[0] + difference(old.draining, new.draining)[0]
    return [endpoint for endpoint in left if not _allows(new, endpoint)]


def _verdicts(plan: FrontendPlan) -> tuple[Verdict, Verdict, Verdict]:
    return plan.pod, plan.node, plan.outside


def _leads_to(verdict: Verdict, target: Address) -> bool:
    return isinstance(verdict, Forward) and _allows(verdict.pool, target)


def _allows(pool: Pool, target: Address) -> bool:
    return contains(pool.endpoints, target) or contains(pool.draining, target)
