"""The rule that makes `route_localnet` safe before kproxy has written any rules of its own.

With that sysctl on, a neighbour could reach whatever listens on the node's 127.0.0.0/8
(CVE-2020-8558). kubelet and kube-proxy both write this rule, and neither ever removes it.
"""

from kproxy.backends.iptables import kernel
from kproxy.backends.iptables.programs import Programs
from kproxy.backends.iptables.transaction import Transaction
from kproxy.config.settings import IptablesFlavor
from kproxy.core.net import Family

_CHAIN = "KUBE-FIREWALL"
_JUMP = f"-j {_CHAIN}"
# The comment is kubelet's too, so that kubelet finds the rule and adds no second one.
_RULE = (
    '! -s 127.0.0.0/8 -d 127.0.0.0/8 -m comment --comment "block incoming localnet connections" '
    "-m conntrack ! --ctstate RELATED,ESTABLISHED,DNAT -j DROP"
)


def ensure_guard(flavor: IptablesFlavor) -> None:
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
