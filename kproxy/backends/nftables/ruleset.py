"""What the table should hold, and the difference that a change makes to it."""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from msgspec.structs import replace

from kproxy.backends.nftables import pools, skeleton
from kproxy.backends.nftables.layout import FIRST_SLOT, layout_of, slot_elements
from kproxy.backends.nftables.pools import Edit, PoolSlots
from kproxy.backends.nftables.translate import Fragment, Translator, Turns
from kproxy.core.least_connections import CatchUp
from kproxy.core.plan import Change, NodePlan, ServicePlan
from kproxy.netfilter.nft.objects import NUMBER, Chain, Elements


class Delta(NamedTuple):
    """The changed Services' part of the table, before and after."""

    before: Fragment
    after: Fragment
    # By how many Services each ClusterIP's holders grow.
    holders: dict[bytes, int]


class Ruleset:
    """Keeps track of what Services share. Their own elements are made anew from plans."""

    def __init__(self, node: NodePlan) -> None:
        self.node = node
        self.layout = layout_of(node.family)
        self.skeleton = tuple(skeleton.chains(node))
        self._translator = Translator(node)
        # How many frontends use each chain, and how many chains each set.
        self._users = Counter(name for chain in self.skeleton for name in names_in(chain))
        # Only manifests can give two Services one ClusterIP, but then both hold its element.
        self._cluster_ips: dict[bytes, int] = {}
        self._pools: dict[bytes, PoolSlots] = {}

    def uses(self, name: str) -> bool:
        return name in self._users

    def fill(self, plans: Iterable[ServicePlan]) -> Fragment:
        """Take in more Services; return their chains and all their elements."""
        delta = self.delta(Change(None, plan) for plan in plans)
        self.accept(delta)
        return delta.after

    def delta(self, changes: Iterable[Change]) -> Delta:
        """What the changes would do to the table. Nothing is remembered until `accept`."""
        before, after = Fragment(), Fragment()
        holders: dict[bytes, int] = {}
        for old, new in changes:
            if old:
                self._translator.add(old, before)
                before.elements[self.layout.timeouts].update(_timeouts(old))
                holders[old.cluster_ip] = holders.get(old.cluster_ip, 0) - 1
            if new:
                self._translator.add(new, after)
                after.elements[self.layout.timeouts].update(_timeouts(new))
                holders[new.cluster_ip] = holders.get(new.cluster_ip, 0) + 1
        return Delta(before, after, holders)

    def accept(self, delta: Delta) -> tuple[list[Edit], set[str]]:
        """Record a delta; return its edits, and the chains and sets that have lost their users."""
        before, after, holders = delta
        for ip, growth in holders.items():
            if count := self._cluster_ips.pop(ip, 0):
                before.elements[self.layout.cluster_ips][ip] = b""
            if count + growth:
                after.elements[self.layout.cluster_ips][ip] = b""
                self._cluster_ips[ip] = count + growth
        for pool_id, pool in (before.pools | after.pools).items():
            slots = self._pools.pop(pool_id, None) or PoolSlots(pool_id, pool)
            for where, old, new in slots.change_to(after.pools.get(pool_id)):
                before.elements[where].update(old)
                after.elements[where].update(new)
            if pool_id in after.pools:
                self._pools[pool_id] = slots
        sets = list(before.elements | after.elements)
        return [(s, before.elements[s], after.elements[s]) for s in sets], self._count_users(delta)

    def turns(self, each: CatchUp) -> tuple[Turns, Elements]:
        """The turns of least connections, numbered as a counter that starts from zero will ask."""
        fragment = Fragment()
        self._translator.add(replace(each.service, ports=(each.port,)), fragment)
        turns = fragment.turns[each.frontend, each.pool.policy]
        if not turns.ids:
            return turns, slot_elements(each.frontend, FIRST_SLOT[each.pool.policy], each.turns)
        slots, prefix = self._pools[turns.ids[0]], turns.ids[1]
        return turns, {prefix + NUMBER.pack(n): slots.value(e) for n, e in enumerate(each.turns)}

    def _count_users(self, delta: Delta) -> set[str]:
        users, released = self._users, set()
        for name, (chain, _) in delta.after.chains.items():
            if name not in users:
                users.update([where.name for where in chain.sets])
        users.update(delta.after.uses)
        users.subtract(delta.before.uses)
        for name, (chain, _) in delta.before.chains.items():
            if not users[name]:
                users.subtract([where.name for where in chain.sets])
                for unused in (each for each in names_in(chain) if not users[each]):
                    del users[unused]
                    released.add(unused)
        return released


def _timeouts(plan: ServicePlan) -> Elements:
    return {pools.timeout_key(plan.key, port): b"" for port in plan.ports if port.affinity_seconds}


def names_in(chain: Chain) -> list[str]:
    return [chain.name, *(each.name for each in chain.sets)]
