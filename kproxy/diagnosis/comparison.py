"""The difference between two rulesets: by Service, in words and in lines."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from msgspec import Struct

from kproxy.backends.base import Listing, Renderer
from kproxy.core.net import Family
from kproxy.core.objects import Key
from kproxy.core.plan import Client, Frontend, FrontendPlan, NodePlan, PortPlan, ServicePlan
from kproxy.diagnosis import words


class Side(NamedTuple):
    """One of two rulesets that are compared."""

    listing: Listing
    # This is empty for the kernel's side, which has rules but no plans.
    plans: Mapping[Key, ServicePlan] = {}


class Difference(Struct, kw_only=True):
    """How one Service's rules differ, in words and in lines."""

    # None for the rules that no one Service owns.
    service: str | None
    family: Family
    summary: list[str]
    removed: list[str]
    added: list[str]
    # The changes that lose traffic. They are known only if both sides have a plan.
    losses: list[str] = []


class Planned(NamedTuple):
    """One family's plans, not yet rendered."""

    node: NodePlan
    plans: Mapping[Key, ServicePlan]

    def side(self, renderer: Renderer) -> Side:
        return Side(renderer.listing(self.node, self.plans), self.plans)

    def only(self, keys: Iterable[Key]) -> "Planned":
        return Planned(self.node, {key: self.plans[key] for key in keys if key in self.plans})


def compare_plans(renderer: Renderer, before: Planned, after: Planned) -> list[Difference]:
    """Compare two sets of plans. Services whose plans are equal are rendered only if needed."""
    keys = before.plans.keys() | after.plans.keys()
    same = {key for key in keys if before.plans.get(key) == after.plans.get(key)}
    if before.node != after.node:
        same = set()
    old, new = (each.only(keys - same).side(renderer) for each in (before, after))
    if same and _shared(old) != _shared(new):
        # The unchanged Services were left out, but they also add shared lines, and remove others by
        # filling an empty chain. Those lines are the same on both sides, so they are ignored.
        with_others, with_none = (after.only(some).side(renderer) for some in (same, ()))
        settled = set(_shared(with_others)) ^ set(_shared(with_none))
        old, new = _without(old, settled), _without(new, settled)
    differences = {each.service: each for each in compare(after.node.family, old, new)}
    for key in (keys - same) & before.plans.keys() & after.plans.keys():
        ports = [_health_port(side.plans[key]) for side in (before, after)]
        if ports[0] != ports[1]:
            blank = _difference(str(key), after.node.family, [], [], [])
            sentence = f"{key} changes its health check port from {ports[0]} to {ports[1]}"
            differences.setdefault(str(key), blank).summary.append(sentence)
    return sorted(differences.values(), key=lambda each: (not each.service, each.service))


def _health_port(plan: ServicePlan) -> str:
    """The health check port, which is compared separately because it has no frontend's rules."""
    return str(plan.health_check.port) if plan.health_check else "none"


def _shared(side: Side) -> tuple[str, ...]:
    return side.listing.lines.get(None, ())


def _without(side: Side, shared_lines: set[str]) -> Side:
    kept = tuple(line for line in _shared(side) if line not in shared_lines)
    return Side(Listing(side.listing.frontends, {**side.listing.lines, None: kept}), side.plans)


def compare(family: Family, before: Side, after: Side) -> list[Difference]:
    """The differences between two rulesets: each Service's by name, then the shared rules'."""
    old, new = _Ruleset(before), _Ruleset(after)
    changed: dict[str, dict[str, list[Frontend]]] = {}
    for frontend in sorted(old.frontends.keys() | new.frontends.keys()):
        served = old.frontends.get(frontend), new.frontends.get(frontend)
        plans = old.plans.get(frontend), new.plans.get(frontend)
        # A traffic policy may leave this node's rules alone, and change those of others.
        replanned = plans[0] and plans[1] and any(_replanned(*plans[0], *plans[1]))
        if (
            replanned
            or served[0] != served[1]
            or old.lines.get(frontend) != new.lines.get(frontend)
        ):
            for owner in {each.owner for each in served if each}:
                service = owner.rpartition(":")[0]
                changed.setdefault(service, {}).setdefault(owner, []).append(frontend)

    differences = []
    for service, ports in sorted(changed.items()):
        summary = [s for owner in sorted(ports) for s in _summary(owner, ports[owner], old, new)]
        lines = old.lines_of(ports), new.lines_of(ports)
        differences.append(_difference(service or "unnamed", family, summary, *lines))
    shared = _difference(None, family, [], old.shared_lines(), new.shared_lines())
    if shared.removed or shared.added:
        shared.summary.append(f"shared {family} rules change")
        differences.append(shared)
    return differences


