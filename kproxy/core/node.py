"""This node: what its Node object says, and the part of the plan that all Services share."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import TypeVar

from msgspec import Struct

from kproxy.core.net import LOOPBACK, Cidr, Family, parse_ip, ranges_of
from kproxy.core.objects import Node, ServiceCIDR
from kproxy.core.plan import Capabilities, NodePlan, PodInterface, PodRanges
from kproxy.core.proxy_config import DetectLocalMode, ProxyConfig

_ZONE_LABEL = "topology.kubernetes.io/zone"
_AUTOSCALER_TAINT = "ToBeDeletedByClusterAutoscaler"

_T = TypeVar("_T")


class NodeInfo(Struct, frozen=True):
    """What the plan needs of the Node."""

    # InternalIPs, then ExternalIPs.
    ips: tuple[bytes, ...] = ()
    zone: str = ""
    pod_cidrs: tuple[Cidr, ...] = ()
    # Whether load balancers should send traffic through this node.
    eligible: bool = True


def node_info(node: Node) -> NodeInfo:
    addresses = (
        entry.address
        for kind in ("InternalIP", "ExternalIP")
        for entry in node.status.addresses
        if entry.type == kind
    )
    scaling_down = any(taint.key == _AUTOSCALER_TAINT for taint in node.spec.taints)
    return NodeInfo(
        ips=_valid(addresses, parse_ip),
        zone=node.metadata.labels.get(_ZONE_LABEL, ""),
        pod_cidrs=_valid(node.spec.pod_cidrs or (node.spec.pod_cidr,), Cidr.parse),
        eligible=not scaling_down and node.metadata.deletion_timestamp is None,
    )


def service_ranges(service_cidr: ServiceCIDR) -> tuple[Cidr, ...]:
    return _valid(service_cidr.spec.cidrs, Cidr.parse)


def plan_node(
    family: Family, config: ProxyConfig, node: NodeInfo, service_cidrs: Iterable[Cidr]
) -> NodePlan:
    ips = (config.bind_address, *node.ips)
    primary_ip = next((ip for ip in ips if ip and Family.of(ip) is family), None)
    cidrs = config.node_port_addresses
    if config.node_ports_on_primary and primary_ip:
        cidrs = (*cidrs, Cidr.host(primary_ip))
    # If a family has no range, node ports answer on all its addresses, as with kube-proxy.
    ranges = tuple(cidr for cidr in ranges_of(family, cidrs) if cidr.length)
    loopback = LOOPBACK[Family.IPV4]
    covers_loopback = not ranges or any(r.ip in loopback or loopback.ip in r for r in ranges)
    return NodePlan(
        family=family,
        name=config.node_name,
        zone=node.zone,
        primary_ip=primary_ip,
        pods=_pods(family, config, node),
        masquerade_all=config.masquerade_all,
        masquerade_mark=1 << config.masquerade_bit,
        node_port_ranges=ranges,
        # IPv6 has no route_localnet, so a packet from ::1 could never leave the node.
        localhost_node_ports=(
            config.localhost_node_ports and family is Family.IPV4 and covers_loopback
        ),
        service_cidrs=ranges_of(family, service_cidrs),
        service_metrics=config.service_metrics,
        fast_path=config.fast_path,
        like_iptables=config.like_iptables,
        drops_invalid_resets=not config.tcp_be_liberal,
        default_algorithm=config.default_algorithm,
        capabilities=config.capabilities.get(family, Capabilities()),
    )


def _pods(family: Family, config: ProxyConfig, node: NodeInfo) -> PodRanges | PodInterface | None:
    match config.detect_local_mode:
        case DetectLocalMode.BRIDGE_INTERFACE:
            return PodInterface(config.pod_interface, is_prefix=False)
        case DetectLocalMode.INTERFACE_NAME_PREFIX:
            return PodInterface(config.pod_interface, is_prefix=True)
        case DetectLocalMode.NODE_CIDR:
            cidrs = ranges_of(family, node.pod_cidrs)
        case DetectLocalMode.CLUSTER_CIDR:
            cidrs = ranges_of(family, config.cluster_cidrs)
    return PodRanges(cidrs) if cidrs else None


def _valid(texts: Iterable[str], parse: Callable[[str], _T]) -> tuple[_T, ...]:
    values = []
    for text in texts:
        with suppress(ValueError):
            values.append(parse(text))
    return tuple(values)
