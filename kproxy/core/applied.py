"""What the kernel holds for one IP family, as the reconciler publishes it after each sync.

A snapshot is immutable, so any thread may read one while the next is made. The next shares all that
did not change, so making it costs only what did.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import NamedTuple, TypeVar

from msgspec import Struct, field
from rpds import HashTrieMap

from kproxy.core.endpoint_health import Health, ServiceHealth
from kproxy.core.endpoints import Slices
from kproxy.core.frontends import FrontendIndex
from kproxy.core.least_connections import counted_pools
from kproxy.core.net import Protocol
from kproxy.core.objects import Key
from kproxy.core.plan import (
    Change,
    Frontend,
    FrontendKind,
    FrontendPlan,
    NodePlan,
    PortPlan,
    ServicePlan,
)

_T = TypeVar("_T")


class ServiceFrontend(NamedTuple):
    """A frontend's plan, with the port and the Service that it belongs to."""

    service: ServicePlan
    port: PortPlan
    plan: FrontendPlan


class Applied(Struct, frozen=True):
    """The plans that the kernel has accepted, indexed for each of their readers."""

    node: NodePlan
    plans: HashTrieMap[Key, ServicePlan] = field(default_factory=HashTrieMap)
    # The EndpointSlices that those plans were made from.
    slices: HashTrieMap[Key, Slices] = field(default_factory=HashTrieMap)
    frontends: FrontendIndex[ServiceFrontend] = field(default_factory=FrontendIndex)
    # The Services whose plan stands in for one that the kernel has refused.
    refused: frozenset[Key] = frozenset()
    # The Service that answers at each healthCheckNodePort. Only manifests can give two Services
    # one port, and the first by name then has it.
    health_check_ports: Mapping[int, Key] = {}
    # Each of these has only the Services that it applies to.
    health_checks: HashTrieMap[Key, int] = field(default_factory=HashTrieMap)
    least_connections: HashTrieMap[Key, bool] = field(default_factory=HashTrieMap)
    ejected: HashTrieMap[Key, frozenset[bytes]] = field(default_factory=HashTrieMap)
    # The plans that are exempt from the fast path, or have local endpoints for it.
    fast_path: HashTrieMap[Key, ServicePlan] = field(default_factory=HashTrieMap)
    # The UDP frontends whose address and port a program on the node can have too.
    external_udp: HashTrieMap[Key, tuple[Frontend, ...]] = field(default_factory=HashTrieMap)
    # The failing endpoints that the plans allow for.
    health: Health = {}

    def frontend_at(
        self, destination: Frontend, local_ips: Container[bytes]
    ) -> ServiceFrontend | None:
        """What serves a connection to this address and port."""
        return self.frontends.find(destination, self.node, local_ips)

    def count_nodes(self) -> int:
        """How many nodes have endpoints."""
        infos = (info for slices in self.slices.values() for info in slices)
        return len({endpoint.node_name for info in infos for endpoint in info.endpoints})

    def after(
        self,
        node: NodePlan,
        changes: Sequence[Change],
        slices: Mapping[Key, Slices] = {},
        refused: Iterable[Key] = (),
        health: Mapping[Key, ServiceHealth] = {},
    ) -> Applied:
        """The snapshot once the kernel has accepted these changes."""
        plans = {change.key: change.after for change in changes}

        def derived(
            known: HashTrieMap[Key, _T], derive: Callable[[ServicePlan], _T | None]
        ) -> HashTrieMap[Key, _T]:
            values = {key: value for key, p in plans.items() if p and (value := derive(p))}
            return _updated(known, dict.fromkeys(plans) | values if known else values)

        may_eject = self.ejected or health
        health_checks = derived(self.health_checks, _health_check_port)
        ports = self.health_check_ports
        if health_checks is not self.health_checks:
            ports = {port: key for key, port in sorted(health_checks.items(), reverse=True)}
        removed = (each.frontend for old, _ in changes if old for _, each in old.frontends())
        return Applied(
            node,
            _updated(self.plans, plans),
            _updated(self.slices, slices),
            self.frontends.changed(by_frontend(filter(None, plans.values())), removed),
            frozenset(refused),
            ports,
            health_checks,
            derived(self.least_connections, lambda plan: any(counted_pools(plan))),
            derived(self.ejected, ServicePlan.ejected_ips) if may_eject else self.ejected,
            derived(self.fast_path, _for_fast_path) if node.fast_path else self.fast_path,
            derived(self.external_udp, _external_udp),
            health,
        )


class Synced(NamedTuple):
    """What a sync has changed, and the snapshot that results."""

    applied: Applied
    changes: list[Change]
    # Frontends that an earlier run left and this one has removed.
    gone: set[Frontend]
    full: bool
    # The earlier slices of each Service whose slices may have changed.
    old_slices: Mapping[Key, Slices] = {}


def by_frontend(services: Iterable[ServicePlan]) -> dict[Frontend, ServiceFrontend]:
    return {
        plan.frontend: ServiceFrontend(service, port, plan)
        for service in services
        for port in service.ports
        for plan in port.frontends
    }


def _health_check_port(plan: ServicePlan) -> int:
    return plan.health_check.port if plan.health_check else 0


def _for_fast_path(plan: ServicePlan) -> ServicePlan | None:
    return plan if plan.local_endpoints or not plan.fast_path else None


def _external_udp(plan: ServicePlan) -> tuple[Frontend, ...]:
    return tuple(
        each.frontend
        for port in plan.ports
        if port.protocol is Protocol.UDP
        for each in port.frontends
        if each.kind is not FrontendKind.CLUSTER_IP
    )


def _updated(known: HashTrieMap[Key, _T], values: Mapping[Key, _T | None]) -> HashTrieMap[Key, _T]:
    """The map with these values, where a false one removes its key. Unchanged, it is the same."""
    if not known:
        return HashTrieMap({key: value for key, value in values.items() if value}) or known
    for key in (key for key, value in values.items() if not value and key in known):
        known = known.remove(key)
    new = {key: value for key, value in values.items() if value and known.get(key) != value}
    return known.update(new) if new else known
