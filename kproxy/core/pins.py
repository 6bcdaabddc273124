"""Pins: which endpoint each ClientIP client returns to, independent of mode and proxy."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, TypeAlias

from kproxy.core.net import Address
from kproxy.core.objects import Key
from kproxy.core.plan import PortPlan, ServicePlan


class Pin(NamedTuple):
    """The endpoint that a client returns to."""

    # The seconds since the client's last new connection.
    age: float
    client: bytes
    endpoint: Address


class StickyPort(NamedTuple):
    """A Service port with ClientIP affinity."""

    service: Key
    port: PortPlan

    def endpoints(self) -> set[Address]:
        """The endpoints that a client can be pinned to on this node, ejected ones included."""
        pools = self.port.pools().values()
        return {endpoint for pool in pools for endpoint in pool.whole().endpoints}


# Reads a port's pins from one set of rules. It may return several for one client.
Reader: TypeAlias = Callable[[StickyPort], Iterable[Pin]]
# Ports with their pins: one for each client, the oldest first.
Pins: TypeAlias = list[tuple[StickyPort, list[Pin]]]


def sticky_ports(plans: Iterable[ServicePlan]) -> Iterator[StickyPort]:
    return (StickyPort(p.key, port) for p in plans for port in p.ports if port.affinity_seconds)
