"""The conntrack labels by which the nftables table and the iptables rules signal to each other.

Packet marks would do, but other programs use every bit of them. The numbers are part of the
ruleset's layout, as are the two in the plan.
"""

# Set by nftables: the connection is to a frontend, so later iptables nat rules must not see it.
SERVICE = 100
# Set by a gate, which is a rule that any kube-proxy erases. Only then does nftables translate.
PASSED_GATE = 102
# Set in iptables' mangle table. Without it, a firewall's reload has wiped the gate as well.
IPTABLES_LOADED = 103
# Set at kube-proxy's place in iptables' POSTROUTING. Only then does nftables masquerade.
MASQUERADE = 104
# Set by endpoint health: the client has met a failure at this frontend, so it is not sent to the
# endpoints that are known to fail.
RETRYING = 105
# The daemon is checking whether the connection's endpoint still answers, and the endpoint has.
CHECKED, ANSWERED_CHECK = 106, 107
# The client has sent data, which an endpoint may have acted on, so the connection is not retried.
SENT_DATA = 108
# The daemon has decided whether the connection may take the fast path.
JUDGED = 109


def match_in_iptables(label: int) -> str:
    return f'-m connlabel --label "{label}"'


def set_in_iptables(label: int) -> str:
    return f"{match_in_iptables(label)} --set"
