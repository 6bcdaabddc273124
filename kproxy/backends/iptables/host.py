"""How this host uses iptables."""

import shutil
from itertools import islice
from pathlib import Path

from kproxy.backends.iptables import kernel
from kproxy.config.settings import IptablesFlavor
from kproxy.core.net import Family

_KUBELET_CHAINS = ("KUBE-IPTABLES-HINT", "KUBE-KUBELET-CANARY")
_TABLES = ("filter", "nat", "mangle", "raw")


def detect_flavor() -> tuple[IptablesFlavor, str]:
    """The flavour that the host uses, and how that shows."""
    for chain in _KUBELET_CHAINS:
        for flavor in IptablesFlavor:
            if any(kernel.has_chain(family, flavor, "mangle", chain) for family in Family):
                return flavor, f"kubelet's {chain} chain is there"

    legacy = sum(kernel.legacy_size(f, table) for f in Family for table in kernel.legacy_tables(f))
    nft_rules = (rule for f in Family for table in _TABLES for rule in kernel.nft_rules(f, table))
    nft = sum(1 for _ in islice(nft_rules, legacy + 1))
    if nft or legacy:
        flavor = IptablesFlavor.NFT if nft > legacy else IptablesFlavor.LEGACY
        return flavor, "most of the host's rules are there"

    if "legacy" in Path(shutil.which("iptables") or "").resolve().name:
        return IptablesFlavor.LEGACY, "the host has no rules yet, and `iptables` is of that flavour"
    if not kernel.has_extension(Family.IPV4, IptablesFlavor.NFT, "comment"):
        return IptablesFlavor.LEGACY, "this kernel cannot run the nft flavour"
    return IptablesFlavor.NFT, "the host has no rules yet"


def guards_loopback() -> bool:
    """Whether kubelet has the rule that makes `route_localnet` safe."""
    return any(kernel.has_chain(Family.IPV4, f, "filter", "KUBE-FIREWALL") for f in IptablesFlavor)


def dropping_policies(family: Family, flavor: IptablesFlavor) -> list[str]:
    """Which of FORWARD and INPUT drop the packets that no rule accepts."""
    return [chain for chain in ("FORWARD", "INPUT") if kernel.policy_drops(family, flavor, chain)]
