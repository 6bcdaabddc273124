"""The kernel modules that the rules need, each with a chain that loads only if it is there.

The kernel refuses a rule with no more than "No such file or directory", so this is how a missing
module gets its name.
"""

from kproxy.core.net import Family
from kproxy.netfilter.nft.objects import Chain


def witnesses(family: Family) -> dict[str, Chain]:
    """A chain for each module, by the module's name."""
    rules = {
        "nft_ct": "ct status dnat",
        f"nft_fib_{family.lower()}": "fib daddr type local",
        "nft_masq": "masquerade",
        "nft_nat": f"dnat to {'192.0.2.1' if family is Family.IPV4 else '2001:db8::1'}",
        "nft_numgen": "numgen random mod 2 0",
        f"nft_reject_{family.lower()}": "reject",
    }
    return {
        "nft_chain_nat": Chain("witness", (), "type nat hook output priority 0;"),
        **{module: Chain("witness", (rule,)) for module, rule in rules.items()},
    }
