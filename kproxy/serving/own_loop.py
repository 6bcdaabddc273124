"""A second event loop, so that lists, syncs and scrapes on the main one delay no health answer."""

import asyncio
import time
from collections.abc import Coroutine
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import uvloop


async def on_own_loop(work: Coroutine[Any, Any, None]) -> None:
    """Run `work` on a new event loop in a new thread. Errors and cancellation pass through."""
    loop = uvloop.new_event_loop()
    task = loop.create_task(work)
    try:
        # Leaving the block waits for the thread, which a cancelled task ends at once.
        with ThreadPoolExecutor(1, "health") as thread:
            try:
                await asyncio.wrap_future(thread.submit(loop.run_until_complete, task))
            finally:
                loop.call_soon_threadsafe(task.cancel)
    finally:
        loop.close()


class EventLoopWatch:
    """Tells another thread whether the event loop that created it is blocked."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._asked_at: float | None = None

    def busy_seconds(self) -> float:
        """How long the loop has left a callback waiting. If none waits, this schedules one."""
        now, asked_at = time.monotonic(), self._asked_at
        if asked_at is None:
            self._asked_at = now
            self._loop.call_soon_threadsafe(self._answer)
        return now - (asked_at or now)

    def _answer(self) -> None:
        self._asked_at = None
