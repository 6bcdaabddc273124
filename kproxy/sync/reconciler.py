"""The one owner of what the kernel holds for an IP family.

The planner says what is *desired*. The reconciler remembers what is *applied*, and hands the
difference to the back end in a partial sync. It asks for a full sync, which reads the kernel, only
while it cannot know what is there: at the start, after another program's changes, and after a
failure that no one Service explains. A change to the node needs one too, as any rule may change.

After a failed write it finds the Services at fault by *rehearsing* their rules where no packet
reaches them. Each of those gets a fallback until a later rehearsal of its plan passes.
"""

import logging
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from typing import NamedTuple

from kproxy.backends.base import Backend, SupportingRules
from kproxy.core import endpoint_health, fallbacks
from kproxy.core.applied import Applied, Synced
from kproxy.core.cluster import Batch
from kproxy.core.least_connections import CatchUp
from kproxy.core.objects import Key
from kproxy.core.plan import Change, Frontend, NodePlan, ServicePlan
from kproxy.core.planner import Planner
from kproxy.netfilter.errors import SyncError

log = logging.getLogger(__name__)


class Failed(NamedTuple):
    """A sync that the kernel refused. Its changes are kept for the next."""

    error: SyncError
    full: bool
    # Another program had wiped the rules.
    flushed: bool = False
    # The Services at fault. The next sync has fallbacks for them, so it need not wait.
    refused: tuple[Key, ...] = ()


class _Refused(NamedTuple):
    """A plan that the kernel refused, and what may stand in for it. The first is in use."""

    plan: ServicePlan
    fallbacks: list[ServicePlan]


