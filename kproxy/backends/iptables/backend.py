"""The `Backend` for iptables."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial

from prometheus_client import CollectorRegistry

from kproxy import kube_proxy
from kproxy.backends import adoption
from kproxy.backends.base import CounterKind, Listing
from kproxy.backends.iptables import affinity, counters, layout, skeleton
from kproxy.backends.iptables.commits import transactions
from kproxy.backends.iptables.counters import Counts
from kproxy.backends.iptables.describe import describe, dispatches
from kproxy.backends.iptables.drift import Drift
from kproxy.backends.iptables.layout import Host, Tables
from kproxy.backends.iptables.metrics import metrics_in
from kproxy.backends.iptables.rehearsal import rehearse
from kproxy.backends.iptables.ruleset import Delta, Ruleset
from kproxy.config.settings import IptablesFlavor
from kproxy.core.least_connections import CatchUp, counted_pools
from kproxy.core.net import Family
from kproxy.core.objects import Key
from kproxy.core.plan import Capabilities, Change, Frontend, NodePlan, ServicePlan
from kproxy.errors import KproxyError
from kproxy.netfilter import recent
from kproxy.netfilter.errors import SyncError, UnsupportedError
from kproxy.netfilter.iptables import kernel, ownership, shared_chains
from kproxy.netfilter.iptables.programs import Programs, RestoreError

_REQUIRED = (
    *("addrtype", "comment", "conntrack", "mark", "statistic", "tcp", "udp"),
    *("DNAT", "MARK", "MASQUERADE", "REJECT"),
)
_NFACCT_COUNTERS = (skeleton.INVALID_COUNTER, skeleton.LOCALHOST_COUNTER)


class IptablesBackend:
    """Writes one family's chains, in one flavour, through iptables-restore."""

    def __init__(
        self,
        family: Family,
        flavor: IptablesFlavor,
        registry: CollectorRegistry | None = None,
    ) -> None:
        self._family, self._flavor = family, flavor
        self._programs = Programs(family, flavor)
        # The one entry of a `recent` list whose rules mask the whole address away.
        self._any_client = bytes(family.size)
        self._metrics = metrics_in(registry)
        self._ruleset: Ruleset | None = None
        # None whenever we do not know what the kernel holds.
        self._drift: Drift | None = None
        # The tables whose shared chains do not lead to our rules, because kube-proxy has synced.
        self._yielded: set[str] = set()

    def probe(self, node: NodePlan) -> Capabilities:
        self._programs.require()
        if self._flavor is IptablesFlavor.LEGACY and (module := kernel.load_legacy(self._family)):
            raise UnsupportedError(
                f"{self._family} iptables (legacy) needs the module {module}; load it on the host, "
                "or try the other flavour"
            )
        try:
            missing = [name for name in _REQUIRED if not self._has(name)]
        except PermissionError:
            raise KproxyError("cannot use iptables: permission denied; grant NET_ADMIN") from None
        if missing:
            raise UnsupportedError(
                f"this kernel lacks {', '.join(missing)} for {self._family} iptables "
                f"({self._flavor}); load their modules, or try the other flavour"
            )
        return Capabilities(
            hashing=False,
            affinity=self._has("recent"),
            sctp=self._has("sctp"),
            lists=layout.LIST_LIMITS,
            labels=self._has("connlabel"),
        )

    def prepare(self) -> None:
        for table in ("nat", "filter"):
            self._programs.require_table(table)

    def resync(self, node: NodePlan, plans: Mapping[Key, ServicePlan]) -> set[Frontend]:
        self._drift = None
        if not self._ruleset:
            self.adopt_clients(plans.values())
        with _reading():
            ruleset = Ruleset(node, self._inspect_host())
            drift = Drift(self._family, self._flavor, self._programs)
            found = {table: self._programs.read(table) for table in layout.TABLES}
            role = kube_proxy.our_role(self._family)
        if self._ruleset and not self._yielded and shared_chains.were_deleted(found["nat"]):
            kube_proxy.note_cleanup()
        before, after = layout.no_chains(), ruleset.fill(plans)
        self._yielded = {table for table in found if not role.may_write(table, found[table])}
        for table, chains in found.items():
            if table in self._yielded:
                before[table] = ownership.ours(chains)
            else:
                before[table] = ownership.ours(chains, shared_chains.BY_TABLE[table])
                after[table] = skeleton.with_shared_chains(table, after[table])
        try:
            self._write(drift, Delta(before, after), found)
        except RestoreError as error:
            raise _refusal(ruleset, error, plans.values()) from None
        self._ruleset, self._drift = ruleset, drift
        self._drop_turns(plans.values())
        for table, chains in after.items():
            self._metrics.owned.labels(self._family, table).set(_count_rules(chains))
        return {frontend for frontend, _ in dispatches(before["nat"])} - _frontends(plans.values())

    def sync(self, changes: Sequence[Change]) -> None:
        ruleset, drift = self._ruleset, self._drift
        assert ruleset, "sync needs a resync first"
        assert drift
        before, after = delta = ruleset.update(changes)
        try:
            self._write(drift, delta, layout.no_chains())
        except RestoreError as error:
            refusal = _refusal(ruleset, error, (new for _, new in changes if new))
            undo = ruleset.update(Change(new, old) for old, new in changes)
            if refusal.service and error.commits:
                self._programs.restore(transactions(undo, layout.no_chains()))
            raise refusal from None
        self._drop_turns(new for _, new in changes if new)
        for table in layout.TABLES:
            growth = _count_rules(after[table]) - _count_rules(before[table])
            self._metrics.owned.labels(self._family, table).inc(growth)

    def rehearse(self, node: NodePlan, plans: Sequence[ServicePlan]) -> None:
        rehearse(self._programs, node, plans)

    def adopt_clients(self, plans: Collection[ServicePlan]) -> None:
        write = partial(affinity.write_pins, self._programs, self._family)
        adoption.adopt(self._family, plans, write, own_table=None)

    def has_yielded(self) -> bool:
        return bool(self._yielded)

    def take_over(self) -> None:
        if not (self._drift and self._yielded):
            return
        before, after, found = layout.no_chains(), layout.no_chains(), layout.no_chains()
        for table in self._yielded:
            shared = shared_chains.BY_TABLE[table]
            with _reading():
                found[table] = self._programs.read_existing(
                    table, (*ownership.HOOKS[table], *shared)
                )
            before[table] = ownership.ours(found[table], shared)
            after[table] = skeleton.with_shared_chains(table, ownership.ours(found[table]))
        self._write(self._drift, Delta(before, after), found)
        self._yielded.clear()

    def catch_up(self, lists: Sequence[CatchUp]) -> None:
        try:
            for _, frontend, pool, turns in lists:
                # The rules cannot keep the turns in order, so they get only the most urgent.
                due = Counter(turns[: layout.MAX_HITS - 1])
                for endpoint in pool.endpoints:
                    hits = layout.MAX_HITS - due[endpoint] if due[endpoint] else 0
                    name = layout.turns_list(frontend, pool, endpoint)
                    recent.edit(name, remove=[self._any_client], add=[self._any_client] * hits)
        except OSError as error:
            raise SyncError(f"cannot write the turns of least connections: {error}") from None

    def hold_health_lease(self, held: bool) -> None:
        if held:
            recent.edit(layout.HEALTH_LEASE, add=[self._any_client], remove=())
        else:
            recent.edit(layout.HEALTH_LEASE, add=(), remove=[self._any_client])

    def remove_unused(self) -> None:
        """Nothing is left over: iptables can delete a chain in the sync that unhooks it."""

    def flushed(self) -> bool:
        with _reading():
            if not self._drift:
                return False
            # kube-proxy's nftables mode can sync without touching a chain of ours.
            overtaken = not self._yielded and kube_proxy.has_nft_table(self._family)
            return overtaken or self._drift.flushed()

    def audit(self) -> Iterator[str | None]:
        if drift := self._drift:
            with _reading():
                for difference in drift.audit():
                    yield difference
                    if self._drift is not drift:
                        return  # A full sync has read the kernel since, or is about to.

    def read(self) -> Listing:
        return describe(
            {table: ownership.ours(self._programs.read(table)) for table in layout.TABLES}
        )

    def counters(self, frontends: Iterable[Frontend]) -> dict[tuple[Frontend, CounterKind], int]:
        return dict(
            counters.by_frontend(frontends, self._counts("mangle") | self._counts("filter"))
        )

    def remove(self) -> bool:
        self._drift = None
        # Filter goes first, or it would refuse what nat no longer translates.
        commits = [
            commit
            for table in ("filter", "nat", "mangle")
            if kernel.has_chain_with_prefix(self._family, self._flavor, table, ownership.PREFIX)
            for commit in self._programs.remove(table, _is_of_this_mode)
        ]
        for name in _NFACCT_COUNTERS:
            counters.delete_nfacct(name)
        return bool(commits)

    def _drop_turns(self, plans: Iterable[ServicePlan]) -> None:
        # Turns that stay do no harm, as only an endpoint that has a rule can take one.
        with suppress(SyncError):
            self.catch_up([CatchUp(p, *pool, ()) for p in plans for pool in counted_pools(p)])

    def _write(self, drift: Drift, delta: Delta, found: Tables) -> None:
        steps = transactions(delta, found)
        self._programs.restore(steps)
        drift.record(delta)
        for table in layout.TABLES:
            written = sum(_count_rules(step.write) for step in steps if step.table == table)
            self._metrics.last.labels(self._family, table).set(written)

    def _counts(self, table: str) -> Counts:
        if self._flavor is IptablesFlavor.NFT:
            return counters.nft_counts(self._family, table)
        return counters.listed_counts(self._programs.read(table, counters=True))

    def _inspect_host(self) -> Host:
        return Host(
            has_nfacct=self._has("nfacct") and all(map(counters.create_nfacct, _NFACCT_COUNTERS)),
        )

    def _has(self, extension: str) -> bool:
        return kernel.has_extension(self._family, self._flavor, extension)


@contextmanager
def _reading() -> Iterator[None]:
    """A read may fail for want of files or memory. That passes, and must not end the daemon."""
    try:
        yield
    except OSError as error:
        raise SyncError(f"cannot read the kernel's tables: {error}") from None


def _is_of_this_mode(chain: str) -> bool:
    return chain.startswith(ownership.PREFIX) and not chain.startswith(layout.COMPANION_PREFIX)


def _refusal(ruleset: Ruleset, error: RestoreError, plans: Iterable[ServicePlan]) -> SyncError:
    service = ruleset.service_of_line(error.line, plans)
    return SyncError(f"{service}: {error}" if service else str(error), service)


def _frontends(plans: Iterable[ServicePlan]) -> set[Frontend]:
    return {each.frontend for plan in plans for _, each in plan.frontends()}


def _count_rules(chains: Mapping[str, tuple[str, ...]]) -> int:
    return sum(map(len, chains.values()))
