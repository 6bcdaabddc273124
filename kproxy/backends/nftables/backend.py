"""The `Backend` for nftables."""

import logging
import threading
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property

from msgspec.structs import replace

from kproxy.backends.base import TABLE, CounterKind, Listing
from kproxy.backends.nftables import modules, render, skeleton
from kproxy.backends.nftables.gate import Gate
from kproxy.backends.nftables.layout import HEALTH_LEASE, STAND_IN, frontend_of, layout_of
from kproxy.backends.nftables.rehearsal import REHEARSAL, rehearse
from kproxy.backends.nftables.table import Table
from kproxy.backends.nftables.translate import sample_chain
from kproxy.core import endpoint_health
from kproxy.core.least_connections import CatchUp
from kproxy.core.net import Family
from kproxy.core.objects import Key
from kproxy.core.plan import (
    TRANSLATED_LABEL,
    Algorithm,
    Capabilities,
    Change,
    Frontend,
    NodePlan,
    ServicePlan,
)
from kproxy.errors import KproxyError
from kproxy.netfilter.errors import SyncError, UnsupportedError
from kproxy.netfilter.nf_tables import Connection
from kproxy.netfilter.nft.declare import Wanted, commands
from kproxy.netfilter.nft.library import Library, ScriptError
from kproxy.netfilter.nft.link import TableLink
from kproxy.netfilter.nft.objects import NUMBER, Chain

log = logging.getLogger(__name__)


class Session:
    """The connections to the kernel that both families share. They open on first use."""

    @cached_property
    def kernel(self) -> Connection:
        return Connection()

    @cached_property
    def library(self) -> Library:
        return Library()


