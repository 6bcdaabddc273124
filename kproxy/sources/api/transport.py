"""HTTP requests, through libcurl.

libcurl connects, negotiates TLS and the version of HTTP, and handles proxies, redirects and GOAWAY.
This module turns its callbacks into a response that can be awaited. Faults are raised as `OSError`.
"""

import asyncio
import os
import ssl
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from http import HTTPStatus
from typing import NamedTuple
from urllib.parse import unquote_to_bytes, urlsplit

import pycurl

from kproxy.sources.api.tls import Tls

# This is client-go's timeout. It includes DNS, where each dead name server costs several seconds.
CONNECT_TIMEOUT = 30
# When this much of a response is unread, the transfer is paused.
MAX_UNREAD = 2 << 20
_MAX_REDIRECTS = 10
# Closing a pool blocks until its DNS lookups end, and an abandoned one can run for this long.
_LOOKUP_SECONDS = 120


class Request(NamedTuple):
    """One HTTP request."""

    method: str
    url: str
    headers: Sequence[tuple[str, str]]
    body: bytes
    tls: Tls
    proxy: str | None
    # "HOST:PORT:HOST:PORT": to connect to the second host and port in place of the first.
    connect_to: str = ""


class Response:
    """The response to a request, while it arrives."""

    def __init__(self, curl: pycurl.Curl, on_receive: Callable[[], None]) -> None:
        # By lower-case name.
        self.headers: dict[str, str] = {}
        self.is_connected = False
        self.is_http2 = False
        self._curl = curl
        self._on_receive = on_receive
        self._headers_ended = False
        self._unread = bytearray()
        self._paused = False
        self._ended = False
        self._error: OSError | None = None
        self._changed = asyncio.Event()
        curl.setopt(pycurl.PREREQFUNCTION, self._note_connected)
        curl.setopt(pycurl.HEADERFUNCTION, self._receive_header)
        curl.setopt(pycurl.WRITEFUNCTION, self._receive_body)

    @property
    def status(self) -> int:
        return int(self._curl.getinfo(pycurl.RESPONSE_CODE))

    async def connected(self) -> None:
        await self._until(lambda: self.is_connected)

    async def started(self) -> None:
        """Wait for the status and the headers."""
        await self._until(self._has_final_headers)
        if not self._has_final_headers():
            raise ConnectionError("its answer is not HTTP")

    async def read(self, limit: int) -> bytes:
        """What has arrived of the body, up to `limit` bytes. Empty at its end."""
        if self._paused and not (self._unread or self._ended):
            self._paused = False
            try:
                self._curl.pause(pycurl.PAUSE_CONT)
            except pycurl.error as error:
                self.end(_os_error(self._curl, error))
        await self._until(lambda: self._unread)
        data = bytes(self._unread[:limit])
        del self._unread[:limit]
        return data

    def end(self, error: OSError | None) -> None:
        """Mark the response as ended. `read` raises the error after the data that did arrive."""
        if not self._ended:
            self._ended, self._error = True, error
            self._changed.set()

    async def _until(self, condition: Callable[[], object]) -> None:
        while not (condition() or self._ended):
            self._changed.clear()
            await self._changed.wait()
        if self._error and not condition():
            raise self._error

    def _has_final_headers(self) -> bool:
        """Whether the final headers are in, not those of a redirect, a 1xx or a proxy's CONNECT."""
        redirect = self.status // 100 == 3 and self.headers.get("location")
        return self._headers_ended and self.status >= HTTPStatus.OK and not redirect

    def _note_connected(self, *_: object) -> int:
        self.is_connected = True
        self._changed.set()
        return int(pycurl.PREREQFUNC_OK)

    def _receive_header(self, line: bytes) -> None:
        self._on_receive()
        name, colon, value = line.decode("latin-1").partition(":")
        if name.startswith("HTTP/"):
            self.headers, self.is_http2, self._headers_ended = {}, name.startswith("HTTP/2"), False
        elif colon:
            self.headers[name.lower()] = value.strip()
        elif name.isspace():
            self._headers_ended = True
            self._changed.set()

    def _receive_body(self, data: bytes) -> int:
        self._on_receive()
        if len(self._unread) >= MAX_UNREAD:
            self._paused = True
            return int(pycurl.WRITEFUNC_PAUSE)  # libcurl offers the same data again later
        self._unread += data
        self._changed.set()
        return len(data)


