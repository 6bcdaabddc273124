"""A ClientIP client's pin to an endpoint, in a form that no mode or proxy owns."""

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
        """All that a client on this node can be pinned to."""
        pools = self.port.pools().values()
        return {endpoint for pool in pools for endpoint in pool.whole().endpoints}


# Gives the pins that one set of rules has for a port. A client may have several.
Reader: TypeAlias = Callable[[StickyPort], Iterable[Pin]]
# Ports with their pins: one for each client, the oldest first.
Pins: TypeAlias = list[tuple[StickyPort, list[Pin]]]


def sticky_ports(plans: Iterable[ServicePlan]) -> Iterator[StickyPort]:
    return (StickyPort(p.key, port) for p in plans for port in p.ports if port.affinity_seconds)
