"""Which chains and rules of an iptables table are kproxy's."""

from collections.abc import Collection, Container

from kproxy.core.plan import OFFLOAD_LABEL
from kproxy.netfilter.iptables import shared_chains
from kproxy.netfilter.iptables.saved import BUILT_IN, Chains, Rules, target

# The version of the rules' layout.
VERSION = 3
# Every jump into our chains has it.
HOOK_COMMENT = f'-m comment --comment "kproxy layout {VERSION}"'
# The matches that such a jump can have.
NEW, TRANSLATED = "-m conntrack --ctstate NEW ", "-m conntrack --ctstate DNAT "
NOT_OFFLOADED = f'-m connlabel ! --label "{OFFLOAD_LABEL}" '
PREFIX = "KPROXY-"
# kube-proxy's chain that marks a packet for masquerade. Other programs jump to it.
MARK_MASQ = "KUBE-MARK-MASQ"
# The built-in chains that some rule of kproxy's may be in, by table.
HOOKS = {
    "mangle": ("PREROUTING", "INPUT", "OUTPUT", "POSTROUTING"),
    "nat": ("PREROUTING", "OUTPUT", "POSTROUTING"),
    "filter": ("INPUT", "FORWARD", "OUTPUT"),
}


def is_ours(chain: str) -> bool:
    return chain.startswith(PREFIX) or chain == MARK_MASQ


def is_jump_to(rule: str, chains: Container[str]) -> bool:
    """Whether a rule is our jump to one of these chains. Others may jump to kube-proxy's too."""
    goal = target(rule)
    return goal in chains and (goal.startswith(PREFIX) or rule in shared_chains.KUBE_PROXY_JUMPS)


def possible_jumps(chain: str) -> list[str]:
    """How either proxy may have worded a jump to this chain from a built-in one."""
    if not chain.startswith(PREFIX):
        return [rule for rule in shared_chains.KUBE_PROXY_JUMPS if target(rule) == chain]
    counted = (TRANSLATED, TRANSLATED + NOT_OFFLOADED)
    matches = ("", NEW, *counted, *(f"! -i lo {match}" for match in counted))
    return [f"{match}{HOOK_COMMENT} -j {chain}" for match in matches]


def our_rules(chain: str, rules: Rules, shared: Container[str]) -> Rules:
    """Our part of a chain. `shared` has those of kube-proxy's chains that count as ours."""
    if chain not in BUILT_IN:
        return rules if is_ours(chain) or chain in shared else ()
    return tuple(r for r in rules if target(r).startswith(PREFIX) or is_jump_to(r, shared))


def ours(chains: Chains, shared: Collection[str] = ()) -> Chains:
    """Our part of a table: with the shared chains that lead to ours, and those in `shared`."""
    shared = {*shared, *shared_chains.held(chains)}
    hooks = {name: our_rules(name, chains.get(name, ()), shared) for name in BUILT_IN}
    own = {name: rules for name, rules in chains.items() if is_ours(name) or name in shared}
    return own | {name: rules for name, rules in hooks.items() if rules}
