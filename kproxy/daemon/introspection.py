"""The socket on which the daemon tells the commands how it runs, and what it has applied.

It is an abstract socket, which belongs to the network namespace and needs no shared folder. Anyone
can take such a name, so the daemon's has a random part, and each side trusts only root or its own
user. A caller gets one line of `DaemonInfo`. A trusted one can then ask one question, by a byte.
"""

import asyncio
import os
import re
import secrets
import socket
import struct
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, TypeVar

import msgspec
from msgspec.structs import replace

from kproxy.config.settings import IptablesFlavor, Mode
from kproxy.core import snapshot
from kproxy.core.endpoint_health import HealthReport
from kproxy.core.net import Family
from kproxy.core.plan import Capabilities
from kproxy.core.snapshot import Snapshot
from kproxy.core.traffic import Recent
from kproxy.errors import KproxyError

_LISTED = re.compile(rb" @(kproxy(?:-[0-9a-f]+)?)$", re.MULTILINE)
_ANSWER_SECONDS = 5
_MAX_INFO_BYTES = 1 << 20
_CREDENTIALS = struct.Struct("iII")
_SNAPSHOT, _TRAFFIC = b"?", b"t"

_T = TypeVar("_T")


class DaemonInfo(msgspec.Struct, frozen=True):
    """How the running daemon was started, and what it found."""

    # Without the program's name.
    argv: tuple[str, ...]
    directory: str
    mode: Mode
    flavor: IptablesFlavor | None
    capabilities: dict[Family, Capabilities] = {}
    # It names Services, so only root and the daemon's own user get it.
    health: HealthReport = HealthReport()
    # Whether it has a snapshot to give, as it does from its first sync on.
    has_snapshot: bool = False
    # Whether kube-proxy's rules serve in place of its own.
    has_yielded: bool = False


async def serve(
    describe: Callable[[], DaemonInfo],
    take_snapshot: Callable[[], Snapshot],
    read_traffic: Callable[[], Recent | None],
) -> None:
    """Answer callers until cancelled."""
    loop = asyncio.get_running_loop()

    def traffic() -> Iterator[bytes]:
        yield msgspec.json.encode(read_traffic())

    async def answer(caller: socket.socket) -> None:
        with caller, suppress(OSError):
            async with asyncio.timeout(_ANSWER_SECONDS):
                question = await loop.sock_recv(caller, 1)
            if question:
                caller.settimeout(_ANSWER_SECONDS)
                parts = traffic() if question == _TRAFFIC else snapshot.encode(take_snapshot())
                await asyncio.to_thread(_write, caller, parts)

    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(f"\0kproxy-{secrets.token_hex(8)}")
        listener.setblocking(False)
        listener.listen()
        async with asyncio.TaskGroup() as tasks:
            while True:
                try:
                    caller, _ = await loop.sock_accept(listener)
                except OSError:  # The process is out of files, which passes.
                    await asyncio.sleep(1)
                    continue
                info, is_trusted = describe(), _is_trusted(caller)
                info = info if is_trusted else replace(info, health=HealthReport())
                with suppress(OSError):
                    # The line is sent in one call, so that a caller that does not read holds up
                    # nobody.
                    caller.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _MAX_INFO_BYTES)
                    caller.send(msgspec.json.encode(info) + b"\n")
                if is_trusted:
                    tasks.create_task(answer(caller))
                else:
                    caller.close()


def running_daemon() -> DaemonInfo | None:
    """The daemon in this network namespace, if root or this user runs one."""
    for daemon in _daemons():
        with suppress(OSError, msgspec.DecodeError), daemon.makefile("rb") as stream:
            return msgspec.json.decode(stream.readline(_MAX_INFO_BYTES), type=DaemonInfo)
    return None


def applied_snapshot() -> Snapshot:
    """What the running daemon has applied."""
    return _ask(_SNAPSHOT, snapshot.decode, "applied")


def recent_traffic() -> Recent | None:
    """What the running daemon has counted lately, if it has --service-metrics."""
    decoder = msgspec.json.Decoder(Recent | None)
    return _ask(_TRAFFIC, lambda stream: decoder.decode(stream.read()), "counted")


def _ask(question: bytes, decode: Callable[[BinaryIO], _T], verb: str) -> _T:
    """Only root and the daemon's own user get an answer."""
    try:
        for daemon in _daemons():
            with daemon.makefile("rb") as stream:
                stream.readline(_MAX_INFO_BYTES)
                daemon.send(question)
                return decode(stream)
    except (OSError, ValueError) as error:
        raise KproxyError(f"cannot read what kproxy has {verb}: {error}") from None
    raise KproxyError(f"cannot read what kproxy has {verb}: it has stopped")


def _write(caller: socket.socket, parts: Iterable[bytes]) -> None:
    with caller.makefile("wb") as stream:
        stream.writelines(parts)


def _daemons() -> Iterator[socket.socket]:
    """A connection to each trusted listener that has a kproxy's name."""
    names: set[bytes] = set()
    with suppress(OSError):
        names.update(_LISTED.findall(Path("/proc/thread-self/net/unix").read_bytes()))
    for name in names:
        with socket.socket(socket.AF_UNIX) as daemon:
            daemon.settimeout(_ANSWER_SECONDS)
            if daemon.connect_ex(b"\0" + name) == 0 and _is_trusted(daemon):
                yield daemon


def _is_trusted(peer: socket.socket) -> bool:
    credentials = peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return _CREDENTIALS.unpack(credentials)[1] in (0, os.geteuid())
