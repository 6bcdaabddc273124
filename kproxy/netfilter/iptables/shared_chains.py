"""kube-proxy's top-level chains, which are also the way into kproxy's iptables rules.

kproxy writes kube-proxy's own jumps to them, and puts one rule in each. A kube-proxy that comes
back rewrites or deletes these chains in any mode, so kproxy's rules then stop deciding by
themselves. In the other direction, a takeover is one commit that moves no jump.
"""

import enum
from collections.abc import Iterator, Mapping

from kproxy.netfilter.iptables.saved import Chains, Rules, target

SERVICES, POSTROUTING = "KUBE-SERVICES", "KUBE-POSTROUTING"
FIREWALL, HEALTH_CHECKS, FORWARD = "KUBE-PROXY-FIREWALL", "KUBE-NODEPORTS", "KUBE-FORWARD"
BY_TABLE = {
    "mangle": (),
    "nat": (SERVICES, POSTROUTING),
    "filter": (FIREWALL, HEALTH_CHECKS, FORWARD),
}
# kube-proxy's iptables mode makes this chain in each table as it starts.
CANARY = "KUBE-PROXY-CANARY"

# Once kube-proxy has synced a table, this chain is never empty, and is short.
_ALWAYS_FILLED = {"nat": POSTROUTING, "filter": FORWARD}
_NEW = "-m conntrack --ctstate NEW "


def _jump(chain: str, comment: str, match: str = "") -> str:
    return f'{match}-m comment --comment "{comment}" -j {chain}'


# The built-in chains that jump to each shared chain, and the rule. kube-proxy finds its jumps by
# their text, so with any other it would add a second one, or fail to delete the chain.
_JUMPS = {
    SERVICES: (("PREROUTING", "OUTPUT"), _jump(SERVICES, "kubernetes service portals")),
    POSTROUTING: (("POSTROUTING",), _jump(POSTROUTING, "kubernetes postrouting rules")),
    FIREWALL: (
        ("INPUT", "FORWARD", "OUTPUT"),
        _jump(FIREWALL, "kubernetes load balancer firewall", _NEW),
    ),
    HEALTH_CHECKS: (("INPUT",), _jump(HEALTH_CHECKS, "kubernetes health check service ports")),
    FORWARD: (("FORWARD",), _jump(FORWARD, "kubernetes forwarding rules")),
}
# Every jump that kube-proxy puts in a built-in chain, in iptables mode and in IPVS mode.
KUBE_PROXY_JUMPS = (
    *(rule for _, rule in _JUMPS.values()),
    _jump(SERVICES, "kubernetes service portals", _NEW),
    _jump("KUBE-EXTERNAL-SERVICES", "kubernetes externally-visible service portals", _NEW),
    _jump(FIREWALL, "kube-proxy firewall rules"),
    _jump("KUBE-NODE-PORT", "kubernetes health check rules"),
    _jump("KUBE-IPVS-FILTER", "kubernetes ipvs access filter"),
    _jump("KUBE-IPVS-OUT-FILTER", "kubernetes ipvs access filter"),
)


class Role(enum.Enum):
    """Whose rules the shared chains are to lead to."""

    # kube-proxy has synced, in some mode, so nothing leads to kproxy's rules.
    YIELDING = enum.auto()
    SERVING = enum.auto()
    # kube-proxy has stopped, so kproxy overwrites what it left.
    TAKING_OVER = enum.auto()

    def may_write(self, table: str, found: Chains) -> bool:
        if self is Role.SERVING:
            # kube-proxy may be in its first sync, which commits one table at a time.
            return not filled_by_kube_proxy(table, found)
        return self is Role.TAKING_OVER


def with_jumps(chains: Chains, shared: Mapping[str, str]) -> Chains:
    """`chains`, then the shared chains with one rule each, and the jumps to those."""
    joined = chains | {name: (rule,) for name, rule in shared.items()}
    for name in shared:
        hooks, jump = _JUMPS[name]
        for hook in hooks:
            joined[hook] = (*joined.pop(hook, ()), jump)
    return joined


def leads_to(name: str, rules: Rules) -> str:
    """The kproxy chain that a shared chain leads to. For any other chain, its own name."""
    goals = map(target, rules) if name in _JUMPS else ()
    return next((goal for goal in goals if goal.startswith("KPROXY-")), name)


def held(found: Chains) -> Iterator[str]:
    """The shared chains that lead to kproxy's rules."""
    return (name for name in _JUMPS if leads_to(name, found.get(name, ())) != name)


def were_deleted(nat: Chains) -> bool:
    """Whether the way into kproxy's nat rules has gone, though they are there. No flush does so."""
    return SERVICES not in nat and any(
        nat.get(name) for name in ("KPROXY-SERVICES", "KPROXY-NFT-GATE")
    )


def filled_by_kube_proxy(table: str, found: Chains) -> bool:
    """Whether the shared chains of this table hold kube-proxy's rules."""
    name = _ALWAYS_FILLED.get(table, "")
    return bool(found.get(name)) and leads_to(name, found[name]) == name
