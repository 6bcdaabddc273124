"""Where kube-proxy's live rules and the plan disagree."""

import ipaddress
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial

from kproxy.config.settings import IptablesFlavor
from kproxy.core.net import Cidr, Family
from kproxy.core.plan import Client, Forward, Frontend, FrontendPlan, PodRanges, Verdict
from kproxy.diagnosis import words
from kproxy.diagnosis.findings import Disagreement
from kproxy.diagnosis.view import FamilyView, View
from kproxy.kube_proxy.reading import iptables, ipvs, nftables, ruleset
from kproxy.kube_proxy.reading.ruleset import Handling, Outcome, Ruleset

NFTABLES, IPVS = "nftables", "ipvs"

# kube-proxy's rules by mode. There can be several, as an earlier mode may have left its rules.
LiveRules = dict[str, dict[Family, Ruleset]]

_ABSENT = Handling(dict.fromkeys(Client, ruleset.UNSERVED))


def read(view: View) -> LiveRules:
    """Read kube-proxy's rules in each mode that serves some frontend on this node."""
    readers: dict[str, Callable[[Family], Ruleset]] = {
        NFTABLES: nftables.read,
        **{f"iptables-{f}": partial(iptables.read, flavor=f) for f in IptablesFlavor},
        IPVS: lambda family: ipvs.read(family, set(_planned(view.families[family]))),
    }
    found = {mode: {f: reader(f) for f in Family} for mode, reader in readers.items()}
    return {mode: each for mode, each in found.items() if any(r.frontends for r in each.values())}


def compare(view: View, live: LiveRules) -> list[Disagreement]:
    disagreements: list[Disagreement] = []
    for family, each in view.families.items():
        planned = _planned(each)
        for mode, rulesets in live.items():
            theirs = rulesets[family].frontends
            for frontend in sorted(theirs.keys() | planned.keys()):
                service, plan = planned.get(frontend, (None, None))
                ours = _handling(plan, mode) if plan else _ABSENT
                disagreements += (
                    Disagreement(mode, family, service, str(frontend), clients, *change)
                    for change, clients in _changes(theirs.get(frontend, _ABSENT), ours)
                )
    return disagreements


def other_pod_ranges(view: View, live: LiveRules) -> Iterator[tuple[frozenset[Cidr], PodRanges]]:
    """The pod ranges of kube-proxy and of kproxy, wherever they differ."""
    for family, each in view.families.items():
        for theirs in {rulesets[family].pod_ranges for rulesets in live.values()}:
            ours = each.node.pods
            if theirs and isinstance(ours, PodRanges) and theirs != set(ours.cidrs):
                yield theirs, ours


def _planned(family: FamilyView) -> dict[Frontend, tuple[str, FrontendPlan]]:
    return {
        plan.frontend: (f"{key}:{port.port}", plan)
        for key, service in family.plans.items()
        for port, plan in service.frontends()
    }


def _handling(plan: FrontendPlan, mode: str) -> Handling:
    if mode != IPVS:
        return Handling({c: _outcome(plan.verdict(c)) for c in Client}, plan.source_ranges)
    # An IPVS virtual server treats all clients alike. So it is compared with the verdict for
    # outside clients or, if those are refused, with that for the node.
    verdict = plan.outside if isinstance(plan.outside, Forward) else plan.node
    outcome = _outcome(verdict) if isinstance(verdict, Forward) else ruleset.REJECTED
    return Handling(dict.fromkeys(Client, outcome._replace(masquerade=None)))


def _outcome(verdict: Verdict) -> Outcome:
    if isinstance(verdict, Forward):
        return Outcome("forwarded", frozenset(verdict.pool.endpoints), verdict.masquerade)
    return ruleset.REJECTED if verdict.rejects else ruleset.DROPPED


def _changes(
    theirs: Handling, ours: Handling
) -> Iterable[tuple[tuple[str, str], tuple[Client, ...]]]:
    """Each change in words, with the clients that it is for."""
    changes: dict[tuple[str, str], tuple[Client, ...]] = {}
    for client in Client:
        now, then = theirs.outcomes[client], ours.outcomes[client]
        if now != then:
            change = _describe(now, then), _describe(then, now)
            changes[change] = (*changes.get(change, ()), client)
    # kube-proxy writes no source ranges for a frontend with no endpoints.
    if _forwards(theirs.outcomes) and _forwards(ours.outcomes):
        ranges = theirs.source_ranges or (), ours.source_ranges or ()
        if _merged(ranges[0]) != _merged(ranges[1]):
            before, after = (f"open to {words.some(each) or 'anyone'}" for each in ranges)
            changes[before, after] = tuple(Client)
    return changes.items()


def _forwards(outcomes: Mapping[Client, Outcome]) -> bool:
    return any(outcome.endpoints for outcome in outcomes.values())


def _merged(ranges: Iterable[Cidr]) -> list[object]:
    networks = (ipaddress.ip_network(str(cidr)) for cidr in ranges)
    return list(ipaddress.collapse_addresses(networks))  # type: ignore[type-var]


def _describe(outcome: Outcome, other: Outcome) -> str:
    """Describe an outcome by how it differs from the other."""
    if not outcome.endpoints:
        return outcome.action
    phrases = []
    if own := sorted(outcome.endpoints - other.endpoints):
        shared = len(outcome.endpoints) - len(own)
        rest = f" and {words.count(shared, 'other')}" if shared else ""
        phrases.append(f"forwarded to {words.some(own, 3)}{rest}")
    elif outcome.endpoints != other.endpoints:
        phrases.append(f"forwarded to only {words.count(len(outcome.endpoints), 'endpoint')}")
    if other.endpoints and outcome.masquerade != other.masquerade:
        phrases.append("masqueraded" if outcome.masquerade else "client address kept")
    return ", ".join(phrases)
