"""Cuts a Service's slices down to the size limits. Every node keeps the same part.

The warnings give no count of endpoints, as each change of it would make every node post an Event.
"""

from bisect import bisect_right
from collections import Counter
from functools import partial
from itertools import accumulate
from typing import TypeAlias

from msgspec.structs import replace

from kproxy.core import balancing, limits
from kproxy.core.endpoints import SliceInfo, Slices
from kproxy.core.net import Protocol
from kproxy.core.plan import WarningEvent
from kproxy.core.services import ServiceInfo

# The number of endpoints in each slice, by the ports that the slice lists.
_Sizes: TypeAlias = dict[tuple[tuple[str, Protocol, int], ...], list[int]]


def within_limits(service: ServiceInfo, slices: Slices) -> tuple[Slices, list[WarningEvent]]:
    """The slices that fit, each with as many of its endpoints as fit."""
    listed = endpoints = targets = 0
    for info in slices:
        listed, endpoints = listed + len(info.ports), endpoints + len(info.endpoints)
        targets += len(info.endpoints) * (len(info.ports) + len(service.port_ranges))
    warnings: list[WarningEvent] = []
    if len(slices) > limits.SLICES or listed > limits.LISTED_PORTS:
        slices, warnings = _first_slices(slices)
    # Nearly every Service would fit even if each frontend had a copy of its endpoints.
    if endpoints <= limits.ENDPOINTS and targets * service.frontends_per_port() <= limits.TARGETS:
        return slices, warnings
    sizes: _Sizes = {}
    for info in slices:
        sizes.setdefault(info.ports, []).append(len(info.endpoints))
    is_too_many = partial(_is_too_many, service, sizes)
    longest = max((len(info.endpoints) for info in slices), default=0)
    if not is_too_many(longest):
        return slices, warnings
    # Every slice keeps an endpoint, as it may be the only slice of its ports.
    most = max(bisect_right(range(longest), False, key=is_too_many) - 1, 1)
    message = (
        f"only some endpoints of each EndpointSlice are used: a Service may have "
        f"{limits.ENDPOINTS:,} endpoints, and {limits.TARGETS:,} over all its ports"
    )
    return tuple(_cut(info, most) for info in slices), [*warnings, limits.exceeded(message)]


def _first_slices(slices: Slices) -> tuple[Slices, list[WarningEvent]]:
    filled = [info for info in slices if info.endpoints]
    listed = list(accumulate(len(info.ports) for info in filled))
    kept = tuple(filled[: min(limits.SLICES, bisect_right(listed, limits.LISTED_PORTS))])
    message = (
        f"only the first EndpointSlices by name are used: a Service may have "
        f"{limits.SLICES:,}, which list {limits.LISTED_PORTS:,} ports in all"
    )
    return kept, [limits.exceeded(message)] if len(kept) < len(filled) else []


def _is_too_many(service: ServiceInfo, sizes: _Sizes, most: int) -> bool:
    """Whether the Service passes a limit with up to `most` endpoints from each slice."""
    endpoints = 0
    by_port: Counter[tuple[str, Protocol]] = Counter()
    for ports, lengths in sizes.items():
        endpoints += (count := sum(min(length, most) for length in lengths))
        for name, protocol, _ in ports:
            by_port[name, protocol] += count
    pools = [by_port[port.name, port.protocol] for port in service.ports]
    pools += [endpoints] * len(service.port_ranges)
    frontends = service.frontends_per_port()
    is_shared = service.affinity_seconds or frontends > balancing.MOST_OWN_FRONTENDS
    copies = 1 if is_shared else frontends
    # A large pool is stored once, but hints or a Local policy can select a small part of it, which
    # is copied for each frontend.
    written = sum(max(size, copies * min(size, balancing.MOST_OWN_SLOTS)) for size in pools)
    compared = frontends * sum(pools) // limits.COMPARISONS_PER_WRITE
    return endpoints > limits.ENDPOINTS or max(written, compared) > limits.TARGETS


def _cut(info: SliceInfo, most: int) -> SliceInfo:
    if len(info.endpoints) <= most:
        return info
    best = sorted(info.endpoints, key=lambda each: (not each.ready, not each.serving, each.ip))
    return replace(info, endpoints=tuple(best[:most]))