class _Ruleset:
    def __init__(self, side: Side) -> None:
        self.frontends, self.lines = side.listing
        self.frontend_counts = Counter(served.owner for served in self.frontends.values())
        self.plans: dict[Frontend, tuple[PortPlan, FrontendPlan]] = {
            plan.frontend: (port, plan)
            for service in side.plans.values()
            for port, plan in service.frontends()
        }

    def owns(self, owner: str, frontend: Frontend) -> bool:
        return frontend in self.frontends and self.frontends[frontend].owner == owner

    def lines_of(self, ports: Mapping[str, list[Frontend]]) -> list[str]:
        owned = (f for owner, frontends in ports.items() for f in frontends if self.owns(owner, f))
        return [line for frontend in owned for line in self.lines.get(frontend, ())]

    def shared_lines(self) -> list[str]:
        """The lines that no Service owns, with those left over from a frontend that was deleted."""
        unowned = sorted(f for f in self.lines if f is not None and f not in self.frontends)
        return [line for frontend in (None, *unowned) for line in self.lines.get(frontend, ())]


def _difference(
    service: str | None, family: Family, summary: list[str], old: list[str], new: list[str]
) -> Difference:
    kept = set(old) & set(new)
    return Difference(
        service=service,
        family=family,
        summary=summary,
        removed=[line for line in old if line not in kept],
        added=[line for line in new if line not in kept],
    )


def _summary(owner: str, frontends: list[Frontend], old: _Ruleset, new: _Ruleset) -> Iterator[str]:
    if gone := [f for f in frontends if not new.owns(owner, f)]:
        yield f"{owner} is no longer served at {words.some(gone)}"
    if fresh := [f for f in frontends if not old.owns(owner, f)]:
        yield f"{owner} is now served at {words.some(fresh)}"
    served = [f for f in frontends if new.owns(owner, f)]
    places: dict[str, list[Frontend]] = {}
    for frontend in served:
        for phrase in _changes(frontend, old, new) if frontend not in fresh else ():
            places.setdefault(phrase, []).append(frontend)
    for frontend in served:
        places.setdefault(_balance(*new.plans[frontend]), []).append(frontend)
    for phrase, where in places.items():
        everywhere = len(where) == new.frontend_counts[owner]
        yield f"{owner} {phrase}" if everywhere else f"{owner} at {words.some(where)} {phrase}"


def _changes(frontend: Frontend, old: _Ruleset, new: _Ruleset) -> list[str]:
    had, has = old.frontends[frontend].endpoints, new.frontends[frontend].endpoints
    moves = {"loses": had - has, "gains": has - had}
    changes = [f"{verb} {words.some(sorted(which))}" for verb, which in moves.items() if which]
    if frontend in old.plans:
        changes += _replanned(*old.plans[frontend], *new.plans[frontend])
    return changes or ["gets different rules"]


def _replanned(
    old_port: PortPlan, old: FrontendPlan, new_port: PortPlan, new: FrontendPlan
) -> Iterator[str]:
    if words.balancing(old_port) != words.balancing(new_port):
        yield f"changes from {words.balancing(old_port)} to {words.balancing(new_port)}"
    if _weights(old) != _weights(new):
        yield "has its endpoints' weights changed"
    if old.source_ranges != new.source_ranges:
        before, after = (words.some(plan.source_ranges) or "anyone" for plan in (old, new))
        yield f"admits {after}, in place of {before}"
    changed: dict[str, list[Client]] = {}
    for client in Client:
        if (outcome := words.outcome(new.verdict(client))) != words.outcome(old.verdict(client)):
            changed.setdefault(outcome, []).append(client)
    for outcome, clients in changed.items():
        yield f"has {', '.join(clients)} clients {outcome}"


def _weights(plan: FrontendPlan) -> set[tuple[int, ...]]:
    return {pool.weights_in_use() for pool in plan.pools} - {()}


def _balance(port: PortPlan, plan: FrontendPlan) -> str:
    """Describe a frontend's balancing, such as "then has 2 endpoints, 50% each (random)"."""
    inside, outside = (words.destination(r, port) for r in (plan.node, plan.outside))
    how = f" ({words.balancing(port)})" if plan.pools else ""
    differs = f"; outside clients have {outside}" if outside != inside else ""
    return f"then has {inside}{how}{differs}"
