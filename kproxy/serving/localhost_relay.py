"""TCP node ports on ::1, relayed by this process.

IPv6 has no route_localnet, so no rule can send a connection from ::1 off the node.
"""

import asyncio
import logging
import socket
import struct
from collections.abc import Callable

from kproxy.core.applied import Applied, ServiceFrontend, Synced
from kproxy.core.balancing import Pick, next_pick
from kproxy.core.net import Address, Protocol, format_ip, parse_ip
from kproxy.core.plan import Forward, Frontend, FrontendKind, ServicePlan, WarningEvent
from kproxy.serving import files
from kproxy.serving.listener import BIND_RETRY_SECONDS, Listener, cause
from kproxy.waiting import is_set_within

log = logging.getLogger(__name__)

CONNECT_SECONDS = 10
_CHUNK = 64 << 10
_LOCALHOST = parse_ip("::1")
_SHARE_OF_FILES, _FILES_PER_CONNECTION = 1 / 2, 2
_RESET_ON_CLOSE = struct.pack("ii", 1, 0)


class LocalhostRelay:
    """Listens on ::1 at each TCP node port that has endpoints. The kernel refuses the others."""

    def __init__(self, warn: Callable[[ServicePlan, WarningEvent], None]) -> None:
        self._warn = warn
        self._applied: Applied | None = None
        self._last_picks: dict[int, Pick] = {}
        self._listeners: dict[int, Listener] = {}
        # The ports whose listener may have to open or close, and those of them that cannot open.
        self._pending: set[int] = set()
        self._failed: set[int] = set()
        self._changed = asyncio.Event()
        self._connections_left = files.spare().reserve(_SHARE_OF_FILES) // _FILES_PER_CONNECTION
        self._tasks = asyncio.TaskGroup()

    def synced(self, synced: Synced) -> None:
        self._applied = synced.applied
        plans = (plan for change in synced.changes for plan in change if plan)
        frontends = (each for plan in plans for _, each in plan.frontends())
        self._pending.update(f.frontend.port for f in frontends if f.kind is FrontendKind.NODE_PORT)
        if self._pending:
            self._changed.set()

    async def run(self) -> None:
        try:
            async with self._tasks:
                while True:
                    await is_set_within(self._changed, BIND_RETRY_SECONDS if self._failed else None)
                    self._changed.clear()
                    numbers, self._pending = self._pending | self._failed, set()
                    for number in numbers:
                        self._update_listener(number)
                        # Yield to the event loop, so that probes are answered while ports open.
                        await asyncio.sleep(0)
        finally:
            for listener in self._listeners.values():
                listener.close()

    def _update_listener(self, number: int) -> None:
        port = self._relayed(number)
        if port is None:
            self._last_picks.pop(number, None)
            if listener := self._listeners.pop(number, None):
                listener.close()
        elif number not in self._listeners:
            try:
                address = Address(_LOCALHOST, number)
                self._listeners[number] = Listener(address, self._accept, files.spare())
            except OSError as error:
                if number not in self._failed:
                    message = f"cannot serve the node port [::1]:{number}: {cause(error)}"
                    self._warn(
                        port.service, WarningEvent("FailedToStartLocalhostNodePort", message)
                    )
                self._failed.add(number)
                return
        self._failed.discard(number)

    def _relayed(self, number: int) -> ServiceFrontend | None:
        """The TCP node port of that number, if the node's own connections to it are forwarded."""
        served = self._applied and self._applied.frontends.get(Frontend(b"", Protocol.TCP, number))
        return served if served and isinstance(served.plan.node, Forward) else None

    def _accept(self, client: socket.socket, number: int) -> None:
        served = self._relayed(number)
        if served and isinstance(served.plan.node, Forward) and self._connections_left:
            pick = next_pick(served.port, served.plan.node.pool, self._last_picks.get(number))
            self._last_picks[number] = pick
            self._connections_left -= 1
            self._tasks.create_task(self._relay(client, pick.endpoint))
        else:
            with client:
                client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)

    async def _relay(self, client: socket.socket, endpoint: Address) -> None:
        writers = []
        try:
            from_client, to_client = await asyncio.open_connection(sock=client)
            writers.append(to_client)
            async with asyncio.timeout(CONNECT_SECONDS):
                from_pod, to_pod = await asyncio.open_connection(
                    format_ip(endpoint.ip), endpoint.port
                )
            writers.append(to_pod)
            # Without TCP keep-alives, the connection to a pod that vanished would stay for ever.
            to_pod.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            async with asyncio.TaskGroup() as directions:
                directions.create_task(_copy(from_client, to_pod))
                directions.create_task(_copy(from_pod, to_client))
            for writer in writers:
                writer.close()
            # A socket counts against the limit until its peer has read all that is buffered.
            for writer in writers:
                await writer.wait_closed()
        # uvloop raises RuntimeError for a write to a connection that has just been lost.
        except* (OSError, RuntimeError) as errors:
            log.debug("relaying to %s: %r", endpoint, errors.exceptions[0])
        finally:
            self._connections_left += 1
            for writer in writers:
                _reset(writer)


async def _copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    while data := await reader.read(_CHUNK):
        writer.write(data)
        await writer.drain()
    writer.write_eof()


def _reset(writer: asyncio.StreamWriter) -> None:
    """Close with a reset, so that the peer does not take a broken stream for a whole one."""
    if not writer.is_closing():
        connection = writer.get_extra_info("socket")
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)
        writer.transport.abort()
