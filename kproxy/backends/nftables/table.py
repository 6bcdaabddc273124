"""Keeps one kernel table equal to a ruleset."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial

from kproxy.backends import adoption
from kproxy.backends.nftables import affinity, pools, skeleton
from kproxy.backends.nftables.pools import Edit
from kproxy.backends.nftables.ruleset import Ruleset, names_in
from kproxy.backends.nftables.translate import Fragment
from kproxy.core.least_connections import CatchUp
from kproxy.core.objects import Key
from kproxy.core.pins import sticky_ports
from kproxy.core.plan import Change, Frontend, NodePlan, ServicePlan, TrafficPolicy
from kproxy.netfilter.errors import SyncError
from kproxy.netfilter.nf_tables import Connection
from kproxy.netfilter.nft import sets
from kproxy.netfilter.nft.chains import ChainWriter
from kproxy.netfilter.nft.declare import Wanted
from kproxy.netfilter.nft.library import Library
from kproxy.netfilter.nft.link import TableLink
from kproxy.netfilter.nft.objects import Elements, Set

# A new table is filled in parts of this many Services, which bounds the memory of a start.
_SERVICES_PER_PART = 250


class Table:
    """One table in the kernel, and what we know it to hold.

    After an error that names no Service that is unreliable: make another and `converge` it.
    """

    def __init__(self, library: Library, kernel: Connection, node: NodePlan, name: str) -> None:
        self._kernel, self._name = kernel, name
        self.ruleset = Ruleset(node)
        self._link = TableLink(kernel, node.family, name)
        self._chains = ChainWriter(library, kernel, self._link, f"{self.ruleset.layout.ip} {name}")
        self._handle: bytes | None = None
        # A fingerprint of each set's elements.
        self._sums: dict[Set, int] = {}
        self._turns: dict[Key, dict[tuple[Frontend, TrafficPolicy], tuple[Set, Elements]]] = {}
        # Unused chains and sets wait one round: packets may still be inside them, and kernels
        # before 6.2 count a deleted element's jump as a use for a while.
        self._unused: set[str] = set()
        self._due: set[str] = set()

    def converge(self, plans: Mapping[Key, ServicePlan]) -> None:
        """Edit the table into shape from whatever it holds. A new one is hooked last.

        A new table first takes over the ClientIP clients that any other rules remember.
        """
        is_new = self._link.flags() is None
        chains, set_names = ({}, {}) if is_new else (self._link.chains(), self._link.sets())
        for name, found in set_names.items():
            if (where := self.ruleset.layout.named(name)) and not sets.is_stored_as(where, found):
                raise SyncError(f"another program made its {where.keyword} {name}")
        self._chains.remove_samples(chains, set_names)
        fixed = [Wanted(chain) for chain in self.ruleset.skeleton]
        # The skeleton's sets must exist before their elements do.
        self._chains.create_sets(fixed)
        self._handle = self._link.handle()
        if is_new:
            self._fill(list(plans.values()))
            self.adopt_clients(plans.values())
        else:
            self._edit(
                list(plans.values()), filter(None, map(self.ruleset.layout.named, set_names))
            )
        self._declare(fixed)
        self._unused = {name for name in (*chains, *set_names) if not self.ruleset.uses(name)}
        if hooked := [name for name in self._unused if chains.get(name)]:
            self._kernel.commit(self._link.delete(hooked))
            self._unused.difference_update(hooked)

    def update(self, changes: Sequence[Change]) -> None:
        delta = self.ruleset.delta(changes)
        missing = self._missing(delta.after)
        try:
            # New chains get their own commit. A packet keeps the rules of the generation that it
            # entered in, but finds the latest verdicts, so it could reach a chain that is still
            # empty for it.
            self._declare(missing)
        except SyncError:
            # Some of them may exist by now.
            self._unused.update(name for chain, _ in missing for name in names_in(chain))
            raise
        edits, released = self.ruleset.accept(delta)
        self._add_up(edits)
        # Turns name endpoints, so they cannot outlast the plan that they were made for.
        turns = (self._turns.pop(old.key, {}) for old, _ in changes if old)
        edits += [(where, old, {}) for given in turns for where, old in given.values()]
        timeouts = delta.before.elements[self.ruleset.layout.timeouts]
        self._switch(edits, (new for _, new in changes if new), timeouts)
        self._unused |= released
        self._due -= released

    def adopt_clients(self, plans: Iterable[ServicePlan]) -> None:
        """Copy the ClientIP clients that other rules have seen more lately than this table has."""
        write = partial(affinity.write_pins, self.ruleset.layout, self._link)
        adoption.adopt(self.ruleset.node.family, plans, write, own_table=self._name)

    def catch_up(self, lists: Iterable[CatchUp]) -> None:
        """Write each list of turns, and have its chain count them from the start."""
        groups: list[bytes] = []
        for each in lists:
            (chain, where, _), new = self.ruleset.turns(each)
            given, pool = self._turns.setdefault(each.service.key, {}), each.pool.policy
            _, old = given.get((each.frontend, pool), (where, {}))
            given[each.frontend, pool] = where, new
            groups += self._messages([(where, old, new)])
            groups += self._link.restart_rules(chain, where) if new else ()
        self._kernel.commit(groups)

    def remove_unused(self) -> None:
        due = {name for name in self._due if not self.ruleset.uses(name)}
        self._due, self._unused = self._unused, set()
        if not due:
            return
        # They stay due until the commit succeeds, so that a refusal is tried again.
        self._due |= due
        self._chains.forget(due)
        set_names = due.intersection(self._link.sets())
        chains = [name for name in due - set_names if self._link.has_chain(name)]
        self._kernel.commit(self._link.delete(chains, set_names))
        self._due -= due

    def skeleton_changed(self) -> bool:
        names = (chain.name for chain in self.ruleset.skeleton)
        # A saved ruleset that is loaded again has the same chains, but in a new table.
        if self._link.flags() != 0 or self._link.handle() != self._handle:
            return True
        return any(map(self._chains.changed, names))

    def audit(self) -> Iterator[str | None]:
        for name, hooked in self._link.chains().items():
            if hooked and not self.ruleset.uses(name):
                yield f"chain {name} was added"
        for name in list(self._chains.fingerprints):
            yield f"chain {name} was changed" if self._chains.changed(name) else None
        for where in [where for where in self._chains.created if not where.transient]:
            # A dump can skip elements while the kernel resizes the set, so look twice.
            sums = (_sum(self._link.elements(where.name)) for _ in range(2))
            changed = self._sums.get(where, 0) not in sums
            yield f"{where.keyword} {where.name} was changed" if changed else None

    def _fill(self, plans: Sequence[ServicePlan]) -> None:
        """The kernel takes each part on another core, while the next one is translated."""
        edits: list[Edit] = [(self.ruleset.layout.same_byte, {}, skeleton.SAME_BYTES)]
        self._add_up(edits)
        with ThreadPoolExecutor(1, "commit") as thread:
            sent: Future[None] = thread.submit(self._kernel.commit, self._messages(edits))
            for start in range(0, len(plans), _SERVICES_PER_PART):
                part = plans[start : start + _SERVICES_PER_PART]
                delta = self.ruleset.delta(Change(None, plan) for plan in part)
                edits, _ = self.ruleset.accept(delta)
                self._add_up(edits)
                elements = self._messages(edits)
                sent.result()
                rules = self._chains.begin(self._missing(delta.after))
                sent = thread.submit(self._kernel.commit, [*rules, *elements])
            sent.result()

    def _edit(self, plans: Sequence[ServicePlan], found: Iterable[Set]) -> None:
        wanted = self.ruleset.fill(plans)
        wanted.elements[self.ruleset.layout.same_byte] = skeleton.SAME_BYTES
        self._declare(self._missing(wanted))
        edits = (
            (where, self._link.elements(where.name), wanted.elements.get(where, {}))
            for where in dict.fromkeys((*wanted.elements, *found))
            if not where.expires
        )
        self._switch(edits, plans, self._link.elements(self.ruleset.layout.timeouts.name))
        self._sums = {where: _sum(elements) for where, elements in wanted.elements.items()}

    def _switch(
        self, edits: Iterable[Edit], plans: Iterable[ServicePlan], timeouts: Elements
    ) -> None:
        """Commit the edits, and give remembered clients each timeout that is not in `timeouts`."""
        ports = [p for p in sticky_ports(plans) if pools.timeout_key(*p) not in timeouts]
        with affinity.changing_timeouts(self.ruleset.layout, self._link, ports):
            self._kernel.commit(self._messages(edits))

    def _missing(self, fragment: Fragment) -> list[Wanted]:
        written = self._chains.fingerprints
        return [Wanted(*each) for name, each in fragment.chains.items() if name not in written]

    def _declare(self, chains: list[Wanted]) -> None:
        if chains:
            self._kernel.commit(self._chains.begin(chains))

    def _add_up(self, edits: Iterable[Edit]) -> None:
        for where, old, new in edits:
            self._sums[where] = self._sums.get(where, 0) + _sum(new) - _sum(old)

    def _messages(self, edits: Iterable[Edit]) -> list[bytes]:
        """What turns each set's old elements into its new ones.

        Slots come before the verdicts that lead to them and go after, and tokens likewise around
        slots, so every packet still finds an endpoint if the transaction has to be split.
        """
        tokens: list[bytes] = []
        first: list[bytes] = []
        switch: list[bytes] = []
        last: list[bytes] = []
        spent: list[bytes] = []
        for where, old, new in edits:
            changed = {k: value for k, value in new.items() if old.get(k) != value} if old else new
            gone = [key for key in old if key not in new]
            if where.intervals:
                replaced = [key for key in changed if key in old]
                switch += self._link.change_intervals(where, [*gone, *replaced], changed)
            elif changed or gone:
                puts, drops = (tokens, spent) if where.by_token else (first, last)
                puts, drops = (switch, switch) if where.holds_verdicts else (puts, drops)
                puts += self._link.put(where.name, changed, old)
                drops += self._link.drop(where.name, gone)
        return [*tokens, *first, *switch, *last, *spent]


def _sum(elements: Elements) -> int:
    """A fingerprint that does not depend on order, and so can be kept up to date by parts."""
    return sum(map(hash, elements.items()))
