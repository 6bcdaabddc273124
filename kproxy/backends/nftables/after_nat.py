"""The filter chains that run just after destination NAT, and what they undo.

ClientIP affinity passes a token through the priority of a connection's first packet. The rule that
translates is the last that runs in any nat chain, so only a filter chain can put the packet's own
priority back. It does so before routing, and before other programs' filter rules.
"""

from collections.abc import Iterator

from kproxy.backends.nftables.layout import (
    TOKEN_MASK,
    TOKEN_TAG,
    Chain,
    Layout,
    layout_of,
    show_token,
)
from kproxy.core.plan import NodePlan

# The conntrack label of a connection whose first packet has carried a token. Without it, a packet
# whose own priority looks like a token could not be told from one whose own priority is none.
TOKEN_LABEL = 104
# All nat chains run inside one hook of priority -100, whatever their own priorities.
_AFTER_NAT = -99


def save_priority(layout: Layout) -> str:
    """The rule that goes before any that sets a token. Most packets have no priority to save."""
    # A packet that races with a commit comes here twice, the second time with a token.
    first_time = f"ct label & {TOKEN_LABEL} != {TOKEN_LABEL} ct label set {TOKEN_LABEL}"
    save = f"update @{layout.priorities.name} {{ ct id timeout 5s : meta priority }}"
    return f"{first_time} meta priority != none {save}"


def chains(node: NodePlan) -> Iterator[Chain]:
    """Each chain comes after those that it jumps to."""
    layout = layout_of(node.family)
    saved = f"@{layout.priorities.name}"
    restore = (
        "meta priority set none",
        f"meta priority set ct id map {saved} delete {saved} {{ ct id : meta priority }}",
    )
    # No rule names the set of timeouts, but a set exists only for as long as a chain lists it.
    yield Chain("restore-priority", restore, sets=(layout.priorities, layout.timeouts))
    has_token = f"meta priority & {show_token(TOKEN_MASK)} == {show_token(TOKEN_TAG)}"
    # The drop of invalid resets shares the chain, so a connection's later packets meet one rule.
    rules = (
        "ct status confirmed accept",
        f"{has_token} ct label {TOKEN_LABEL} jump restore-priority",
        *["tcp flags == rst ct state invalid drop"] * node.drops_invalid_resets,
    )
    for hook in ("prerouting", "output"):
        declaration = f"type filter hook {hook} priority {_AFTER_NAT}; policy accept;"
        yield Chain(f"{hook}-after-nat", rules, declaration)
