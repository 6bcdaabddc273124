"""A ruleset as text: a script for `nft -f`, or lines to compare."""

import re
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from sys import byteorder

from kproxy.backends.base import TABLE, Listing, Served, owner_label
from kproxy.backends.nftables import skeleton
from kproxy.backends.nftables.layout import POOL_ID_SIZE, Layout, endpoint_of
from kproxy.backends.nftables.ruleset import Ruleset
from kproxy.core.net import Address
from kproxy.core.objects import Key
from kproxy.core.plan import Frontend, NodePlan, ServicePlan
from kproxy.netfilter.nft.objects import NUMBER, Chain, Elements, Jump, Set, Value

_CHAIN = re.compile(r"^\tchain (\S+) \{\n(.*?)^\t\}", re.MULTILINE | re.DOTALL)
_TARGET = re.compile(r"\b(?:goto|jump) (\S+)")
# The ID in front of a slot or a token.
_POOL = re.compile(
    r"(?:set|to) numgen random mod 1 offset (\d+) \. numgen random mod 1 offset (\d+)"
)


def script(node: NodePlan, plans: Mapping[Key, ServicePlan]) -> Iterator[str]:
    ruleset = Ruleset(node)
    layout, table = ruleset.layout, f"{ruleset.layout.ip} {TABLE}"
    chains = {chain.name: chain for chain in ruleset.skeleton}
    cluster_ips: Elements = dict.fromkeys(sorted(plan.cluster_ip for plan in plans.values()), b"")
    elements = [
        *_add(table, layout.same_byte, skeleton.SAME_BYTES),
        *_add(table, layout.cluster_ips, cluster_ips),
    ]
    for key in sorted(plans):
        fragment = ruleset.fill([plans[key]])
        del fragment.elements[layout.cluster_ips]
        chains.update((chain.name, chain) for chain, _ in fragment.chains.values())
        elements += ("", f"# {', '.join(owner_label(key, port.port) for port in plans[key].ports)}")
        for where, entries in fragment.elements.items():
            elements += _add(table, where, entries)

    yield from (f"add table {table}", f"delete table {table}", f"table {table} {{")
    for where in sorted({s for chain in chains.values() for s in chain.sets}, key=lambda s: s.name):
        yield f"\t{where.keyword} {where.name} {{ {where.declaration} }}"
    for chain in chains.values():
        yield f"\tchain {chain.name} {{"
        yield from (f"\t\t{line}" for line in (chain.hook, *chain.rules) if line)
        yield "\t}"
    yield "}"
    yield from elements


def _add(table: str, where: Set, elements: Elements) -> Iterator[str]:
    if elements:
        yield f"add element {table} {where.name} {{"
        yield from (f"\t{where.show(key, value)}," for key, value in elements.items())
        yield "}"


def listing(node: NodePlan, plans: Mapping[Key, ServicePlan]) -> Listing:
    ruleset = Ruleset(node)
    fragment = ruleset.fill(plans.values())
    fragment.elements[ruleset.layout.same_byte] = skeleton.SAME_BYTES
    chains = (*ruleset.skeleton, *(chain for chain, _ in fragment.chains.values()))
    return listing_of(ruleset.layout, chains, fragment.elements)


def parse_chains(listed_table: str) -> Iterator[Chain]:
    """The chains in the output of `nft list table`."""
    for name, body in _CHAIN.findall(listed_table):
        lines = [line.strip() for line in body.splitlines()]
        hook = lines.pop(0) if lines and lines[0].startswith("type ") else ""
        yield Chain(name, tuple(lines), hook)


def listing_of(
    layout: Layout, chains: Iterable[Chain], elements: Mapping[Set, Elements]
) -> Listing:
    """The one normal form, whether the ruleset came from a plan or from the kernel."""
    by_name = {chain.name: chain for chain in chains}
    jumps = [
        (layout.frontend_in(where, key), value)
        for where in elements
        if where.holds_verdicts
        for key, value in elements[where].items()
        if isinstance(value, Jump)
    ]
    owners = {frontend: jump.comment for frontend, jump in jumps if frontend}
    users = _pool_users(by_name, jumps) if any(where.by_pool for where in elements) else {}
    lines: dict[Frontend | None, list[str]] = {}
    endpoints: dict[Frontend | None, set[Address]] = {}
    for where in sorted(elements, key=lambda each: each.name):
        for key, value in _in_order(where, elements[where]):
            sharing = users.get(key[:POOL_ID_SIZE]) if where.by_pool else None
            frontends = sharing or [layout.frontend_in(where, key)]
            line = f"{where.name} {{ {where.show(key, value)} }}"
            lines.setdefault(frontends[0], []).append(line)
            if isinstance(value, bytes) and value and not where.holds_tokens:
                for frontend in filter(None, frontends):
                    endpoints.setdefault(frontend, set()).add(endpoint_of(value))
    roots = (n for n, c in by_name.items() if c.hook or n.startswith(skeleton.MARKER_PREFIX))
    for chain in _reachable(by_name, [*roots, *(jump.chain for _, jump in jumps)]):
        shared = lines.setdefault(None, [])
        shared.append(f"chain {chain.name} {chain.hook}".strip())
        shared += (f"chain {chain.name} [{n}] {rule}" for n, rule in enumerate(chain.rules, 1))
    return Listing(
        {f: Served(owner, frozenset(endpoints.get(f, ()))) for f, owner in owners.items()},
        {frontend: tuple(text) for frontend, text in lines.items()},
    )


def _in_order(where: Set, elements: Elements) -> list[tuple[bytes, Value]]:
    """The elements by key. A shared pool's slots get their endpoints in order too."""
    if not where.by_pool or where.by_token:
        return sorted(elements.items())
    keys = sorted(elements, key=lambda key: (key[:POOL_ID_SIZE], int.from_bytes(key, byteorder)))
    values = sorted((key[:POOL_ID_SIZE], value) for key, value in elements.items())
    return [(key, value) for key, (_, value) in zip(keys, values, strict=True)]


def _pool_users(
    chains: Mapping[str, Chain], jumps: Iterable[tuple[Frontend | None, Jump]]
) -> dict[bytes, list[Frontend | None]]:
    """The frontends whose chains use each shared pool, in order."""

    @cache
    def pools_behind(name: str) -> set[bytes]:
        rules = "\n".join(rule for chain in _reachable(chains, [name]) for rule in chain.rules)
        return {b"".join(NUMBER.pack(int(n)) for n in found) for found in _POOL.findall(rules)}

    users: dict[bytes, list[Frontend | None]] = {}
    for frontend, jump in sorted(each for each in jumps if each[0]):
        for pool_id in pools_behind(jump.chain):
            users.setdefault(pool_id, []).append(frontend)
    return users


def _reachable(chains: Mapping[str, Chain], names: list[str]) -> list[Chain]:
    found: dict[str, Chain] = {}
    while names:
        if (name := names.pop()) in chains and name not in found:
            found[name] = chains[name]
            names += _TARGET.findall("\n".join(chains[name].rules))
    return [found[name] for name in sorted(found)]
