"""The plan: what happens to each kind of client at each frontend, for one IP family.

Back ends translate it into rules, `explain` describes it, and conntrack clean-up removes the flows
that it no longer allows. Every tuple is sorted, so equal objects give equal plans.
"""

import enum
from collections.abc import Callable, Container, Iterator, Mapping
from math import gcd
from typing import NamedTuple, TypeAlias, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from kproxy.core.net import LOOPBACK, Address, Cidr, Family, Protocol, in_ranges
from kproxy.core.objects import Key

_T = TypeVar("_T")

# The bit of the conntrack labels that is set on each connection that kproxy's rules serve.
TRANSLATED_LABEL = 101
# The one that is set on each connection that may take the fast path.
OFFLOAD_LABEL = 110


def _port_text(first: int, last: int) -> str:
    """Such as "80", or "8000-9000" for a range."""
    return f"{first}-{last}" if last else str(first)


class Client(enum.StrEnum):
    """The kinds of client, in the order in which the rules test for them."""

    POD = "pod"
    NODE = "node"
    OUTSIDE = "outside"


class Frontend(Struct, frozen=True, order=True, gc=False):
    """The address, protocol and port that clients connect to. A node port has an empty `ip`."""

    ip: bytes
    protocol: Protocol
    port: int
    # The end of a port range that starts at `port`, or 0 for a single port. A port that a Service
    # declares takes precedence over a range that covers it.
    last_port: int = 0

    def __str__(self) -> str:
        address = Address(self.ip, self.port) if self.ip else f"*:{self.port}"
        return f"{address}{f'-{self.last_port}' if self.last_port else ''}/{self.protocol}"

    @property
    def is_range(self) -> bool:
        return bool(self.last_port)

    @property
    def port_text(self) -> str:
        return _port_text(self.port, self.last_port)

    def as_node_port(self) -> "Frontend":
        return Frontend(b"", self.protocol, self.port)

    def has_port(self, number: int) -> bool:
        return self.port <= number <= (self.last_port or self.port)

    def covers(self, destination: "Frontend") -> bool:
        """Whether a packet's destination is this frontend, or lies in this port range."""
        within = self.has_port(destination.port)
        return within and destination.ip == self.ip and destination.protocol is self.protocol

    def endpoint_for(self, target: Address) -> Address:
        """A connection's DNAT target as the pools list it. In a port range it has no port."""
        return Address(target.ip, 0) if self.last_port else target


class FrontendKind(enum.IntEnum):
    """The type of a frontend. When two Services claim one frontend, the lower value wins."""

    CLUSTER_IP = 0
    LOAD_BALANCER = 1
    EXTERNAL_IP = 2
    NODE_PORT = 3

    def __str__(self) -> str:
        return ("ClusterIP", "LoadBalancer", "ExternalIP", "NodePort")[self]


class TrafficPolicy(enum.StrEnum):
    """A value of internalTrafficPolicy or externalTrafficPolicy."""

    CLUSTER = "Cluster"
    LOCAL = "Local"


class Basis(enum.StrEnum):
    """The rule that chose a pool's endpoints."""

    READY = "ready"
    NODE_HINTS = "node hints"
    ZONE_HINTS = "zone hints"
    TERMINATING = "terminating"


class Algorithm(enum.StrEnum):
    """How a new connection picks one of a pool's slots: see `balancing.slots`."""

    RANDOM = "random"
    ROUND_ROBIN = "round-robin"
    CONSISTENT_HASH = "consistent-hash"
    LEAST_CONNECTIONS = "least-connections"

    @property
    def rotates(self) -> bool:
        """Whether each frontend takes the slots in turn. Least connections adds turns to that."""
        return self in (Algorithm.ROUND_ROBIN, Algorithm.LEAST_CONNECTIONS)


