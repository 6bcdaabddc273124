"""The chains that every node has, whatever its Services.

Rules here and in `services` are spelled exactly as iptables prints them, so that comparing with
the kernel is comparing text.
"""

from collections.abc import Collection, Iterator, Mapping
from itertools import combinations

from kproxy.backends import labels
from kproxy.backends.iptables import layout
from kproxy.backends.iptables.layout import Host, Tables, Tree, masked, within
from kproxy.core.net import LOOPBACK, Cidr, Family
from kproxy.core.plan import (
    TRANSLATED_LABEL,
    Client,
    ClientMatch,
    LocalSource,
    NodePlan,
    PodInterface,
)
from kproxy.netfilter.iptables import ownership, shared_chains
from kproxy.netfilter.iptables.ownership import HOOK_COMMENT
from kproxy.netfilter.iptables.saved import Chains, Rules

ACCEPT = "KPROXY-ACCEPT"
INVALID, LOCALHOST = "KPROXY-INVALID", "KPROXY-LOCALHOST"
# Their rules follow the host's modules, so no plan can say what they should be.
HOST_CHAINS = (INVALID, LOCALHOST)
INVALID_COUNTER, LOCALHOST_COUNTER = "kproxy_invalid", "kproxy_localhost"

REJECT = {
    Family.IPV4: "-j REJECT --reject-with icmp-port-unreachable",
    Family.IPV6: "-j REJECT --reject-with icmp6-port-unreachable",
}

_MARK = "KPROXY-MARK"
MASQUERADE = "-j MASQUERADE --random-fully"
# A connection that something else translated, kube-proxy say, is never ours to refuse.
_REFUSE = f"-m conntrack ! --ctstate DNAT {HOOK_COMMENT} -j KPROXY-REFUSE"
_INVALID_RESET = (
    "-p tcp -m tcp --tcp-flags FIN,SYN,RST,PSH,ACK,URG RST "
    f"-m conntrack --ctstate INVALID -j {INVALID}"
)
# The one rule of each of kube-proxy's chains. All that decides about a Service lies behind these.
_SHARED = {
    "mangle": {},
    "nat": {
        shared_chains.SERVICES: f"{HOOK_COMMENT} -j KPROXY-SERVICES",
        shared_chains.POSTROUTING: f"{HOOK_COMMENT} -j KPROXY-POSTROUTING",
    },
    "filter": {
        shared_chains.FIREWALL: _REFUSE,
        shared_chains.HEALTH_CHECKS: f"{HOOK_COMMENT} -j {layout.HEALTH_PORTS.root}",
        shared_chains.FORWARD: f"{HOOK_COMMENT} -j KPROXY-FORWARD",
    },
}


def trees(node: NodePlan) -> Iterator[Tree]:
    yield from (layout.FORWARD_IP, layout.FORWARD_PORT, layout.REFUSE_IP, layout.REFUSE_PORT)
    yield from (layout.FORWARD_RANGE, layout.CLUSTER_IPS, layout.HEALTH_PORTS)
    if node.service_metrics:
        yield from (layout.COUNT_PORT, layout.COUNT_IP)


def by_client(node: NodePlan, actions: Mapping[Client, str]) -> Rules:
    """Rules that give each kind of client its action."""
    return tuple(_match(match) + action for match, action in node.by_client(actions))


def _match(match: ClientMatch) -> str:
    match match:
        case Cidr():
            return within("-s", match)
        case PodInterface(name, is_prefix):
            return f"-i {name}{'+' * is_prefix} "
        case LocalSource():
            return "-m addrtype --src-type LOCAL "
    return ""


def marking_chain(clients: Collection[Client]) -> str:
    """The chain that marks these clients' packets for masquerade."""
    if len(clients) == len(Client):
        return _MARK
    return "-".join([_MARK, *(client.name for client in Client if client in clients)])


def marking(node: NodePlan) -> Rules:
    mark = f"{node.masquerade_mark:#x}"
    return (f"-j MARK --set-xmark {mark}/{mark}",)


def accepting(node: NodePlan) -> Rules:
    """What kube-proxy accepts in FORWARD. Other pod traffic is for the network plugin to accept."""
    mark = f"{node.masquerade_mark:#x}"
    return (
        "-m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT",
        f"-m mark --mark {mark}/{mark} -j ACCEPT",
    )


def masquerading(node: NodePlan, host: Host) -> Chains:
    """The nat chains that Services jump to, and those that must change together with them."""
    mark = f"{node.masquerade_mark:#x}"
    count = f"-m conntrack --ctorigdst {LOOPBACK[node.family]} {_count(LOCALHOST_COUNTER)}"
    chains = {
        "KPROXY-HAIRPIN": (
            "-o lo -j RETURN",
            *_return_unless_hairpin(node.family),
            MASQUERADE,
        ),
        LOCALHOST: (count,) if host.has_nfacct and node.localhost_node_ports else (),
        # Left marked, a packet would be masqueraded again once a tunnel has wrapped it.
        "KPROXY-MASQUERADE": (f"-j {LOCALHOST}", f"-j MARK --set-xmark 0x0/{mark}", MASQUERADE),
        "KPROXY-POSTROUTING": (
            f"-m mark --mark {mark}/{mark} -g KPROXY-MASQUERADE",
            _if_hairpin(node),
        ),
        _MARK: marking(node),
        ownership.MARK_MASQ: marking(node),
    }
    for clients in (*combinations(Client, 1), *combinations(Client, 2)):
        actions = {client: f"-g {_MARK}" if client in clients else "-j RETURN" for client in Client}
        chains[marking_chain(clients)] = by_client(node, actions)
    return chains


