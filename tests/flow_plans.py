"""Small hand-made plans, and real flows to judge by them."""

import socket

from msgspec.structs import replace

from kproxy.core.applied import Applied, Synced
from kproxy.core.net import Address, Cidr, Family, Protocol, parse_ip
from kproxy.core.objects import Key
from kproxy.core.plan import (
    Basis,
    Change,
    Forward,
    Frontend,
    FrontendKind,
    FrontendPlan,
    NodePlan,
    PodRanges,
    Pool,
    PortPlan,
    ServicePlan,
    TrafficPolicy,
)

NODE = NodePlan(
    family=Family.IPV4,
    name="node-a",
    zone="",
    primary_ip=parse_ip("192.0.2.1"),
    pods=PodRanges((Cidr.parse("10.244.0.0/16"),)),
    masquerade_all=False,
    masquerade_mark=1 << 14,
    node_port_ranges=(),
    localhost_node_ports=False,
    service_cidrs=(),
    service_metrics=True,
)
NODE_V6 = replace(NODE, family=Family.IPV6, primary_ip=None, pods=None)


def frontend(ip, port=53, protocol=Protocol.UDP):
    return Frontend(parse_ip(ip) if ip else b"", protocol, port)


def endpoint(ip, port=5353):
    return Address(parse_ip(ip), port)


def to(*endpoints, draining=(), policy=TrafficPolicy.CLUSTER):
    return Forward(Pool(policy, Basis.READY, tuple(sorted(endpoints)), draining), False)


def routed(front, route, **fields):
    return replace(FrontendPlan(front, FrontendKind.CLUSTER_IP, route, route, route), **fields)


def port(*plans, name=""):
    front = plans[0].frontend
    return PortPlan(name, front.protocol, front.port, plans)


def service(*ports, name="dns", uid="1"):
    return ServicePlan(Key("default", name), uid, ports[0].frontends[0].frontend.ip, ports)


class Syncs:
    """Makes what the reconciler would publish after each sync."""

    def __init__(self, node=NODE):
        self.applied = Applied(node)

    def __call__(self, *changes, gone=(), full=False):
        changes = [Change(*change) for change in changes]
        self.applied = self.applied.after(self.applied.node, changes)
        return Synced(self.applied, changes, set(gone), full)


def translate(netns, rules, raw=""):
    """Make every test address local, and load rules for the connections that start here."""
    netns.ip(
        "address add 192.0.2.1/32 dev lo",
        "address add fd00::1/128 dev lo nodad",
        "route replace local 10.0.0.0/8 dev lo src 192.0.2.1",
        "route replace local fd00::/16 dev lo",
    )
    netns.run(
        "nft",
        "-f-",
        input=f"""table inet test {{
            chain raw {{ type filter hook output priority raw; {raw}
            }}
            chain nat {{ type nat hook output priority -100; {rules}
            }}
        }}""",
    )


def open_socket(netns, ip, kind=socket.SOCK_DGRAM):
    opened = netns.socket(socket.AF_INET6 if ":" in ip else socket.AF_INET, kind)
    opened.settimeout(30)
    return opened


def send(netns, ip, *ports):
    """Start one unanswered UDP flow to each port."""
    with open_socket(netns, ip) as client:
        for number in ports:
            client.sendto(b"?", (ip, number))
