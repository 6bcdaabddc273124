"""The UDP sockets of the calling thread's network namespace."""

from contextlib import suppress
from pathlib import Path


def bound_ports() -> set[int]:
    """The local ports in use, on any address. An IPv6 socket can also take IPv4 packets."""
    ports: set[int] = set()
    for name in ("udp", "udp6"):
        # A kernel without IPv6 has no udp6.
        with suppress(FileNotFoundError), Path("/proc/thread-self/net", name).open() as table:
            next(table)
            ports.update(int(line.split()[1].rpartition(":")[2], 16) for line in table)
    return ports
