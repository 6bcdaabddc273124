"""Names the other programs' rules that connections on the fast path would bypass."""

from collections.abc import Collection, Iterator
from itertools import product

from kproxy import kube_proxy
from kproxy.backends.base import TABLE
from kproxy.config.settings import IptablesFlavor
from kproxy.core.net import Family
from kproxy.diagnosis.findings import Finding, Status
from kproxy.diagnosis.tracing import rules
from kproxy.errors import KproxyError
from kproxy.fast_path.table import why_unsupported
from kproxy.host import iproute, netlink
from kproxy.netfilter import nf_tables
from kproxy.netfilter.iptables import kernel, ownership, saved
from kproxy.netfilter.iptables.programs import Programs

_CHECK = "fast path"
_NFPROTO_BRIDGE = 7
# A bridge passes a routed packet through all its hooks but forward.
_IP_HOOKS, _BRIDGE_HOOKS = (0, 2, 4), (0, 1, 3, 4)
_IPTABLES_CHAINS = {
    "raw": ("PREROUTING",),
    "mangle": ("PREROUTING", "FORWARD", "POSTROUTING"),
    "filter": ("FORWARD",),
}


def findings(families: Collection[Family]) -> list[Finding]:
    """It only reads. NAT rules are left out, as only a connection's first packet meets them."""
    if reason := why_unsupported():
        return [Finding(_CHECK, Status.NOTE, f"connections take the ordinary path, as {reason}")]
    try:
        bypassed = [*_nftables(families), *_iptables(families), *_routing_rules(families)]
    except (KproxyError, OSError) as error:
        return [Finding(_CHECK, Status.WARN, f"cannot list the rules that it bypasses: {error}")]
    if not bypassed:
        return [Finding(_CHECK, Status.OK, "no other program has rules that it bypasses")]
    return [
        Finding(
            _CHECK,
            Status.WARN,
            f"long Service connections bypass {'; '.join(bypassed)}",
            'Exempt a Service whose every packet must meet these: kproxy/fast-path: "off".',
        )
    ]


def _nftables(families: Collection[Family]) -> Iterator[str]:
    ip_families = (netlink.NFPROTO[family] for family in families)
    for nfproto in (netlink.NFPROTO_INET, *ip_families, _NFPROTO_BRIDGE):
        hooks = _BRIDGE_HOOKS if nfproto == _NFPROTO_BRIDGE else _IP_HOOKS
        request = netlink.message(nf_tables.GET_CHAIN, netlink.DUMP, nfproto)
        for chain in map(netlink.attributes, nf_tables.look_up(request)):
            hook = netlink.attributes(chain.get(nf_tables.CHAIN_HOOK, b""))
            if not hook or int.from_bytes(hook[nf_tables.HOOK_NUMBER]) not in hooks:
                continue
            table, name, kind = (
                netlink.text(chain[each])
                for each in (nf_tables.TABLE, nf_tables.CHAIN_NAME, nf_tables.CHAIN_TYPE)
            )
            is_a_proxys = table in (TABLE, kube_proxy.NFT_TABLE) or table.startswith(f"{TABLE}-")
            by_iptables = name in saved.BUILT_IN and rules.is_iptables(nfproto, table)
            if not (kind == "nat" or is_a_proxys or by_iptables):
                yield f"nftables table {rules.FAMILY_NAMES[nfproto]} {table}, chain {name}"


def _iptables(families: Collection[Family]) -> Iterator[str]:
    for family, flavor, table in product(families, IptablesFlavor, _IPTABLES_CHAINS):
        if not kernel.fingerprint(family, flavor, table, ()):
            continue
        chains = Programs(family, flavor).read(table)
        for name in _IPTABLES_CHAINS[table]:
            targets = {saved.target(rule) or "a counter" for rule in chains.get(name, ())}
            others = [t for t in targets if not (ownership.is_ours(t) or kube_proxy.owns_chain(t))]
            if others:
                yield f"{family} iptables-{flavor} {table} {name} ({', '.join(sorted(others))})"


def _routing_rules(families: Collection[Family]) -> Iterator[str]:
    numbers = {family.socket_family: family for family in families}
    for rule in iproute.dump(lambda routes: routes.get_rules()):
        if rule["family"] in numbers and (mark := rule.get("FRA_FWMARK")):
            yield f"the {numbers[rule['family']]} routing rule for fwmark {mark:#x}"
