"""Decides which Service gets a frontend that several Services claim."""

from bisect import bisect_left, insort
from collections.abc import Iterator
from itertools import takewhile

from msgspec import Struct
from msgspec.structs import replace

from kproxy.core import limits
from kproxy.core.annotations import PortRange
from kproxy.core.objects import Key
from kproxy.core.plan import Frontend, FrontendKind
from kproxy.core.services import PortInfo, ServiceInfo


class Claim(Struct, frozen=True, order=True, gc=False):
    """One Service port's claim to a frontend. The claim that sorts first wins.

    No field depends on the order in which objects arrived, so every node picks the same winner.
    """

    kind: FrontendKind
    created: str
    service: Key
    port: PortInfo


def _addresses(service: ServiceInfo) -> tuple[tuple[FrontendKind, tuple[bytes, ...]], ...]:
    return (
        (FrontendKind.CLUSTER_IP, (service.cluster_ip,)),
        (FrontendKind.LOAD_BALANCER, service.load_balancer_ips),
        (FrontendKind.EXTERNAL_IP, service.external_ips),
    )


def claims_of(key: Key, service: ServiceInfo) -> Iterator[tuple[Frontend, Claim]]:
    addresses = _addresses(service)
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


def range_claims_of(key: Key, service: ServiceInfo) -> Iterator[tuple[Frontend, Claim]]:
    for each in service.port_ranges:
        for kind, ips in _addresses(service):
            for ip in ips:
                yield (
                    Frontend(ip, each.protocol, each.first, each.last),
                    Claim(kind, service.created, key, port_of(each)),
                )


def port_of(ports: PortRange) -> PortInfo:
    """Represent a port range as a Service port, with a name that no declared port can have."""
    return PortInfo(str(ports), ports.protocol, ports.first, 0)


def _without(whole: Frontend, taken: Frontend) -> Iterator[Frontend]:
    if whole.port < taken.port:
        yield replace(whole, last_port=min(whole.last_port, taken.port - 1))
    if whole.last_port > taken.last_port:
        yield replace(whole, port=max(whole.port, taken.last_port + 1))


class Claims:
    """An index from each frontend to its claimants."""

    def __init__(self) -> None:
        # Each list of claims is sorted, so the winner is first.
        self._claims: dict[Frontend, list[Claim]] = {}
        self._ranges: dict[bytes, list[tuple[Claim, Frontend]]] = {}
        # The single-port frontends at each address. They are indexed only while some Service has a
        # port range, as only ranges need them.
        self._declared: dict[bytes, set[Frontend]] = {}
        # These record what changed since the last `settle`: the earlier winner of each contested
        # frontend, and the addresses at which a range may be affected.
        self._winners_before: dict[Frontend, Claim] = {}
        self._changed_ips: set[bytes] = set()

    def winner(self, frontend: Frontend) -> Claim:
        return self._claims[frontend][0]

    def admits_range(self, ports: Frontend, claim: Claim) -> bool:
        """Whether the range is within the limit on the number of ranges at one address."""
        return bisect_left(self._ranges[ports.ip], (claim, ports)) < limits.RANGE_CLAIMS

    def parts_won(self, ports: Frontend, claim: Claim) -> list[Frontend]:
        """The parts of a range that no range with a better claim covers.

        Declared ports are not cut out, because the rules match them before any range.
        """
        parts = [ports]
        for taken, _ in self._better_ranges(ports, claim):
            parts = [rest for part in parts for rest in _without(part, taken)]
        return parts

    def winners_in(self, ports: Frontend, claim: Claim) -> Iterator[tuple[Frontend, Claim]]:
        """The ranges and the declared ports that are served in place of some of this range."""
        yield from self._better_ranges(ports, claim)
        declared = self._declared.get(ports.ip, ())
        yield from ((each, self.winner(each)) for each in declared if ports.covers(each))

    def replace(self, key: Key, old: ServiceInfo | None, new: ServiceInfo | None) -> None:
        """Replace a Service's old claims with its new ones."""
        for frontend, claim in claims_of(key, old) if old else ():
            claims = self._claims[frontend]
            if len(claims) == 1:
                del self._claims[frontend]
            else:
                self._winners_before.setdefault(frontend, claims[0])
                del claims[bisect_left(claims, claim)]
        for frontend, claim in claims_of(key, new) if new else ():
            if frontend in self._claims:
                self._winners_before.setdefault(frontend, self.winner(frontend))
                insort(self._claims[frontend], claim)
            else:
                self._claims[frontend] = [claim]
        if self._ranges or (new and new.port_ranges):
            self._replace_ranges(key, old, new)

    def settle(self) -> set[Key]:
        """The Services that may have won or lost a frontend by a `replace` since the last call."""
        affected = {c.service for ip in self._changed_ips for c, _ in self._ranges.get(ip, ())}
        for frontend, winner in self._winners_before.items():
            if (claims := self._claims.get(frontend)) and claims[0] != winner:
                affected.update(claim.service for claim in claims)
        self._winners_before, self._changed_ips = {}, set()
        return affected

    def _better_ranges(self, ports: Frontend, claim: Claim) -> Iterator[tuple[Frontend, Claim]]:
        for their_claim, other in takewhile(lambda each: each[0] < claim, self._ranges[ports.ip]):
            overlaps = other.port <= ports.last_port and ports.port <= other.last_port
            if overlaps and other.protocol is ports.protocol:
                yield other, their_claim

    def _replace_ranges(self, key: Key, old: ServiceInfo | None, new: ServiceInfo | None) -> None:
        changed = [each for info in (old, new) if info for each, _ in claims_of(key, info)]
        for frontend in changed if self._ranges else self._claims:
            self._declared.setdefault(frontend.ip, set()).add(frontend)
            if frontend not in self._claims:
                self._declared[frontend.ip].remove(frontend)
                if not self._declared[frontend.ip]:
                    del self._declared[frontend.ip]
        for ports, claim in range_claims_of(key, old) if old else ():
            ranges = self._ranges[ports.ip]
            del ranges[bisect_left(ranges, (claim, ports))]
            if not ranges:
                del self._ranges[ports.ip]
        for ports, claim in range_claims_of(key, new) if new else ():
            insort(self._ranges.setdefault(ports.ip, []), (claim, ports))
        for info in filter(None, (old, new)):
            self._changed_ips.update(ip for _, ips in _addresses(info) for ip in ips)
        if not self._ranges:
            self._declared = {}
