"""The chains that every packet meets, whatever its Service.

Rules here and in `translate` are spelt as nft lists them, so that `diff` can compare text.
"""

from collections.abc import Iterator, Mapping

from kproxy.backends import labels
from kproxy.backends.nftables import after_nat
from kproxy.backends.nftables.layout import (
    FRONT_LEASE,
    VERSION,
    Layout,
    layout_of,
    leased,
)
from kproxy.core.net import LOOPBACK, Cidr, Family, Protocol, format_ip
from kproxy.core.plan import NodePlan
from kproxy.netfilter.nft.objects import Chain, Elements, Set, hook

MARKER_PREFIX = "layout-"
# A table that has this chain is serving.
ENTRY = "prerouting"
# An element of the set `lease`. While it lasts, Services are served through a firewall's reload.
RELOAD_LEASE = 2

# Where iptables' nat table is, and kube-proxy's chains in both modes. The nat chains of a hook run
# in order of priority until one translates, so ours lie just before and just after these.
DSTNAT, SRCNAT = -100, 100
# Where the source and destination addresses start in the IP header, in bits.
_ADDRESS_BITS = {Family.IPV4: (96, 128), Family.IPV6: (64, 192)}

SAME_BYTES: Elements = {bytes((byte, 0, 0, 0)) * 2: b"" for byte in range(256)}


def marker(node: NodePlan) -> str:
    """An empty chain whose name says which tables can be edited into this one while they serve.

    The mark is part of it because it is set in one chain and read in another.
    """
    return f"{MARKER_PREFIX}{VERSION}-mark-{node.masquerade_mark:#x}"


def show_range(cidr: Cidr) -> str:
    return format_ip(cidr.ip) if cidr == Cidr.host(cidr.ip) else str(cidr)


def _key_of(where: Set) -> str:
    return " . ".join(field.expression for field in where.key)


def chains(node: NodePlan) -> Iterator[Chain]:
    """Each chain comes after those that it jumps to."""
    layout = layout_of(node.family)
    yield Chain(marker(node), ())
    yield from _source_nat(layout, node)
    if node.family is Family.IPV4:
        yield _localhost_guard()
    yield from after_nat.chains(node)
    yield from _destination_nat(layout, node)


def _destination_nat(layout: Layout, node: NodePlan) -> Iterator[Chain]:
    """Translate at kube-proxy's place in the order of NAT, with no iptables rule for any Service.

    The early chains only label a Service's connection. The gate, an iptables rule in kube-proxy's
    chain, lets that packet out of the nat table, and the late chains translate it. So rules in
    front of that place come first, and those behind it never see a Service. A packet that has not
    passed the gate is left alone: an earlier rule has exempted it, or kube-proxy is back.
    """
    maps, keys = (layout.services, layout.node_ports), (layout.service_keys, layout.node_port_keys)
    # Ranges come last, so that a declared port wins, and never meets them.
    ranges, range_keys = _if_ranges(node, layout.ranges), _if_ranges(node, layout.range_keys)
    # A packet that races with a commit can follow an old verdict to slots that are gone, and some
    # kernels miss a key while it is being replaced. It returns here and succeeds the second time.
    lookups = [*_lookups(layout, node, *(f"vmap @{where.name}" for where in maps))]
    lookups += (f"{_key_of(where)} vmap @{where.name}" for where in ranges)
    twice = tuple(rule for rule in lookups for _ in range(2))
    yield Chain("dispatch", twice, sets=(*maps, *ranges))

    # An address that the node holds itself, as a node-local DNS cache does, is left alone.
    daddr, remote = f"{layout.ip} daddr", "fib daddr type != local"
    serve = (
        "jump dispatch",
        f"{daddr} @{layout.cluster_ips.name} {remote} reject",
        *(f"{daddr} {show_range(cidr)} {remote} drop" for cidr in node.dropped_ranges),
    )
    yield Chain("serve", serve, sets=(layout.cluster_ips,))

    # What other tables translate, such as a hostPort, is on the node's own addresses.
    early: tuple[str, ...] = (f"{leased(layout, FRONT_LEASE)} fib daddr type local jump dispatch",)
    late: tuple[str, ...] = ("goto serve",)
    if node.capabilities.labels:
        label = f"ct label set {labels.SERVICE} return"
        lookups = [*_lookups(layout, node, *(f"@{where.name} {label}" for where in keys))]
        lookups += (f"{_key_of(where)} @{where.name} {label}" for where in range_keys)
        yield Chain("label-services", tuple(lookups), sets=(*keys, *range_keys))
        early += ("jump label-services",)
        late = (
            f"ct label {labels.PASSED_GATE} goto serve",
            f"ct label {labels.IPTABLES_LOADED} return",
            f"{leased(layout, RELOAD_LEASE)} goto serve",
        )
    for name in ("output", ENTRY):
        yield Chain(f"{name}-early", early, hook("nat", name, DSTNAT - 1), (layout.lease,))
        yield Chain(name, late, hook("nat", name, DSTNAT + 1), (layout.lease,))


