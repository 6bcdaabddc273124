"""Says what became of a traced packet, and which rule or setting is the cause."""

import enum
import errno
from collections.abc import Collection, Iterator
from contextlib import suppress
from functools import cache
from itertools import islice, pairwise

from msgspec import Struct

from kproxy import kube_proxy
from kproxy.backends.base import TABLE
from kproxy.core.net import Address, Family, Protocol, format_ip
from kproxy.diagnosis import conntrack_check, dns, words
from kproxy.diagnosis.tracing import legacy, rules, table
from kproxy.diagnosis.tracing.capture import Capture, PacketTrace, TraceEntry
from kproxy.diagnosis.tracing.rules import Rule
from kproxy.host import routes
from kproxy.host.sysctls import read_sysctl
from kproxy.netfilter.iptables import shared_chains
from kproxy.netfilter.iptables.saved import BUILT_IN
from kproxy.netfilter.nft.library import Library
from kproxy.netfilter.nftrace import Packet, Verdict

_PORT_UNREACHABLE = {Family.IPV4: (3, 3), Family.IPV6: (1, 4)}
_ICMP_ERRORS = {
    Family.IPV4: {(3, 0): "no route", (3, 1): "host unreachable", (11, 0): "a routing loop"}
    | dict.fromkeys([(3, 9), (3, 10), (3, 13)], "prohibited by a firewall"),
    Family.IPV6: {(1, 0): "no route", (1, 3): "host unreachable", (3, 0): "a routing loop"}
    | dict.fromkeys([(1, 1), (1, 5), (1, 6)], "prohibited by a firewall"),
}
_ROUTE_ERRORS = {errno.EINVAL: "a blackhole route", errno.EACCES: "a prohibit route"}
_TRANSLATING = ("dnat", "redirect", "netmap")
_BYPASSING_NAT = ("notrack", "--notrack", "tproxy")
# A packet that is seen in one of these tables and chains has reached the proxy's destination NAT.
_PROXY_NAT = {("nat", shared_chains.SERVICES), (TABLE, "serve"), (kube_proxy.NFT_TABLE, "services")}
_CHANGE_RULE = "Change that rule, or accept this traffic ahead of it in the same table."


class Result(enum.StrEnum):
    ANSWERED = "answered"
    # The packet has left for an endpoint that need not answer.
    SENT = "sent"
    # This node stopped or diverted the packet.
    DROPPED = "dropped"
    REJECTED = "rejected"
    STOLEN = "stolen"
    UNTRANSLATED = "untranslated"
    UNROUTABLE = "unroutable"
    # This node's rules are not at fault.
    REFUSED = "refused"
    UNANSWERED = "unanswered"
    UNSEEN = "unseen"

    @property
    def is_good(self) -> bool:
        return self in (Result.ANSWERED, Result.SENT)

    @property
    def blames_node(self) -> bool:
        return not self.is_good and self not in (Result.REFUSED, Result.UNANSWERED, Result.UNSEEN)


class Step(Struct, frozen=True, rename="camel"):
    """A hook that a packet went through, with the packet's headers at the end of that hook."""

    # "request" or "answer".
    packet: str
    hook: str
    source: str
    destination: str
    in_interface: str
    out_interface: str
    # The nftables and iptables-nft rules that gave a verdict. Of kproxy's, only those that drop.
    rules: list[Rule]


class Outcome(Struct, frozen=True, rename="camel"):
    """What became of a packet, why, and what the user can do about it."""

    result: Result
    cause: str
    next_step: str = ""
    # The rule at fault. Several if iptables-legacy's counters cannot tell which.
    rules: list[Rule] = []


