"""Backoff and rate limiting, so that thousands of nodes do not overwhelm one API server."""

import asyncio
import random
import time
from collections.abc import Awaitable, Callable
from http import HTTPStatus
from typing import TypeVar

from kproxy.sources.api.errors import ApiError
from kproxy.waiting import is_set_within

MAX_RETRY_AFTER = 300.0
# As in client-go.
BUSY_RETRIES = 10
# The shortest and the longest delay on top of what the server asks for.
BUSY_BACKOFF = (0.25, 2.0)

T = TypeVar("T")


class Backoff:
    """Delays that double, with jitter so that nodes do not return all at once."""

    def __init__(self, first: float, longest: float) -> None:
        self._first = self._next = first
        self._longest = longest

    def delay(self, retry_after: float = 0) -> float:
        step, self._next = self._next, min(self._next * 2, self._longest)
        return _bounded(retry_after) + random.uniform(step / 2, step)

    def reset(self) -> None:
        self._next = self._first


class Retries:
    """The backoff of one watch. It is cut short when another watch of its group gets through."""

    def __init__(self, backoff: Backoff, group: list["Retries"]) -> None:
        self.failing = False
        self._backoff = backoff
        self._group = group
        self._reconnected = False
        self._woken = asyncio.Event()
        group.append(self)

    async def wait(self, retry_after: float = 0) -> None:
        """Wait after a failure. The server's `retry_after` is never cut short."""
        if not self.failing:
            self.failing, self._reconnected = True, False
            self._woken.clear()
        await asyncio.sleep(_bounded(retry_after))
        if await is_set_within(self._woken, self._backoff.delay()):
            self._woken.clear()
            self._backoff.reset()

    def reconnected(self) -> None:
        """Note that the server has accepted a watch, and let the group's others retry now."""
        # This happens once in an outage. Otherwise two watches that open and then fail would keep
        # waking each other.
        if self.failing and not self._reconnected:
            self._reconnected = True
            self._wake_others()

    def recovered(self) -> None:
        """Note that the watch has stayed open for a while, which ends its backoff."""
        if self.failing:
            self.failing = False
            self._backoff.reset()
            self._wake_others()

    def _wake_others(self) -> None:
        for other in self._group:
            if other is not self:
                other._woken.set()


async def retry_when_busy(request: Callable[[], Awaitable[T]]) -> T:
    """Make a request again while the server says that it is too busy, as kubectl does."""
    backoff = Backoff(*BUSY_BACKOFF)
    for _ in range(BUSY_RETRIES):
        try:
            return await request()
        except ApiError as error:
            for_now = error.status >= HTTPStatus.INTERNAL_SERVER_ERROR and error.retry_after
            if not (error.status == HTTPStatus.TOO_MANY_REQUESTS or for_now):
                raise
            await asyncio.sleep(backoff.delay(error.retry_after))
    return await request()


def _bounded(retry_after: float) -> float:
    return min(max(retry_after, 0), MAX_RETRY_AFTER)


class RateLimiter:
    """A token bucket. As in Go's client, a negative rate means no limit."""

    def __init__(self, qps: float, burst: int) -> None:
        self._interval = 1 / qps if qps > 0 else 0
        self._allowance = self._interval * (max(burst, 1) - 1)
        self._full_at = 0.0

    async def wait(self) -> float:
        """Wait for a turn, and return how long that took."""
        now = time.monotonic()
        delay = max(self._full_at - self._allowance - now, 0)
        self._full_at = max(self._full_at, now) + self._interval
        if delay:
            await asyncio.sleep(delay)
        return delay
