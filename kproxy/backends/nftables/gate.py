"""A gate in kube-proxy's own nftables table, for `mode: nftables` and nodes without iptables.

kproxy's table translates only the connections that a gate has labelled. This one is a rule in each
of kube-proxy's two chains of destination NAT. Its nftables mode replaces that rule in the commit of
its first sync, and its other modes delete the table.
"""

from kproxy import kube_proxy
from kproxy.backends import labels
from kproxy.backends.nftables.layout import layout_of
from kproxy.backends.nftables.skeleton import DSTNAT
from kproxy.core.net import Family
from kproxy.netfilter import nf_tables
from kproxy.netfilter.errors import SyncError
from kproxy.netfilter.nft.declare import Wanted, commands
from kproxy.netfilter.nft.library import Library, ScriptError
from kproxy.netfilter.nft.link import TableLink
from kproxy.netfilter.nft.objects import Chain

# kube-proxy declares these again, which works only if their type and priority are the same.
_CHAINS = tuple(
    Chain(
        f"nat-{hook}",
        (f'ct label set {labels.PASSED_GATE} comment "kproxy"',),
        f"type nat hook {hook} priority {DSTNAT};",
    )
    for hook in ("prerouting", "output")
)


class Gate:
    """One family's gate. It never touches a table that kube-proxy has filled."""

    def __init__(self, family: Family, kernel: nf_tables.Connection) -> None:
        self._family = family
        self._link = TableLink(kernel, family, kube_proxy.NFT_TABLE)
        self._was_open = False

    def open(self) -> bool:
        """Write the gate if it is missing; return whether another program had removed it."""
        found = [self._link.chain(chain.name) for chain in _CHAINS]
        if all(chain and chain.rules for chain in found) or kube_proxy.has_nft_table(self._family):
            self._was_open = True
            return False
        if any(found):
            self._link.delete_table()
        table = f"{layout_of(self._family).ip} {kube_proxy.NFT_TABLE}"
        lines = [line for line, _ in commands(table, [Wanted(chain) for chain in _CHAINS])]
        try:
            # `create` fails if kube-proxy has synced since we looked, which spares its chains.
            Library().run([f"create table {table}", *lines])
        except ScriptError as error:
            raise SyncError(f"nftables refused the table {table}: {error}") from None
        nf_tables.count_commits()
        repaired, self._was_open = self._was_open, True
        return repaired

    def remove(self) -> bool:
        """Delete the gate; return whether it was there."""
        self._was_open = False
        # In this order, a table that kube-proxy makes meanwhile is not taken for the gate.
        is_gate = self._link.flags() is not None and not kube_proxy.has_nft_table(self._family)
        return is_gate and self._link.delete_table()