class Reader:
    """Interprets a capture that has a request. `endpoints` are the Service's, from the plan."""

    def __init__(
        self,
        library: Library,
        capture: Capture,
        counters: legacy.Counters,
        endpoints: Collection[Address],
    ) -> None:
        self._library, self._endpoints = library, endpoints
        self._counted = cache(counters.advance)
        self._request, self._answer = capture.request, capture.answer
        self._is_uninserted = capture.is_uninserted
        self._named: dict[object, Rule] = {}

    def steps(self) -> Iterator[Step]:
        for name, trace in (("request", self._request), ("answer", self._answer)):
            hooks: dict[str, list[TraceEntry]] = {}
            for entry in trace[1:]:
                hooks.setdefault(entry.hook, []).append(entry)
            for hook, entries in hooks.items():
                packet = entries[-1].packet
                yield Step(
                    name,
                    hook,
                    str(packet.source),
                    str(packet.destination),
                    routes.link_name(packet.iif),
                    routes.link_name(packet.oif),
                    [self._rule(each) for each in entries if _gives_verdict(each)],
                )

    def outcome(self) -> Outcome:
        request, answer = self._request, self._answer
        asked, target = request[0].packet.destination, request[-1].packet.destination
        if others := self._others_dnat():
            cause = f"sent to {target}, before kproxy's rules saw it, by {_either(others)}"
            advice = "Remove that rule, or move it behind kproxy's. A hostPort makes such rules."
            return Outcome(Result.STOLEN, cause, advice, others)
        if not request.completed:
            lost = self._lost(request, "")
            # A ClusterIP that is exempt from NAT may then have no route, or meet iptables mode's
            # reject for unknown ports. The exemption is the cause of both.
            by_us = lost.result is Result.REJECTED and all(rule.is_ours for rule in lost.rules)
            if asked == target and self._endpoints and (by_us or lost.result is Result.UNROUTABLE):
                return self._exempted() or lost
            return lost
        if request.dropped and asked != target:
            # The trace's own table drops a packet with a made-up source, after every other chain.
            return Outcome(Result.SENT, f"it was about to leave for {target}")
        if asked == target and not (answer and _is_acceptance(answer[0].packet)):
            cause = "no rule sent it to an endpoint"
            return self._exempted() or Outcome(Result.UNTRANSLATED, cause, "Run `kproxy doctor`.")
        if not answer:
            return self._unanswered()
        if not _is_acceptance(answer[0].packet):
            return self._refused()
        if not answer.completed:
            return self._lost(answer, f"{target} answered, but the answer was ")
        return Outcome(Result.ANSWERED, f"{target} answered")

    def _rule(self, entry: TraceEntry) -> Rule:
        key = entry.event[1:5]
        if key not in self._named:
            self._named[key] = rules.rule_of(self._library, entry.event)
        return self._named[key]

    def _matched(self, entries: list[TraceEntry], *statements: str) -> list[Rule]:
        """Another program's last nftables or iptables-nft rule with one of these statements."""
        met = (self._rule(each) for each in reversed(entries) if _is_others_rule(each))
        return list(islice((rule for rule in met if rule.has(*statements)), 1))

    def _legacy_matched(self, last: TraceEntry, *statements: str) -> list[Rule]:
        """The iptables-legacy rules with one of these statements that may have matched."""
        return legacy.candidates(self._counted(), last.hook, last.packet, *statements)

    def _others_dnat(self) -> list[Rule]:
        """The rules that translated the destination, unless they are kproxy's or kube-proxy's."""
        for index, (before, after) in enumerate(pairwise(self._request), 1):
            if before.packet.destination != after.packet.destination:
                ending = [e for e in self._request[:index] if e.event.verdict is Verdict.ACCEPT]
                found = self._matched(ending, *_TRANSLATING)
                if not found and after.packet.destination not in self._endpoints:
                    found = self._legacy_matched(before, *_TRANSLATING)
                return [] if any(r.is_ours or r.is_kube_proxys for r in found) else found
        return []

    def _lost(self, trace: PacketTrace, subject: str) -> Outcome:
        """Why a packet did not get through the node."""
        last = trace[-1]
        if last.point == table.END:
            cause, advice = _unrouted(last.packet)
            return Outcome(Result.UNROUTABLE, f"{subject}not passed on: {cause}", advice)
        if last.event.verdict in (Verdict.DROP, Verdict.STOLEN, Verdict.QUEUE):
            found = [self._rule(last)]
        else:
            found = self._legacy_matched(last, "drop", "reject", "nfqueue")
        if not found:
            cause, advice = _dropped_by_no_rule(trace)
            return Outcome(Result.DROPPED, f"{subject}dropped {cause}", advice)
        if last.event.verdict is Verdict.QUEUE or all(r.has("queue", "nfqueue") for r in found):
            cause = f"{subject}queued for a program that did not pass it on, by {_either(found)}"
            advice = "That program often enforces NetworkPolicy. Check the policies and its log."
            return Outcome(Result.DROPPED, cause, advice, found)
        result = Result.REJECTED if all(rule.has("reject") for rule in found) else Result.DROPPED
        if last.event.verdict is Verdict.STOLEN:
            result = Result.STOLEN
        return Outcome(result, f"{subject}{result} by {_either(found)}", _CHANGE_RULE, found)

    def _exempted(self) -> Outcome | None:
        """Name another program's rule that kept an untranslated request from the proxy's NAT."""
        entries = [each for each in self._request if each.hook == self._request[1].hook]
        found = self._matched(entries, *_BYPASSING_NAT)
        found = found or self._legacy_matched(entries[-1], *_BYPASSING_NAT)
        if not found and _PROXY_NAT.isdisjoint((e.event.table, e.event.chain) for e in entries):
            met = [self._rule(e) for e in entries if e.event.table == "nat" and _is_others_rule(e)]
            met += self._legacy_matched(entries[-1], "accept", "return")
            found = list(filter(_ends_nat, met))
        if not found:
            return None
        cause = f"kept from NAT, and so from every endpoint, by {_either(found)}"
        return Outcome(Result.UNTRANSLATED, cause, "Exempt Services from that rule.", found)

    def _unanswered(self) -> Outcome:
        packet = self._request[-1].packet
        target, ip = packet.destination, format_ip(packet.destination.ip)
        if self._is_uninserted:
            cause = f"dropped by conntrack, as no source port is free for a connection to {target}"
            return Outcome(Result.DROPPED, cause, words.MORE_SOURCE_PORTS)
        link = routes.link_name(packet.oif)
        went = f"left by {link} for {target}" if link else f"was delivered to {target} on this node"
        hop = target.ip
        with suppress(OSError):  # Only policy routing may know a route to the endpoint.
            hop = routes.route_to(hop, packet.mark).gateway or hop
        if link and routes.neighbours().get(hop) is False:
            cause = f"it was to leave for {target}, but {format_ip(hop)} is not found on {link}"
            return Outcome(Result.UNANSWERED, cause, f"Check that it exists: ip route get {ip}")
        asked = self._request[0].packet.destination
        if packet.protocol == Protocol.UDP and asked.port != dns.PORT:
            return Outcome(Result.SENT, f"it {went}; no answer came, and UDP needs none")
        advice = (
            "This node's rules let it through. Check the pod's accept queue and NetworkPolicy, "
            f"the network on the way, and the route back to {format_ip(packet.source.ip)}."
        )
        return Outcome(Result.UNANSWERED, f"it {went}, and no answer came", advice)

    def _refused(self) -> Outcome:
        target, packet = self._request[-1].packet.destination, self._answer[0].packet
        family, sender = Family.of(target.ip), format_ip(packet.source.ip)
        closed = packet.is_reset or packet.icmp == _PORT_UNREACHABLE[family]
        if closed and packet.source.ip == target.ip:
            advice = words.check_listener(target.port)
            if len(self._endpoints) > 1:
                advice += " `kproxy doctor` tells which, by trying the other endpoints."
            return Outcome(Result.REFUSED, f"nothing listens at {target}", advice)
        kind = packet.icmp or (0, 0)
        error = _ICMP_ERRORS[family].get(kind, "ICMP type {} code {}".format(*kind))
        cause = f"it left for {target}, and {sender} answered: {error}"
        return Outcome(Result.REFUSED, cause, f"Check the routes and the firewall at {sender}.")


