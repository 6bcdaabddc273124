"""All that concerns the kube-proxy that kproxy replaces.

process, rules    whether it runs, and what it has written
reading/, pins    what its rules do, and which ClientIP clients they have pinned
takeover          when kproxy's rules take their place
handover          leaving the node to one that starts as kproxy exits
ipvs, ipvs_drain  letting the connections of its IPVS mode finish
"""

from kproxy.kube_proxy.handover import give_way, note_cleanup
from kproxy.kube_proxy.process import is_running
from kproxy.kube_proxy.rules import (
    NFT_TABLE,
    RestartedError,
    disable,
    has_nft_table,
    has_synced,
    has_synced_all,
    leftovers,
    our_role,
    owns_chain,
    remove_leftovers,
    remove_shared_chains,
)

__all__ = [
    "NFT_TABLE",
    "RestartedError",
    "disable",
    "give_way",
    "has_nft_table",
    "has_synced",
    "has_synced_all",
    "is_running",
    "leftovers",
    "note_cleanup",
    "our_role",
    "owns_chain",
    "remove_leftovers",
    "remove_shared_chains",
]
