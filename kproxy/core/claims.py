"""Who gets a frontend that several Services claim."""

from collections.abc import Iterator
from typing import NamedTuple

from kproxy.core.objects import Key
from kproxy.core.plan import Frontend, FrontendKind
from kproxy.core.services import PortInfo, ServiceInfo


class Claim(NamedTuple):
    """The least claim wins. No field depends on arrival, so every node picks the same one."""

    kind: FrontendKind
    created: str
    service: Key
    port: PortInfo


def claims_of(key: Key, service: ServiceInfo) -> Iterator[tuple[Frontend, Claim]]:
    addresses = (
        (FrontendKind.CLUSTER_IP, (service.cluster_ip,)),
        (FrontendKind.LOAD_BALANCER, service.load_balancer_ips),
        (FrontendKind.EXTERNAL_IP, service.external_ips),
    )
    for port in service.ports:
        for kind, ips in addresses:
            for ip in ips:
                yield (
                    Frontend(ip, port.protocol, port.port),
                    Claim(kind, service.created, key, port),
                )
        if port.node_port:
            claim = Claim(FrontendKind.NODE_PORT, service.created, key, port)
            yield Frontend(b"", port.protocol, port.node_port), claim


class Claims:
    """An index from each frontend to its claimants."""

    def __init__(self) -> None:
        self._claims: dict[Frontend, list[Claim]] = {}

    def winner(self, frontend: Frontend) -> Claim:
        return min(self._claims[frontend])

    def replace(self, key: Key, old: ServiceInfo | None, new: ServiceInfo | None) -> set[Key]:
        """Swap a Service's claims; return the Services that share a frontend with either set."""
        rivals: set[Key] = set()
        for frontend, claim in claims_of(key, old) if old else ():
            claims = self._claims[frontend]
            claims.remove(claim)
            rivals.update(other.service for other in claims)
            if not claims:
                del self._claims[frontend]
        for frontend, claim in claims_of(key, new) if new else ():
            claims = self._claims.setdefault(frontend, [])
            rivals.update(other.service for other in claims)
            claims.append(claim)
        return rivals
