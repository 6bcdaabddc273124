"""The rule that makes `route_localnet` safe before kproxy has written any rules of its own.

With that sysctl on, a neighbour could reach whatever listens on the node's 127.0.0.0/8
(CVE-2020-8558). kubelet and kube-proxy both write this rule, and neither ever removes it.
"""

import logging

from kproxy.config.settings import IptablesFlavor
from kproxy.core.net import Family
from kproxy.errors import KproxyError
from kproxy.netfilter.errors import SyncError
from kproxy.netfilter.iptables import kernel
from kproxy.netfilter.iptables.programs import Programs
from kproxy.netfilter.iptables.transaction import Transaction
from kproxy.netfilter.nft.library import Library, ScriptError

log = logging.getLogger(__name__)

_CHAIN = "KUBE-FIREWALL"
_JUMP = f"-j {_CHAIN}"
# The comment is kubelet's too, so that kubelet finds the rule and adds no second one.
_RULE = (
    '! -s 127.0.0.0/8 -d 127.0.0.0/8 -m comment --comment "block incoming localnet connections" '
    "-m conntrack ! --ctstate RELATED,ESTABLISHED,DNAT -j DROP"
)
# Where iptables cannot write that rule, nftables gets the same in a table of its own. The daemon
# would take a table `kproxy` for an earlier daemon's.
_TABLE = "ip localnet-guard"
_SCRIPT = (
    f"add table {_TABLE}",
    f"add chain {_TABLE} input {{ type filter hook input priority 0; }}",
    f"flush chain {_TABLE} input",
    f"add rule {_TABLE} input ip daddr != 127.0.0.0/8 return",
    f"add rule {_TABLE} input meta iiftype loopback return",
    f"add rule {_TABLE} input ip saddr 127.0.0.0/8 return",
    f"add rule {_TABLE} input ct state established,related return",
    f"add rule {_TABLE} input ct status dnat return",
    f"add rule {_TABLE} input drop",
)


def ensure_guard(flavor: IptablesFlavor) -> None:
    """Write the guard with iptables, or else with nftables. Raises `KproxyError`."""
    try:
        _ensure_in_iptables(flavor)
    except (KproxyError, OSError) as error:
        log.info("guarding route_localnet with nftables, as iptables cannot: %s", error)
        try:
            Library().run(_SCRIPT)
        except ScriptError as refusal:
            raise SyncError(f"cannot write the table {_TABLE}: {refusal}") from None


def _ensure_in_iptables(flavor: IptablesFlavor) -> None:
    """Add whichever of the chain, the rule and the jump is missing. Raises `SyncError`."""
    programs = Programs(Family.IPV4, flavor)
    exists = kernel.has_chain(Family.IPV4, flavor, "filter", _CHAIN)
    found = programs.read_chains("filter", ["INPUT", _CHAIN]) if exists else {}
    needed = (("-A", _CHAIN, _RULE), ("-I", "INPUT", _JUMP))
    edits = tuple(
        f"{command} {chain} {rule}"
        for command, chain, rule in needed
        if rule not in found.get(chain, ())
    )
    programs.restore([Transaction("filter", {} if exists else {_CHAIN: ()}, edits)])
