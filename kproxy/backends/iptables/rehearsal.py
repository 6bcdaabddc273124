"""Finds out whether the kernel accepts some Services' rules, in chains that no packet reaches."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress

from kproxy.backends.iptables import layout
from kproxy.backends.iptables.services import ServiceRules
from kproxy.core.objects import Key
from kproxy.core.plan import NodePlan, ServicePlan
from kproxy.netfilter.errors import SyncError
from kproxy.netfilter.iptables import ownership
from kproxy.netfilter.iptables.programs import Programs, RestoreError
from kproxy.netfilter.iptables.saved import Rules
from kproxy.netfilter.iptables.transaction import Transaction

_PREFIX = f"{ownership.PREFIX}TRY-"
# The chains that these lead to may not exist yet.
_OUR_JUMP = re.compile(rf"-[jg] (?:{ownership.PREFIX}\S+|{ownership.MARK_MASQ})$")


def rehearse(programs: Programs, node: NodePlan, plans: Sequence[ServicePlan]) -> None:
    """Write the rules under other names and delete them again. Raises `SyncError`."""
    tables = layout.no_chains()
    tables["nat"][f"{_PREFIX}0"] = ("-j RETURN",)
    owners: dict[str, Key] = {}
    for plan in plans:
        for table, rules in _chains(node, plan):
            name = f"{_PREFIX}{len(owners) + 1}"
            tables[table][name] = tuple(_OUR_JUMP.sub("-j RETURN", rule) for rule in rules)
            owners[name] = plan.key
    removal = [Transaction(table, {}, delete=tuple(chains)) for table, chains in tables.items()]
    try:
        programs.restore([Transaction(table, chains) for table, chains in tables.items()])
    except RestoreError as error:
        if not error.commits:
            removal = []
        chain, _, _ = error.line.removeprefix("-A ").partition(" ")
        raise SyncError(str(error), owners.get(chain)) from None
    finally:
        # A full sync deletes any that remain.
        with suppress(SyncError):
            programs.restore(removal)


def _chains(node: NodePlan, plan: ServicePlan) -> Iterator[tuple[str, Rules]]:
    service = ServiceRules(node, plan)
    for table, chains in service.tables.items():
        yield from ((table, rules) for rules in chains.values())
    yield from ((entry.tree.table, entry.rules) for entry in service.entries)
