"""One trace of a Service, from sending its packet to the outcome."""

from collections.abc import Callable, Container, Iterable, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from kproxy import kube_proxy
from kproxy.core.net import Family, Protocol, format_ip
from kproxy.core.plan import Frontend, FrontendPlan, Refusal
from kproxy.diagnosis import gaps, words
from kproxy.diagnosis.tracing import legacy, senders
from kproxy.diagnosis.tracing.capture import Capture, capture
from kproxy.diagnosis.tracing.outcome import Outcome, Reader, Result, Step
from kproxy.diagnosis.tracing.table import Selector
from kproxy.diagnosis.view import PortView
from kproxy.netfilter.nft.library import Library
from kproxy.netfilter.nftrace import Packet

_ARRIVAL_SECONDS = 0.5

Frontends = Sequence[tuple[PortView, FrontendPlan]]


class Trace(NamedTuple):
    """The result of tracing one connection."""

    outcome: Outcome
    # The steps are computed on demand, because listing a rule's text is slow.
    steps: Iterable[Step]


class Tracer:
    """Traces connections to Services. An endpoint has `answer_timeout` seconds to answer."""

    def __init__(self, node_ips: Container[bytes], answer_timeout: float) -> None:
        self._library, self._node_ips, self._patience = Library(), node_ips, answer_timeout
        self._counters = {family: legacy.Counters(family) for family in Family}

    def send(
        self,
        port: PortView,
        plan: FrontendPlan,
        to: Frontend,
        client: bytes | None,
        *,
        contained: bool = False,
    ) -> Trace:
        """Trace a new TCP or UDP connection from `client`, or from the node if that is None."""
        sender = (
            senders.on_behalf_of(client, to, contained=contained)
            if client
            else senders.from_node(to)
        )
        with sender as (selector, send):
            captured = capture(
                self._library,
                [selector],
                send,
                wait=_ARRIVAL_SECONDS,
                answer_timeout=self._patience,
            )
        if captured.request:
            return self._read(captured, [(port, plan)])
        if client:
            error = captured.send_error
            why = (
                f"{error.strerror}; it takes a route to it, NET_RAW, and tc's u32 and mirred"
                if error
                else "it was taken before netfilter, as by a tc or eBPF program"
            )
            cause = f"cannot send a packet as {format_ip(client)}: {why}"
            advice = "Run `kproxy trace` with --wait, and connect from the client yourself."
            return Trace(Outcome(Result.UNSEEN, cause, advice), [])
        # The kernel routes a local packet before any rule can translate it.
        cause = f"this node has no route to {format_ip(to.ip)}, so its own programs cannot send"
        advice = "Add a default route, or a route for the Service range through any interface."
        if not captured.send_error:
            cause, advice = "the packet met no netfilter hook", "Look for eBPF that takes Services."
        return Trace(Outcome(Result.UNROUTABLE, cause, advice), [])

    def wait(
        self, frontends: Frontends, source: bytes | None, seconds: float, ready: Callable[[], None]
    ) -> Trace:
        """Trace the next attempt of a client, or of any. `ready` is called when tracing is on."""
        by_family: dict[Family, list[Frontend]] = {}
        for port, plan in frontends:
            by_family.setdefault(port.node.family, []).append(plan.frontend)
        selectors = [Selector(family, own, source) for family, own in by_family.items()]
        captured = capture(
            self._library, selectors, ready, wait=seconds, answer_timeout=self._patience
        )
        if captured.request:
            return self._read(captured, frontends)
        client = f" from {format_ip(source)}" if source else ""
        cause = f"no attempt{client} reached this node's rules in {seconds:g} s"
        advice = (
            "If one was made, it went to another node, was lost on the way, or came from another "
            "address. Check the load balancer and the network's firewall."
        )
        return Trace(Outcome(Result.UNSEEN, cause, advice), [])

    def _read(self, captured: Capture, frontends: Frontends) -> Trace:
        family = Family.of(captured.request[0].packet.source.ip)
        endpoints = {a for _, plan in frontends for pool in plan.pools for a in pool.endpoints}
        reader = Reader(self._library, captured, self._counters[family], endpoints)
        outcome = reader.outcome()
        if outcome.rules and all(rule.is_ours for rule in outcome.rules):
            outcome = self._as_planned(outcome, captured.request[0].packet, frontends)
        elif kube_proxy.has_synced(family):
            outcome = _under_kube_proxy(outcome)
        return Trace(outcome, reader.steps())

    def _as_planned(self, outcome: Outcome, packet: Packet, frontends: Frontends) -> Outcome:
        """Add why the plan refuses a packet that one of kproxy's own rules has stopped."""
        source, destination = packet.source.ip, packet.destination
        asked = Frontend(destination.ip, Protocol(packet.protocol), destination.port)
        for port, plan in frontends:
            ours = plan.frontend.covers(replace(asked, ip=plan.frontend.ip and asked.ip))
            if not ours or port.node.family is not Family.of(source):
                continue
            verdict = plan.verdict(port.node.clients_at(source, self._node_ips)[-1])
            if not plan.admits(source):
                verdict = Refusal.SOURCE_RANGE
            if isinstance(verdict, Refusal):
                gap = gaps.endpoint_gap(port) if verdict is Refusal.NO_ENDPOINTS else None
                why = gap.cause if gap else words.outcome(verdict).partition(": ")[2]
                advice = gap.next_step if gap else f"See `kproxy explain {port}`."
                return replace(outcome, cause=f"{why}; {outcome.cause}", next_step=advice)
        return replace(outcome, next_step="That rule is kproxy's. Run `kproxy diff`.")


def _under_kube_proxy(outcome: Outcome) -> Outcome:
    """Add that kproxy has yielded, so that nobody takes this outcome for its plan's."""
    if any(rule.is_kube_proxys for rule in outcome.rules):
        advice = "That rule is kube-proxy's. Check the Service's endpoints, and kube-proxy's log."
        outcome = replace(outcome, next_step=advice)
    note = "kube-proxy's rules serve this node, not kproxy's"
    return replace(outcome, cause=f"{outcome.cause}; {note}")
