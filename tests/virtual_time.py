"""An event loop on a virtual clock, so that a test of a five-minute timer takes no time.

The code under test hands its blocking calls to threads, which no virtual clock can govern. This
loop makes those calls itself. A stand-in for a call that takes time is a coroutine function.
"""

import asyncio
import inspect
import selectors
from contextlib import asynccontextmanager

_UNIX_TIME_AT_START = 1_700_000_000


class Clock:
    """Stands in for the `time` module. A test adds to `cpu` what its fakes would have cost."""

    def __init__(self):
        self.now = self.cpu = 0.0

    def monotonic(self):
        return self.now

    def time(self):
        return _UNIX_TIME_AT_START + self.now

    def thread_time(self):
        return self.cpu

    def run(self, scenario):
        with asyncio.Runner(loop_factory=lambda: _Loop(self)) as runner:
            return runner.run(scenario)

    async def seconds_until(self, condition, limit=60):
        started = self.now
        while not condition():
            assert self.now - started < limit, f"still waiting after {limit} s"
            await asyncio.sleep(0.05)
        return self.now - started


@asynccontextmanager
async def running(endless):
    """Run a coroutine during the block, and fail if it ends."""
    task = asyncio.create_task(endless)
    try:
        yield
    finally:
        if not task.cancel():
            raise AssertionError("the task has ended") from task.exception()


class _Selector(selectors.SelectSelector):
    def __init__(self, clock):
        super().__init__()
        self._clock = clock

    def select(self, timeout=None):
        assert timeout is not None, "every task waits, and no timer is set"
        self._clock.now += timeout
        return []


class _Loop(asyncio.SelectorEventLoop):
    def __init__(self, clock):
        super().__init__(_Selector(clock))
        self._clock = clock

    def time(self):
        return self._clock.now

    def run_in_executor(self, executor, function, *arguments):
        async def call():
            result = function(*arguments)
            return await result if inspect.isawaitable(result) else result

        return self.create_task(call())
