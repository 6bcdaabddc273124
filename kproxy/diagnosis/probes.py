"""Connections from this node's own network, bounded in number and time."""

import asyncio
import errno
import os
import socket
from collections.abc import Sequence

from kproxy.core.net import Address, format_ip

TIMEOUT_SECONDS = 2.0

# An outcome is 0 for a connection that was accepted, and otherwise its errno.
CONNECTED = 0


async def connect_all(addresses: Sequence[Address]) -> list[int]:
    """Open a TCP connection to each, all at once, and close it without sending anything."""
    return await asyncio.gather(*map(_connect, addresses))


def describe(outcome: int) -> str:
    if outcome == errno.ETIMEDOUT:
        return f"no answer in {TIMEOUT_SECONDS:g} s"
    return os.strerror(outcome)


async def http_status(address: Address) -> int | None:
    """The status of `GET /healthz`, or None if nothing gives one."""
    try:
        async with asyncio.timeout(TIMEOUT_SECONDS):
            reader, writer = await asyncio.open_connection(format_ip(address.ip), address.port)
            try:
                writer.write(b"GET /healthz HTTP/1.0\r\n\r\n")
                return int((await reader.readline()).split()[1])
            finally:
                writer.close()
    except (OSError, ValueError, IndexError):
        return None


async def _connect(address: Address) -> int:
    try:
        with socket.socket(socket.AF_INET if len(address.ip) == 4 else socket.AF_INET6) as probe:
            probe.setblocking(False)
            async with asyncio.timeout(TIMEOUT_SECONDS):
                target = format_ip(address.ip), address.port
                await asyncio.get_running_loop().sock_connect(probe, target)
    except OSError as error:
        return error.errno or errno.ETIMEDOUT
    return CONNECTED
