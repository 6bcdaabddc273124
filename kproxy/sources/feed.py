"""Hands a source's events to the tracker of each IP family."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

from kproxy.core import snapshot
from kproxy.core.cluster import ClusterTracker
from kproxy.core.net import Family
from kproxy.core.objects import (
    KINDS,
    ApiObject,
    EndpointSlice,
    Key,
    Kind,
    Node,
    Service,
    ServiceCIDR,
)
from kproxy.core.proxy_config import ProxyConfig

log = logging.getLogger(__name__)

_OPTIONAL_WAIT_SECONDS = 30

# A listener is given a kind, its number of events, and the families that now need a sync.
Listener: TypeAlias = Callable[[Kind, int, Sequence[Family]], None]


class Feed:
    """The `Sink` that feeds the trackers."""

    def __init__(self, config: ProxyConfig) -> None:
        started = time.time()
        self.trackers: Mapping[Family, ClusterTracker] = {
            family: ClusterTracker(family, config, started) for family in Family
        }
        # The encoded Services, kept for the commands, which read more of their fields than the
        # plan.
        self.services: dict[Key, bytes] = {}
        self.has_node, self._node_name = False, config.node_name
        self._listener: Listener | None = None
        # The events that arrive before there is a listener are counted here.
        self._events: Counter[Kind] = Counter()
        self._listed = {kind: asyncio.Event() for kind in KINDS}

    def update(self, obj: ApiObject) -> None:
        if isinstance(obj, Service):
            self.services[obj.key] = snapshot.encode_service(obj)
        elif isinstance(obj, Node):
            self.has_node |= obj.key.name == self._node_name
        self._report(type(obj), [f for f, tracker in self.trackers.items() if tracker.update(obj)])

    def delete(self, kind: Kind, key: Key) -> None:
        if kind is Service:
            self.services.pop(key, None)
        self._report(kind, [f for f, tracker in self.trackers.items() if tracker.delete(kind, key)])

    def listed(self, kind: Kind) -> None:
        self._listed[kind].set()

    async def complete(self, listener: Listener) -> None:
        """Wait for whole lists: rules made from part of one would cut off the other Services.

        The listener then hears of the events so far at once, and of each later one as it comes.
        """
        for kind in (Service, EndpointSlice):
            await self._listed[kind].wait()
        try:
            async with asyncio.timeout(_OPTIONAL_WAIT_SECONDS):
                for optional in (Node, ServiceCIDR):
                    await self._listed[optional].wait()
        except TimeoutError:
            log.warning("starting without the list of %ss", optional.kind)
        self._listener = listener
        for counted in self._events.items():
            listener(*counted, ())

    def _report(self, kind: Kind, changed: list[Family]) -> None:
        if self._listener:
            self._listener(kind, 1, changed)
        else:
            self._events[kind] += 1
