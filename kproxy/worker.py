"""The one thread that writes rules."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import TypeVar

_T = TypeVar("_T")


class Worker:
    """Runs calls one at a time, off the event loop. libnftables needs a thread of its own."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "kernel")
        self._busy_since: float | None = None

    async def run(self, function: Callable[..., _T], *arguments: object) -> _T:
        loop = asyncio.get_running_loop()
        return await loop.run_in_executor(self._thread, self._timed, function, *arguments)

    async def each(self, steps: Iterator[_T]) -> AsyncIterator[_T]:
        """Run a long job one step at a time, so that other calls get their turn in between."""
        while results := await self.run(lambda: list(islice(steps, 1))):
            yield results[0]

    def busy_seconds(self) -> float:
        """How long the current call has taken so far."""
        since = self._busy_since
        return 0 if since is None else time.monotonic() - since

    def close(self) -> None:
        """Wait for the current call, which cannot be cancelled."""
        self._thread.shutdown(cancel_futures=True)

    def _timed(self, function: Callable[..., _T], *arguments: object) -> _T:
        self._busy_since = time.monotonic()
        try:
            return function(*arguments)
        finally:
            self._busy_since = None
