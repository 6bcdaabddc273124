"""Two nodes, their pods and two outside clients, all dual-stack. No API server is involved.

      outside   stranger   gateway
         └─────────┼──────────┘       172.18.0.0/24
           ┌───────┴───────┐
        node-a           node-b
     pod a1 a2 a3        b1 b2
     10.244.1.0/24       10.244.2.0/24

The outside clients send Service traffic to node-a, as a load balancer would. Whatever a node
leaves to routing goes to the gateway, which answers "administratively prohibited".
"""

from collections.abc import Callable
from contextlib import ExitStack
from enum import StrEnum
from ipaddress import ip_network
from itertools import permutations
from pathlib import Path
from socket import AF_INET, AF_INET6
from typing import Self

from hack.testbed.echo import EchoServer
from hack.testbed.namespace import Namespace


class Family(StrEnum):
    IPV4 = "IPv4"
    IPV6 = "IPv6"

    @classmethod
    def of(cls, address: str) -> "Family":
        return cls.IPV6 if ":" in address else cls.IPV4

    @property
    def socket_family(self) -> int:
        return AF_INET if self is Family.IPV4 else AF_INET6


IPV4, IPV6 = Family
PerFamily = dict[Family, str]

LAN = {IPV4: "172.18.0.0/24", IPV6: "fd00:172:18::/64"}
CLUSTER_CIDRS = {IPV4: "10.244.0.0/16", IPV6: "fd00:10:244::/56"}
SERVICE_CIDRS = {IPV4: "10.96.0.0/16", IPV6: "fd00:10:96::/112"}
EXTERNAL_CIDRS = {IPV4: "198.19.0.0/16", IPV6: "2001:db8::/112"}  # external and load balancer IPs
ECHO_PORTS = (8080, 8081)

_SYSCTLS = {
    # Addresses must work at once, and every refusal must be answered.
    "ipv6/conf/all/accept_dad": 0,
    "ipv6/conf/default/accept_dad": 0,
    "ipv4/icmp_ratemask": 0,
    "ipv6/icmp/ratelimit": 0,
    "ipv6/icmp/ratemask": "\n",
    # A redirect would teach a client to go round the node under test.
    "ipv4/conf/all/send_redirects": 0,
    "ipv4/conf/default/send_redirects": 0,
    "ipv6/conf/default/accept_redirects": 0,
    # New namespaces inherit these from the host.
    "ipv4/conf/all/rp_filter": 0,
    "ipv4/conf/default/rp_filter": 0,
    "ipv4/conf/all/route_localnet": 0,
    "ipv4/ip_forward": 0,
}
_TUNNEL = {IPV4: "172.19.0.0/24", IPV6: "fd00:172:19::/64"}
_GATEWAY_MAC, _NOBODY_MAC = "02:00:00:00:00:01", "02:00:00:00:00:fe"
_FORWARDING = {"ipv4/ip_forward": 1, "ipv6/conf/all/forwarding": 1}
_REFUSE_TO_ROUTE = """
table inet gateway {
    chain forward {
        type filter hook forward priority 0
        reject with icmpx type admin-prohibited
    }
}
"""


def nth(cidrs: PerFamily, index: int) -> PerFamily:
    return {family: str(ip_network(cidr)[index]) for family, cidr in cidrs.items()}


class Host(Namespace):
    """A namespace with an address of each family; `node` names the node that it runs on."""

    def __init__(self, name: str, addresses: PerFamily, node: str | None = None) -> None:
        super().__init__(name)
        self.addresses = addresses
        self.node = node
        self.sysctl(_SYSCTLS)

    def drop_packets(self, match: str = "", verdict: str = "drop") -> Callable[[], object]:
        """Drop what arrives, or the part that matches in nft's syntax; return what ends that."""
        hook = "type filter hook input priority 0"
        rules = f"{hook}; meta l4proto ipv6-icmp accept; {match} {verdict}"
        self.run("nft", f"add table inet lost; add chain inet lost input {{ {rules}; }}")
        return lambda: self.run("nft", "add table inet lost; delete table inet lost")

    def refuse_connections(self) -> Callable[[], object]:
        """Answer each SYN as a closed port does; return what ends that."""
        return self.drop_packets("tcp flags syn / syn,ack", "reject with tcp reset")


class Node(Host):
    def __init__(self, name: str, number: int, zone: str) -> None:
        super().__init__(name, nth(LAN, 10 + number), node=name)
        self.zone = zone
        self.pod_cidrs = {IPV4: f"10.244.{number}.0/24", IPV6: f"fd00:10:244:{number}::/64"}
        # On the node's interface, but not in its Node object.
        self.secondary_addresses = nth(LAN, 20 + number)
        self.sysctl(_FORWARDING)


