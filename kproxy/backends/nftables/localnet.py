"""kubelet's guard for `route_localnet`, for a node where iptables cannot write it.

It has a table of its own, because the daemon takes an existing `kproxy` table for an earlier
daemon's. Like kubelet's rule it is never removed: with the sysctl off, it drops no packet.
"""

from kproxy.backends.base import SyncError
from kproxy.backends.nftables.library import Library, ScriptError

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


def ensure_guard() -> None:
    """Write the table in one transaction. Raises `KproxyError`."""
    try:
        Library().run(_SCRIPT)
    except ScriptError as error:
        raise SyncError(f"cannot write the table {_TABLE}: {error}") from None
