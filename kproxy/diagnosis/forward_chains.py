"""Finds other programs' nftables chains that refuse forwarded packets by default.

A drop in any table is final, so no accept rule in kproxy's own table can override these.
"""

import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import NamedTuple

from kproxy.core.net import Family
from kproxy.diagnosis.tracing import rules
from kproxy.host import netlink
from kproxy.netfilter import nf_tables
from kproxy.netfilter.errors import UnsupportedError
from kproxy.netfilter.nft.library import Library

_DORMANT = 1
_FORWARD_HOOK, _POLICY_DROP = (2).to_bytes(4), bytes(4)
_NO_EFFECT = re.compile(
    r'counter packets \d+ bytes \d+|comment ""|log(?: prefix "")?(?: level \w+)?'
)
_OPENS = re.compile(r"(?:ct status (?:\w+,)*dnat(?:,\w+)* )?accept")
_REFUSES = re.compile(r"drop|reject(?: with .*)?")
_MAY_ACCEPT = re.compile(r"\b(?:accept|jump|goto|vmap|queue|return)\b")
_ONLY_KNOWN_FLOWS = re.compile(r"ct state (?:established|related|[{}, ])+ accept")


class Refusing(NamedTuple):
    """A forward chain that drops or rejects packets by default."""

    table: str
    name: str
    # Completes "the chain ...".
    cause: str
    # Whether an earlier rule in the chain may accept a new connection.
    has_exceptions: bool


def refusing(families: Collection[Family]) -> Iterator[Refusing]:
    for nfproto in (netlink.NFPROTO_INET, *(netlink.NFPROTO[family] for family in families)):
        request = netlink.message(nf_tables.GET_CHAIN, netlink.DUMP, nfproto)
        chains = map(netlink.attributes, nf_tables.look_up(request))
        for chain in list(filter(_is_at_forward_hook, chains)):
            table, name = (netlink.text(chain[n]) for n in (nf_tables.TABLE, nf_tables.CHAIN_NAME))
            by_iptables = name == "FORWARD" and rules.is_iptables(nfproto, table)
            if by_iptables or _is_dormant(nfproto, table):
                continue
            listed = None
            with suppress(UnsupportedError):  # iptables mode runs without the library.
                listed = rules.nft_rules(Library(), nfproto, table, name)
            if verdict := _default(listed, drops=chain[nf_tables.CHAIN_POLICY] == _POLICY_DROP):
                yield Refusing(f"{rules.FAMILY_NAMES[nfproto]} {table}", name, *verdict)


def _is_at_forward_hook(chain: dict[int, bytes]) -> bool:
    hook = netlink.attributes(chain.get(nf_tables.CHAIN_HOOK, b""))
    return hook.get(nf_tables.HOOK_NUMBER) == _FORWARD_HOOK


def _is_dormant(nfproto: int, table: str) -> bool:
    name = netlink.string(nf_tables.TABLE, table)
    found = nf_tables.look_up(netlink.message(nf_tables.GET_TABLE, netlink.ACK, nfproto, name))
    flags = netlink.attributes(b"".join(found)).get(nf_tables.TABLE_FLAGS, b"")
    return bool(int.from_bytes(flags) & _DORMANT)


def _default(listed: list[str] | None, *, drops: bool) -> tuple[str, bool] | None:
    """How a chain refuses DNATed packets by default, and whether it has exceptions; or None."""
    has_exceptions = listed is None
    for rule in listed or ():
        plain = " ".join(_NO_EFFECT.sub("", rules.unquoted(rule)).split())
        if _OPENS.fullmatch(plain):
            return None
        if _REFUSES.fullmatch(plain):
            return f"has the rule `{rule}`", has_exceptions
        has_exceptions |= bool(_MAY_ACCEPT.search(plain) and not _ONLY_KNOWN_FLOWS.fullmatch(plain))
    return ("has policy drop", has_exceptions) if drops else None
