"""Orders a change into commits, between which the rules still serve."""

from collections.abc import Iterable

from kproxy import kube_proxy
from kproxy.backends.iptables import layout, skeleton
from kproxy.backends.iptables.layout import Tables
from kproxy.backends.iptables.ruleset import Delta
from kproxy.netfilter.iptables import ownership
from kproxy.netfilter.iptables.saved import BUILT_IN, Chains, Rules, target
from kproxy.netfilter.iptables.transaction import Transaction

# The filter chains that must be ready for both the old nat rules and the new.
_AHEAD_OF_NAT = (
    layout.REFUSE_IP.root,
    layout.REFUSE_PORT.root,
    layout.REFUSAL_COUNTER,
    layout.OWN,
    skeleton.ACCEPT,
)


def transactions(delta: Delta, found: Tables) -> list[Transaction]:
    """`found` is what the kernel holds, if known. It matters to new jumps and deleted chains.

    Filter gains its new refusals before nat stops translating, and loses the old ones after nat
    starts. So no packet slips by both, and none that nat serves is refused.
    """
    before, after = delta
    ahead = {
        name: _gained(before["filter"].get(name, ()), rules)
        for name, rules in after["filter"].items()
        if name.startswith(_AHEAD_OF_NAT)
    }
    return [
        # The counters go first, so that a new frontend's first connection is counted.
        transaction("mangle", before["mangle"], after["mangle"], found["mangle"]),
        Transaction("filter", _altered(before["filter"], ahead)),
        transaction("nat", before["nat"], after["nat"], found["nat"]),
        transaction("filter", before["filter"] | ahead, after["filter"], found["filter"]),
    ]


def _gained(old: Rules, new: Rules) -> Rules:
    known = set(old)
    return *(rule for rule in new if rule not in known), *old


def transaction(table: str, before: Chains, after: Chains, found: Chains) -> Transaction:
    edits = []
    for name in BUILT_IN:
        old, new = before.get(name, ()), after.get(name, ())
        if old != new:
            edits += [f"-D {name} {rule}" for rule in old]
            position = _position(found.get(name, ()), old)
            edits += [f"-I {name} {position} {rule}" for rule in reversed(new)]
    gone = [name for name in before if name not in after and name not in BUILT_IN]
    # A chain that another program's rule jumps to cannot be deleted, only emptied.
    kept = (
        {target(r) for n, rules in found.items() for r in _others(n, rules, before)} if gone else ()
    )
    write = _altered(before, after | {name: () for name in gone if name in kept})
    return Transaction(table, write, tuple(edits), tuple(n for n in gone if n not in kept))


def _others(name: str, rules: Rules, ours: Chains) -> Iterable[str]:
    """The rules of a chain that are not ours."""
    if name in BUILT_IN:
        return (rule for rule in rules if rule not in ours.get(name, ()))
    return () if name in ours else rules


def _altered(before: Chains, after: Chains) -> Chains:
    return {n: rules for n, rules in after.items() if n not in BUILT_IN and rules != before.get(n)}


def _position(found: Rules, old: Rules) -> int:
    """Where a jump goes among the rules that remain once the `old` ones are deleted.

    It goes behind the last jump of either proxy, or takes its place. So what was put in front of
    the proxy, such as a network policy, stays there. With no such place it goes first.
    """
    position = passed = 0
    for rule in found:
        passed += rule not in old
        if kube_proxy.owns_chain(goal := target(rule)) or goal.startswith(ownership.PREFIX):
            position = passed
    return position + 1
