"""Small HTTP servers with limits on time, size and connections, so that no client can block them.

Each system call and each turn of the event loop may have to wait for a thread that holds the GIL.
So a request that has arrived is accepted, read and answered in one turn.
"""

import asyncio
import logging
import re
import socket
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from typing import TypeAlias

from kproxy.core.net import Address
from kproxy.errors import KproxyError
from kproxy.serving import files, messages
from kproxy.serving.listener import BIND_RETRY_SECONDS, Listener, cause
from kproxy.serving.messages import Request, Response

log = logging.getLogger(__name__)

# If a handler returns a future, that is cancelled when the client goes away.
Handler: TypeAlias = Callable[[Request], Response | asyncio.Future[Response]]

# How long a new connection has for its first request and the answer.
CONNECTION_SECONDS = 30
# How long a connection is kept after an answer. This outlasts the five minutes for which Prometheus
# keeps an idle one, so scrapes go on when a full conntrack table drops new connections.
KEEP_ALIVE_SECONDS = 330
# Beyond this many, the connection that has gone longest without an answer is closed.
MAX_CONNECTIONS = 256
MAX_HEAD_BYTES = 64 << 10
# Fewer connections are kept if they would take more than this of the spare files.
_SHARE_OF_FILES = 1 / 16

_BLANK_LINE = re.compile(rb"\n\r?\n")


class _Connection:
    """One client's connection. While it is open, a timer in `deadlines` is set to close it."""

    def __init__(
        self,
        client: socket.socket,
        port: int,
        handler: Handler,
        deadlines: "dict[_Connection, asyncio.TimerHandle]",
    ) -> None:
        self._socket, self._port, self._handler, self._deadlines = client, port, handler, deadlines
        self._loop = asyncio.get_running_loop()
        self._head = bytearray()
        self._answer: asyncio.Future[Response] | None = None
        self._unsent = memoryview(b"")
        self._keep_alive = self._closed = False

    def start(self) -> None:
        """Read and answer what has already arrived. For most probes that is the whole exchange."""
        self._read()
        if not self._closed and self not in self._deadlines:
            self._keep(CONNECTION_SECONDS)

    def close(self) -> None:
        self._closed = True
        if self._answer:
            self._answer.cancel()
        self._forget()
        self._socket.close()

    def _keep(self, seconds: float) -> None:
        self._deadlines[self] = self._loop.call_later(seconds, self.close)
        self._loop.add_reader(self._socket.fileno(), self._read)

    def _forget(self) -> None:
        self._loop.remove_reader(self._socket.fileno())
        self._loop.remove_writer(self._socket.fileno())
        if deadline := self._deadlines.pop(self, None):
            deadline.cancel()

    def _read(self) -> None:
        try:
            data = self._socket.recv(MAX_HEAD_BYTES, socket.MSG_DONTWAIT)
        except BlockingIOError:
            return
        except OSError:
            self.close()
            return
        if not (self._answer or self._unsent):
            self._add_to_head(data)
            return
        # The client has pipelined a request, or closed its side as some probes do. It still gets
        # the answer that is under way.
        self._keep_alive = False
        if not data:
            self._loop.remove_reader(self._socket.fileno())

    def _add_to_head(self, data: bytes) -> None:
        searched = max(len(self._head) - 2, 0)
        self._head += data
        if _BLANK_LINE.search(self._head, searched, MAX_HEAD_BYTES):
            self._handle(messages.parse(bytes(self._head), self._port))
        elif not data or len(self._head) >= MAX_HEAD_BYTES:
            self.close()

    def _handle(self, request: Request | None) -> None:
        self._head.clear()
        self._keep_alive = bool(request and request.keep_alive)
        if request is None:
            self._send(messages.BAD_REQUEST, request)
        elif request.path == "*":
            # "OPTIONS *" asks only whether the server is there.
            self._send(Response(200), request)
        else:
            self._answer_with(partial(self._handler, request), request)

    def _answer_with(
        self, make: Callable[[], Response | asyncio.Future[Response]], request: Request
    ) -> None:
        if self._closed:
            return
        try:
            answer = make()
        except Exception:
            log.exception("cannot answer a request for %r", request.path)
            answer = Response(500)
        if isinstance(answer, Response):
            self._send(answer, request)
        else:
            self._answer = answer
            answer.add_done_callback(lambda done: self._answer_with(done.result, request))

    def _send(self, response: Response, request: Request | None) -> None:
        self._answer, self._unsent = None, memoryview(messages.encode(response, request))
        self._write()

    def _write(self) -> None:
        try:
            self._unsent = self._unsent[self._socket.send(self._unsent, socket.MSG_DONTWAIT) :]
        except BlockingIOError:
            pass
        except OSError:
            self.close()
            return
        if self._unsent:
            self._loop.add_writer(self._socket.fileno(), self._write)
        elif self._keep_alive:
            # Even an empty view would keep the whole page in memory.
            self._unsent = memoryview(b"")
            self._forget()
            self._keep(KEEP_ALIVE_SECONDS)
        else:
            self.close()


class HttpServer:
    """One handler, and one budget of connections, for any number of listening sockets."""

    def __init__(self, handler: Handler) -> None:
        self._handler = handler
        self._max_connections = max(files.spare().reserve(_SHARE_OF_FILES, most=MAX_CONNECTIONS), 1)
        # The open connections, in the order in which they were accepted or last answered.
        self._deadlines: dict[_Connection, asyncio.TimerHandle] = {}
        self._release, self._retake = asyncio.Event(), asyncio.Event()

    def accept(self, client: socket.socket, port: int) -> None:
        """Serve a client that a `Listener` has accepted."""
        _Connection(client, port, self._handler, self._deadlines).start()
        if len(self._deadlines) > self._max_connections:
            next(iter(self._deadlines)).close()

    async def serve(self, what: str, address: Address, *, hard_fail: bool) -> None:
        """Listen until cancelled, waiting for the port if it is taken."""
        while True:
            with closing(await self._bind(what, address, hard_fail=hard_fail)):
                await self._release.wait()
            await self._retake.wait()
            hard_fail = False

    @contextmanager
    def released(self) -> Iterator[None]:
        """Have `serve` leave its port free for another program to take."""
        self._retake.clear()
        self._release.set()
        try:
            yield
        finally:
            self._release.clear()
            self._retake.set()

    async def _bind(self, what: str, address: Address, *, hard_fail: bool) -> Listener:
        warned = False
        while True:
            try:
                return Listener(address, self.accept, both_families=True)
            except OSError as error:
                problem = f"cannot serve {what} on {address}: {cause(error)}"
                if hard_fail:
                    raise KproxyError(problem) from None
                if not warned:
                    log.warning("%s; trying again every %d s", problem, BIND_RETRY_SECONDS)
                warned = True
                await asyncio.sleep(BIND_RETRY_SECONDS)
