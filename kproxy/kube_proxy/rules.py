"""Finds the rules that kube-proxy has written on this node, and removes them."""

from collections.abc import Collection, Iterator
from contextlib import closing
from itertools import product

from kproxy.config.settings import IptablesFlavor
from kproxy.core.net import Family
from kproxy.host import netlink
from kproxy.kube_proxy import ipvs
from kproxy.netfilter import nf_tables
from kproxy.netfilter.errors import SyncError
from kproxy.netfilter.iptables import kernel, ownership, shared_chains
from kproxy.netfilter.iptables.programs import Programs
from kproxy.netfilter.iptables.saved import Chains, target
from kproxy.netfilter.iptables.shared_chains import Role
from kproxy.netfilter.iptables.transaction import Transaction

NFT_TABLE = "kube-proxy"

# nat goes first: until then, kube-proxy's traffic may need the accepts in filter.
_TABLES = ("nat", "filter", "mangle")
# Every rule of kube-proxy's about a Service is reached through one of these.
_ENTRY_CHAINS = {
    "nat": shared_chains.BY_TABLE["nat"],
    "filter": (*shared_chains.BY_TABLE["filter"], "KUBE-SERVICES", "KUBE-EXTERNAL-SERVICES"),
    "mangle": (),
}
# KUBE-FIREWALL, KUBE-IPTABLES-HINT and KUBE-KUBELET-CANARY are kubelet's. KUBE-MARK-MASQ is
# for other programs, so it outlives kube-proxy.
_CHAINS = {*_ENTRY_CHAINS["nat"], *_ENTRY_CHAINS["filter"], shared_chains.CANARY}
# IPVS mode's filter table has no identifying chain: `ipvs` removes that one's, after the drain.
_IPVS_CHAINS = ("KUBE-LOAD-BALANCER", "KUBE-NODE-PORT")
_CHAIN_PREFIXES = ("KUBE-SVC-", "KUBE-SVL-", "KUBE-EXT-", "KUBE-FW-", "KUBE-SEP-", "KUBE-XLB-")
# Chains that show kube-proxy to have been in a table, because kproxy never makes them there.
_IDENTIFYING_CHAINS = {
    "nat": (shared_chains.CANARY, "KUBE-NODEPORTS", "KUBE-NODE-PORT"),
    "filter": (shared_chains.CANARY, "KUBE-SERVICES"),
    "mangle": (shared_chains.CANARY,),
}


class RestartedError(SyncError):
    """A kube-proxy has started while the last one's rules were being removed."""

    def __init__(self) -> None:
        super().__init__("kube-proxy has started again, so its rules stay")


def leftovers(families: Collection[Family] = tuple(Family)) -> list[str]:
    """Which of kube-proxy's rulesets exist, in words."""
    has_interface = len(families) == len(Family) and ipvs.has_interface()
    return [
        *([f"interface {ipvs.INTERFACE}"] if has_interface else ()),
        *(f"{family} nftables table" for family in families if has_nft_table(family)),
        *(
            f"{family} iptables chains ({flavor})"
            for family in families
            for flavor in IptablesFlavor
            if any(_iptables_tables(family, flavor))
        ),
    ]


def has_nft_table(family: Family) -> bool:
    """Whether kube-proxy has filled its nftables table. One with only kproxy's gate is not its."""
    chain = netlink.string(nf_tables.CHAIN_NAME, "services")
    request = nf_tables.message(nf_tables.GET_CHAIN, netlink.ACK, family, NFT_TABLE, chain)
    return any(nf_tables.look_up(request))


def has_synced(family: Family) -> bool:
    """Whether kube-proxy's rules serve this family. It need not be running."""
    return has_nft_table(family) or any(
        shared_chains.filled_by_kube_proxy("nat", _read_postrouting(family, flavor))
        for flavor in IptablesFlavor
        if "nat" in _iptables_tables(family, flavor)
    )


