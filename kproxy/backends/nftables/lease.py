"""The leases: what the table does only for as long as the daemon keeps asking for it.

Each of them gets round the gate, so a table that a stopped kproxy leaves must not go on with it.

- The front lease translates ahead of other nftables tables. The gate keeps the iptables rules
  behind it off Services, but nothing can do that in another program's own table.
- The reload lease translates while a firewall's reload has wiped the gate.
"""

from contextlib import suppress

from kproxy import kube_proxy
from kproxy.backends.base import TABLE
from kproxy.backends.nftables.layout import FRONT_LEASE, layout_of
from kproxy.backends.nftables.skeleton import DSTNAT, RELOAD_LEASE, SRCNAT
from kproxy.core.net import Family
from kproxy.host import netlink
from kproxy.netfilter import nf_tables
from kproxy.netfilter.iptables.saved import BUILT_IN
from kproxy.netfilter.nft.link import TableLink
from kproxy.netfilter.nft.objects import NUMBER

_SECONDS = 30
# A lease is renewed seldom, because every commit restarts other programs' reads of the ruleset.
_RENEW_AT = 15_000
_NAT = netlink.string(nf_tables.CHAIN_TYPE, "nat")


class Leases:
    """Elements of the set `lease`, which the kernel removes unless they are renewed."""

    def __init__(self, family: Family, connection: nf_tables.Connection) -> None:
        self._family, self._set = family, layout_of(family).lease.name
        self._connection, self._link = connection, TableLink(connection, family, TABLE)
        self._chains_seen_at: int | None = None
        self._has_other_chains = False

    def renew(self, *, ahead_of_iptables: bool) -> None:
        """Hold those that the node's other chains call for."""
        if (commits := self._connection.foreign_commits()) != self._chains_seen_at:
            self._has_other_chains, self._chains_seen_at = self._find_other_chains(), commits
        self._hold(FRONT_LEASE, self._has_other_chains or ahead_of_iptables)
        self._hold(RELOAD_LEASE, True)

    def release(self) -> None:
        for lease in (FRONT_LEASE, RELOAD_LEASE):
            self._hold(lease, False)

    def _hold(self, lease: int, wanted: bool) -> None:
        key = NUMBER.pack(lease)
        held = self._link.lifetime(self._set, key)
        if wanted and not (held and held.left >= _RENEW_AT):
            # With the table flushed there is nothing to hold, until a full sync has restored it.
            with suppress(FileNotFoundError):
                self._link.renew(self._set, key, _SECONDS)
        elif held and not wanted:
            self._link.renew(self._set, key, 0)

    def _find_other_chains(self) -> bool:
        for nfproto in (netlink.NFPROTO[self._family], netlink.NFPROTO_INET):
            request = netlink.message(nf_tables.GET_CHAIN, netlink.DUMP, nfproto)
            for chain in self._connection.ask_whole(request, containing=_NAT):
                hook = netlink.attributes(chain.get(nf_tables.CHAIN_HOOK, b""))
                priority = int.from_bytes(hook.get(nf_tables.HOOK_PRIORITY, b""), signed=True)
                table = netlink.text(chain[nf_tables.TABLE])
                if priority in (DSTNAT, SRCNAT) and not _is_known(nfproto, table, chain):
                    return True
        return False


def _is_known(nfproto: int, table: str, chain: dict[int, bytes]) -> bool:
    """Whether a chain is kube-proxy's or iptables' own. Anyone may call a table `nat`."""
    by_iptables = table == "nat" and netlink.text(chain[nf_tables.CHAIN_NAME]) in BUILT_IN
    return nfproto != netlink.NFPROTO_INET and (by_iptables or table == kube_proxy.NFT_TABLE)