def _if_ranges(node: NodePlan, sets: Mapping[Protocol, Set]) -> tuple[Set, ...]:
    return tuple(sets.values()) if node.capabilities.port_ranges else ()


def _lookups(layout: Layout, node: NodePlan, address: str, node_port: str) -> Iterator[str]:
    """Rules that look a packet up as an address, and then as a node port."""
    daddr, loopback = f"{layout.ip} daddr", show_range(LOOPBACK[node.family])
    yield f"{daddr} . meta l4proto . th dport {address}"
    guard = "" if node.localhost_node_ports else f"{daddr} != {loopback} "
    for within in [f"{daddr} {show_range(r)} " for r in node.node_port_ranges] or [""]:
        yield f"{within}{guard}fib daddr type local meta l4proto . th dport {node_port}"


def _source_nat(layout: Layout, node: NodePlan) -> Iterator[Chain]:
    mark = f"{node.masquerade_mark:#010x}"
    keys = {layout.service_keys: f"ct original {layout.ip} daddr . ", layout.node_port_keys: ""}
    ours = tuple(
        f"ct protocol {protocol} {address}ct protocol . ct original proto-dst @{where.name} "
        f"meta mark set meta mark | {mark}"
        for protocol in Protocol
        for where, address in keys.items()
    )
    ranges = _if_ranges(node, layout.range_keys)
    ours += tuple(
        f"ct protocol {where.ranges_of} {_asked_for(layout)} @{where.name} "
        f"meta mark set meta mark | {mark}"
        for where in ranges
    )
    yield Chain("hairpin", ours, sets=(*keys, *ranges))
    source, destination = _ADDRESS_BITS[node.family]
    # nft cannot compare two fields, but it can look up each pair of bytes in the set of equal
    # pairs. The last byte goes first, as it is the likeliest to differ.
    same = " ".join(
        f"@nh,{source + bit},8 . @nh,{destination + bit},8 @{layout.same_byte.name}"
        for bit in reversed(range(0, 8 * node.family.size, 8))
    )
    # Before iptables' FORWARD, where the mark is what gets a packet past a firewall.
    hairpin = (f"ct state new ct status dnat {same} jump hairpin",)
    yield Chain("forward", hairpin, hook("filter", "forward", -10), (layout.same_byte,))
    # The mark is cleared so that a tunnel's outer packet is not masqueraded as well.
    marked = (
        f"meta mark & {mark} == {mark} meta mark set meta mark ^ {mark} masquerade fully-random"
    )
    early = (f"{leased(layout, FRONT_LEASE)} {marked}" if node.like_iptables else marked,)
    sets = (layout.lease,) if node.like_iptables else ()
    yield Chain("postrouting-early", early, hook("nat", "postrouting", SRCNAT - 1), sets)
    if node.like_iptables:
        # With no label at all, a firewall's reload has wiped the rule that would ask for this.
        by_label = (
            f"ct label {labels.MASQUERADE} {marked}",
            f"ct label {labels.IPTABLES_LOADED} return",
        )
        late = (*by_label * node.capabilities.labels, f"ct status dnat {marked}")
        yield Chain("postrouting", late, hook("nat", "postrouting", SRCNAT + 1))


def _asked_for(layout: Layout) -> str:
    """A translated connection's key in a set of ranges."""
    return f"ct original {layout.ip} daddr . ct original proto-dst"


def _localhost_guard() -> Chain:
    """route_localnet would otherwise open the node's loopback listeners to its neighbours.

    The sysctl outlives the settings that asked for it, so the guard is always there.
    """
    loopback = LOOPBACK[Family.IPV4]
    rules = (
        f"ip daddr != {loopback} return",
        "meta iiftype loopback return",
        # WSL2's mirrored networking delivers the host's loopback traffic on an Ethernet device.
        f"ip saddr {loopback} return",
        "ct state established,related return",
        "ct status dnat return",
        "drop",
    )
    return Chain("localhost-guard", rules, hook("filter", "input", 0))
