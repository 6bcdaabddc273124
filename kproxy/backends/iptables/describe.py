"""Tells from our chains, rendered or read, which frontend each rule is for."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress

from kproxy.backends.base import Listing, Served
from kproxy.backends.iptables import layout, skeleton
from kproxy.backends.iptables.layout import Tables, frontend_of
from kproxy.core.net import Address, parse_ip
from kproxy.core.plan import Frontend
from kproxy.netfilter.iptables.saved import Chains, target

_OWNER = re.compile(r'--comment "?([^" ]+)')
_ENDPOINT = re.compile(
    r"--to-destination (?:\[(\S+)\]:|([\d.]+):)(\d{1,5})$|--to-destination (\S+)$"
)
_DISPATCH = (layout.FORWARD_IP.root, layout.FORWARD_PORT.root, layout.FORWARD_RANGE.root)
_BUCKETS = (*_DISPATCH, "KPROXY-REFUSE-", "KPROXY-COUNT-")
# Where a rule's position says nothing, and numbering would make one change look like many.
_UNORDERED = (*_BUCKETS, layout.CLUSTER_IPS.root, layout.HEALTH_PORTS.root)


def dispatches(nat: Chains) -> Iterator[tuple[Frontend, str]]:
    """Each frontend, with the rule that leads to its chain."""
    for name, rules in nat.items():
        if name.startswith(_DISPATCH):
            yield from ((found, rule) for rule in rules if (found := _frontend(name, rule)))


def _frontend(chain: str, rule: str) -> Frontend | None:
    return frontend_of(rule, is_range=chain.startswith(layout.FORWARD_RANGE.root))


def describe(tables: Tables) -> Listing:
    nat = tables["nat"]
    frontends: dict[Frontend, Served] = {}
    # By the identifier that ends a chain's name. A shared pool goes to its first frontend.
    owners: dict[str, Frontend] = {}
    for frontend, rule in sorted(dispatches(nat)):
        chains = _reached(nat, target(rule))
        endpoints = frozenset(e for name in chains for r in nat[name] if (e := _endpoint(r)))
        label = _OWNER.search(rule)
        frontends[frontend] = Served(label[1] if label else "", endpoints)
        for name in chains:
            owners.setdefault(name.rpartition("-")[2], frontend)

    lines: defaultdict[Frontend | None, list[str]] = defaultdict(list)
    for table in layout.TABLES:
        for name, rules in sorted(tables[table].items()):
            owner = owners.get(name.rpartition("-")[2])
            if not rules or name in skeleton.HOST_CHAINS:
                lines[owner].append(f"{table} {name}")
            elif name.startswith(_UNORDERED):
                repeats: Counter[str] = Counter()
                for rule in rules:
                    repeats[rule] += 1
                    again = f" (copy {repeats[rule]})" if repeats[rule] > 1 else ""
                    matched = _frontend(name, rule) if name.startswith(_BUCKETS) else None
                    lines[matched].append(f"{table} {name}: {rule}{again}")
            else:
                lines[owner] += (f"{table} {name} {i}: {rule}" for i, rule in enumerate(rules, 1))
    return Listing(frontends, {owner: tuple(own) for owner, own in lines.items()})


def _reached(nat: Chains, start: str) -> list[str]:
    """A frontend's chain and those of its Service that it jumps to."""
    if start not in nat:
        return []
    goals = (target(rule) for rule in nat[start] if "-j DNAT" not in rule)
    return [start, *(g for g in goals if g.startswith(layout.SERVICE_CHAINS) and g in nat)]


def _endpoint(rule: str) -> Address | None:
    if found := _ENDPOINT.search(rule):
        with suppress(ValueError):
            return Address(parse_ip(found[1] or found[2] or found[4]), int(found[3] or 0))
    return None
