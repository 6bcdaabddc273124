"""What this node knows of endpoints that are ready but fail, and how that changes their pools.

A failing endpoint is *avoided*: a client that has just met a failure does not get it. Only a
failure that no NetworkPolicy can explain has it *ejected*, for every client.
"""

import enum
from collections.abc import Mapping
from functools import partial

from msgspec import Struct
from msgspec.structs import replace

from kproxy.core.net import Address, Family, Protocol
from kproxy.core.objects import Key
from kproxy.core.plan import Pool, PortPlan, ServicePlan
from kproxy.core.sorted_addresses import contains

# The rules avoid and eject for this long unless the daemon renews their lease, as only a running
# daemon can see an endpoint recover.
LEASE_SECONDS = 10
RENEW_SECONDS = 3


class Cause(enum.StrEnum):
    """What a client got in place of an answer. The values are a metric's labels."""

    REFUSED = "refused"
    # An ICMP error from a router.
    UNREACHABLE = "unreachable"
    # An ICMP error from a firewall.
    REJECTED = "rejected"
    NO_ANSWER = "no_answer"

    @property
    def words(self) -> str:
        """What can be said of such an endpoint, after its name."""
        return {
            Cause.REFUSED: "refuses connections",
            Cause.UNREACHABLE: "is unreachable",
            Cause.REJECTED: "is behind a firewall that rejects clients",
            Cause.NO_ANSWER: "does not answer",
        }[self]


class Severity(enum.IntEnum):
    """How much is known against an endpoint."""

    # It has failed some connections and answered others.
    INTERMITTENT = 0
    # It has answered nobody on this node since it failed.
    FAILING = 1
    # It has gone on failing for a while, and answered nobody.
    DOWN = 2
    # It is down, even for a client that it used to answer.
    CONFIRMED = 3


class Failure(Struct, frozen=True):
    """An endpoint that has failed lately. `since` is a Unix time."""

    protocol: Protocol
    endpoint: Address
    since: int
    cause: Cause
    severity: Severity


class ServiceHealth(Struct, frozen=True):
    """The failures among one Service's endpoints in one IP family, oldest first."""

    key: Key
    family: Family
    failures: tuple[Failure, ...]
    # Other endpoints that are known to answer. Without one, nothing is ejected.
    answering: frozenset[Address] = frozenset()


class Intervention(Struct, frozen=True):
    """How many connections to one endpoint kproxy has lately retried or reset."""

    key: Key
    endpoint: Address
    # None for dead connections, which were reset.
    cause: Cause | None
    count: int
    # The Unix time of the latest.
    last: int


class HealthReport(Struct, frozen=True):
    """What the daemon tells the commands about failing endpoints."""

    services: tuple[ServiceHealth, ...] = ()
    interventions: tuple[Intervention, ...] = ()


Health = Mapping[Key, ServiceHealth]


def with_health(plan: ServicePlan, health: ServiceHealth) -> ServicePlan:
    """The plan with its failing endpoints avoided or ejected. A pool never gains an endpoint."""
    ports = (port.with_pools(partial(_steered, port, health)) for port in plan.ports)
    return replace(plan, ports=tuple(ports))


def _steered(port: PortPlan, health: ServiceHealth, pool: Pool) -> Pool:
    failing = {
        each.endpoint: each.severity
        for each in health.failures
        if each.protocol is port.protocol and contains(pool.endpoints, each.endpoint)
    }
    if not failing:
        return pool
    ejected = _ejected(pool, failing, health.answering)
    kept = tuple(each for each in pool.endpoints if each not in ejected)
    in_use = {each: severity for each, severity in failing.items() if each not in ejected}
    avoided = _avoided(port, len(kept), in_use)
    return replace(pool, endpoints=kept, ejected=tuple(sorted(ejected)), avoided=avoided)


def _ejected(
    pool: Pool, failing: Mapping[Address, Severity], answering: frozenset[Address]
) -> set[Address]:
    """Over half go only if all the rest are known to answer, as those get all the load."""
    confirmed = [each for each, severity in failing.items() if severity is Severity.CONFIRMED]
    rest = set(pool.endpoints).difference(confirmed) if confirmed else set()
    if rest.isdisjoint(answering):
        return set()
    return set(confirmed if rest <= answering else confirmed[: len(pool.endpoints) // 2])


def _avoided(port: PortPlan, size: int, failing: Mapping[Address, Severity]) -> tuple[Address, ...]:
    if port.sticks:
        least = Severity.DOWN
    elif 2 * len(failing) > size:
        # Most endpoints fail now and then under overload or loss, and the few others must not get
        # every retry.
        least = Severity.FAILING
    else:
        least = Severity.INTERMITTENT
    avoided = sorted(each for each, severity in failing.items() if severity >= least)
    return tuple(avoided) if len(avoided) < size else ()
