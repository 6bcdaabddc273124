"""The rules that send a new connection to one of a pool's endpoints."""

from collections import Counter
from collections.abc import Iterator
from functools import cached_property, lru_cache
from itertools import repeat
from zlib import crc32

from kproxy.backends.iptables import layout
from kproxy.core import balancing, endpoint_health
from kproxy.core.net import Address, Family, format_ip
from kproxy.core.objects import Key
from kproxy.core.plan import Algorithm, Frontend, NodePlan, Pool, PortPlan
from kproxy.netfilter.iptables.saved import Rules

# The statistic match keeps a probability in these units, and prints what it kept.
_CERTAINTY = 1 << 31


class Picker:
    """Makes the rules for one Service port's pools."""

    def __init__(self, node: NodePlan, service: Key, port: PortPlan) -> None:
        self._node, self._service, self._port = node, service, port
        self._protocol = f"-p {port.protocol}"

    def rules(self, frontend: Frontend, pool: Pool, chain_id: str) -> Rules:
        """The rules for one pool. A round robin remembers its turn under `chain_id`."""
        slots, algorithm = balancing.slots(self._port, pool), self._port.algorithm
        rules = [*self._returning_clients(pool)] if self._port.affinity_seconds else []
        if algorithm is Algorithm.LEAST_CONNECTIONS and len(slots) > 1:
            rules += self._catching_up(frontend, pool)
        if not algorithm.rotates:
            rules += self._at_random(slots, weighted=bool(pool.weights))
        elif self._may_use_lists(pool):
            rules += self._by_lists(slots, chain_id)
        else:
            rules += self._by_count(slots, chain_id)
        return tuple(rules)

    def _at_random(self, slots: tuple[Address, ...], *, weighted: bool) -> Iterator[str]:
        left = len(slots)
        for endpoint, count in Counter(slots).items() if weighted else zip(slots, repeat(1)):
            yield self._send(_chance(count, left), endpoint)
            left -= count

    def _may_use_lists(self, pool: Pool) -> bool:
        """Whether a rotation may use `recent` lists. Each one slows the search for every other."""
        chosen = self._port.algorithm is Algorithm.ROUND_ROBIN is not self._node.default_algorithm
        return chosen and self._node.capabilities.affinity and not pool.weights

    def _by_lists(self, slots: tuple[Address, ...], chain_id: str) -> Iterator[str]:
        """A rotation in `recent` lists. Each endpoint notes its turn, and the last clears them."""
        names = (layout.recent_list(chain_id, each, by_source=False) for each in slots[:-1])
        tokens = [_one_entry(name, self._node.family) for name in names]
        for token, endpoint in zip(tokens, slots, strict=False):
            yield self._send(f"-m recent --remove {token} ", endpoint)
        yield from (f"-m recent --set {token}" for token in tokens)
        yield self._send("", slots[-1])

    def _by_count(self, slots: tuple[Address, ...], chain_id: str) -> Iterator[str]:
        """A rotation by packet counts. A legacy commit resets them, so nodes start apart."""
        start = crc32(f"{self._node.name} {chain_id}".encode()) % len(slots)
        for passed, endpoint in enumerate((*slots[start:], *slots[:start])):
            yield self._send(_one_in_turn(len(slots) - passed), endpoint)

    def _catching_up(self, frontend: Frontend, pool: Pool) -> Iterator[str]:
        """An endpoint is due while its list has an entry, and that has room for another hit.

        The first round starts at a random endpoint, so that those behind catch up side by side.
        """
        due = {}
        for endpoint in pool.endpoints:
            entry = _one_entry(layout.turns_list(frontend, pool, endpoint), self._node.family)
            tests = ("--rcheck", f"! --rcheck --hitcount {layout.MAX_HITS}", "--set")
            due[endpoint] = "".join(f"-m recent {test} {entry} " for test in tests)
        for passed, endpoint in enumerate(pool.endpoints):
            yield self._send(_chance(1, len(due) - passed) + due[endpoint], endpoint)
        yield from (self._send(due[endpoint], endpoint) for endpoint in pool.endpoints[:-1])

    def _returning_clients(self, pool: Pool) -> Iterator[str]:
        """Each endpoint has a list of its clients, which lives as long as some rule names it."""
        port = self._port
        seen = f"-p {port.protocol} -m recent --update --seconds {port.affinity_seconds} --reap"
        for endpoint in pool.endpoints:
            yield f"{seen} {self._clients_of(endpoint)} -j DNAT --to-destination {endpoint}"
        # The client now gets a new endpoint, and must not go back to an earlier one: neither
        # through the port's other pool, nor when a longer timeout revives an expired entry.
        for endpoint in sorted(self._in_any_pool):
            yield f"-m recent --remove {self._clients_of(endpoint)}"

    @cached_property
    def _in_any_pool(self) -> set[Address]:
        pools = {pool.policy: pool for frontend in self._port.frontends for pool in frontend.pools}
        return {endpoint for pool in pools.values() for endpoint in pool.whole().endpoints}

    def _send(self, match: str, endpoint: Address) -> str:
        if self._port.affinity_seconds:
            match += f"-m recent --set {self._clients_of(endpoint)} "
        return f"{self._protocol} {match}-j DNAT --to-destination {endpoint}"

    def _clients_of(self, endpoint: Address) -> str:
        name = layout.affinity_list(self._service, self._port, endpoint)
        return by_source(name, self._node.family)


def by_source(name: str, family: Family) -> str:
    """A `recent` list that has an entry for each source address."""
    return f"--name {name} --mask {format_ip(bytes([0xFF]) * family.size)} --rsource"


def unless_leased(family: Family) -> str:
    """Matches every packet once the daemon has stopped renewing the lease of endpoint health."""
    lease = _one_entry(layout.HEALTH_LEASE, family)
    return f"-m recent ! --rcheck --seconds {endpoint_health.LEASE_SECONDS} {lease}"


def _one_entry(name: str, family: Family) -> str:
    """A `recent` list in which every packet finds the same entry."""
    return f"--name {name} --mask {format_ip(bytes(family.size))} --rsource"


@lru_cache(maxsize=8192)
def _chance(count: int, out_of: int) -> str:
    probability = round(_CERTAINTY * count / out_of) / _CERTAINTY
    return f"-m statistic --mode random --probability {probability:.11f} " if count < out_of else ""


def _one_in_turn(count: int) -> str:
    return f"-m statistic --mode nth --every {count} --packet 0 " if count > 1 else ""
