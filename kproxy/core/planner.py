"""Keeps the plans of one IP family current, replanning only what a batch can have changed."""

from msgspec.structs import replace

from kproxy.core import fallbacks, steering, trimming, verdicts
from kproxy.core.balancing import SLOT_LIMIT, SlotBudget, slots_needed
from kproxy.core.claims import Claims
from kproxy.core.cluster import Batch
from kproxy.core.endpoint_health import Health, with_health
from kproxy.core.endpoints import Slices
from kproxy.core.least_connections import lists_needed
from kproxy.core.merging import MergedSlices
from kproxy.core.objects import Key
from kproxy.core.plan import Algorithm, NodePlan, ServicePlan
from kproxy.core.services import ServiceInfo

# From this many endpoints, a Service's merged slices are kept from one change to the next.
KEEP_MERGED_FROM = 200


class Planner:
    """The desired plan of every Service: a function of the current objects, not their history."""

    def __init__(self, slot_limit: int = SLOT_LIMIT) -> None:
        self._node: NodePlan | None = None
        self._services: dict[Key, ServiceInfo] = {}
        self._slices: dict[Key, Slices] = {}
        self._merged: dict[Key, MergedSlices] = {}
        # The slices of the Services that are steered, and the Services that name each backing one.
        self._steered: dict[Key, Slices] = {}
        self._backed: dict[Key, set[Key]] = {}
        self._claims = Claims()
        self._health: Health = {}
        self._budget = SlotBudget(slot_limit)
        self._lists = SlotBudget(0)
        self.plans: dict[Key, ServicePlan] = {}

    def apply(self, batch: Batch) -> dict[Key, ServicePlan | None]:
        """Take in a batch; return the plans that differ from before."""
        fresh = {key: self._plan(key, batch.node) for key in self._store(batch)}
        for key in (self._budget.settle() | self._lists.settle()) - fresh.keys():
            fresh[key] = self._plan(key, batch.node)
        changes: dict[Key, ServicePlan | None] = {}
        for key in sorted(fresh):
            plan = fresh[key]
            if plan and key in self._budget.denied:
                plan = fallbacks.without_slots(plan, batch.node.default_algorithm)
            if plan and key in self._lists.denied:
                plan = fallbacks.without_lists(plan, self._lists.limit)
            health = self._health.get(key)
            if plan and health and plan.health_checked and batch.node.capabilities.affinity:
                plan = with_health(plan, health)
            if plan == self.plans.get(key):
                continue
            changes[key] = plan
            if plan:
                self.plans[key] = plan
            else:
                del self.plans[key]
        return changes

    def slices(self, key: Key) -> Slices:
        """The slices that the Service is planned from."""
        return self._steered[key] if key in self._steered else self._slices.get(key, ())

    def resliced(self, batch: Batch) -> set[Key]:
        """The Services whose `slices` this batch may have changed."""
        changed = {*batch.services, *batch.slices}
        return changed.union(*(self._backed[key] for key in changed & self._backed.keys()))

    def _store(self, batch: Batch) -> set[Key]:
        """Store the batch's objects, and return the Services whose plans they may change."""
        for key, service in batch.services.items():
            self._index_backends(key, self._services.get(key), service)
            self._claims.replace(key, self._services.pop(key, None), service)
            self._merged.pop(key, None)
            if service:
                self._services[key] = service
        affected = self.resliced(batch) | self._claims.settle()
        for key, slices in batch.slices.items():
            if slices:
                self._slices[key] = slices
            else:
                del self._slices[key]
        # A change of ServiceCIDRs changes no Service's plan, so the comparison leaves them out.
        node = replace(batch.node, service_cidrs=())
        if node != self._node:
            self._node = node
            self._merged.clear()
            self._lists = SlotBudget(lists.per_node if (lists := node.capabilities.lists) else 0)
            affected.update(self._services)
        if batch.health is not self._health:
            old, new = self._health, batch.health
            affected.update(key for key in {*old, *new} if old.get(key) != new.get(key))
            self._health = new
        return affected

    def _index_backends(self, key: Key, old: ServiceInfo | None, new: ServiceInfo | None) -> None:
        for backing in steering.backing_keys(key, old):
            self._backed[backing].remove(key)
            if not self._backed[backing]:
                del self._backed[backing]
        for backing in steering.backing_keys(key, new):
            self._backed.setdefault(backing, set()).add(key)

    def _slices_of(self, key: Key) -> Slices | None:
        return self._slices.get(key, ()) if key in self._services else None

    def _plan(self, key: Key, node: NodePlan) -> ServicePlan | None:
        service = self._services.get(key)
        self._steered.pop(key, None)
        if service is None:
            self._budget.request(key, "", 0)
            self._lists.request(key, "", 0)
            return None
        if service.backends or service.drain:
            self._steered[key] = steering.steered_slices(key, service, self._slices_of)
        slices, warnings = trimming.within_limits(service, self.slices(key))
        if service.backends:
            warnings += steering.missing_backends(key, service, self._slices_of)
        if warnings:
            service = replace(service, warnings=(*service.warnings, *warnings))
        kept = self._merged.pop(key, None)
        merged = kept.changed_to(slices) if kept and slices else MergedSlices(slices, node)
        is_large = sum([len(info.endpoints) for info in slices]) >= KEEP_MERGED_FROM
        if is_large and key not in self._steered:
            self._merged[key] = merged
        plan = verdicts.plan_service(key, service, merged, node, self._claims)
        plan = fallbacks.within(plan, node.capabilities)
        if service.algorithm.rotates:
            plan = fallbacks.within_rotations(plan, node.capabilities)
        if lists := node.capabilities.lists:
            plan = fallbacks.within_lists(plan, node.default_algorithm, lists.per_service)
        plain = service.algorithm is not Algorithm.CONSISTENT_HASH and not verdicts.has_weights(
            service, slices
        )
        slots = 0 if plain else slots_needed(plan, node.capabilities)
        self._budget.request(key, service.created, slots)
        if lists:
            self._lists.request(key, service.created, lists_needed(plan))
        return plan
