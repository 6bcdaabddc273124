"""How this host uses iptables."""

import re
import shutil
from collections.abc import Iterator
from itertools import islice, takewhile
from pathlib import Path
from typing import NamedTuple

from kproxy.config.settings import IptablesFlavor
from kproxy.core.net import Family
from kproxy.netfilter.iptables import kernel, ownership, shared_chains
from kproxy.netfilter.iptables.programs import Programs
from kproxy.netfilter.iptables.saved import Chains, target

_KUBELET_CHAINS = ("KUBE-IPTABLES-HINT", "KUBE-KUBELET-CANARY")
_TABLES = ("filter", "nat", "mangle", "raw")
_COMMENT = re.compile(r'^-m comment --comment (?:"(?:[^"\\]|\\.)*"|\S+) ')


class Refusing(NamedTuple):
    """A built-in chain of a host firewall that refuses whatever it is not told to accept."""

    chain: str
    # Completes "the chain ...".
    cause: str
    # Whether kproxy's accept rules come first.
    opened: bool


def detect_flavor() -> tuple[IptablesFlavor, str]:
    """The flavour that the host uses, and how that shows."""
    for chain in _KUBELET_CHAINS:
        for flavor in IptablesFlavor:
            if any(kernel.has_chain(family, flavor, "mangle", chain) for family in Family):
                return flavor, f"kubelet's {chain} chain is there"

    legacy = sum(kernel.legacy_size(*each) for each in _tables_in_use(IptablesFlavor.LEGACY))
    nft_rules = (r for each in _tables_in_use(IptablesFlavor.NFT) for r in kernel.nft_rules(*each))
    nft = sum(1 for _ in islice(nft_rules, legacy + 1))
    if nft or legacy:
        flavor = IptablesFlavor.NFT if nft > legacy else IptablesFlavor.LEGACY
        return flavor, "most of the host's rules are there"

    if "legacy" in Path(shutil.which("iptables") or "").resolve().name:
        return IptablesFlavor.LEGACY, "the host has no rules yet, and `iptables` is of that flavour"
    if not kernel.has_extension(Family.IPV4, IptablesFlavor.NFT, "comment"):
        return IptablesFlavor.LEGACY, "this kernel cannot run the nft flavour"
    return IptablesFlavor.NFT, "the host has no rules yet"


def has_kubelets_chains(flavor: IptablesFlavor) -> bool:
    """Whether kubelet has used this flavour, which shows that the host has iptables."""
    return any(kernel.has_chain(family, flavor, "mangle", *_KUBELET_CHAINS) for family in Family)


def guards_loopback() -> bool:
    """Whether kubelet has the rule that makes `route_localnet` safe."""
    return any(kernel.has_chain(Family.IPV4, f, "filter", "KUBE-FIREWALL") for f in IptablesFlavor)


def refusing_chains(family: Family, flavor: IptablesFlavor) -> Iterator[Refusing]:
    """Which of FORWARD and INPUT refuse every packet that no earlier rule accepts."""
    if not kernel.fingerprint(family, flavor, "filter", ()):
        return
    chains = Programs(family, flavor).read("filter")
    for name in ("FORWARD", "INPUT"):
        rules = chains.get(name, ())
        end = next((n for n, rule in enumerate(rules) if _refuses_all(chains, rule)), len(rules))
        goals = (shared_chains.leads_to(g, chains.get(g, ())) for g in map(target, rules[:end]))
        opened = any(goal.startswith(ownership.PREFIX) for goal in goals)
        if end < len(rules):
            yield Refusing(name, f"has the rule `{rules[end]}`", opened)
        elif kernel.policy_drops(family, flavor, name):
            yield Refusing(name, "policy is DROP", opened)


def _tables_in_use(flavor: IptablesFlavor) -> Iterator[tuple[Family, str]]:
    """Chains that nothing jumps to, such as an earlier proxy's KUBE-MARK-MASQ, show no use."""
    return ((f, t) for f in Family for t in _TABLES if kernel.has_built_in_rules(f, flavor, t))


def _refuses_all(chains: Chains, rule: str) -> bool:
    if not _COMMENT.sub("", rule).startswith(("-j ", "-g ")):
        return False
    if (goal := target(rule)) not in chains:
        return goal in ("DROP", "REJECT")
    rules = takewhile(lambda each: target(each) != "RETURN", chains[goal])
    return any(_refuses_all(chains, each) for each in rules)
