"""A back end that holds plans in place of rules, and fails on demand."""

from kproxy.netfilter.errors import SyncError


class FakeBackend:
    def __init__(self):
        # The "kernel".
        self.node, self.plans = None, {}
        # "full" or "partial" for each write, whether it succeeded or not.
        self.writes = []
        # Makes any write fail, with no Service to blame.
        self.broken = False
        # Says which plans the kernel refuses.
        self.refuses = lambda plan: False
        # Legacy iptables does not say which rule it refuses.
        self.names_service = True
        self.is_flushed = False
        self.edit = None
        self.removals = self.renewals = 0

    def flush(self):
        self.plans, self.is_flushed = {}, True

    def resync(self, node, plans):
        self._write("full", plans.values())
        gone = _frontends(self.plans) - _frontends(plans)
        self.node, self.plans, self.is_flushed, self.edit = node, dict(plans), False, None
        return gone

    def sync(self, changes):
        self._write("partial", [after for _, after in changes if after])
        for before, after in changes:
            if self.is_flushed:
                raise SyncError("no such chain", (after or before).key)
            assert self.plans.pop((after or before).key, None) == before
            if after:
                self.plans[after.key] = after

    def rehearse(self, node, plans):
        self._check(plans)

    def flushed(self):
        return self.is_flushed

    def audit(self):
        yield from (None, self.edit)

    def hold_health_lease(self, held):
        self.renewals += held

    def remove_unused(self):
        self.removals += 1
        if self.broken:
            raise SyncError("busy")

    def _write(self, kind, plans):
        self.writes.append(kind)
        self._check(plans)

    def _check(self, plans):
        if self.broken:
            raise SyncError("out of memory")
        for plan in filter(self.refuses, plans):
            raise SyncError("bad rule", plan.key if self.names_service else None)


def _frontends(plans):
    return {each.frontend for plan in plans.values() for _, each in plan.frontends()}
