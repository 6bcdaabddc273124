"""Network namespaces that live as long as a file descriptor."""

import ctypes
import os
import re
import socket
import subprocess
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Self

from hack.testbed import wait

_CLONE_NEWNET = 0x40000000
_libc = ctypes.CDLL(None, use_errno=True)  # os.setns and os.unshare need Python 3.12
_RTF_LOCAL = 0x80000000
_OWN_NET = Path("/proc/thread-self/net")
_ADDS_IPV6_TO_LO = re.compile(r"address add ([0-9a-f]*:[0-9a-f:]+)\S* dev lo\b")


class Namespace:
    """A new network namespace with loopback up."""

    def __init__(self, name: str = "scratch") -> None:
        self.name = name
        with _returning():
            _check(_libc.unshare(_CLONE_NEWNET))
            self._fd = _open_current()
        self.ip("link set lo up")

    def __repr__(self) -> str:
        return f"<{self.name}>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        os.close(self._fd)

    @property
    def path(self) -> str:
        """What `ip ... netns` and `nsenter --net=` call this namespace."""
        return f"/proc/{os.getpid()}/fd/{self._fd}"

    @contextmanager
    def entered(self) -> Iterator[None]:
        """Move the calling thread here. Sockets, threads and processes that it makes stay."""
        with _returning():
            _check(_libc.setns(self._fd, _CLONE_NEWNET))
            yield

    def run(self, *command: str | Path, input: str | None = None) -> str:
        """Return a command's output; fail with its own words if it fails."""
        with self.entered():
            done = subprocess.run(command, input=input, capture_output=True, text=True, check=False)
        if done.returncode:
            words = " ".join(map(str, command))
            raise RuntimeError(f"`{words}` in {self.name} exited {done.returncode}: {done.stderr}")
        return done.stdout

    def ip(self, *commands: str) -> None:
        """Run several `ip` commands for the price of one."""
        self.run("ip", "-batch", "-", input="\n".join(commands) + "\n")
        # The kernel finishes adding IPv6 addresses in the background, in order.
        if added := [found[1] for found in map(_ADDS_IPV6_TO_LO.match, commands) if found]:
            routes = ("ip", "-6", "route", "show", "table", "local", added[-1])
            wait.until(lambda: self.run(*routes), f"{added[-1]} to be usable")

    def wait_for_ipv6(self, device: str) -> None:
        """Wait until a new device's addresses work. Neighbour discovery needs the link-local."""

        def is_usable() -> bool:
            with self.entered():
                addresses, routes = (
                    [line.split() for line in (_OWN_NET / name).read_text().splitlines()]
                    for name in ("if_inet6", "ipv6_route")
                )
            own = {row[0] for row in addresses if row[-1] == device}
            local = {row[0] for row in routes if row[-1] == device and int(row[8], 16) & _RTF_LOCAL}
            return own <= local and any(address.startswith("fe80") for address in own)

        wait.until(is_usable, f"IPv6 on {device} of {self.name}")

    def sysctl(self, settings: Mapping[str, object]) -> None:
        """Write settings named by their path below /proc/sys/net, such as `ipv4/ip_forward`."""
        with self.entered():
            for name, value in settings.items():
                Path("/proc/sys/net", name).write_text(str(value))

    def socket(self, family: int, kind: int, protocol: int = 0) -> socket.socket:
        with self.entered():
            return socket.socket(family, kind, protocol)


@contextmanager
def _returning() -> Iterator[None]:
    origin = _open_current()
    try:
        yield
    finally:
        _check(_libc.setns(origin, _CLONE_NEWNET))
        os.close(origin)


def _open_current() -> int:
    return os.open("/proc/thread-self/ns/net", os.O_RDONLY)


def _check(result: int) -> None:
    if result:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