class Pool(Struct, frozen=True, gc=False):
    """The endpoints that one traffic policy may use from this node."""

    policy: TrafficPolicy
    basis: Basis
    endpoints: tuple[Address, ...]
    # Endpoints that get no new connections but may keep their current ones: those that are
    # terminating but still serving, and those of weight 0.
    draining: tuple[Address, ...] = ()
    # Failing endpoints that are left out of `endpoints`. Only a running daemon can see them
    # recover, so the rules go back to the `whole` pool unless the daemon keeps renewing a lease.
    ejected: tuple[Address, ...] = ()
    # A positive weight for each endpoint of the `whole` pool. It is empty if all are equal.
    weights: tuple[int, ...] = ()
    # Those of `endpoints` that a client does not get once it has met a failure at the frontend.
    # This needs the same lease.
    avoided: tuple[Address, ...] = ()

    def weights_in_use(self) -> tuple[int, ...]:
        """The weights of `endpoints`, in lowest terms. It is empty if all are equal."""
        if not self.weights:
            return ()
        weights = dict(zip(self.whole().endpoints, self.weights, strict=True))
        used = [weights[endpoint] for endpoint in self.endpoints]
        divisor = gcd(*used)
        return tuple(weight // divisor for weight in used) if len(set(used)) > 1 else ()

    def whole(self) -> "Pool":
        """The pool as it would be if no endpoint failed."""
        if not (self.ejected or self.avoided):
            return self
        endpoints = tuple(sorted(self.endpoints + self.ejected)) if self.ejected else self.endpoints
        return replace(self, endpoints=endpoints, ejected=(), avoided=())

    def for_retries(self) -> "Pool":
        """The pool of a client that has met a failure."""
        avoided = set(self.avoided)
        endpoints = tuple(each for each in self.endpoints if each not in avoided)
        ejected = tuple(sorted(self.ejected + self.avoided))
        return replace(self, endpoints=endpoints, ejected=ejected, avoided=())


class Forward(Struct, frozen=True, gc=False):
    """Send the connection to an endpoint. A client that is sent to itself is always masqueraded."""

    pool: Pool
    masquerade: bool


class Refusal(enum.StrEnum):
    """Why a connection is not forwarded."""

    NO_ENDPOINTS = "no_endpoints"
    NO_LOCAL_ENDPOINT = "no_local_endpoint"
    SOURCE_RANGE = "source_range"

    @property
    def rejects(self) -> bool:
        """Whether the client gets ICMP port unreachable. Otherwise its packet is dropped."""
        return self is Refusal.NO_ENDPOINTS


Verdict: TypeAlias = Forward | Refusal


class FrontendPlan(Struct, frozen=True, gc=False):
    """What happens to each kind of client at one frontend."""

    frontend: Frontend
    kind: FrontendKind
    pod: Verdict
    node: Verdict
    outside: Verdict
    # Unless empty, other sources get `Refusal.SOURCE_RANGE` before any verdict is tried.
    source_ranges: tuple[Cidr, ...] = ()

    def verdict(self, client: Client) -> Verdict:
        if client is Client.POD:
            return self.pod
        return self.node if client is Client.NODE else self.outside

    def admits(self, source: bytes) -> bool:
        return not self.source_ranges or in_ranges(source, self.source_ranges)

    @property
    def pools(self) -> list[Pool]:
        """The pools that some client reaches: at most one for each traffic policy."""
        pools: list[Pool] = []
        for verdict in (self.pod, self.node, self.outside):
            if isinstance(verdict, Forward) and verdict.pool not in pools:
                pools.append(verdict.pool)
        return pools


class PortPlan(Struct, frozen=True, gc=False):
    """One Service port or port range: its frontends, and how they choose an endpoint."""

    name: str
    protocol: Protocol
    port: int
    frontends: tuple[FrontendPlan, ...]
    algorithm: Algorithm = Algorithm.RANDOM
    # Unless zero, a client returns to its endpoint for this long, through any of the frontends.
    affinity_seconds: int = 0
    # The end of a port range that starts at `port`, or 0 for a single port.
    last_port: int = 0
    # Whether affinity keeps a client on one pod across all the Service's ports. It is set if the
    # Service has port ranges, as a call's media must reach the pod that has its signalling.
    shares_affinity: bool = False
    # Whether hashing uses one slot for each endpoint in place of a Maglev table. Most clients then
    # move when the endpoints change.
    plain_hash: bool = False

    @property
    def is_range(self) -> bool:
        return bool(self.last_port)

    @property
    def port_text(self) -> str:
        return _port_text(self.port, self.last_port)

    @property
    def sticks(self) -> bool:
        """Whether a client is to get the same endpoint each time."""
        return bool(self.affinity_seconds) or self.algorithm is Algorithm.CONSISTENT_HASH

    def covers(self, number: int) -> bool:
        """Whether the number is this port's, or lies in this range."""
        return self.port <= number <= (self.last_port or self.port)

    def pools(self) -> dict[TrafficPolicy, Pool]:
        """The pools that some client reaches. All of a port's frontends share them."""
        return {pool.policy: pool for each in self.frontends for pool in each.pools}

    def with_pools(self, change: Callable[[Pool], Pool]) -> "PortPlan":
        """The same port, with each pool replaced by what `change` makes of it."""
        pools = {policy: change(pool) for policy, pool in self.pools().items()}

        def changed(verdict: Verdict) -> Verdict:
            if isinstance(verdict, Forward):
                return Forward(pools[verdict.pool.policy], verdict.masquerade)
            return verdict

        frontends = (
            replace(f, pod=changed(f.pod), node=changed(f.node), outside=changed(f.outside))
            for f in self.frontends
        )
        return replace(self, frontends=tuple(frontends))

    def remembered_as(self, endpoint: Address) -> Address:
        """The address that affinity stores for an endpoint. With shared affinity it has no port."""
        return Address(endpoint.ip, 0) if self.shares_affinity else endpoint


class HealthCheck(Struct, frozen=True, gc=False):
    """A Service's healthCheckNodePort, and the number of local endpoints that it reports."""

    port: int
    local_endpoints: int


class WarningEvent(Struct, frozen=True, order=True, gc=False):
    """The reason and message of a warning Event: something for the Service's owner to fix."""

    reason: str
    message: str


class ServicePlan(Struct, frozen=True, gc=False):
    """Everything that this node does for one Service, in one IP family."""

    key: Key
    uid: str
    cluster_ip: bytes
    ports: tuple[PortPlan, ...]
    health_check: HealthCheck | None = None
    warnings: tuple[WarningEvent, ...] = ()
    # Whether `--endpoint-health` and `--fast-path` apply to it.
    health_checked: bool = True
    fast_path: bool = True
    # With `--fast-path`, where other nodes' connections arrive at its pods on this node.
    local_endpoints: tuple[Frontend, ...] = ()

    def frontends(self) -> Iterator[tuple[PortPlan, FrontendPlan]]:
        return ((port, frontend) for port in self.ports for frontend in port.frontends)

    def ejected_ips(self) -> frozenset[bytes]:
        pools = (pool for port in self.ports for pool in port.pools().values())
        return frozenset(address.ip for pool in pools for address in pool.ejected)


class Change(NamedTuple):
    """One Service's plan before and after a sync. None stands for no rules."""

    before: ServicePlan | None
    after: ServicePlan | None

    @property
    def key(self) -> Key:
        plan = self.after or self.before
        assert plan
        return plan.key


class ListLimits(Struct, frozen=True):
    """Limits on iptables' `recent` lists, of which affinity and rotations need one per endpoint."""

    # For the affinity and rotations of one Service.
    per_service: int
    # For the least connections of all Services together.
    per_node: int


class Capabilities(Struct, frozen=True, kw_only=True):
    """The optional features that a back end has on this kernel. The plan uses no others."""

    # Why this node cannot serve the IP family at all. It is empty if the node can.
    unavailable: str = ""
    # Choosing an endpoint by a hash of the client's address.
    hashing: bool = True
    # Entries that time out, which ClientIP affinity and the lease of endpoint health need.
    affinity: bool = True
    sctp: bool = True
    # Looking a port up among ranges.
    port_ranges: bool = True
    # This is None for nftables, which has maps. iptables has none, so it also repeats its rules for
    # each frontend.
    lists: ListLimits | None = None
    # Conntrack labels can be set and matched.
    labels: bool = False


class PodRanges(Struct, frozen=True, tag=True):
    """Packets from these sources come from pods."""

    cidrs: tuple[Cidr, ...]


class PodInterface(Struct, frozen=True, tag=True):
    """Packets that arrive on this interface, or on one whose name starts so, come from pods."""

    name: str
    is_prefix: bool


class LocalSource(Struct, frozen=True):
    """Matches packets whose source is one of the node's own addresses."""


# What a rule can test to tell clients apart. None matches every packet.
ClientMatch: TypeAlias = Cidr | PodInterface | LocalSource | None


class NodePlan(Struct, frozen=True, kw_only=True):
    """The part of the plan that all Services of one family share on this node."""

    family: Family
    name: str
    zone: str
    primary_ip: bytes | None
    # How to recognise a packet from a pod. With None, no packet counts as one.
    pods: PodRanges | PodInterface | None
    masquerade_all: bool
    masquerade_mark: int
    # Node ports answer on the node's addresses in these ranges; on all of them if there are none.
    node_port_ranges: tuple[Cidr, ...]
    localhost_node_ports: bool
    # A connection to a ClusterIP in these ranges is rejected if its port is no frontend's.
    service_cidrs: tuple[Cidr, ...]
    service_metrics: bool
    fast_path: bool = False
    # Whether to provide what other programs expect of kube-proxy's iptables mode: accept rules in
    # the host's firewall, KUBE-MARK-MASQ, and a masquerade rule that their own rules can precede.
    like_iptables: bool = True
    # Whether to drop TCP resets that conntrack finds invalid. A segment far outside the window is
    # invalid, so it is not translated. Its receiver knows no such connection and sends a reset,
    # which would end the real connection. Dropping all invalid packets would break asymmetric
    # routes, so only these resets are dropped.
    drops_invalid_resets: bool = True
    # Most Services use this algorithm, so the back ends keep its rules cheap.
    default_algorithm: Algorithm = Algorithm.RANDOM
    capabilities: Capabilities = Capabilities()

    @property
    def dropped_ranges(self) -> tuple[Cidr, ...]:
        """The ranges in which a packet to an unknown ClusterIP is dropped.

        As in kube-proxy, only mode nftables drops these. Another proxy may serve the address.
        """
        return () if self.like_iptables else self.service_cidrs

    def in_node_port_ranges(self, ip: bytes) -> bool:
        return not self.node_port_ranges or any(ip in cidr for cidr in self.node_port_ranges)

    def serves_node_ports_on(self, local_ip: bytes) -> bool:
        if local_ip in LOOPBACK[self.family]:
            return self.localhost_node_ports
        return self.in_node_port_ranges(local_ip)

    @property
    def node_port_ip(self) -> bytes:
        """The node's primary IP if node ports answer on it, and otherwise empty."""
        ip = self.primary_ip
        return ip if ip and self.serves_node_ports_on(ip) else b""

    def is_local(self, ip: bytes, local_ips: Container[bytes]) -> bool:
        return ip in LOOPBACK[self.family] or ip in local_ips

    def takes_node_ports(self, ip: bytes, local_ips: Container[bytes]) -> bool:
        """Whether a packet to this address is matched against the node ports."""
        return self.serves_node_ports_on(ip) and self.is_local(ip, local_ips)

    def by_client(self, actions: Mapping[Client, _T]) -> list[tuple[ClientMatch, _T]]:
        """The fewest rules that give each kind of client its action. The first match wins."""
        rules: list[tuple[ClientMatch, _T]] = []
        if self.pods and len(set(actions.values())) > 1:
            matches = self.pods.cidrs if isinstance(self.pods, PodRanges) else (self.pods,)
            rules += [(match, actions[Client.POD]) for match in matches]
        if actions[Client.NODE] != actions[Client.OUTSIDE]:
            rules.append((LocalSource(), actions[Client.NODE]))
        return [*rules, (None, actions[Client.OUTSIDE])]

    def clients_at(self, source: bytes, local_ips: Container[bytes]) -> tuple[Client, ...]:
        """The kinds of client that can have this source address.

        There can be two if pods are recognised by their interface, which an address does not show.
        """
        possible: tuple[Client, ...] = ()
        for match, client in self.by_client({client: client for client in Client}):
            match match:
                case Cidr() if source in match:
                    return (client,)
                case LocalSource() if self.is_local(source, local_ips):
                    return (client,)
                case PodInterface() | None:
                    possible += (client,)
        return possible
