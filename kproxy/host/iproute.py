"""Calls pyroute2. Each function blocks, and raises `OSError` if the kernel refuses."""

import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, Literal, TypeVar

_ATTEMPTS = 3

_T = TypeVar("_T")


def call(function: Callable[[Any], _T]) -> _T:
    """Call a function with the module pyroute2."""
    # The import costs 13 MB, and many nodes never need it.
    import pyroute2

    # pyroute2 runs an event loop of its own, which it cannot do on a thread that has one.
    with ThreadPoolExecutor(1, "pyroute2") as thread:
        try:
            return thread.submit(function, pyroute2).result()
        except pyroute2.NetlinkError as error:
            raise OSError(error.code, os.strerror(error.code)) from error


def request(function: Callable[[Any], _T], kind: Literal["IPRoute", "IPSet"] = "IPRoute") -> _T:
    """Call a function with an open pyroute2 socket of this kind."""

    def run(pyroute2: Any) -> _T:
        with pyroute2.IPSet() if kind == "IPSet" else pyroute2.IPRoute(groups=0) as socket:
            return function(socket)

    return call(run)


def dump(function: Callable[[Any], Iterable[Any]]) -> list[Any]:
    """Make a `request` that returns messages, and list them."""
    # A dump fails if what it lists changes while it runs.
    for _ in range(_ATTEMPTS - 1):
        with suppress(OSError):
            return request(lambda routes: list(function(routes)))
    return request(lambda routes: list(function(routes)))
