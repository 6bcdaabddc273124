"""Lets those who read the kernel wait until the plans have caught up with it."""

import asyncio
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from kproxy.waiting import is_set_within


class SyncInProgress:
    """One family's current sync, if there is one.

    Packets follow new rules from their commit, and the listeners hear of them only when the sync
    ends. In between, a flow, a count or a refusal can belong to a plan that no listener has.
    """

    def __init__(self) -> None:
        self._ended: tuple[threading.Event, asyncio.Event] | None = None

    @contextmanager
    def running(self) -> Iterator[None]:
        """Enclose a write of the rules together with the calls to its listeners."""
        self._ended = events = threading.Event(), asyncio.Event()
        try:
            yield
        finally:
            self._ended = None
            for event in events:
                event.set()

    def wait(self, seconds: float | None = None) -> bool:
        """Block a thread until the sync has ended, or the time is up; say whether there was one."""
        if events := self._ended:
            events[0].wait(seconds)
        return events is not None

    async def ended(self, seconds: float) -> bool:
        """The same as `wait`, on the event loop."""
        if events := self._ended:
            await is_set_within(events[1], seconds)
        return events is not None
