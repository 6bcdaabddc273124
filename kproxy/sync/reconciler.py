"""The one owner of what the kernel holds for an IP family.

The planner says what is *desired*. The reconciler remembers what is *applied*, and hands the
difference to the back end in a partial sync. It asks for a full sync, which reads the kernel, only
while it cannot know what is there: at the start, after another program's changes, and after a
failure that no one Service explains. A change to the node needs one too, as any rule may change.

After a failed write it finds the Services at fault by *rehearsing* their rules where no packet
reaches them. Those are set aside: each gets a fallback until a later rehearsal of its plan passes.
"""

import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from kproxy.backends.base import Backend, SyncError
from kproxy.core import fallbacks
from kproxy.core.cluster import Batch
from kproxy.core.least_connections import CatchUp
from kproxy.core.objects import Key
from kproxy.core.plan import Change, Frontend, NodePlan, ServicePlan, Synced
from kproxy.core.planner import Planner

log = logging.getLogger(__name__)


class Failed(NamedTuple):
    """A sync that the kernel refused. Its changes are kept for the next."""

    error: SyncError
    full: bool
    # Another program had wiped the rules.
    flushed: bool = False
    # The Services at fault. The next sync has fallbacks for them, so it need not wait.
    set_aside: tuple[Key, ...] = ()


class _Refused(NamedTuple):
    """A plan that the kernel refused, and what may stand in for it. The first is in use."""

    plan: ServicePlan
    fallbacks: list[ServicePlan]


class Reconciler:
    """Makes one family's rules match the plans. Its methods block, and run on the `Worker`."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self.planner = Planner()
        self._applied: dict[Key, ServicePlan] = {}
        # The node that the applied rules are for; None while the kernel may hold anything.
        self._applied_node: NodePlan | None = None
        # The Services whose desired plan may differ from the applied one.
        self._pending: set[Key] = set()
        self._refused: dict[Key, _Refused] = {}

    @property
    def refused_services(self) -> int:
        """How many Services have a fallback because the kernel refused their rules."""
        return len(self._refused)

    def sync(self, batch: Batch) -> Synced | Failed:
        """Take in a batch, and make one attempt to write all that is pending."""
        self._pending.update(self.planner.apply(batch))
        desired = {key: self._desired(batch.node, key) for key in sorted(self._pending)}
        pairs = (Change(self._applied.get(key), plan) for key, plan in desired.items())
        changes = [change for change in pairs if change.before != change.after]
        full = batch.node != self._applied_node
        written = self._applied | desired if full else {a.key: a for _, a in changes if a}
        plans = {key: plan for key, plan in written.items() if plan}
        gone: set[Frontend] = set()
        try:
            if full:
                self._applied_node = None
                gone = self._backend.resync(batch.node, plans)
            else:
                self._backend.sync(changes)
        except SyncError as error:
            return self._failed(error, batch.node, plans, full=full)
        self._applied_node = batch.node
        self._pending.clear()
        for key, plan in desired.items():
            if plan:
                self._applied[key] = plan
            else:
                self._applied.pop(key, None)
        if batch.health.silent:
            self.renew_ejections()
        return Synced(batch.node, changes, gone, full)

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
        """Give turns to the kernel, but for Services changed since. Raises `SyncError`."""
        if self._applied_node is None:
            return
        try:
            self._backend.catch_up(
                [c for c in lists if self._applied.get(c.service.key) == c.service]
            )
        except SyncError:
            self.invalidate()
            raise

    def adopt_clients(self) -> None:
        """Copy the ClientIP clients of the rules that the applied ones are about to replace."""
        if self._applied_node is not None:
            self._backend.adopt_clients(self._applied.values())

    def renew_ejections(self) -> None:
        """Keep ejected endpoints out. Should this fail, the kernel lets them back in by itself."""
        try:
            self._backend.renew_ejections()
        except (SyncError, OSError) as error:
            log.warning("cannot keep ejected endpoints out: %s", error)

    def remove_unused(self) -> None:
        """Delete the chains and sets that earlier syncs left unused. Raises `SyncError`."""
        if self._applied_node is not None:
            self._backend.remove_unused()

    def _desired(self, node: NodePlan, key: Key) -> ServicePlan | None:
        plan = self.planner.plans.get(key)
        if key in self._refused and self._refused[key].plan != plan:
            del self._refused[key]
            # The new plan is likely to be refused too, and a failed write can cost a full sync.
            if plan and (error := self._rehearse(node, [plan])):
                self._set_aside(node, key, error)
        return self._refused[key].fallbacks[0] if key in self._refused else plan

    def _failed(
        self, error: SyncError, node: NodePlan, plans: Mapping[Key, ServicePlan], *, full: bool
    ) -> Failed:
        # After a flush, a good rule is refused for want of the chain that it jumps to.
        flushed = self.flushed()
        at_fault = {} if flushed else self._at_fault(error, node, plans)
        set_aside = [key for key, why in at_fault.items() if self._set_aside(node, key, why)]
        # Only an error that names a Service is known to have left the rules as they were.
        if error.service not in set_aside:
            self.invalidate()
        return Failed(error, full, flushed, tuple(sorted(set_aside)))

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

    def _set_aside(self, node: NodePlan, key: Key, error: SyncError) -> bool:
        """Replace a refused plan, or a refused fallback, with the next best; say if one is left."""
        if earlier := self._refused.get(key):
            plan, choices = earlier.plan, earlier.fallbacks[1:]
        else:
            plan = self.planner.plans[key]
            choices = fallbacks.when_refused(plan, self._applied.get(key), str(error))
        if not choices:
            return False
        while (
            len(choices) > 1 and self._rehearse(node, choices[:1]) and not self._refuses_all(node)
        ):
            del choices[0]
        self._refused[key] = _Refused(plan, choices)
        self._pending.add(key)
        return True
