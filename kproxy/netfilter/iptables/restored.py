"""Puts the words back on kproxy's jumps after `nft -f` has loaded a saved `nft list ruleset`.

nft lists the rules of iptables' nft flavour as native ones, without their comments. Loaded again
they still work, but no proxy recognises its jumps, and iptables cannot read some of them. Chains of
our own are simply rewritten. A jump in a built-in chain must keep its place among others' rules.
"""

from collections.abc import Iterator

from kproxy.core.net import Family
from kproxy.host import netlink
from kproxy.netfilter import nf_tables
from kproxy.netfilter.iptables import kernel, ownership, shared_chains
from kproxy.netfilter.iptables.transaction import Transaction

# Attribute numbers, from linux/netfilter/nf_tables.h.
_EXPRESSION_NAME, _RULE_USER_DATA = 1, 7
_PLAIN_JUMP = {"counter", "immediate"}


def rewording(family: Family, table: str) -> Transaction:
    """What replaces each such jump with one that iptables wrote. It is empty if there are none."""
    edits = (edit for hook in ownership.HOOKS[table] for edit in _edits(family, table, hook))
    return Transaction(table, {}, tuple(edits))


def _edits(family: Family, table: str, hook: str) -> Iterator[str]:
    for number, rule in enumerate(list(kernel.nft_rules(family, table, hook)), 1):
        found = netlink.attributes(rule)
        expressions = found.get(nf_tables.RULE_EXPRESSIONS, b"")
        # iptables stores a comment as a match or, in some versions, as user data.
        if b"comment\0" in expressions or _RULE_USER_DATA in found:
            continue
        for goal in kernel.proxy_chains_in(expressions):
            if goal.startswith(ownership.PREFIX) or _is_our_way_in(
                family, table, goal, expressions
            ):
                yield f"-R {hook} {number} {ownership.possible_jumps(goal)[0]}"


def _is_our_way_in(family: Family, table: str, goal: str, expressions: bytes) -> bool:
    """Other programs may jump to the shared chains too, but do so only for some packets."""
    items = (netlink.attributes(item) for _, item in netlink.each_attribute(expressions))
    return (
        goal in shared_chains.BY_TABLE[table]
        and {netlink.text(item[_EXPRESSION_NAME]) for item in items} <= _PLAIN_JUMP
        and any(
            each.startswith(ownership.PREFIX)
            for each in kernel.nft_jump_targets(family, table, goal)
        )
    )