class Reconciler:
    """Makes one family's rules match the plans. Its methods block, and run on the `Worker`."""

    def __init__(self, backend: Backend, supporting: Sequence[SupportingRules] = ()) -> None:
        self._backend, self._supporting = backend, supporting
        self._planner = Planner()
        # None until the first sync. Any thread may read it.
        self.applied: Applied | None = None
        # The node that the kernel's rules are known to be for; None while it may hold anything.
        self._applied_node: NodePlan | None = None
        # The Services whose desired plan, or whose slices, may differ from the applied ones.
        self._pending: set[Key] = set()
        self._refused: dict[Key, _Refused] = {}
        self._lease_renewed = 0.0

    def sync(self, batch: Batch) -> Synced | Failed:
        """Take in a batch, and make one attempt to write all that is pending."""
        self._pending.update(self._planner.apply(batch), self._planner.resliced(batch))
        before = self.applied or Applied(batch.node)
        pairs = (
            Change(before.plans.get(key), self._desired(batch.node, key))
            for key in sorted(self._pending)
        )
        changes = [change for change in pairs if change.before != change.after]
        # A refused Service keeps the slices of its older rules, if it has any.
        kept = {key for key in self._refused if key in before.slices}
        slices = {key: self._planner.slices(key) for key in self._pending - kept}
        after = before.after(batch.node, changes, slices, self._refused, batch.health)
        full = batch.node != self._applied_node
        plans = dict(sorted(after.plans.items())) if full else {a.key: a for _, a in changes if a}
        for rules in () if self.applied else self._supporting:
            rules.prepare(batch.node)
        gone: set[Frontend] = set()
        try:
            if full:
                self._applied_node = None
                gone = self._backend.resync(batch.node, plans)
            else:
                self._backend.sync(changes)
        except SyncError as error:
            return self._failed(error, batch.node, plans, full=full)
        self.applied, self._applied_node = after, batch.node
        self._pending.clear()
        if after.health and (full or any(change.key in after.health for change in changes)):
            self._hold_lease(True)
        if full or after.health_check_ports is not before.health_check_ports:
            self.maintain(thoroughly=True)
        old_slices = {key: before.slices[key] for key in slices if key in before.slices}
        return Synced(after, changes, gone, full, old_slices)

    def maintain(self, thoroughly: bool = False) -> bool:
        """Renew the leases and repair the supporting rules; say whether any had been damaged."""
        if not (applied := self.applied):
            return False
        if (
            applied.health
            and time.monotonic() > self._lease_renewed + endpoint_health.RENEW_SECONDS
        ):
            self._hold_lease(True)
        repaired = [rules.update(applied, thoroughly=thoroughly) for rules in self._supporting]
        return any(repaired)

    def has_yielded(self) -> bool:
        """Whether kube-proxy's rules serve in place of the applied ones. Any thread may ask."""
        return self._backend.has_yielded() or any(each.has_yielded() for each in self._supporting)

    def take_over(self, disable: Callable[[], None] | None) -> None:
        """Put our rules in force, and `disable` those of a stopped kube-proxy if it has left any.

        This is one call, so that no repair sees both and gives way to kube-proxy's. Raises
        `SyncError`.
        """
        if not (self.applied and self._applied_node):
            if disable:
                raise SyncError("kproxy's own rules are waiting for a full sync")
            return
        if disable:
            self._backend.adopt_clients(list(self.applied.plans.values()))
        with ExitStack() as stack:
            for rules in self._supporting:
                stack.enter_context(rules.taking_over(self.applied))
            self._backend.take_over()
            if disable:
                disable()

    def close(self) -> None:
        """Call it once the worker has stopped, and before the node's lock is released."""
        if self.applied and self.applied.health:
            self._hold_lease(False)
        for rules in self._supporting:
            rules.close()

    def flushed(self) -> bool:
        """Whether another program has wiped the applied rules. It is cheap enough to poll."""
        try:
            return self._applied_node is not None and self._backend.flushed()
        except SyncError as error:
            log.warning("cannot check the rules: %s", error)
            return False

    def audit(self) -> Iterator[str | None]:
        """Compare all applied rules with the kernel, in steps. Each gives a difference or None."""
        steps = self._backend.audit()
        try:
            while self._applied_node is not None:
                yield next(steps)
        except StopIteration:
            pass
        except SyncError as error:
            log.warning("cannot audit the rules: %s", error)

    def invalidate(self) -> None:
        """Forget what the kernel holds, so that the next sync is a full one."""
        self._applied_node = None

    def retry_refused(self) -> Iterator[bool]:
        """Rehearse each refused Service in a step of its own. True says that it awaits a sync."""
        for key in list(self._refused):
            node, refused = self._applied_node, self._refused.get(key)
            if node and refused and not self._rehearse(node, [refused.plan]):
                del self._refused[key]
                self._pending.add(key)
            yield key in self._pending

    def catch_up(self, lists: Sequence[CatchUp]) -> None:
        """Write turns, except for Services that changed after the count. Raises `SyncError`."""
        if not (self.applied and self._applied_node):
            return
        plans = self.applied.plans
        try:
            self._backend.catch_up([c for c in lists if plans.get(c.service.key) == c.service])
        except SyncError:
            self.invalidate()
            raise

    def remove_unused(self) -> None:
        """Delete the chains and sets that earlier syncs left unused. Raises `SyncError`."""
        if self._applied_node is not None:
            self._backend.remove_unused()

    def _hold_lease(self, held: bool) -> None:
        """Keep failing endpoints out, or let them in. Should this fail, the lease runs out."""
        self._lease_renewed = time.monotonic()
        try:
            self._backend.hold_health_lease(held)
        except (SyncError, OSError) as error:
            log.warning("cannot renew or end the lease of endpoint health: %s", error)

    def _desired(self, node: NodePlan, key: Key) -> ServicePlan | None:
        plan = self._planner.plans.get(key)
        if key in self._refused and self._refused[key].plan != plan:
            del self._refused[key]
            # The new plan is likely to be refused too, and a failed write can cost a full sync.
            if plan and (error := self._rehearse(node, [plan])):
                self._fall_back(node, key, error)
        return self._refused[key].fallbacks[0] if key in self._refused else plan

    def _failed(
        self, error: SyncError, node: NodePlan, plans: Mapping[Key, ServicePlan], *, full: bool
    ) -> Failed:
        # After a flush, a good rule is refused for want of the chain that it jumps to.
        flushed = self.flushed()
        at_fault = {} if flushed else self._at_fault(error, node, plans)
        refused = [key for key, why in at_fault.items() if self._fall_back(node, key, why)]
        # Only an error that names a Service is known to have left the rules as they were.
        if error.service not in refused:
            self.invalidate()
        return Failed(error, full, flushed, tuple(sorted(refused)))

    def _at_fault(
        self, error: SyncError, node: NodePlan, plans: Mapping[Key, ServicePlan]
    ) -> dict[Key, SyncError]:
        """Why the kernel refuses each of the plans that it does refuse."""
        named = {error.service: error} if error.service and error.service in plans else {}
        others = [plan for key, plan in plans.items() if key not in named]
        if not others or self._refuses_all(node):
            return named
        found = dict(self._search(node, others))
        return named if found and self._refuses_all(node) else named | found

    def _search(self, node: NodePlan, plans: list[ServicePlan]) -> Iterator[tuple[Key, SyncError]]:
        """Halve the plans until each part passes, or is one Service."""
        if not plans or not (error := self._rehearse(node, plans)):
            return
        if blamed := plans[0].key if len(plans) == 1 else error.service:
            yield blamed, error
        rest = [plan for plan in plans if plan.key != blamed]
        yield from self._search(node, rest[: len(rest) // 2])
        yield from self._search(node, rest[len(rest) // 2 :])

    def _rehearse(self, node: NodePlan, plans: Sequence[ServicePlan]) -> SyncError | None:
        try:
            self._backend.rehearse(node, plans)
        except SyncError as error:
            return error
        return None

    def _refuses_all(self, node: NodePlan) -> bool:
        """Whether even a plain rule fails. A failed rehearsal then says nothing of a Service."""
        return self._rehearse(node, []) is not None

    def _fall_back(self, node: NodePlan, key: Key, error: SyncError) -> bool:
        """Replace a refused plan, or a refused fallback, with the next best; say if one is left."""
        if earlier := self._refused.get(key):
            plan, choices = earlier.plan, earlier.fallbacks[1:]
        else:
            plan = self._planner.plans[key]
            applied = self.applied.plans.get(key) if self.applied else None
            choices = fallbacks.when_refused(plan, applied, str(error))
        if not choices:
            return False
        while (
            len(choices) > 1 and self._rehearse(node, choices[:1]) and not self._refuses_all(node)
        ):
            del choices[0]
        self._refused[key] = _Refused(plan, choices)
        self._pending.add(key)
        return True