class Transport:
    """Makes and keeps connections. With HTTP/2, all requests share one."""

    def __init__(self) -> None:
        # The `time.monotonic()` at which anything last arrived.
        self.received_at = 0.0
        # Each pool of connections, and the time from which it can be closed without blocking.
        self._pools: dict[pycurl.AsyncCurlMulti, float] = {}
        # The pool for new requests. The others only finish their responses.
        self._current: pycurl.AsyncCurlMulti | None = None
        self._responses: dict[Response, pycurl.AsyncCurlMulti] = {}
        # Requests connect one at a time, so that the next finds the HTTP/2 connection of the last.
        # With libcurl's PIPEWAIT they would wait for a whole watch if the server lacks HTTP/2.
        self._connecting = asyncio.Lock()
        self._tls: Tls | None = None
        self._bundles: list[bytes] = []

    @property
    def has_http2_streams(self) -> bool:
        return any(response.is_http2 for response in self._responses)

    @asynccontextmanager
    async def send(self, request: Request, seconds: float) -> AsyncIterator[Response]:
        """Send a request, and yield the response once its headers arrive, within `seconds`."""
        if request.tls != self._tls:
            self._tls, self._bundles, self._current = request.tls, request.tls.bundles(), None
        bundles = self._bundles
        for bundle in bundles:
            async with AsyncExitStack() as stack:
                response = None
                try:
                    async with asyncio.timeout(seconds):
                        async with self._connecting:
                            transfer = self._transfer(request, bundle)
                            response = await stack.enter_async_context(transfer)
                            await response.connected()
                        await response.started()
                except TimeoutError:
                    if response and response.is_connected:
                        self.retire(response)
                    raise
                except ssl.SSLError:
                    if bundle is bundles[-1]:
                        raise
                    continue
                if request.tls == self._tls:
                    # libcurl reuses a connection only for a request with the same bundle.
                    self._bundles = sorted(bundles, key=lambda other: other is not bundle)
                yield response
                return

    def retire(self, response: Response) -> None:
        """Send no more requests on this response's connection. A new one may fare better."""
        if self._responses[response] is self._current:
            self._current = None

    def abort(self, reason: str) -> None:
        """Fail every open response, and give up their connections."""
        self._current = None
        for response in self._responses:
            response.end(ConnectionError(reason))

    async def aclose(self) -> None:
        self.abort("the connection was closed")
        while self._pools:
            await self._pools.popitem()[0].aclose()

    @asynccontextmanager
    async def _transfer(self, request: Request, bundle: bytes) -> AsyncIterator[Response]:
        def finished(transfer: asyncio.Future[pycurl.Curl]) -> None:
            # A callback that is already scheduled still runs after the handle has been closed.
            if response in self._responses and not transfer.cancelled():
                error = transfer.exception()
                response.end(_os_error(curl, error) if error else None)

        curl = _handle(request, bundle)
        response = Response(curl, self._note_receipt)
        pool = self._current = self._current or pycurl.AsyncCurlMulti()
        self._pools.setdefault(pool, 0)
        transfer = pool.add_handle(curl)
        transfer.add_done_callback(finished)
        self._responses[response] = pool
        try:
            yield response
        finally:
            del self._responses[response]
            if not transfer.done():
                pool.remove_handle(curl)
            elif not transfer.cancelled():
                transfer.exception()  # or asyncio would log it as lost
            curl.close()
            if not response.is_connected and pool in self._pools:
                self._pools[pool] = time.monotonic() + _LOOKUP_SECONDS
            await self._close_unused_pools()

    async def _close_unused_pools(self) -> None:
        for pool in self._pools.keys() - {self._current, *self._responses.values()}:
            if self._pools[pool] < time.monotonic():
                del self._pools[pool]
                await pool.aclose()

    def _note_receipt(self) -> None:
        self.received_at = time.monotonic()


