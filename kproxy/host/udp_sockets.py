"""The UDP sockets of the calling thread's network namespace."""

from contextlib import suppress
from pathlib import Path


class Ports:
    """Tells which local ports are in use, and which no longer are. Any thread may ask."""

    def __init__(self) -> None:
        self._seen: set[int] = set()

    def bound(self) -> set[int]:
        self._seen |= (ports := _bound_ports())
        return ports

    def closed(self) -> set[int]:
        """The ports that any earlier call found in use, and that are free now. Each comes once."""
        bound = self.bound()
        self._seen -= (closed := self._seen - bound)
        return closed


def _bound_ports() -> set[int]:
    """The local ports in use, on any address. An IPv6 socket can also take IPv4 packets."""
    ports: set[int] = set()
    for name in ("udp", "udp6"):
        # A kernel without IPv6 has no udp6.
        with suppress(FileNotFoundError), Path("/proc/thread-self/net", name).open() as table:
            next(table)
            ports.update(int(line.split()[1].rpartition(":")[2], 16) for line in table)
    return ports
