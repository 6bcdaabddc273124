"""Ends the process when its config file changes, so that its supervisor starts it afresh."""

import asyncio
from contextlib import suppress
from pathlib import Path

from kproxy.errors import KproxyError

_POLL_SECONDS = 1


async def fail_on_change(path: Path) -> None:
    """Watches the file that the path leads to now.

    As with kube-proxy, a ConfigMap's swap of symbolic links goes unnoticed: one bad edit must not
    restart the proxy on every node at once.
    """
    file = await asyncio.to_thread(path.resolve)
    first = _contents(file)
    while _contents(file) in (first, None):  # noqa: ASYNC110
        await asyncio.sleep(_POLL_SECONDS)
    raise KproxyError(f"{path} changed; exiting, to be restarted with the new settings")


def _contents(file: Path) -> bytes | None:
    with suppress(OSError):
        return file.read_bytes()
    return None
