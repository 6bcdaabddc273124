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
from kproxy.errors import KproxyError
from kproxy.host import netlink

log = logging.getLogger(__name__)

_NFLOG_CONFIG, _NFLOG_COMMAND, _NFLOG_BIND = 4 << 8 | 1, 1, b"\x01"
_NFLOG_GROUP = 27504
_POLL_SECONDS = 0.1


def try_lock() -> ExitStack | None:
    """The lock, until it is closed, unless another kproxy has it. The caller needs NET_ADMIN."""
    try:
        with ExitStack() as held:
            return held.pop_all() if _bind_group(held.enter_context(netlink.Socket())) else None
    except OSError as error:
        raise KproxyError(f"cannot take the node's kproxy lock: {error.strerror}") from None


async def lock() -> ExitStack:
    held = await asyncio.to_thread(try_lock)
    if held is None:
        log.warning("another kproxy holds this node's lock (`ss -xlp | grep @kproxy`); waiting")
    while held is None:
        await asyncio.sleep(_POLL_SECONDS)
        held = await asyncio.to_thread(try_lock)
    return held


def _bind_group(connection: netlink.Socket) -> bool:
    command = netlink.attribute(_NFLOG_COMMAND, _NFLOG_BIND)
    request = netlink.message(_NFLOG_CONFIG, netlink.ACK, 0, command, resource=_NFLOG_GROUP)
    try:
        list(connection.query(request))
    except OSError as error:
        # Any other error is a kernel without NFLOG, where asking for a daemon has to do.
        return error.errno not in (errno.EPERM, errno.EBUSY) and not introspection.running_daemon()
    return True
