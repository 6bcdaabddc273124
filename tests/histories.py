"""Seeded histories of events over a universe small enough that objects collide often."""

import random
from typing import NamedTuple

import msgspec

from kproxy.core.cluster import ClusterTracker, first_batch
from kproxy.core.endpoint_health import Cause, Failure, ServiceHealth, Severity
from kproxy.core.net import Address, Cidr, Family, Protocol, parse_ip
from kproxy.core.objects import EndpointSlice, Key, Kind, Node, Service, ServiceCIDR
from kproxy.core.plan import Algorithm
from kproxy.core.planner import Planner
from kproxy.core.proxy_config import DetectLocalMode, ProxyConfig

NODE = "here"
SERVICES = ("a", "b", "c", "d")
# They overlap each other, declared ports and node ports, and can leave a single port.
PORT_RANGES = ["udp:50-40000,tcp:80-90", "udp:51-60,sctp:1-65535", "udp:9000,tcp:85-99", "tcp:9-1"]


class Delete(NamedTuple):
    kind: Kind
    key: Key


def ip(family, network, host):
    return f"10.{network}.0.{host}" if family is Family.IPV4 else f"fd00:{network}::{host}"


def cidr(family, network):
    return f"10.{network}.0.0/16" if family is Family.IPV4 else f"fd00:{network}::/64"


def make(kind, name, *, metadata=(), **fields):
    namespace = "ns" if kind in (Service, EndpointSlice) else ""
    metadata = {"name": name, "namespace": namespace, **dict(metadata)}
    return msgspec.convert({"metadata": metadata, **fields}, kind)


def given(values):
    return {name: value for name, value in values.items() if value is not None}


def random_config(rng, **fixed):
    config = ProxyConfig(
        node_name=NODE,
        cluster_cidrs=tuple(Cidr.parse(cidr(f, 244)) for f in Family if rng.random() < 0.8),
        detect_local_mode=rng.choice([DetectLocalMode.CLUSTER_CIDR, *DetectLocalMode]),
        pod_interface="veth",
        masquerade_all=rng.random() < 0.2,
        node_ports_on_primary=rng.random() < 0.5,
        localhost_node_ports=rng.random() < 0.5,
        service_metrics=rng.random() < 0.4,
        like_iptables=rng.random() < 0.5,
        tcp_be_liberal=rng.random() < 0.3,
        default_algorithm=rng.choice([Algorithm.RANDOM, *Algorithm]),
    )
    return msgspec.structs.replace(config, **fixed)


def random_service(rng, family):
    def some(*values):
        return [value for value in values if rng.random() < 0.4]

    name, shared = rng.choice(SERVICES), [ip(family, 50, 1), ip(family, 50, 2), ip(family, 96, 1)]
    annotations = {
        "kproxy/algorithm": rng.choice([None] * 3 + [*map(str, Algorithm), "nonsense"]),
        "kproxy/backends": rng.choice([None] * 5 + [f"{rng.choice(SERVICES)}=3,{name}=1,x=0"]),
        "kproxy/drain": rng.choice([None] * 6 + ["zone/x", "node/there,?"]),
        "kproxy/locality-weights": rng.choice(
            [None] * 4 + ["node=8,zone=2", "other=0,node=1", "?"]
        ),
        "kproxy/port-ranges": rng.choice([None] * 4 + PORT_RANGES),
    }
    ports = [
        {
            "name": port,
            "protocol": protocol,
            "port": number,
            "nodePort": rng.choice([0, 30001, 30002]),
        }
        for port, protocol, number in [
            ("web", "TCP", 80),
            *some(("dns", "UDP", 53), ("m3", "SCTP", 80)),
        ]
    ]
    spec = {
        "clusterIP": rng.choice(
            [ip(family, 96, SERVICES.index(name) + 1)] * 8 + ["None", shared[2]]
        ),
        "ports": ports,
        "externalIPs": some(*shared),
        "internalTrafficPolicy": rng.choice(["Cluster", "Cluster", "Local"]),
        "externalTrafficPolicy": rng.choice(["Cluster", "Local"]),
        "healthCheckNodePort": rng.choice([0, 31000, 31001]),
        "loadBalancerSourceRanges": some(cidr(family, 1), cidr(family, 2)),
        "sessionAffinity": rng.choice(["None", "None", "ClientIP"]),
        "sessionAffinityConfig": {"clientIP": {"timeoutSeconds": rng.choice([90, 10800, 86400])}},
    }
    metadata = {
        "creationTimestamp": f"2026-01-0{rng.randint(1, 2)}T00:00:00Z",
        "annotations": given(annotations),
    }
    status = {"loadBalancer": {"ingress": [{"ip": address} for address in some(*shared)]}}
    return make(Service, name, metadata=metadata, spec=spec, status=status)


