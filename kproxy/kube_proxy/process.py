"""Finds out whether a kube-proxy is running on this node."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

# A kube-proxy that lacks its metrics port tries for it every five seconds.
PORT_RETRY_SECONDS = 7

_PORTS = (10249, 10256)
_LISTEN = "0A"
_THIS_THREAD = Path("/proc/thread-self")


def is_running() -> bool:
    """Whether a kube-proxy runs in this network namespace. In doubt, it does.

    Without the host's PID namespace only its ports give it away, so a listener on one of them
    counts unless it is known to be a kproxy's. Any user can take a port or a name, so only root's
    and this user's count.
    """
    listeners = set(_listeners())
    for process in _processes():
        with suppress(OSError):  # It has ended, or is not ours to look at.
            # Not the command name: kproxy may have been started as `kube-proxy`.
            program = (process / "exe").readlink().name
            if program.startswith("kube-proxy") and _is_trusted(process.stat().st_uid):
                return True
            if listeners and program.startswith("python") and _is_kproxy(process):
                listeners -= set(_open_files(process))
    return bool(listeners)


def _is_trusted(user: int) -> bool:
    return user in (0, os.geteuid())


def _listeners() -> Iterator[str]:
    """The sockets that listen on kube-proxy's ports, named as in /proc/PID/fd."""
    for name in ("tcp", "tcp6"):
        with suppress(FileNotFoundError), (_THIS_THREAD / "net" / name).open() as sockets:
            next(sockets)
            for _, local, _, state, *rest in map(str.split, sockets):
                if state != _LISTEN:
                    break  # Listeners come first, and a busy node has very many others.
                if int(local.rpartition(":")[2], 16) in _PORTS and _is_trusted(int(rest[3])):
                    yield f"socket:[{rest[5]}]"


def _processes() -> Iterator[Path]:
    """This process, and the visible ones in its network namespace."""
    yield _THIS_THREAD
    namespace = (_THIS_THREAD / "ns/net").readlink()
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if (process / "ns/net").readlink() == namespace:
                yield process


def _is_kproxy(process: Path) -> bool:
    words = os.fsdecode((process / "cmdline").read_bytes()).split("\0")
    return process == _THIS_THREAD or any(Path(w).name in ("kproxy", "kube-proxy") for w in words)


def _open_files(process: Path) -> Iterator[str]:
    for descriptor in (process / "fd").iterdir():
        with suppress(FileNotFoundError):
            yield str(descriptor.readlink())
