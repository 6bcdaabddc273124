"""What the table should hold, and the difference that a change makes to it."""

from collections import Counter
from typing import NamedTuple

from kproxy.backends.nftables import skeleton
from kproxy.backends.nftables.layout import Chain, layout_of
from kproxy.backends.nftables.translate import Fragment, translate
from kproxy.core.objects import Key
from kproxy.core.plan import Changes, NodePlan, ServicePlan


class Delta(NamedTuple):
    """The changed Services' part of the table, before and after."""

    before: Fragment
    after: Fragment
    # The names of the chains and sets that have just lost their last user.
    released: set[str]


class Ruleset:
    """Keeps plans, not elements: those of a changed Service are made again when it changes."""

    def __init__(self, node: NodePlan) -> None:
        self.node = node
        self.layout = layout_of(node.family)
        self.skeleton = tuple(skeleton.chains(node))
        self.plans: dict[Key, ServicePlan] = {}
        self._users = Counter(name for chain in self.skeleton for name in _names(chain))
        # Only manifests can give two Services one ClusterIP, but then both hold its element.
        self._cluster_ips: Counter[bytes] = Counter()

    def uses(self, name: str) -> bool:
        return name in self._users

    def fill(self, plans: Changes) -> Fragment:
        """Take in the first plans; return everything but the skeleton's chains."""
        fragment = self.update(plans).after
        fragment.put(self.layout.same_byte, skeleton.SAME_BYTES)
        return fragment

    def update(self, changes: Changes) -> Delta:
        before, after = Fragment(), Fragment()
        holders: Counter[bytes] = Counter()
        for key, plan in changes.items():
            if old := self.plans.pop(key, None):
                translate(self.node, old, before)
                holders[old.cluster_ip] -= 1
            if plan:
                self.plans[key] = plan
                translate(self.node, plan, after)
                holders[plan.cluster_ip] += 1
        for ip, change in holders.items():
            if count := self._cluster_ips.pop(ip, 0):
                before.put(self.layout.cluster_ips, {ip: b""})
            if count + change:
                self._cluster_ips[ip] = count + change
                after.put(self.layout.cluster_ips, {ip: b""})
        return Delta(before, after, self._count_users(before, after))

    def _count_users(self, before: Fragment, after: Fragment) -> set[str]:
        self._users.update(name for chain, _ in after.chains for name in _names(chain))
        released = set()
        for chain, _ in before.chains:
            for name in _names(chain):
                self._users[name] -= 1
                if not self._users[name]:
                    del self._users[name]
                    released.add(name)
        return released


def _names(chain: Chain) -> list[str]:
    return [chain.name, *(each.name for each in chain.sets)]
