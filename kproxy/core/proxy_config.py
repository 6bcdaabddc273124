"""The operator's choices that shape the plan."""

import enum
from collections.abc import Mapping

from msgspec import Struct

from kproxy.core.endpoint_health import ServiceHealth
from kproxy.core.net import Cidr, Family
from kproxy.core.plan import Algorithm, Capabilities


class DetectLocalMode(enum.StrEnum):
    """How traffic from pods is told from the rest."""

    CLUSTER_CIDR = "ClusterCIDR"
    NODE_CIDR = "NodeCIDR"
    BRIDGE_INTERFACE = "BridgeInterface"
    INTERFACE_NAME_PREFIX = "InterfaceNamePrefix"


class ProxyConfig(Struct, frozen=True, kw_only=True):
    """The inputs of the plan that are not Kubernetes objects."""

    node_name: str
    # Replaces the Node's primary IP.
    bind_address: bytes | None = None
    cluster_cidrs: tuple[Cidr, ...] = ()
    detect_local_mode: DetectLocalMode = DetectLocalMode.CLUSTER_CIDR
    # The name or prefix for the two interface modes. It goes into rules, so it must hold only
    # letters, digits, "_", "." and "-".
    pod_interface: str = ""
    # The feature gate AllowServiceExternalIPs.
    allow_external_ips: bool = True
    masquerade_all: bool = False
    masquerade_bit: int = 14
    # NodePorts answer on the node's primary IPs, and on its addresses in these ranges.
    node_ports_on_primary: bool = False
    node_port_addresses: tuple[Cidr, ...] = ()
    localhost_node_ports: bool = False
    # TCP node ports answer on ::1 too, through the daemon and not through rules.
    relay_ipv6_localhost: bool = False
    service_metrics: bool = False
    fast_path: bool = False
    # The algorithm of the Services that have no kproxy/algorithm annotation.
    default_algorithm: Algorithm = Algorithm.RANDOM
    # This is false only for an explicit `mode: nftables`, as kube-proxy's default is iptables.
    like_iptables: bool = True
    tcp_be_liberal: bool = False
    # The results of endpoint probes to start with, such as those of a running daemon.
    health: tuple[ServiceHealth, ...] = ()
    # The back end's capabilities in each family. A family with no entry has the defaults.
    capabilities: Mapping[Family, Capabilities] = {}
