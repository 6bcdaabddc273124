"""A wait ends with its event, its time or its task."""

import asyncio

import pytest

from kproxy.waiting import is_set_within
from tests.virtual_time import Clock


@pytest.mark.parametrize(
    ("limit", "result", "seconds"), [(1, False, 1), (3, True, 2), (None, True, 2)]
)
def test_the_event_or_the_limit_ends_the_wait(limit, result, seconds):
    async def scenario():
        event = asyncio.Event()
        asyncio.get_running_loop().call_later(2, event.set)
        return await is_set_within(event, limit)

    clock = Clock()
    assert (clock.run(scenario()), clock.now) == (result, seconds)


@pytest.mark.parametrize("turns", range(4))
def test_a_task_that_is_cancelled_as_its_event_is_set_ends(turns):
    """A task that went on would keep the daemon from stopping, with nothing left that syncs."""

    async def scenario():
        event = asyncio.Event()

        async def work():
            await is_set_within(event, 5)
            await asyncio.sleep(5)

        task = asyncio.create_task(work())
        await asyncio.sleep(1)
        event.set()
        for _ in range(turns):
            await asyncio.sleep(0)
        task.cancel()
        await asyncio.wait([task])
        return task.cancelled()

    assert Clock().run(scenario())
