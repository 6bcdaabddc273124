"""The whole ruleset, without a kernel. This module is the back end's `Renderer`."""

from collections.abc import Iterator, Mapping

from kproxy.backends.base import Listing
from kproxy.backends.iptables import skeleton
from kproxy.backends.iptables.commits import transaction
from kproxy.backends.iptables.describe import describe
from kproxy.backends.iptables.layout import Host, Tables
from kproxy.backends.iptables.ruleset import Ruleset
from kproxy.core.net import Family
from kproxy.core.objects import Key
from kproxy.core.plan import NodePlan, ServicePlan


def script(node: NodePlan, plans: Mapping[Key, ServicePlan]) -> Iterator[str]:
    program = "iptables-restore" if node.family is Family.IPV4 else "ip6tables-restore"
    yield f"# For {program} --noflush. Without that flag, other programs' rules are wiped."
    for table, chains in _tables(node, plans).items():
        yield from transaction(table, {}, chains, {}).lines()


def listing(node: NodePlan, plans: Mapping[Key, ServicePlan]) -> Listing:
    return describe(_tables(node, plans))


def _tables(node: NodePlan, plans: Mapping[Key, ServicePlan]) -> Tables:
    tables = Ruleset(node, Host()).fill(plans)
    return {table: skeleton.with_shared_chains(table, chains) for table, chains in tables.items()}