class Network:
    """The hosts, by name. Every one runs the echo server on ECHO_PORTS."""

    def __init__(self, *, gateway_refuses: bool = True) -> None:
        self._resources = ExitStack()
        self.hosts: dict[str, Host] = {}
        self.echo = self._resources.enter_context(EchoServer())
        self.nodes = [Node("node-a", 1, "zone-a"), Node("node-b", 2, "zone-b")]
        self.node_a, self.node_b = self.nodes
        self._gateway = self._add_gateway()
        if gateway_refuses:  # the network's only use of netfilter
            self._gateway.run("nft", "-f", "-", input=_REFUSE_TO_ROUTE)
        for node in self.nodes:
            self._add_node(node)
        for index, name in enumerate(["pod", "a1", "a2", "a3"], start=10):
            self.add_pod(name, self.node_a, index)
        for index, name in enumerate(["b1", "b2"], start=11):
            self.add_pod(name, self.node_b, index)
        for index, name in enumerate(["outside", "stranger"], start=100):
            self._add_outsider(Host(name, nth(LAN, index)))
        for name in ("gateway", "node-a", "node-b", "outside", "stranger"):
            self[name].wait_for_ipv6("eth0")

    def __getitem__(self, name: str) -> Host:
        return self.hosts[name]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._resources.close()

    def add_pod(self, name: str, node: Node, index: int, interface: str = "") -> Host:
        """Add a routed pod at the index-th address of the node's pod CIDRs."""
        pod = self._adopt(Host(name, nth(node.pod_cidrs, index), node.name))
        interface = interface or f"veth-{name}"
        routers = nth(node.pod_cidrs, 1).values()
        node.ip(
            f"link add {interface} up type veth peer name eth0 netns {pod.path}",
            *(f"address add {router} dev {interface}" for router in routers),
        )
        pod.ip(
            "link set eth0 up",
            *(f"address add {address} dev eth0" for address in pod.addresses.values()),
            *(f"route add default via {router} dev eth0 onlink" for router in routers),
        )
        node.ip(*(f"route add {address} dev {interface}" for address in pod.addresses.values()))
        node.wait_for_ipv6(interface)
        pod.wait_for_ipv6("eth0")
        return pod

    def add_bridged_pods(self, node: Node, *names: str) -> None:
        """Add pods on the bridge cni0, which has the last quarter of the node's pod CIDRs."""
        routers, lengths = nth(node.pod_cidrs, 193), {IPV4: 26, IPV6: 122}
        node.ip(
            "link add cni0 up address 02:00:00:00:01:01 type bridge mcast_snooping 0",
            *(f"address add {routers[f]}/{lengths[f]} dev cni0" for f in Family),
        )
        for index, name in enumerate(names, start=200):
            pod = self._adopt(Host(name, nth(node.pod_cidrs, index), node.name))
            node.ip(
                f"link add veth-{name} up master cni0 type veth peer name eth0 netns {pod.path}"
            )
            pod.ip(
                "link set eth0 up",
                *(f"address add {pod.addresses[f]}/{lengths[f]} dev eth0" for f in Family),
                *(f"route add default via {router}" for router in routers.values()),
            )
            pod.wait_for_ipv6("eth0")
        node.wait_for_ipv6("cni0")

    def use_vxlan(self) -> None:
        """Carry the pods' traffic between the nodes in a tunnel, whose MTU is 1450."""
        ends = [(node, nth(_TUNNEL, number)) for number, node in enumerate(self.nodes, start=1)]
        for (node, own), (peer, theirs) in permutations(ends):
            outer = f"local {node.addresses[IPV4]} remote {peer.addresses[IPV4]}"
            node.ip(
                f"link add vxlan0 up type vxlan id 1 dstport 4789 dev eth0 {outer}",
                f"address add {own[IPV4]}/24 dev vxlan0",
                f"address add {own[IPV6]}/64 dev vxlan0",
                *(f"route replace {peer.pod_cidrs[f]} via {theirs[f]}" for f in Family),
            )
            node.wait_for_ipv6("vxlan0")

    def _adopt(self, host: Host) -> Host:
        self.hosts[host.name] = self._resources.enter_context(host)
        for port in ECHO_PORTS:
            self.echo.serve(host, port)
        self.echo.serve_sctp(host, ECHO_PORTS)
        return host

    def _add_gateway(self) -> Host:
        gateway = self._adopt(Host("gateway", nth(LAN, 1)))
        gateway.sysctl(_FORWARDING)
        if Path("/proc/sys/net/bridge").exists():  # or bridged frames would be refused too
            gateway.sysctl({f"bridge/bridge-nf-call-{ip}tables": 0 for ip in ("ip", "ip6")})
        # An ICMP error that waits for a neighbour is charged to a socket that all namespaces share.
        # A few hundred fill it, and silence the errors of every test on the machine. So what has
        # no way back leaves at once, for a neighbour that needs no resolving.
        nobody = nth(LAN, 254).values()
        gateway.ip(
            # A bridge that took its address from a new port would forget its neighbours.
            f"link add eth0 up address {_GATEWAY_MAC} type bridge mcast_snooping 0",
            *_lan_addresses(gateway.addresses),
            *(f"neighbour add {ip} lladdr {_NOBODY_MAC} dev eth0" for ip in nobody),
            *(f"route add default via {ip}" for ip in nobody),
            *(route for node in self.nodes for route in _routes(node.pod_cidrs, node)),
        )
        return gateway

    def _add_node(self, node: Node) -> None:
        self._join_lan(node)
        node.ip(
            # Deprecated, so that IPv6 does not pick them as source addresses.
            *(f"{add} preferred_lft 0" for add in _lan_addresses(node.secondary_addresses)),
            *(f"route add default via {router}" for router in self._gateway.addresses.values()),
        )

    def _add_outsider(self, host: Host) -> None:
        self._join_lan(host)
        host.ip(*_routes(SERVICE_CIDRS, self.node_a), *_routes(EXTERNAL_CIDRS, self.node_a))

    def _join_lan(self, host: Host) -> None:
        self._adopt(host)
        self._gateway.ip(
            f"link add to-{host.name} up master eth0 type veth peer name eth0 netns {host.path}"
        )
        others = [node for node in self.nodes if node is not host]
        host.ip(
            "link set eth0 up",
            *_lan_addresses(host.addresses),
            *(route for node in others for route in _routes(node.pod_cidrs, node)),
        )


def _lan_addresses(addresses: PerFamily) -> list[str]:
    return [f"address add {addresses[f]}/{ip_network(LAN[f]).prefixlen} dev eth0" for f in Family]


def _routes(cidrs: PerFamily, router: Host) -> list[str]:
    return [f"route add {cidrs[family]} via {router.addresses[family]}" for family in Family]