def _is_others_rule(entry: TraceEntry) -> bool:
    event = entry.event
    is_ours = event.table.startswith(table.PREFIX) or rules.is_ours(event.table, event.chain)
    return event.handle is not None and not is_ours


def _gives_verdict(entry: TraceEntry) -> bool:
    verdict = None if entry.point else entry.event.verdict
    return verdict is Verdict.DROP or (verdict is not None and _is_others_rule(entry))


def _ends_nat(rule: Rule) -> bool:
    """Whether another program's rule takes a packet out of iptables' nat table untranslated."""
    ends = rule.has("accept") or (rule.has("return") and rule.chain in BUILT_IN)
    return ends and rule.table == "nat" and not rule.is_ours


def _is_acceptance(packet: Packet) -> bool:
    return not (packet.is_reset or packet.icmp)


def _either(found: list[Rule]) -> str:
    return " or ".join(map(str, found[:3])) + (" or others" if found[3:] else "")


def _dropped_by_no_rule(trace: PacketTrace) -> tuple[str, str]:
    """The cause and the next step, for a packet that no rule has dropped."""
    _, hook, point, _ = next(each for each in reversed(trace) if each.point)
    if point == table.START and hook in ("prerouting", "output") and conntrack_check.is_full():
        cause = "by conntrack, whose table is full"
        return cause, "Raise --conntrack-max-per-core. `kproxy connections` shows who fills it."
    advice = "Look for a kernel module there, such as IPVS, and at the drops in `conntrack -S`."
    return f"in the {hook} hook, by no rule of nftables or iptables", advice


def _unrouted(packet: Packet) -> tuple[str, str]:
    """The cause and the next step, for a packet that was lost between two hooks."""
    source, destination = format_ip(packet.source.ip), format_ip(packet.destination.ip)
    link, is_ipv4 = routes.link_name(packet.iif), len(packet.source.ip) == 4
    try:
        is_local = routes.route_to(packet.destination.ip, packet.mark).is_local
    except OSError as error:
        kind = _ROUTE_ERRORS.get(error.errno or 0, "no route")
        return f"this node has {kind} to {destination}", "Check the pod network's routes: ip route"
    forwarding = f"net/ipv4/conf/{link}/forwarding" if is_ipv4 else "net/ipv6/conf/all/forwarding"
    if link and not is_local and read_sysctl(forwarding) == 0:
        return f"forwarding is off for {link}", f"sysctl -w {forwarding}=1"
    names = [f"net/ipv4/conf/{each}/rp_filter" for each in ("all", link)]
    if link and is_ipv4 and (mode := max(read_sysctl(name) or 0 for name in names)):
        try:
            back = routes.link_name(routes.route_to(packet.source.ip).interface)
        except OSError:
            back = ""
        if not back or (back != link and mode == 1):
            way = f"the route back is by {back}" if back else "there is no route back"
            cause = f"rp_filter refuses {source} on {link}, as {way}"
            loosen = f", or loosen the check: sysctl -w {names[1]}=2" if back else "."
            return cause, f"Route {source} by {link}{loosen}"
    question = f"ip route get {destination} from {source}" + (f" iif {link}" if link else "")
    return "routing dropped it", f"Check its size, TTL and policy routing: {question}"
