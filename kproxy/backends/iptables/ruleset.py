"""The rules that the plans ask for, and which of them a change touches."""

from collections.abc import Iterable, Mapping
from itertools import pairwise
from typing import NamedTuple, TypeAlias

from kproxy.backends.iptables import layout, skeleton
from kproxy.backends.iptables.layout import Host, Tables, Tree
from kproxy.backends.iptables.services import Entry, ServiceRules
from kproxy.core.objects import Key
from kproxy.core.plan import Change, Frontend, NodePlan, ServicePlan
from kproxy.netfilter.iptables.saved import Rules

# A leaf has rules by frontend and Service; the buckets above it have links by child.
_Place: TypeAlias = tuple[Frontend, Key] | str


class Delta(NamedTuple):
    """Some chains as they were and as they should be. `after` has callees before their callers."""

    before: Tables
    after: Tables


class Ruleset:
    """The buckets that Services share. Their own chains are made anew from plans."""

    def __init__(self, node: NodePlan, host: Host) -> None:
        self.node, self._host = node, host
        self._buckets: dict[str, dict[_Place, Rules]] = {}

    def fill(self, plans: Mapping[Key, ServicePlan]) -> Tables:
        """Add the first Services, and return every chain."""
        tables = self.update(Change(None, plans[key]) for key in sorted(plans)).after
        for tree in skeleton.trees(self.node):
            chains, root = tables[tree.table], {tree.root: self._bucket(tree, tree.root)}
            if tree.root not in chains:
                # Chains come before those that jump to them. An empty root may have to jump itself.
                tables[tree.table] = chains | root if tree.otherwise else root | chains
        tables["nat"] = skeleton.masquerading(self.node, self._host) | tables["nat"]
        entrances = skeleton.entrances(self.node, self._host)
        return {table: tables[table] | entrances[table] for table in layout.TABLES}

    def update(self, changes: Iterable[Change]) -> Delta:
        before, after = layout.no_chains(), layout.no_chains()
        old_entries: set[Entry] = set()
        new_entries: set[Entry] = set()
        for old, new in changes:
            if old:
                old_entries |= self._render(old, before)
            if new:
                new_entries |= self._render(new, after)

        moved = old_entries ^ new_entries
        touched = {name: entry.tree for entry in moved for name in entry.tree.path(entry.frontend)}
        self._copy_buckets(touched, before)
        for entry in old_entries - new_entries:
            self._remove(entry)
        for entry in new_entries - old_entries:
            self._add(entry)
        self._copy_buckets(touched, after)
        return Delta(before, after)

    def service_of_line(self, line: str, plans: Iterable[ServicePlan]) -> Key | None:
        """The Service that wrote this line of a restore. Slow, and meant for failures."""
        chain, _, rule = line.removeprefix("-A ").partition(" ")
        for place, rules in self._buckets.get(chain, {}).items():
            if rule in rules and not isinstance(place, str):
                return place[1]
        if chain.startswith(layout.SERVICE_CHAINS):
            for plan in plans:
                tables = ServiceRules(self.node, plan).tables
                if any(chain in chains for chains in tables.values()):
                    return plan.key
        return None

    def _render(self, plan: ServicePlan, into: Tables) -> set[Entry]:
        service = ServiceRules(self.node, plan)
        for table, chains in service.tables.items():
            into[table] |= chains
        return service.entries

    def _add(self, entry: Entry) -> None:
        path = entry.tree.path(entry.frontend)
        if path[-1] not in self._buckets:
            links = entry.tree.links(entry.frontend)
            for (parent, child), link in zip(pairwise(path), links, strict=True):
                self._buckets.setdefault(parent, {})[child] = (link,)
        self._buckets.setdefault(path[-1], {})[entry.frontend, entry.service] = entry.rules

    def _remove(self, entry: Entry) -> None:
        place: _Place = (entry.frontend, entry.service)
        for name in reversed(entry.tree.path(entry.frontend)):
            del self._buckets[name][place]
            if self._buckets[name]:
                return
            del self._buckets[name]
            place = name

    def _copy_buckets(self, names: Mapping[str, Tree], into: Tables) -> None:
        # Callees first: children before their parents, and COUNT_PORT before COUNT_IP.
        for name, tree in sorted(names.items(), reverse=True):
            if name in self._buckets or name == tree.root:
                into[tree.table][name] = self._bucket(tree, name)

    def _bucket(self, tree: Tree, name: str) -> Rules:
        places = self._buckets.get(name, {})
        rules = [rule for place in sorted(places, key=_ranges_last) for rule in places[place]]
        return (*rules, f"-g {tree.otherwise}") if tree.otherwise else tuple(rules)


def _ranges_last(place: _Place) -> tuple[bool, _Place]:
    return not isinstance(place, str) and bool(place[0].last_port), place
