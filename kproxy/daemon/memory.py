"""Keeps the first sync quick, and what it leaves behind out of the way."""

import ctypes
import gc
from contextlib import suppress


def settle() -> None:
    """Call once the cluster is loaded. Most of what exists now will last."""
    # A collection that walked it all again would stall a sync.
    gc.freeze()
    # glibc keeps the freed space of the first lists and batches unless asked; musl cannot be.
    with suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)
