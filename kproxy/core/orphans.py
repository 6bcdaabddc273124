"""Orphans: open connections to an endpoint that the API says has gone, or no longer serves."""

from collections.abc import Callable, Container, Iterable, Iterator
from functools import cache

from kproxy.core.applied import Applied
from kproxy.core.endpoints import SliceInfo, Slices
from kproxy.core.flows import Flow
from kproxy.core.objects import Key


def among(
    applied: Applied,
    flows: Iterable[Flow],
    local_ips: Container[bytes],
    labelled: Callable[[Flow], bool],
) -> Iterator[tuple[Flow, Key | None]]:
    """Each orphan with its Service, which is None if that has gone too."""
    serving = cache(lambda key: _serving(applied.slices.get(key, ())))
    for flow in flows:
        if served := applied.frontend_at(flow.destination, local_ips):
            key = served.service.key
            if served.service.health_checked and flow.target.ip not in serving(key):
                yield flow, key
        elif labelled(flow):
            yield flow, None


def lost_endpoints(old: Slices, new: Slices) -> bool:
    """Whether some endpoint may have stopped serving. Only the slices that changed are read."""
    kept = {id(info) for info in old} & {id(info) for info in new}
    before, after = (_serving(i for i in side if id(i) not in kept) for side in (old, new))
    return not before <= after


def _serving(slices: Iterable[SliceInfo]) -> set[bytes]:
    return {each.ip for info in slices for each in info.endpoints if each.ready or each.serving}
