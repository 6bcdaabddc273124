"""The evidence against endpoints: which have failed clients, and whether they have answered since.

Callers pass in the time, which is monotonic.
"""

from collections.abc import Container, Iterator
from dataclasses import dataclass
from math import inf
from typing import NamedTuple

from kproxy.core.applied import Applied
from kproxy.core.endpoint_health import Cause, Failure, Severity
from kproxy.core.flows import Connection
from kproxy.core.net import Address, Protocol
from kproxy.core.objects import Key
from kproxy.core.plan import Forward, Pool, PortPlan, ServicePlan
from kproxy.core.sorted_addresses import contains, with_ip

# An endpoint is down after two failures this far apart. A pod that is away for a second, or one
# lost packet, then moves no ClientIP client.
DOWN_SECONDS = 1.5
# One that has answered again is avoided a little longer, in case it is overloaded.
RECOVERY_SECONDS = 3
# Otherwise it gets clients again after this long, as a policy may block the probes.
FORGET_SECONDS = 30
MAX_PER_SERVICE, MAX_RECORDS = 256, 2048
# The kernel dates an answer by its tick, so one just before a failure could look later.
_TICKS_SECONDS = 0.02


class Placement(NamedTuple):
    """The endpoint that the rules gave a connection, and the pool that they chose it from."""

    service: ServicePlan
    port: PortPlan
    pool: Pool
    target: Address

    @property
    def endpoint(self) -> Address:
        """The target as pools list it. In a port range it has no port."""
        return Address(self.target.ip, 0) if self.port.is_range else self.target

    @property
    def is_in_pool(self) -> bool:
        return contains(self.pool.whole().endpoints, self.endpoint)

    def peers(self) -> Iterator["Placement"]:
        """Where else the same connection could go."""
        endpoint = self.endpoint
        for peer in (each for each in self.pool.whole().endpoints if each != endpoint):
            yield self._replace(target=Address(peer.ip, peer.port or self.target.port))


def placement_of(
    applied: Applied, connection: Connection, target: Address, local_ips: Container[bytes]
) -> Placement | None:
    """None unless a Service that is not exempt forwards a real client's connection.

    A target whose port is not known has port 0.
    """
    served = applied.frontend_at(connection.destination, local_ips)
    if connection.is_made_up or not (served and served.service.health_checked):
        return None
    verdicts = map(served.plan.verdict, applied.node.clients_at(connection.client.ip, local_ips))
    # Where the address does not show the kind of client, the smaller pool is certainly allowed.
    pools = sorted((v.pool for v in verdicts if isinstance(v, Forward)), key=_size)
    for pool in pools:
        if found := with_ip(pool.whole().endpoints, target.ip):
            port = target.port or found.port or connection.destination.port
            return Placement(served.service, served.port, pool, Address(target.ip, port))
    return Placement(served.service, served.port, pools[0], target) if pools else None


def _size(pool: Pool) -> int:
    return len(pool.endpoints) + len(pool.ejected)


@dataclass(slots=True)
class Record:
    """The failures of one endpoint of one Service."""

    # That of the latest failure.
    placement: Placement
    cause: Cause
    # The first failure, as a Unix time and as a monotonic one.
    since: int
    first: float
    # The first failure since its last answer.
    unanswered_since: float
    # The latest failure of any kind, and the latest that a client met.
    last: float
    last_client: float
    answered: float = -inf
    probed: float = -inf
    refused_probe: bool = False
    # Whether no NetworkPolicy can explain the failures since its last answer.
    confirmed: bool = False

    @property
    def severity(self) -> Severity:
        # It is usual for some ports of a range to be closed.
        if self.answered < self.unanswered_since and not self.placement.port.is_range:
            # A policy may have refused a probe, so only clients can get an endpoint ejected.
            if self.confirmed and self.last_client - self.unanswered_since >= DOWN_SECONDS:
                return Severity.CONFIRMED
            if self.last - self.unanswered_since >= DOWN_SECONDS:
                return Severity.DOWN
        return Severity.INTERMITTENT if self.answered > self.first else Severity.FAILING

    @property
    def has_recovered(self) -> bool:
        return self.answered > self.last

    def note_failure(self, at: float) -> None:
        if self.unanswered_since <= self.answered < at:
            self.unanswered_since = at
        self.last = max(self.last, at)

    def note_answer(self, at: float) -> None:
        if (at := at - _TICKS_SECONDS) > max(self.answered, self.first):
            self.answered, self.confirmed = at, False

    def has_lapsed(self, now: float) -> bool:
        if self.has_recovered:
            return now - self.last > RECOVERY_SECONDS
        return now - self.last_client > FORGET_SECONDS

    def failure(self) -> Failure:
        port, endpoint = self.placement.port, self.placement.endpoint
        # A refusal that the daemon does not hold back looks like no answer.
        cause = Cause.REFUSED if self.refused_probe else self.cause
        return Failure(port.protocol, endpoint, self.since, cause, self.severity)


class Records:
    """The endpoints that have failed lately. Past the limits, further ones are not recorded."""

    def __init__(self) -> None:
        self._by_service: dict[Key, dict[tuple[Protocol, Address], Record]] = {}
        self._count = 0

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Record]:
        return (each for records in self._by_service.values() for each in records.values())

    def of_service(self, key: Key) -> list[Record]:
        return list(self._by_service.get(key, {}).values())

    def get(self, placement: Placement) -> Record | None:
        return self._by_service.get(placement.service.key, {}).get(_subject(placement))

    def add(self, placement: Placement, cause: Cause, at: float, unix_time: int) -> Record | None:
        """Note a failure, unless the endpoint has left its pool or there is no room."""
        if record := self.get(placement):
            record.placement, record.cause = placement, cause
            record.last_client = max(record.last_client, at)
            record.note_failure(at)
            return record
        records = self._by_service.get(placement.service.key, {})
        has_room = len(records) < MAX_PER_SERVICE and self._count < MAX_RECORDS
        if not (has_room and placement.is_in_pool):
            return None
        record = records[_subject(placement)] = Record(placement, cause, unix_time, at, at, at, at)
        self._by_service[placement.service.key] = records
        self._count += 1
        return record

    def remove(self, record: Record) -> None:
        records = self._by_service[key := record.placement.service.key]
        del records[_subject(record.placement)]
        self._count -= 1
        if not records:
            del self._by_service[key]

    def keep_only_those_in(self, key: Key, plan: ServicePlan | None) -> None:
        """Forget the endpoints that have left a Service, so a new pod at one starts clean."""
        ports = plan.ports if plan and plan.health_checked else ()
        for record in self.of_service(key):
            protocol, endpoint = _subject(record.placement)
            pools = (
                p for port in ports if port.protocol is protocol for p in port.pools().values()
            )
            if not any(contains(pool.whole().endpoints, endpoint) for pool in pools):
                self.remove(record)


def _subject(placement: Placement) -> tuple[Protocol, Address]:
    return placement.port.protocol, placement.endpoint
