"""Ejection: this node stops choosing endpoints that are ready but silent (do not answer)."""

from collections.abc import Container, Iterator, Mapping
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from kproxy.core.endpoints import Slices
from kproxy.core.net import Address, format_ip
from kproxy.core.plan import Pool, PortPlan, ServicePlan

# An ejection lasts this long in the kernel unless the daemon renews it, so that a dead daemon
# cannot keep an endpoint out.
LEASE_SECONDS = 60
RENEW_SECONDS = LEASE_SECONDS / 6


class Silence(Struct, frozen=True):
    """Since when, in Unix time, an address has not answered, and how that was found."""

    since: int
    cause: str


class EndpointHealth(Struct, frozen=True):
    """The results of this node's probes. They are by IP, as a pod fails with all its ports."""

    silent: Mapping[bytes, Silence] = {}
    # Addresses that answered a recent probe. Only a few peers of silent endpoints are probed.
    answering: frozenset[bytes] = frozenset()


def without_silent(pool: Pool, health: EndpointHealth) -> Pool:
    """Eject a pool's silent endpoints, if at least one of the others is known to answer.

    At most half of the pool is ejected, so that the extra load does not bring down the rest.
    """
    silent = [endpoint for endpoint in pool.endpoints if endpoint.ip in health.silent]
    if not silent or not any(endpoint.ip in health.answering for endpoint in pool.endpoints):
        return pool
    silent.sort(key=lambda endpoint: health.silent[endpoint.ip].since)
    ejected = set(silent[: len(pool.endpoints) // 2])
    kept = tuple(endpoint for endpoint in pool.endpoints if endpoint not in ejected)
    return replace(pool, endpoints=kept, ejected=tuple(sorted(ejected)))


def has_any(slices: Slices, ips: Container[bytes], nodes: Container[str] = ()) -> bool:
    """Whether a Service has an endpoint at one of these addresses, or on one of these nodes."""
    return any(e.ip in ips or e.node_name in nodes for info in slices for e in info.endpoints)


class Member(NamedTuple):
    """An endpoint, with the Service, port and pool that it belongs to."""

    address: Address
    node_name: str
    service: ServicePlan
    port: PortPlan
    # All of the pool's endpoints, with this one and any that are ejected.
    pool: tuple[Address, ...]
    ejected: bool

    def __str__(self) -> str:
        on_node = f" on node {self.node_name}" if self.node_name else ""
        return f"{format_ip(self.address.ip)}{on_node}"


def members(
    plan: ServicePlan, slices: Slices, ips: Container[bytes], nodes: Container[str]
) -> Iterator[Member]:
    """A Service's endpoints in use that are at these addresses, or on these nodes."""
    node_names = {e.ip: e.node_name for info in slices for e in info.endpoints}
    # A port range has no single port to probe, so it is skipped. An address that is found silent at
    # a declared port is ejected from the range too.
    for port in (port for port in plan.ports if not port.is_range):
        for pool in port.pools().values():
            whole = pool.whole().endpoints
            for address in whole:
                node_name = node_names.get(address.ip, "")
                if address.ip in ips or node_name in nodes:
                    yield Member(address, node_name, plan, port, whole, address in pool.ejected)