def random_slice(rng, family):
    hinted = rng.random() < 0.3
    endpoints = [
        {
            "addresses": [ip(family, 244, host)],
            "nodeName": rng.choice([NODE, "there"]),
            "zone": rng.choice("xy"),
            "conditions": {"ready": rng.random() < 0.7, "terminating": rng.random() < 0.3},
            "hints": {"forZones": [{"name": rng.choice("xy")}]} if hinted else None,
        }
        for host in rng.sample(range(1, 7), rng.randint(0, 5))
    ]
    ports = [
        {"name": name, "protocol": protocol, "port": rng.choice([8080, 8081])}
        for name, protocol in (("web", "TCP"), ("dns", "UDP"), ("m3", "SCTP"))
    ]
    return make(
        EndpointSlice,
        f"slice-{rng.randint(1, 6)}",
        metadata={
            "labels": {"kubernetes.io/service-name": rng.choice(SERVICES)},
            "annotations": given({"kproxy/weight": rng.choice([None] * 4 + ["0", "3", "7", "-1"])}),
        },
        addressType=rng.choice([family] * 9 + ["FQDN"]),
        endpoints=endpoints,
        ports=ports,
    )


def random_health(rng, family):
    ips = [parse_ip(ip(family, 244, host)) for host in rng.sample(range(1, 7), 6)]
    failures = tuple(
        Failure(protocol, Address(each, port), 0, Cause.REFUSED, severity)
        for each in ips[: rng.randrange(4)]
        for severity in [rng.choice([*Severity, Severity.CONFIRMED])]
        for protocol in (Protocol.TCP, Protocol.UDP)
        for port in (0, 8080, 8081)
    )
    answering = frozenset(Address(each, port) for each in ips[3:] for port in (0, 8080, 8081))
    keys = (Key("ns", name) for name in SERVICES if rng.random() < 0.8)
    return {key: ServiceHealth(key, family, failures, answering) for key in keys}


def random_event(rng, family):
    roll = rng.random()
    if roll < 0.35:
        return random_service(rng, family)
    if roll < 0.78:
        return random_slice(rng, family)
    if roll < 0.85:
        return Delete(Service, Key("ns", rng.choice(SERVICES)))
    if roll < 0.92:
        return Delete(EndpointSlice, Key("ns", f"slice-{rng.randint(1, 6)}"))
    if roll < 0.95:
        return make(ServiceCIDR, "main", spec={"cidrs": [cidr(family, rng.choice([96, 97]))]})
    return make(
        Node,
        NODE,
        metadata={"labels": {"topology.kubernetes.io/zone": rng.choice("xy")}},
        spec={"podCIDRs": [cidr(family, rng.choice([244, 245]))]},
        status={"addresses": [{"type": "InternalIP", "address": ip(family, rng.randint(1, 3), 9)}]},
    )


class History:
    """Feeds random events to a tracker, and remembers which objects exist."""

    def __init__(self, seed, family, **config):
        self.rng, self.family = random.Random(seed), family
        self.config = random_config(self.rng, **config)
        self._tracker = ClusterTracker(family, self.config)
        self._objects = {}

    def batch(self):
        for _ in range(self.rng.choice([1, 1, 2, 5, 12])):
            event = random_event(self.rng, self.family)
            if isinstance(event, Delete):
                self._objects.pop(event, None)
                self._tracker.delete(*event)
            else:
                self._objects[Delete(type(event), event.key)] = event
                self._tracker.update(event)
        if self.rng.random() < 0.2:
            self._tracker.health = random_health(self.rng, self.family)
            self.config = msgspec.structs.replace(
                self.config, health=tuple(self._tracker.health.values())
            )
        return self._tracker.drain()

    def fresh_start(self, **planner):
        """The node's plan and the Services' plans from today's objects, in a shuffled order."""
        objects = self.rng.sample(list(self._objects.values()), len(self._objects))
        batch = first_batch(self.family, self.config, objects)
        return batch.node, Planner(**planner).apply(batch)
