"""Loads the kernel modules that the kernel does not load on demand."""

import socket
from contextlib import suppress

from kproxy.host import netlink

_CONNTRACK_GET_STATS = 0x105


def request(name: str) -> None:
    """Try to load a module. It takes CAP_SYS_MODULE, but no modprobe or /lib/modules of our own.

    Asked for an interface that it does not know, the kernel runs the host's modprobe on the name.
    """
    with suppress(OSError):
        socket.if_nametoindex(name)


def load_conntrack() -> None:
    """Have the kernel load conntrack, which it does for any request, with the host's modprobe."""
    with netlink.Socket() as connection:
        list(connection.query(netlink.message(_CONNTRACK_GET_STATS, netlink.ACK, 0)))