def has_synced_all() -> bool:
    """Whether its rules serve some family, and are half written in none."""
    begun = [
        family
        for family in Family
        if has_nft_table(family) or any(any(_iptables_tables(family, f)) for f in IptablesFlavor)
    ]
    return bool(begun) and all(map(has_synced, begun))


def our_role(family: Family) -> Role:
    return Role.YIELDING if has_synced(family) else Role.SERVING


def disable(family: Family) -> None:
    """Stop what kube-proxy left from serving, in a commit or two. Our rules must be in force."""
    if has_nft_table(family):
        try:
            with closing(nf_tables.Connection()) as connection:
                connection.delete_table(family, NFT_TABLE)
        except OSError as error:
            cause = f"cannot delete kube-proxy's {family} table: {error.strerror}"
            raise SyncError(cause) from None
    for flavor in IptablesFlavor:
        for table in _iptables_tables(family, flavor):
            programs = Programs(family, flavor)
            found = programs.read_existing(table, _ENTRY_CHAINS[table])
            theirs = sorted(found.keys() - set(shared_chains.held(found)))
            # Without its canary, a kube-proxy that starts from now on can be told from the old one.
            canary = kernel.existing_chains(family, flavor, table, [shared_chains.CANARY])
            programs.restore([Transaction(table, dict.fromkeys(theirs, ()), (), tuple(canary))])


def close_gates(family: Family) -> None:
    """Take kproxy's rules out of kube-proxy's chains and table, so that they decide nothing."""
    if nf_tables.has_table(family, NFT_TABLE) and not has_nft_table(family):
        with closing(nf_tables.Connection()) as connection:
            connection.delete_table(family, NFT_TABLE)
    for flavor, (table, shared) in product(IptablesFlavor, shared_chains.BY_TABLE.items()):
        programs = Programs(family, flavor)
        held = shared_chains.held(programs.read_existing(table, shared))
        programs.restore([Transaction(table, dict.fromkeys(held, ()))])


def remove_shared_chains() -> None:
    """Delete the chains that either proxy makes. Call it when neither has rules."""
    for family, flavor, table in product(Family, IptablesFlavor, _TABLES):
        programs, shared = Programs(family, flavor), shared_chains.BY_TABLE[table]
        if kernel.has_chain(family, flavor, table, *shared):
            list(programs.remove(table, shared.__contains__))
        if kernel.has_chain(family, flavor, table, ownership.MARK_MASQ):
            rules = (rule for rules in programs.read(table).values() for rule in rules)
            if not any(target(rule) == ownership.MARK_MASQ for rule in rules):
                programs.restore([Transaction(table, {}, delete=(ownership.MARK_MASQ,))])


def remove_leftovers(families: Collection[Family] = tuple(Family)) -> Iterator[None]:
    """Delete kube-proxy's iptables chains once they are disabled, pausing after each commit.

    That can take seconds. If a new kube-proxy starts meanwhile, this raises `RestartedError`.
    """
    canary = shared_chains.CANARY
    for family, flavor in product(families, IptablesFlavor):
        for table in _iptables_tables(family, flavor):
            try:
                yield from Programs(family, flavor).remove(
                    table, lambda name: name != canary and owns_chain(name), unless_chain=canary
                )
            except SyncError:
                if kernel.has_chain(family, flavor, table, canary):
                    raise RestartedError from None
                raise
            if kernel.has_chain(family, flavor, table, canary):
                raise RestartedError


def owns_chain(name: str) -> bool:
    return name in _CHAINS or name in _IPVS_CHAINS or name.startswith(_CHAIN_PREFIXES)


def _read_postrouting(family: Family, flavor: IptablesFlavor) -> Chains:
    return Programs(family, flavor).read_existing("nat", [shared_chains.POSTROUTING])


def _iptables_tables(family: Family, flavor: IptablesFlavor) -> Iterator[str]:
    return (t for t in _TABLES if kernel.has_chain(family, flavor, t, *_IDENTIFYING_CHAINS[t]))
