"""Drains and removes what kube-proxy's IPVS mode left.

IPVS sees a packet after destination NAT, so a connection that our rules translate never reaches it.
One that IPVS already carries has a conntrack entry, meets no NAT rule again, and needs only its
virtual server, and that server's address to stay local. So a takeover has three steps:

1. `replace_interface` swaps the addresses of kube-ipvs0 for local routes. The node's own
   connections to an address that it has come *from* that address, and would never let it go.
2. kube-proxy's nat chains are removed, as those of its other modes are.
3. `Drain` removes each virtual server and route once it is idle. The filter chains and their ipsets
   go last: they keep the node's own ports closed on those addresses, and say whose a server is.
"""

import re
import socket
import time
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import islice, product
from typing import NamedTuple, TypeVar

from kproxy.config.settings import IptablesFlavor
from kproxy.core.net import Cidr, Family, Protocol
from kproxy.core.plan import Frontend
from kproxy.host import addresses, iproute
from kproxy.kube_proxy import local_routes
from kproxy.netfilter import conntrack, ipsets, ipvs
from kproxy.netfilter.errors import SyncError
from kproxy.netfilter.iptables import kernel
from kproxy.netfilter.iptables.programs import Programs

# kube-proxy gives it every Service address. Other programs' virtual servers have none there.
INTERFACE = "kube-ipvs0"

_SET = re.compile(
    "KUBE-(6-)?(CLUSTER-IP|EXTERNAL-IP|HEALTH-CHECK-NODE-PORT|IPVS-IPS|LOAD-BALANCER|LOOP-BACK"
    "|NODE-PORT)"
)
# Between them, these list every virtual server.
_FRONTEND_SET = re.compile(
    "KUBE-(6-)?(CLUSTER-IP|EXTERNAL-IP(-LOCAL)?|LOAD-BALANCER|NODE-PORT-SCTP-HASH"
    "|NODE-PORT-(?P<protocol>TCP|UDP))"
)
_FILTER_CHAINS = (
    "KUBE-FORWARD",
    "KUBE-IPVS-FILTER",
    "KUBE-IPVS-OUT-FILTER",
    "KUBE-NODE-PORT",
    "KUBE-PROXY-FIREWALL",
    "KUBE-SOURCE-RANGES-FIREWALL",
)
# How many changes are made before a pause, in which a sync can have the worker.
_STEP = 100
# nftables lets go of a deleted rule's ipset a moment after the commit.
_RELEASE_TRIES, _RELEASE_SECONDS = 20, 0.1

_T = TypeVar("_T")


class SetsInUseError(SyncError):
    """kube-proxy's ipsets cannot be deleted, though the rest of its IPVS mode has been."""

    def __init__(self, names: Sequence[str]) -> None:
        super().__init__(
            f"kube-proxy's ipsets {', '.join(names)} stay: another program's rules use them"
        )


def has_interface() -> bool:
    return _interface_index() is not None


def has_sets() -> bool:
    """Whether kube-proxy's ipsets exist, as they do until a drain is over."""
    return ipvs.is_loaded() and bool(_sets())


def replace_interface(node_ips: Sequence[bytes] = ()) -> Iterator[None]:
    """Delete kube-ipvs0, but keep its addresses local. `node_ips` are the best sources."""
    if (index := _interface_index()) is None:
        return
    ips = addresses.interface_ips(INTERFACE)
    usable = [ip for ip in addresses.global_ips() if ip not in ips]
    sources: dict[Family, bytes] = {}
    for ip in (*filter(usable.__contains__, node_ips), *usable):
        sources.setdefault(Family.of(ip), ip)
    for some in _steps(ips):
        local_routes.add(some, sources)
        yield
    iproute.request(lambda routes: routes.link("del", index=index))
    yield


def remove_routes() -> None:
    """Delete the routes of an unfinished drain."""
    if ipvs.is_loaded():
        local_routes.delete(local_routes.listed())


class Drain(NamedTuple):
    """What is left of kube-proxy's IPVS mode once kube-ipvs0 has gone."""

    servers: dict[Frontend, list[ipvs.RealServer]]
    routes: set[bytes]
    # Those addresses from which the node has connections that our rules translated.
    sources: set[bytes]

    @classmethod
    def read(cls, excluded: Sequence[Cidr]) -> "Drain":
        routes, listed = local_routes.listed(), set(_listed_frontends())
        node_ips = {ip for family in Family for ip in addresses.local_ips(family)}
        servers = {
            server: reals
            for server, reals in ipvs.virtual_servers().items()
            if not any(server.ip in cidr for cidr in excluded)
            and (
                server.ip in routes
                or server in listed
                or (server.ip in node_ips and Frontend(b"", server.protocol, server.port) in listed)
            )
        }
        unused = routes - {server.ip for server in _busy(servers)}
        flows = (flow for f in set(map(Family.of, unused)) for flow in conntrack.active_flows(f))
        return cls(servers, routes, {flow.source for flow in flows if flow.source in unused})

    @property
    def connections(self) -> int:
        return sum(real.connections for reals in self.servers.values() for real in reals)

    @property
    def is_over(self) -> bool:
        return not (self.connections or self.sources)

    def cut_short(self) -> "Drain":
        """The same drain as if no connection were left, so that everything is removed at once."""
        return Drain({server: [] for server in self.servers}, self.routes, set())

    def remove_idle(self) -> Iterator[None]:
        """Delete all that no connection needs, pausing now and then."""
        busy = _busy(self.servers)
        # IPVS must take no new connection that our rules leave alone, as for a deleted Service.
        open_reals = ((s, real.address) for s in busy for real in self.servers[s] if real.weight)
        for reals in _steps(open_reals):
            ipvs.quiesce(reals)
            yield
        for servers in _steps(self.servers.keys() - busy):
            ipvs.delete(servers)
            yield
        for ips in _steps(self.routes - self.sources - {server.ip for server in busy}):
            local_routes.delete(ips)
            yield
        if self.is_over:
            yield from _remove_filter_chains()
            yield from _destroy_sets()


def _busy(servers: dict[Frontend, list[ipvs.RealServer]]) -> Collection[Frontend]:
    return {server for server, reals in servers.items() if any(r.connections for r in reals)}


def _interface_index() -> int | None:
    try:
        return socket.if_nametoindex(INTERFACE)
    except OSError:
        return None


def _sets() -> list[str]:
    return [name for name in ipsets.names() if _SET.match(name)]


def _listed_frontends() -> Iterator[Frontend]:
    for name in ipsets.names():
        if found := _FRONTEND_SET.fullmatch(name):
            for ip, number, port in ipsets.members(name):
                named = found["protocol"]
                yield Frontend(ip, Protocol[named] if named else Protocol(number), port)


def _remove_filter_chains() -> Iterator[None]:
    for family, flavor in product(Family, IptablesFlavor):
        if kernel.has_chain(family, flavor, "filter", *_FILTER_CHAINS):
            yield from Programs(family, flavor).remove("filter", _FILTER_CHAINS.__contains__)


def _destroy_sets() -> Iterator[None]:
    names = _sets()
    for _ in range(_RELEASE_TRIES):
        if not (names := [name for name in names if not ipsets.destroy(name)]):
            return
        time.sleep(_RELEASE_SECONDS)
        yield
    raise SetsInUseError(names)


def _steps(items: Iterable[_T]) -> Iterator[list[_T]]:
    rest = iter(items)
    while some := list(islice(rest, _STEP)):
        yield some