class NftablesBackend:
    """Writes one family's table: edited in place where that is possible, and else replaced."""

    def __init__(self, family: Family, session: Session) -> None:
        self._family, self._session = family, session
        self._layout = layout_of(family)
        self._table: Table | None = None
        # The count of others' commits when the skeleton, and the whole table, were last right.
        self._skeleton_checked = self._audited = 0
        self._scrape_lock = threading.Lock()

    def probe(self, node: NodePlan) -> Capabilities:
        with _kernel_errors(UnsupportedError, "this kernel has no nf_tables"):
            self._session.kernel.foreign_commits()
        basic = replace(node, capabilities=Capabilities(port_ranges=False))
        needed = (*skeleton.chains(basic), sample_chain(node, Algorithm.RANDOM))
        hashing = sample_chain(node, Algorithm.CONSISTENT_HASH)
        ranges = Chain("ranges", (), sets=(*self._layout.ranges.values(),))
        labels = Chain("labels", (f"ct label set {TRANSLATED_LABEL}",))
        # Each trial waits for the kernel to undo it, and most kernels have everything.
        if not self._refusal([*needed, hashing, ranges, labels]):
            return Capabilities(labels=True)
        if refusal := self._refusal(needed):
            if missing := ", ".join(self._missing_modules()):
                raise UnsupportedError(f"this kernel lacks {missing} for {self._family} nftables")
            raise UnsupportedError(
                f"this kernel cannot load kproxy's {self._family} nftables rules: {refusal}"
            )
        return Capabilities(
            hashing=not self._refusal([hashing]),
            port_ranges=not self._refusal([ranges]),
            labels=not self._refusal([labels]),
        )

    def prepare(self) -> None:
        """Nothing is left to do, as `probe` has tried everything."""

    def resync(self, node: NodePlan, plans: Mapping[Key, ServicePlan]) -> set[Frontend]:
        self._table = None
        with _kernel_errors(SyncError, "nftables refused a full sync"):
            foreign_commits = self._session.kernel.foreign_commits()
            main = self._link(TABLE)
            had = self._frontends()
            if main.flags() != 0 or main.chain(skeleton.ENTRY) is None:
                main.delete_table()
                self._table = self._converge(TABLE, node, plans)
            elif main.chain(skeleton.marker(node)) is None:
                self._table = self._replace(node, plans, "it has another layout")
            else:
                try:
                    self._table = self._converge(TABLE, node, plans)
                except (SyncError, OSError) as error:
                    if isinstance(error, SyncError) and error.service:
                        raise  # A new table would refuse it too.
                    self._table = self._replace(node, plans, str(error))
            self._link(STAND_IN).delete_table()
        self._skeleton_checked = self._audited = foreign_commits
        kept = (each.frontend for plan in plans.values() for _, each in plan.frontends())
        return had.difference(kept) if had else had

    def sync(self, changes: Sequence[Change]) -> None:
        assert self._table, "sync needs a resync first"
        with _kernel_errors(SyncError, "nftables refused a change"):
            self._table.update(changes)

    def rehearse(self, node: NodePlan, plans: Sequence[ServicePlan]) -> None:
        with _kernel_errors(SyncError, "nftables refused a change"):
            rehearse(self._session.library, self._session.kernel, node, plans)

    def adopt_clients(self, plans: Collection[ServicePlan]) -> None:
        if self._table:
            self._table.adopt_clients(plans)

    def has_yielded(self) -> bool:
        return False

    def take_over(self) -> None:
        """The gates, which let the table serve, are not this back end's to write."""

    def catch_up(self, lists: Sequence[CatchUp]) -> None:
        assert self._table, "catch_up needs a resync first"
        with _kernel_errors(SyncError, "nftables refused the turns of least connections"):
            self._table.catch_up(lists)

    def hold_health_lease(self, held: bool) -> None:
        with _kernel_errors(SyncError, "cannot renew the lease"):
            key, seconds = NUMBER.pack(HEALTH_LEASE), endpoint_health.LEASE_SECONDS * held
            self._link(TABLE).renew(self._layout.lease.name, key, seconds)

    def remove_unused(self) -> None:
        if self._table:
            with _kernel_errors(SyncError, "cannot delete unused chains"):
                self._table.remove_unused()

    def flushed(self) -> bool:
        with _kernel_errors(SyncError, "cannot read the rules"):
            foreign_commits = self._session.kernel.foreign_commits()
            if not self._table or foreign_commits == self._skeleton_checked:
                return False
            if self._table.skeleton_changed():
                return True
        self._skeleton_checked = foreign_commits
        return False

    def audit(self) -> Iterator[str | None]:
        with _kernel_errors(SyncError, "cannot read the rules"):
            table, foreign_commits = self._table, self._session.kernel.foreign_commits()
            if not table or foreign_commits == self._audited:
                return
            for finding in table.audit():
                yield finding
                if finding or self._table is not table:
                    return
        self._audited = foreign_commits

    def read(self) -> Listing:
        with _kernel_errors(KproxyError, "cannot read the rules"):
            link = self._link(TABLE)
            if link.flags() is None:
                return Listing({}, {})
            sets = (self._layout.named(name) for name in link.sets())
            elements = {s: link.elements(s.name) for s in sets if s and not s.transient}
            listed = self._session.library.run([f"list table {self._layout.ip} {TABLE}"])
        return render.listing_of(self._layout, render.parse_chains(listed), elements)

    def counters(self, frontends: Iterable[Frontend]) -> dict[tuple[Frontend, CounterKind], int]:
        counts = {}
        with self._scrape_lock, _kernel_errors(KproxyError, "cannot read the counters"):
            for refusal, where in self._layout.refusals.items():
                for key, packets, _ in self._scrape_link.counters(where.name):
                    counts[frontend_of(key), CounterKind[refusal.name]] = packets
        return counts

    def remove(self) -> bool:
        self._table = None
        with _kernel_errors(UnsupportedError, "this kernel has no nf_tables"):
            self._session.kernel.foreign_commits()
        with _kernel_errors(SyncError, "cannot delete the rules"):
            self._link(REHEARSAL).delete_table()
            gate = Gate(self._family, self._session.kernel)
            removed = self._link(TABLE).delete_table() | self._link(STAND_IN).delete_table()
            return gate.remove() or removed

    @cached_property
    def _scrape_link(self) -> TableLink:
        """Scrapes have a socket of their own, so that they never wait for a sync or delay one."""
        return TableLink(Connection(), self._family, TABLE)

    def _refusal(self, chains: Sequence[Chain]) -> str:
        """Why the kernel would refuse these chains, if it would."""
        table = f"{self._layout.ip} {TABLE}-probe"
        lines = [line for line, _ in commands(table, [Wanted(chain) for chain in chains])]
        try:
            self._session.library.run(lines, check_only=True)
        except ScriptError as error:
            return str(error) if error.line is None else f"{error} in `{lines[error.line]:.100}`"
        return ""

    def _missing_modules(self) -> list[str]:
        if self._refusal([Chain("empty", ())]):
            return []  # No table of this family loads, whatever is in it.
        witnesses = modules.witnesses(self._family)
        return [name for name, chain in witnesses.items() if self._refusal([chain])]

    def _link(self, name: str) -> TableLink:
        return TableLink(self._session.kernel, self._family, name)

    def _converge(self, name: str, node: NodePlan, plans: Mapping[Key, ServicePlan]) -> Table:
        table = Table(self._session.library, self._session.kernel, node, name)
        table.converge(plans)
        return table

    def _replace(self, node: NodePlan, plans: Mapping[Key, ServicePlan], why: str) -> Table:
        """Start afresh. One whole table is hooked throughout, and clients keep their endpoints."""
        stand_in = self._link(STAND_IN)
        stand_in.delete_table()
        try:
            self._converge(STAND_IN, node, plans)
        except (SyncError, OSError):
            stand_in.delete_table()
            raise
        log.info("replacing table %s %s: %s", self._layout.ip, TABLE, why)
        self._link(TABLE).delete_table()
        return self._converge(TABLE, node, plans)

    def _frontends(self) -> set[Frontend]:
        found = (
            self._layout.frontend_in(where, key)
            for where in (
                self._layout.services,
                self._layout.node_ports,
                *self._layout.ranges.values(),
            )
            for key in self._link(TABLE).elements(where.name)
        )
        return {frontend for frontend in found if frontend}


@contextmanager
def _kernel_errors(kind: type[KproxyError], what: str) -> Iterator[None]:
    try:
        yield
    except PermissionError:
        # Whatever was being tried, neither a retry nor another mode would fare better.
        raise KproxyError(
            "not allowed to use nftables; run as root, or grant the capability NET_ADMIN"
        ) from None
    except (OSError, ScriptError) as error:
        raise kind(f"{what}: {error}") from None
