"""The node's lock, which keeps it to one writer of rules.

The lock is an NFLOG group that no rule logs to. Like the rules it belongs to the network namespace,
it needs no shared folder, the kernel frees it however its holder dies, and only a process that may
change the rules can take it.
"""

import asyncio
import errno
import logging
from contextlib import ExitStack

from kproxy.daemon import introspection
from kproxy.netfilter import nflog

log = logging.getLogger(__name__)

_NFLOG_GROUP = 27504
_POLL_SECONDS = 0.1


def try_lock() -> ExitStack | None:
    """The lock, until it is closed, unless another kproxy has it. The caller needs NET_ADMIN."""
    held = ExitStack()
    try:
        held.callback(nflog.Group(_NFLOG_GROUP).close)
    except OSError as error:
        # Any other error is a kernel without NFLOG, where asking for a daemon has to do.
        if error.errno in (errno.EPERM, errno.EBUSY) or introspection.running_daemon():
            return None
    return held


async def lock() -> ExitStack:
    held = await asyncio.to_thread(try_lock)
    if held is None:
        log.warning("another kproxy holds this node's lock (`ss -xlp | grep @kproxy`); waiting")
    while held is None:
        await asyncio.sleep(_POLL_SECONDS)
        held = await asyncio.to_thread(try_lock)
    return held
