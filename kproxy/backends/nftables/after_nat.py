"""The chains that give a packet its own priority back, just after destination NAT.

ClientIP affinity passes a token through the priority of a connection's first packet. The rule that
translates is the last that runs in any nat chain, so only a filter chain can undo that. It does so
before routing, and before other programs' filter rules.
"""

from collections.abc import Iterator

from kproxy.backends.nftables.layout import TOKEN_MASK, TOKEN_TAG, Layout, layout_of
from kproxy.core.plan import NodePlan
from kproxy.netfilter.nft.objects import Chain, show_token

# The lowest priority that a nat chain may have.
_FIRST_NAT = -199
# All nat chains run inside one hook of priority -100, whatever their own priorities.
_AFTER_NAT = -99


def save_priority(layout: Layout) -> str:
    """The rule that goes before any that sets a token. Most packets have no priority to save."""
    # A packet that races with a commit comes here twice, the second time with a token.
    return f"meta priority != none {_is_token('!=')} {_save(layout)}"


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
    # A packet's own priority can look like a token. That is saved whatever the destination.
    before = (f"{_is_token('==')} {_save(layout)}",)
    # The drop of invalid resets shares the chain, so a connection's later packets meet one rule.
    after = (
        "ct status confirmed accept",
        f"{_is_token('==')} ct state related,new jump restore-priority",
        *["tcp flags == rst ct state invalid drop"] * node.drops_invalid_resets,
    )
    for hook in ("prerouting", "output"):
        place = f"hook {hook} priority %d; policy accept;"
        first, then = f"type nat {place % _FIRST_NAT}", f"type filter {place % _AFTER_NAT}"
        yield Chain(f"{hook}-before-nat", before, first, (layout.priorities,))
        yield Chain(f"{hook}-after-nat", after, then)


def _is_token(operator: str) -> str:
    return f"meta priority & {show_token(TOKEN_MASK)} {operator} {show_token(TOKEN_TAG)}"


def _save(layout: Layout) -> str:
    return f"update @{layout.priorities.name} {{ ct id timeout 5s : meta priority }}"
