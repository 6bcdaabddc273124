"""A Service's slices, merged into the endpoints of each of its ports."""

from collections.abc import Container
from typing import TypeAlias

from msgspec.structs import replace

from kproxy.core import selection
from kproxy.core.endpoints import Endpoint, SliceInfo, Slices
from kproxy.core.net import Address, Protocol
from kproxy.core.plan import NodePlan
from kproxy.core.selection import Candidates

# A port's name and protocol, or None for a port range, which uses the endpoints of every slice.
PortName: TypeAlias = tuple[str, Protocol] | None


class MergedSlices:
    """One Service's endpoints by port. It works out each port's candidates once."""

    def __init__(self, slices: Slices, node: NodePlan) -> None:
        self.slices, self._node = slices, node
        self._candidates: dict[PortName, Candidates] = {}
        # For each Service port: the endpoints of each slice that lists it, and their port number.
        self._listed: dict[PortName, list[tuple[tuple[Endpoint, ...], int]]] = {None: []}
        for info in slices:
            self._listed[None].append((info.endpoints, 0))
            for name, protocol, port in info.ports:
                self._listed.setdefault((name, protocol), []).append((info.endpoints, port))

    def endpoints(self, port: PortName) -> dict[Address, Endpoint]:
        merged: dict[Address, Endpoint] = {}
        for endpoints, number in self._listed.get(port, ()):
            for endpoint in endpoints:
                earlier = merged.setdefault(address := Address(endpoint.ip, number), endpoint)
                # A terminating pod must not hide a new one that has reused its IP.
                if earlier is not endpoint and _preference(endpoint) > _preference(earlier):
                    merged[address] = endpoint
        return merged

    def candidates(self, port: PortName) -> Candidates:
        if port not in self._candidates:
            self._candidates[port] = selection.candidates(self.endpoints(port), self._node)
        return self._candidates[port]

    def changed_to(self, slices: Slices) -> "MergedSlices":
        """The result of merging `slices`, found by merging only the addresses that changed."""
        ips = _changed_ips(self.slices, slices)
        old, new = (MergedSlices(_only(ips, each), self._node) for each in (self.slices, slices))
        changed = MergedSlices(slices, self._node)
        changed._candidates = {
            port: candidates.replaced(old.candidates(port), new.candidates(port))
            for port, candidates in self._candidates.items()
        }
        return changed


def _preference(endpoint: Endpoint) -> tuple[bool, bool, bool]:
    return not endpoint.terminating, endpoint.ready, endpoint.serving


def _changed_ips(old: Slices, new: Slices) -> set[bytes]:
    gone = {info.name: info for info in old}
    changed: set[Endpoint] = set()
    for info in new:
        before = gone.pop(info.name, None)
        if before is not info:
            changed |= _changed_endpoints(before, info)
    changed.update(*(info.endpoints for info in gone.values()))
    return {endpoint.ip for endpoint in changed}


def _changed_endpoints(old: SliceInfo | None, new: SliceInfo) -> set[Endpoint]:
    before, after = set(old.endpoints if old else ()), set(new.endpoints)
    # If a slice lists an address twice, the order of the entries can decide which one is used. A
    # set ignores order, so all of that slice's endpoints then count as changed.
    repeats = len({endpoint.ip for endpoint in after}) < len(after)
    return before ^ after if old and old.ports == new.ports and not repeats else before | after


def _only(ips: Container[bytes], slices: Slices) -> Slices:
    parts = ((info, [each for each in info.endpoints if each.ip in ips]) for info in slices)
    return tuple(replace(info, endpoints=tuple(part)) for info, part in parts if part)