def _handle(request: Request, bundle: bytes) -> pycurl.Curl:
    options: dict[int, object] = {
        pycurl.URL: request.url,
        pycurl.HTTPHEADER: [f"{name}: {value}".encode() for name, value in request.headers],
        pycurl.CONNECT_TO: [request.connect_to] if request.connect_to else [],
        pycurl.CONNECTTIMEOUT: CONNECT_TIMEOUT,
        pycurl.NOSIGNAL: True,
        # The server's name may move to another address during the very outage being retried.
        pycurl.DNS_CACHE_TIMEOUT: 0,
        pycurl.FOLLOWLOCATION: True,
        pycurl.MAXREDIRS: _MAX_REDIRECTS,
        pycurl.PROTOCOLS: pycurl.PROTO_HTTP | pycurl.PROTO_HTTPS,
    }
    if request.method == "POST":
        options[pycurl.POSTFIELDS] = request.body
    if os.environ.get("DISABLE_HTTP2"):  # as in client-go
        options[pycurl.HTTP_VERSION] = pycurl.CURL_HTTP_VERSION_1_1
    # Empty values keep libcurl from reading the proxy variables, as its rules differ from Go's.
    options |= {pycurl.PROXY: "", pycurl.NOPROXY: ""}
    if request.proxy:
        proxy = urlsplit(request.proxy)
        options[pycurl.PROXY] = f"{proxy.scheme}://{proxy.netloc.rpartition('@')[2]}"
        if proxy.username:  # given apart, because libcurl's errors may quote the address
            options[pycurl.PROXYUSERNAME] = unquote_to_bytes(proxy.username)
            options[pycurl.PROXYPASSWORD] = unquote_to_bytes(proxy.password or "")
    # As in Go, an https proxy gets the same TLS settings as the server.
    for name, value in _tls_options(request.tls, bundle).items():
        options[getattr(pycurl, name)] = options[getattr(pycurl, f"PROXY_{name}")] = value
    curl = pycurl.Curl()
    for option, value in options.items():
        curl.setopt(option, value)
    return curl


def _tls_options(tls: Tls, bundle: bytes) -> dict[str, object]:
    # None unsets libcurl's own paths, which are those of the machine that built it.
    options: dict[str, object] = {"CAINFO": None, "CAPATH": None}
    if not tls.verify:
        options |= {"SSL_VERIFYPEER": False, "SSL_VERIFYHOST": False}
    elif bundle:
        options["CAINFO_BLOB"] = bundle
    else:
        system = ssl.get_default_verify_paths()
        options = {"CAINFO": system.cafile, "CAPATH": system.capath}
    if tls.certificate:
        options |= {"SSLCERT_BLOB": tls.certificate, "SSLKEY_BLOB": tls.key or tls.certificate}
    return options


def _os_error(curl: pycurl.Curl, error: BaseException) -> OSError:
    code, message = error.args[0], str(error.args[-1])
    match code:
        case pycurl.E_OPERATION_TIMEDOUT:
            return TimeoutError()
        case pycurl.E_PEER_FAILED_VERIFICATION:
            return ssl.SSLCertVerificationError(code, message)
        case pycurl.E_SSL_CONNECT_ERROR if "signature failure" in message:  # wrong CA of that name
            return ssl.SSLCertVerificationError(code, message)
        case pycurl.E_SSL_CONNECT_ERROR:
            return ssl.SSLError(code, message)
        case pycurl.E_COULDNT_CONNECT if curl.getinfo(pycurl.OS_ERRNO):
            message = os.strerror(curl.getinfo(pycurl.OS_ERRNO))
    return ConnectionError(message or f"the connection broke (libcurl's error {code})")