def with_shared_chains(table: str, chains: Chains) -> Chains:
    """A table's chains, and the way into them through kube-proxy's."""
    return shared_chains.with_jumps(chains, _SHARED[table])


def entrances(node: NodePlan, host: Host) -> Tables:
    """The way to the roots of the trees, from the shared chains or the built-in ones."""
    # The daemon counts a connection on the fast path, with those of its packets that miss it.
    slow = ownership.NOT_OFFLOADED * (node.fast_path and node.capabilities.labels)
    count = f"{ownership.TRANSLATED}{slow}{HOOK_COMMENT} -j {layout.COUNT_IP.root}"
    # Each packet leaves by one of these two, but one on loopback passes both.
    mangle: Chains = {"INPUT": (f"! -i lo {count}",), "POSTROUTING": (count,)}
    return {
        "mangle": mangle if node.service_metrics else {},
        "nat": _nat(node),
        "filter": _filter(node, host),
    }


def _nat(node: NodePlan) -> Chains:
    return {
        "KPROXY-LOCAL": _node_port_addresses(node, layout.FORWARD_PORT),
        "KPROXY-SERVICES": (
            f"-j {layout.FORWARD_IP.root}",
            "-m addrtype --dst-type LOCAL -j KPROXY-LOCAL",
            f"-j {layout.FORWARD_RANGE.root}",
        ),
    }


def _filter(node: NodePlan, host: Host) -> Chains:
    loopback = LOOPBACK[node.family]
    # Localhost node ports need route_localnet, which alone would open loopback to neighbours.
    guard = f"! -s {loopback} -d {loopback} -m conntrack ! --ctstate RELATED,ESTABLISHED,DNAT"
    drop = (_count(INVALID_COUNTER), "-j DROP") if host.has_nfacct else ("-j DROP",)
    invalid = (_INVALID_RESET,) if node.drops_invalid_resets else ()
    return {
        INVALID: drop,
        # A hairpin is found only after FORWARD, so it has no mark to be accepted by.
        "KPROXY-HAIRPIN": (*_return_unless_hairpin(node.family), "-j ACCEPT"),
        ACCEPT: accepting(node),
        "KPROXY-REFUSE-LOCAL": _node_port_addresses(node, layout.REFUSE_PORT),
        "KPROXY-REFUSE": (
            f"-j {layout.REFUSE_IP.root}",
            "-m addrtype --dst-type LOCAL -g KPROXY-REFUSE-LOCAL",
            *(f"{within('-d', cidr)}-g {layout.CLUSTER_IPS.root}" for cidr in node.service_cidrs),
        ),
        "KPROXY-FORWARD": (*invalid, f"-j {ACCEPT}", _if_hairpin(node)),
        # route_localnet outlives kproxy and the settings that asked for it, and so does its guard.
        "KPROXY-INPUT": (*([f"{guard} -j DROP"] if node.family is Family.IPV4 else ()), *invalid),
        "KPROXY-OUTPUT": invalid,
        **{hook: (f"{HOOK_COMMENT} -j KPROXY-{hook}",) for hook in ("INPUT", "OUTPUT")},
    }


def _node_port_addresses(node: NodePlan, tree: Tree) -> Rules:
    enter = f"-g {tree.root}"
    loopback = f"-d {LOOPBACK[node.family]} {enter if node.localhost_node_ports else '-j RETURN'}"
    return loopback, *([within("-d", cidr) + enter for cidr in node.node_port_ranges] or [enter])


def _if_hairpin(node: NodePlan) -> str:
    """The label tells our DNAT from another program's, whose hairpins are its own concern."""
    ours = f"{labels.match_in_iptables(TRANSLATED_LABEL)} " * node.capabilities.labels
    return f"-m conntrack --ctstate DNAT {ours}-g KPROXY-HAIRPIN"


def _return_unless_hairpin(family: Family) -> Iterator[str]:
    """No match compares source with destination, so do it bit by bit.

    That takes no rule for each endpoint. Low bits come first: most packets leave within a few.
    """
    for bit in range(8 * family.size):
        mask = (1 << bit).to_bytes(family.size)
        is_set = masked(mask, mask)
        yield f"-s {is_set} ! -d {is_set} -j RETURN"
        yield f"! -s {is_set} -d {is_set} -j RETURN"


def _count(counter: str) -> str:
    return f"-m nfacct --nfacct-name {counter}"
