"""Which frontend a packet meets. Both back ends write their rules in the order of `find`."""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator, Mapping
from typing import Generic, TypeVar

from rpds import HashTrieMap

from kproxy.core.plan import Frontend, NodePlan

_T = TypeVar("_T")


class FrontendIndex(Generic[_T]):
    """A value for each of some frontends. It is immutable, and a change costs only its own size."""

    __slots__ = ("_ranges", "_values")

    def __init__(self) -> None:
        self._values: HashTrieMap[Frontend, _T] = HashTrieMap()
        # The port ranges at each address.
        self._ranges: HashTrieMap[bytes, frozenset[Frontend]] = HashTrieMap()

    def __iter__(self) -> Iterator[Frontend]:
        return iter(self._values)

    def __contains__(self, frontend: object) -> bool:
        return frontend in self._values

    def get(self, frontend: Frontend) -> _T | None:
        return self._values.get(frontend)

    def find(self, destination: Frontend, node: NodePlan, local_ips: Container[bytes]) -> _T | None:
        """The value of the frontend that takes a packet: its address, a node port, or a range."""
        if (exact := self._values.get(destination)) is not None:
            return exact
        node_port = self._values.get(destination.as_node_port())
        if node_port is not None and node.takes_node_ports(destination.ip, local_ips):
            return node_port
        for frontend in self._ranges.get(destination.ip, ()):
            if frontend.covers(destination):
                return self._values[frontend]
        return None

    def changed(
        self, added: Mapping[Frontend, _T], removed: Iterable[Frontend] = ()
    ) -> FrontendIndex[_T]:
        """A copy without the `removed` frontends, and then with the `added` ones."""
        values, ranges = self._values, self._ranges
        for frontend in (each for each in removed if each not in added):
            values = values.discard(frontend)
            if frontend.last_port:
                rest = ranges.get(frontend.ip, frozenset()) - {frontend}
                ranges = ranges.insert(frontend.ip, rest) if rest else ranges.discard(frontend.ip)
        for frontend in (each for each in added if each.last_port):
            ranges = ranges.insert(frontend.ip, ranges.get(frontend.ip, frozenset()) | {frontend})
        index = FrontendIndex[_T]()
        index._values, index._ranges = values.update(added), ranges
        return index
