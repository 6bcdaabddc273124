"""Tunes the garbage collector and the allocator, so that neither delays a sync."""

import asyncio
import ctypes
import gc

_USUAL_THRESHOLDS = gc.get_threshold()
# No other thread runs during a collection, so each is short and looks at no object twice.
_STARTING_THRESHOLDS = (50_000, 1000)
_TRIM_SECONDS = 30


def expect_growth() -> None:
    """Turn the collector off for the start, which allocates much and leaves little garbage."""
    gc.set_threshold(*_STARTING_THRESHOLDS)


async def settle() -> None:
    """Turn the collector on again, and return freed memory. Run it after the first sync."""
    # What the start allocated is frozen, because a collection that walked it would stall a sync.
    gc.freeze()
    gc.set_threshold(*_USUAL_THRESHOLDS)
    # glibc keeps the freed space of lists, full syncs and TLS buffers unless asked; musl cannot be.
    trim = getattr(ctypes.CDLL(None), "malloc_trim", None)
    while trim:
        await asyncio.to_thread(trim, 0)
        await asyncio.sleep(_TRIM_SECONDS)
