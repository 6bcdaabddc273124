"""The whole ruleset, without a kernel. This module is the back end's `Renderer`."""

from collections.abc import Iterator, Mapping

from kproxy.backends.base import Listing
from kproxy.backends.iptables.commits import transaction
from kproxy.backends.iptables.describe import describe
from kproxy.backends.iptables.layout import Host
from kproxy.backends.iptables.ruleset import Ruleset
from kproxy.core.net import Family
from kproxy.core.objects import Key
from kproxy.core.plan import NodePlan, ServicePlan


def script(node: NodePlan, plans: Mapping[Key, ServicePlan]) -> Iterator[str]:
    program = "iptables-restore" if node.family is Family.IPV4 else "ip6tables-restore"
    yield f"# For {program} --noflush. Without that flag, other programs' rules are wiped."
    for table, chains in Ruleset(node, Host()).fill(plans).items():
        yield from transaction(table, {}, chains, {}).lines()


def listing(node: NodePlan, plans: Mapping[Key, ServicePlan]) -> Listing:
    return describe(Ruleset(node, Host()).fill(plans))
