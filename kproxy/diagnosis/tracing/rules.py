"""Names a rule of nftables or iptables-nft as its owner would list it."""

import re
from contextlib import suppress

from msgspec import Struct

from kproxy import kube_proxy
from kproxy.backends.base import TABLE
from kproxy.config.settings import IptablesFlavor
from kproxy.host import netlink
from kproxy.netfilter import nf_tables
from kproxy.netfilter.errors import SyncError
from kproxy.netfilter.iptables import ownership
from kproxy.netfilter.iptables.programs import Programs
from kproxy.netfilter.iptables.saved import BUILT_IN
from kproxy.netfilter.nft.library import Library, ScriptError
from kproxy.netfilter.nftrace import Event

FAMILY_NAMES = {1: "inet", 2: "ip", 5: "netdev", 7: "bridge", 10: "ip6"}
_IP_FAMILIES = {number: family for family, number in netlink.NFPROTO.items()}
_IPTABLES_TABLES = ("raw", "mangle", "nat", "filter", "security")
# Only such names are passed to nft, which could read any other as further commands.
_PLAIN_NAME = re.compile(r"[A-Za-z_][\w./-]*", re.ASCII)
_QUOTED = re.compile(r'"(?:[^"\\]|\\.)*"|--comment \S+')


class Rule(Struct, frozen=True):
    """A rule, or a chain's policy."""

    # "nftables", "iptables-nft" or "iptables-legacy".
    tool: str
    table: str
    chain: str
    # From 1; None for the policy.
    number: int | None
    text: str

    def __str__(self) -> str:
        where = f"{self.tool} table {self.table}, chain {self.chain}"
        return (
            f"{where}, rule {self.number}: {self.text}" if self.number else f"{where}, {self.text}"
        )

    @property
    def is_ours(self) -> bool:
        return is_ours(self.table.split()[-1], self.chain)

    @property
    def is_kube_proxys(self) -> bool:
        return self.table.split()[-1] == kube_proxy.NFT_TABLE or kube_proxy.owns_chain(self.chain)

    def has(self, *statements: str) -> bool:
        """Whether it has one of these words, in either case, outside its comment."""
        return not set(statements).isdisjoint(unquoted(self.text).lower().split())


def is_ours(table: str, chain: str) -> bool:
    return table == TABLE or chain.startswith(ownership.PREFIX)


def unquoted(text: str) -> str:
    return _QUOTED.sub('""', text)


def is_iptables(nfproto: int, table: str) -> bool:
    """Whether a table is iptables-nft's: it has one of iptables' names and a built-in chain."""
    return (
        nfproto in _IP_FAMILIES
        and table in _IPTABLES_TABLES
        and any(_ask(nf_tables.GET_CHAIN, netlink.ACK, nfproto, table, c) for c in BUILT_IN)
    )


def rule_of(library: Library, event: Event) -> Rule:
    """The rule or the dropping policy that an event reports."""
    nfproto, table, chain = event.nfproto, event.table, event.chain
    by_iptables = is_iptables(nfproto, table)
    tool = "iptables-nft" if by_iptables else "nftables"
    shown = table if by_iptables else f"{FAMILY_NAMES.get(nfproto, nfproto)} {table}"
    if event.handle is None:
        return Rule(tool, shown, chain, None, "policy DROP" if by_iptables else "policy drop")
    handles = _handles(nfproto, table, chain)
    if event.handle not in handles:
        return Rule(tool, shown, chain, None, f"handle {event.handle}, since deleted")
    texts: list[str] = []
    if by_iptables and _PLAIN_NAME.fullmatch(chain):
        with suppress(SyncError):
            programs = Programs(_IP_FAMILIES[nfproto], IptablesFlavor.NFT)
            texts = list(programs.read_chains(table, [chain]).get(chain, ()))
    if len(texts) != len(handles):
        texts = nft_rules(library, nfproto, table, chain) or []
    index = handles.index(event.handle)
    text = texts[index] if len(texts) == len(handles) else f"handle {event.handle}"
    return Rule(tool, shown, chain, index + 1, text)


def nft_rules(library: Library, nfproto: int, table: str, chain: str) -> list[str] | None:
    """A chain's rules as nft lists them, if it can."""
    if nfproto not in FAMILY_NAMES or not all(map(_PLAIN_NAME.fullmatch, (table, chain))):
        return None
    try:
        listed = library.run([f"list chain {FAMILY_NAMES[nfproto]} {table} {chain}"])
    except ScriptError:
        return None
    lines = (line[2:] for line in listed.splitlines() if line.startswith("\t\t"))
    return [line for line in lines if not line.startswith(("type ", "comment ", "\t", "}"))]


def _handles(nfproto: int, table: str, chain: str) -> list[int]:
    rules = _ask(nf_tables.GET_RULE, netlink.DUMP, nfproto, table, chain)
    return [int.from_bytes(netlink.attributes(rule)[nf_tables.RULE_HANDLE]) for rule in rules]


def _ask(kind: int, flags: int, nfproto: int, table: str, chain: str) -> list[bytes]:
    field = nf_tables.RULE_CHAIN if kind == nf_tables.GET_RULE else nf_tables.CHAIN_NAME
    body = netlink.string(nf_tables.TABLE, table) + netlink.string(field, chain)
    return list(nf_tables.look_up(netlink.message(kind, flags, nfproto, body)))
