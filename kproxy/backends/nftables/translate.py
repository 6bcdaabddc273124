"""One Service's plan as map elements, and the chains that those elements lead to.

    services ─► pick-… ─► endpoints-…          a slot, and its endpoint
    frontend    └► clients-… ─► [guard-…]      first: who connects, and from which source range

Where clients get different pools, `clients` comes first and leads to each pool's `pick`.

A chain is named after its contents, so it never changes. Services of the same shape share it, and
a change is always: add a chain, point an element at it, drop the old chain later.
"""

from collections import defaultdict
from collections.abc import Container, Iterator
from functools import lru_cache
from typing import NamedTuple, TypeAlias

from kproxy.backends import labels
from kproxy.backends.base import owner_label
from kproxy.backends.nftables import layout as nft
from kproxy.backends.nftables import picking, pools, skeleton
from kproxy.backends.nftables.picking import Choice, named
from kproxy.backends.nftables.pools import SharedPool
from kproxy.backends.side_table import COUNTER_TIMEOUT
from kproxy.core import balancing
from kproxy.core.net import Address, Cidr, Protocol
from kproxy.core.objects import Key
from kproxy.core.plan import (
    TRANSLATED_LABEL,
    Algorithm,
    Client,
    ClientMatch,
    Forward,
    Frontend,
    FrontendPlan,
    LocalSource,
    NodePlan,
    PodInterface,
    Pool,
    PortPlan,
    Refusal,
    ServicePlan,
    TrafficPolicy,
    Verdict,
)
from kproxy.netfilter.nft.objects import Chain, Elements, Jump, Set

# A refusal, or whether to masquerade with the policy of the pool to go to. With no policy, the
# packet returns to the chain that jumped here.
_Outcome: TypeAlias = Refusal | tuple[bool, TrafficPolicy | None]


class Turns(NamedTuple):
    """Where one frontend's pool takes the turns of least connections from."""

    chain: str
    where: Set
    # The pool's ID and that of the turns, unless the frontend has slots of its own.
    ids: tuple[bytes, bytes] | None


class Fragment:
    """What some Services contribute to the table."""

    def __init__(self) -> None:
        self.elements: defaultdict[Set, Elements] = defaultdict(dict)
        self.pools: dict[bytes, SharedPool] = {}
        # Each chain after those that it leads to, with the first Service that needs it.
        self.chains: dict[str, tuple[Chain, Key]] = {}
        # A chain's name, once for each use.
        self.uses: list[str] = []
        self.turns: dict[tuple[Frontend, TrafficPolicy], Turns] = {}

    def use(self, chain: Chain, service: Key) -> str:
        name = chain.name
        if name not in self.chains:
            self.chains[name] = chain, service
        self.uses.append(name)
        return name


class Translator:
    """Translates the Services of one node."""

    def __init__(self, node: NodePlan) -> None:
        self._node, self._layout = node, nft.layout_of(node.family)
        self._clients = lru_cache(maxsize=256)(self._client_chain)

    def add(self, service: ServicePlan, fragment: Fragment) -> None:
        layout, elements = self._layout, fragment.elements
        guards: dict[int, Chain] = {}
        for port in service.ports:
            owner, sender = owner_label(service.key, port.port), _Sender(layout, service.key, port)
            for plan in port.frontends:
                frontend, key = plan.frontend, nft.frontend_key(plan.frontend)
                guard = ""
                if ranges := plan.source_ranges:
                    # A Service's frontends share one list of ranges, which can be long.
                    if id(ranges) not in guards:
                        guards[id(ranges)] = self._guard(ranges)
                    guard = fragment.use(guards[id(ranges)], service.key)
                chain = self._serve(plan, key, sender, guard, fragment)
                elements[layout.verdicts(frontend)][key] = Jump(chain, owner)
                elements[layout.keys(frontend)][key] = b""

    def _serve(
        self, plan: FrontendPlan, key: bytes, sender: "_Sender", guard: str, fragment: Fragment
    ) -> str:
        """Add a frontend's slots and chains; return the way in."""
        reached, frontend = plan.pools, plan.frontend
        returns = len(reached) == 1
        outcomes = [_outcome(v, returns) for v in (plan.pod, plan.node, plan.outside)]
        clients = self._clients(bool(guard), *outcomes)
        targets = {"guard": guard} if guard else {}
        if not returns:
            targets |= {str(p.policy): sender.send(frontend, key, p, "", fragment) for p in reached}
        if targets:
            clients = named("clients", clients.template, clients.sets, targets)
        name = fragment.use(clients, sender.service)
        return sender.send(frontend, key, reached[0], name, fragment) if returns else name

    def _client_chain(self, guarded: bool, *outcomes: _Outcome) -> Chain:
        """Tell the kinds of client apart, but only where they are treated differently."""
        node = self._node
        rules = [f"ct label set {TRANSLATED_LABEL}"] * node.capabilities.labels
        rules += ["jump %(guard)s"] * guarded
        for match, outcome in node.by_client(dict(zip(Client, outcomes, strict=True))):
            rules += (self._match(match) + step for step in self._steps(outcome))
        return named("clients", tuple(rules), self._counted_in(outcomes))

    def _match(self, match: ClientMatch) -> str:
        match match:
            case Cidr():
                return f"{self._layout.ip} saddr {skeleton.show_range(match)} "
            case PodInterface(name, is_prefix):
                return f'iifname "{name}{"*" if is_prefix else ""}" '
            case LocalSource():
                return "fib saddr type local "
        return ""

    def _guard(self, ranges: tuple[Cidr, ...]) -> Chain:
        rules = [f"{self._match(cidr)}return" for cidr in ranges]
        rules += self._steps(Refusal.SOURCE_RANGE)
        return named("guard", tuple(rules), self._counted_in([Refusal.SOURCE_RANGE]))

    def _steps(self, outcome: _Outcome) -> Iterator[str]:
        if isinstance(outcome, Refusal):
            key = f"{self._layout.ip} daddr . meta l4proto . th dport"
            for where in self._counted_in([outcome]):
                yield f"update @{where.name} {{ {key} timeout {COUNTER_TIMEOUT} counter }}"
            yield "reject" if outcome.rejects else "drop"
        else:
            masquerade, policy = outcome
            mark = f"meta mark set meta mark | {self._node.masquerade_mark:#010x} " * masquerade
            yield mark + (f"goto %({policy})s" if policy else "return")

    def _counted_in(self, outcomes: Container[_Outcome]) -> tuple[Set, ...]:
        refusals = (each for each in Refusal if self._node.service_metrics and each in outcomes)
        return tuple(self._layout.refusals[each] for each in refusals)


