"""Keeps nftables mode in kube-proxy's place among the node's other rules."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property

from kproxy import kube_proxy
from kproxy.backends import modes
from kproxy.backends.base import TABLE, SupportingRules
from kproxy.backends.iptables.companion import Companion
from kproxy.backends.nftables.gate import Gate
from kproxy.backends.nftables.lease import Leases
from kproxy.config.settings import IptablesFlavor, Settings
from kproxy.core.applied import Applied
from kproxy.core.net import Family
from kproxy.core.pacing import FLUSH_POLL_SECONDS, RepairLimiter
from kproxy.core.plan import NodePlan
from kproxy.netfilter import nf_tables
from kproxy.netfilter.errors import SyncError
from kproxy.netfilter.iptables.shared_chains import Role

log = logging.getLogger(__name__)

# Looking for other tables' chains reads the list of every chain on the node.
_LEASE_SECONDS = 2
_MAX_RETRY_SECONDS = 5
# A failure or two is usual while a firewall reloads, as chains go between a read and a write.
_FAILURES_TO_WARN = 3


class _Schedule:
    """When a job has to be done again, whether or not a change was seen."""

    def __init__(self, period: float) -> None:
        self._period, self._due = period, 0.0
        self.failures = 0

    def is_due(self) -> bool:
        return time.monotonic() >= self._due

    def make_due(self) -> None:
        self._due = 0.0

    def succeeded(self) -> None:
        self._due, self.failures = time.monotonic() + self._period, 0

    def failed(self) -> None:
        """The first retry is at the next poll, and each later one waits a poll longer."""
        self._due = time.monotonic() + min(self.failures * FLUSH_POLL_SECONDS, _MAX_RETRY_SECONDS)
        self.failures += 1


class Coexistence(SupportingRules):
    """One family's companion iptables rules, gates and leases, which follow others' changes.

    Where the iptables gate cannot be written, a lease and then the nftables gate let the table
    serve.
    """

    def __init__(self, family: Family, settings: Settings) -> None:
        self._family, self._settings = family, settings
        self._nf_tables = nf_tables.Connection()
        self._leases, self._gate = Leases(family, self._nf_tables), Gate(family, self._nf_tables)
        self._repairs, self._paused_until = RepairLimiter(), 0.0
        self._renewal = _Schedule(_LEASE_SECONDS)
        self._rules = {flavor: _Schedule(settings.sync_period) for flavor in IptablesFlavor}
        self._commits_seen: int | None = None
        self._role, self._has_yielded = Role.SERVING, False

    def prepare(self, node: NodePlan) -> None:
        """The first sync may replace a serving table that had no gate, so write one before it."""
        if not (node.capabilities.labels and nf_tables.has_table(self._family, TABLE)):
            return
        with suppress(SyncError, OSError):  # The first `update` tries again, and reports.
            if not kube_proxy.has_synced(self._family):
                with suppress(SyncError):
                    if node.like_iptables and self._companion.add_gate():
                        return
                self._gate.open()

    def update(self, applied: Applied, *, thoroughly: bool) -> bool:
        if not thoroughly and time.monotonic() < self._paused_until:
            return False
        node, repaired, committed = applied.node, False, False
        for flavor, schedule in self._rules.items():
            with self._attempt(schedule, f"iptables-{flavor} rules"):
                committed = committed or self._others_committed()
                if thoroughly or schedule.is_due() or self._changed(flavor, committed):
                    self._role = kube_proxy.our_role(self._family)
                    self._has_yielded |= self._role is Role.YIELDING
                    companion = self._companions[flavor]
                    repaired |= companion.ensure(node, applied.health_check_ports, self._role)
                    self._has_yielded = self._role is Role.YIELDING or self._companion.has_yielded
                    schedule.succeeded()
                    self._renewal.make_due()
        if thoroughly or committed or self._renewal.is_due():
            with self._attempt(self._renewal, "nftables gate and leases"):
                repaired |= self._update_nftables(node, thoroughly)
                self._renewal.succeeded()
        if repaired:
            self._paused_until = time.monotonic() + self._repairs.delay(time.monotonic())
            text = "another program removed kproxy's %s companion rules; they are back"
            log.warning(text, self._family)
        return repaired

    def has_yielded(self) -> bool:
        return self._has_yielded

    @contextmanager
    def taking_over(self, applied: Applied) -> Iterator[None]:
        if not self._has_yielded:
            yield
            return
        with self._attempt(self._rules[self._flavor], f"iptables-{self._flavor} rules"):
            self._companion.ensure(applied.node, applied.health_check_ports, Role.TAKING_OVER)
        self._renew_leases()
        try:
            yield
        finally:
            self.update(applied, thoroughly=True)

    def close(self) -> None:
        with suppress(OSError):
            self._leases.release()

    @cached_property
    def _flavor(self) -> IptablesFlavor:
        return modes.iptables_flavor(self._settings)[0]

    @cached_property
    def _companions(self) -> dict[IptablesFlavor, Companion]:
        return {f: Companion(self._family, f, is_nodes=f is self._flavor) for f in IptablesFlavor}

    @property
    def _companion(self) -> Companion:
        return self._companions[self._flavor]

    def _update_nftables(self, node: NodePlan, after_sync: bool) -> bool:
        if self._role is Role.YIELDING:
            self._leases.release()
            self._gate.remove()
            return False
        has_gate, failures = self._companion.has_gate, self._rules[self._flavor].failures
        # Calico takes the table of this gate to mean `mode: nftables`, so the reload lease covers
        # a short failure of iptables.
        needs_gate = not (node.like_iptables and (has_gate or 0 < failures < _FAILURES_TO_WARN))
        repaired = needs_gate and node.capabilities.labels and self._gate.open()
        # A flush takes our table too, and is repaired by a sync.
        if repaired and not after_sync:
            kube_proxy.note_cleanup()
        if has_gate and not needs_gate:
            self._gate.remove()
        self._renew_leases()
        return repaired

    def _renew_leases(self) -> None:
        self._leases.renew(
            ahead_of_iptables=any(c.exposes_services for c in self._companions.values())
        )

    def _others_committed(self) -> bool:
        seen, self._commits_seen = self._commits_seen, self._nf_tables.foreign_commits()
        return seen != self._commits_seen

    def _changed(self, flavor: IptablesFlavor, committed: bool) -> bool:
        if self._rules[flavor].failures:
            return False
        # kube-proxy's nftables mode can sync without touching a chain of ours.
        if committed and self._role is Role.SERVING and kube_proxy.has_nft_table(self._family):
            return True
        # Only a commit can change the nft flavour's rules.
        can_have = committed or flavor is IptablesFlavor.LEGACY
        return can_have and self._companions[flavor].changed()

    @contextmanager
    def _attempt(self, schedule: _Schedule, what: str) -> Iterator[None]:
        try:
            yield
        except (SyncError, OSError) as error:
            schedule.failed()
            if schedule.failures == _FAILURES_TO_WARN:
                log.warning(
                    "cannot keep kproxy's %s %s, so a firewall or another program's NAT may come "
                    "before Services: %s",
                    *(self._family, what, error),
                )