def _outcome(verdict: Verdict, returns: bool) -> _Outcome:
    if isinstance(verdict, Forward):
        return verdict.masquerade, None if returns else verdict.pool.policy
    return verdict


class _Sender:
    """Adds the slots of one Service port's pools to a fragment, with the chains that use them."""

    def __init__(self, layout: nft.Layout, service: Key, port: PortPlan) -> None:
        self._layout, self.service, self._port = layout, service, port
        self._rotates = port.algorithm.rotates
        # By the number of the pool's first slot, as a port has one pool for each.
        self._slots: dict[int, tuple[Address, ...]] = {}

    def send(
        self, frontend: Frontend, key: bytes, pool: Pool, clients: str, fragment: Fragment
    ) -> str:
        """The name of a chain that first jumps to `clients`, if given, and then picks."""
        first = nft.FIRST_SLOT[pool.policy]
        if not (pool.ejected or pool.avoided):
            return self._pick(frontend, key, pool, first, clients, fragment)
        leased, rules = nft.leased(self._layout, nft.HEALTH_LEASE), []
        variants = {"rest": (pool, first)}
        if pool.avoided:
            variants["retries"] = pool.for_retries(), first + nft.RETRY_POOL_OFFSET
            rules.append(f"ct label {labels.RETRYING} {leased} goto %(retries)s")
        if pool.ejected:
            variants["whole"] = pool.whole(), first + nft.WHOLE_POOL_OFFSET
        rules += (
            [f"{leased} goto %(rest)s", "goto %(whole)s"] if pool.ejected else ["goto %(rest)s"]
        )
        targets = {
            n: self._pick(frontend, key, *each, "", fragment) for n, each in variants.items()
        }
        if clients:
            rules, targets["clients"] = ["jump %(clients)s", *rules], clients
        chain = named("health", tuple(rules), (self._layout.lease,), targets)
        return fragment.use(chain, self.service)

    def _pick(
        self,
        frontend: Frontend,
        key: bytes,
        pool: Pool,
        first: int,
        clients: str,
        fragment: Fragment,
    ) -> str:
        layout, port = self._layout, self._port
        if first not in self._slots:
            self._slots[first] = balancing.slots(port, pool)
        slots = self._slots[first]
        rotates = self._rotates and len(slots) > 1
        counts = rotates and port.algorithm is Algorithm.LEAST_CONNECTIONS
        takes_turns = counts and first < nft.WHOLE_POOL_OFFSET
        choice = Choice(port.algorithm, len(slots), takes_turns, clients, key if rotates else b"")
        ids = None
        if balancing.stored_once(port, len(slots)):
            pool_id, shared = self._shared(pool, first, slots)
            fragment.pools[pool_id], where = shared, shared.slots_map
            ids = pool_id, pools.identifier(key, first) if takes_turns else b""
            port_id = pools.port_id(self.service, port)
            chain = picking.among_shared(layout, shared, pool_id, port_id, ids[1], choice)
        else:
            where = layout.endpoints_of(frontend, key)
            fragment.elements[where].update(nft.slot_elements(frontend, first, slots))
            ports = nft.range_number(frontend) if frontend.last_port else 0
            chain = picking.among_own(layout, where, ports, first, choice)
        if takes_turns:
            fragment.turns[frontend, pool.policy] = Turns(chain.name, layout.turns(where), ids)
        return fragment.use(chain, self.service)

    def _shared(
        self, pool: Pool, first: int, slots: tuple[Address, ...]
    ) -> tuple[bytes, SharedPool]:
        port, sticks = self._port, bool(self._port.affinity_seconds)
        # Whatever decides the maps or the tokens is part of the ID.
        pool_id = pools.identifier(
            *(*self.service, port.name, int(port.protocol), first, sticks, port.shares_affinity)
        )
        ordered = slots if port.algorithm is Algorithm.CONSISTENT_HASH or pool.weights else None
        endpoints = self._layout.pool_endpoints(port, pool_id)
        maps = (self._layout.sticky_slots(pool_id), endpoints) if sticks else (endpoints, None)
        return pool_id, SharedPool(port, pool.endpoints, ordered, *maps)


def sample_chain(node: NodePlan, algorithm: Algorithm) -> Chain:
    """A chain that every Service needs the like of, to try the kernel with."""
    layout = nft.layout_of(node.family)
    where = layout.endpoints_of(Frontend(b"", Protocol.TCP, 1), b"")
    return picking.among_own(layout, where, 0, 0, Choice(algorithm, 2, False, "", b""))
