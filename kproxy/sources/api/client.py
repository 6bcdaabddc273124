"""Requests to the API server. Every failure is an `ApiError` that says what to change."""

import asyncio
import json
import os
import time
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, aclosing, asynccontextmanager
from http import HTTPStatus
from typing import Any, NamedTuple
from urllib.parse import urlencode

from prometheus_client import CollectorRegistry

from kproxy import __version__
from kproxy.config.settings import ClientConnection
from kproxy.errors import KproxyError
from kproxy.sources.api import errors, kubeconfig, proxies
from kproxy.sources.api.answer import Answer
from kproxy.sources.api.credentials import Credentials, Identity
from kproxy.sources.api.errors import ApiError, TimedOut
from kproxy.sources.api.flow_control import RateLimiter, retry_when_busy
from kproxy.sources.api.formats import negotiation
from kproxy.sources.api.formats.base import MalformedResponse
from kproxy.sources.api.formats.json import JSON
from kproxy.sources.api.metrics import RequestMetrics
from kproxy.sources.api.transport import Request, Transport
from kproxy.sources.api.urls import ServerUrl, ascii_host, quote_path

# The server may queue a request for 15 s, and itself gives up on one after 60 s.
ANSWER_TIMEOUT = 65.0
# As with client-go's PINGs: how long a connection may be silent, and how long a probe may take.
PROBE_AFTER = 30.0
PROBE_TIMEOUT = 15.0
MAX_BODY = 16 << 20
_MAX_ERROR_BODY = 64 << 10

Query = Mapping[str, str]


class _Call(NamedTuple):
    """A request, before it has credentials and a transport."""

    method: str
    path: str
    query: Query
    accept: str
    body: bytes = b""


# API Priority and Fairness never queues /livez.
_PROBE = _Call("GET", "/livez", {"exclude": "etcd"}, "*/*")


class Client:
    """An authenticated, rate-limited HTTP client for one API server. `connect` makes one."""

    def __init__(self, connection: ClientConnection, registry: CollectorRegistry | None) -> None:
        self._cluster, self._user = kubeconfig.find(connection, or_pod=True)
        self.server: str = self._cluster.server
        self.streams_lists = connection.watch_list
        self.credentials = Credentials(self._cluster, self._user)
        self._url = ServerUrl.parse(self.server)
        self._proxy = proxies.choose(self._cluster, os.environ)
        self._accept = negotiation.accept(connection)
        self._limiter = RateLimiter(connection.qps, connection.burst)
        self._metrics = RequestMetrics(registry)
        self._transport = Transport()
        self._verified_url = _verified_url(self._url, self._cluster.tls_server_name)
        # Whether the last answer came over HTTP/2, where `keep_alive` finds a dead connection.
        self.uses_http2 = False

    @property
    def alive_at(self) -> float:
        """The `time.monotonic()` of the shared connection's last sign of life, or 0."""
        return self._transport.received_at if self.uses_http2 else 0

    async def aclose(self) -> None:
        await self._transport.aclose()

    async def get(self, path: str, query: Query | None = None) -> Any:
        call = _Call("GET", path, query or {}, JSON.media_type)
        return await retry_when_busy(lambda: self._json(call))

    async def post(self, path: str, body: object) -> Any:
        return await self._json(_Call("POST", path, {}, JSON.media_type, json.dumps(body).encode()))

    def list(self, path: str, query: Query) -> AbstractAsyncContextManager[Answer]:
        return self._measured(_Call("GET", path, query, self._accept))

    def watch(self, path: str, query: Query) -> AbstractAsyncContextManager[Answer]:
        """Open a watch. As in client-go, it is neither rate-limited nor timed in the metrics."""
        call = _Call("GET", path, {**query, "watch": "true"}, self._accept)
        return self._exchange(call, ANSWER_TIMEOUT)

    async def keep_alive(self) -> None:
        """Probe a silent HTTP/2 connection, and fail its watches if it is dead. Never returns."""
        while True:
            heard = self._transport.received_at
            remaining = heard + PROBE_AFTER - time.monotonic()
            await asyncio.sleep(remaining if remaining > 0 else PROBE_AFTER)
            if self._transport.received_at != heard or not self._transport.has_http2_streams:
                continue
            try:
                async with self._exchange(_PROBE, PROBE_TIMEOUT) as answer:
                    await answer.read(_MAX_ERROR_BODY)
            except ApiError as error:  # even a refusal shows that the connection works
                if isinstance(error, TimedOut) and self._transport.received_at == heard:
                    self._transport.abort("no answer in time")

    async def _json(self, call: _Call) -> Any:
        async with self._measured(call) as answer:
            body = await answer.read(MAX_BODY + 1)
        if len(body) > MAX_BODY:
            raise errors.malformed_response(self.server, f"an answer over {MAX_BODY >> 20} MiB")
        try:
            return json.loads(body)
        except (ValueError, RecursionError):
            raise errors.malformed_response(self.server, "an answer that is not JSON") from None

    @asynccontextmanager
    async def _measured(self, call: _Call) -> AsyncIterator[Answer]:
        labels = self._url.host_and_port, call.method
        self._metrics.throttled.labels(*labels).observe(await self._limiter.wait())
        self._metrics.sent.labels(*labels).observe(len(call.body))
        start, answer = time.monotonic(), None
        try:
            async with self._exchange(call, ANSWER_TIMEOUT) as answer:
                yield answer
        finally:
            self._metrics.duration.labels(*labels).observe(time.monotonic() - start)
            self._metrics.received.labels(*labels).observe(answer.size if answer else 0)

    @asynccontextmanager
    async def _exchange(self, call: _Call, seconds: float) -> AsyncIterator[Answer]:
        """Send a request. The headers may take `seconds`, and the body as long again."""
        labels = self._url.host_and_port, call.method
        request = self._request(call, await self.credentials.current())
        async with AsyncExitStack() as stack:
            try:
                response = await stack.enter_async_context(self._transport.send(request, seconds))
            except OSError as error:
                self._metrics.requests.labels("<error>", *labels).inc()
                raise self._unreachable(error) from error
            self._metrics.requests.labels(response.status, *labels).inc()
            self.uses_http2 = response.is_http2
            answer = Answer(response, seconds, self._unreachable)
            if response.status == HTTPStatus.UNAUTHORIZED:
                self.credentials.invalidate()
            try:
                if response.status >= HTTPStatus.MULTIPLE_CHOICES:
                    status = answer.format.status(await answer.read(_MAX_ERROR_BODY))
                    retry_after = response.headers.get("retry-after", "")
                    raise errors.from_status(self.server, status, response.status, retry_after)
                yield answer
            except MalformedResponse as error:
                raise errors.malformed_response(self.server, str(error)) from None
            except TimedOut:
                self._transport.retire(response)
                raise

    def _unreachable(self, error: OSError) -> ApiError:
        return errors.unreachable(self.server, self._proxy, error)

    def _request(self, call: _Call, identity: Identity) -> Request:
        query = f"?{urlencode(call.query)}" if call.query else ""
        verified, actual = self._verified_url.host_and_port, self._url.host_and_port
        return Request(
            call.method,
            f"{self._verified_url}{quote_path(call.path)}{query}",
            self._headers(call, identity.authorization),
            call.body,
            identity.tls,
            self._proxy,
            connect_to=f"{verified}:{actual}" if verified != actual else "",
        )

    def _headers(self, call: _Call, authorization: str) -> Sequence[tuple[str, str]]:
        headers = [
            ("Host", self._url.authority),
            ("Accept", call.accept),
            ("Accept-Encoding", "identity" if self._cluster.disable_compression else "gzip"),
            ("Content-Type", JSON.media_type if call.body else ""),
            ("User-Agent", f"kproxy/{__version__}"),
            ("Authorization", authorization),
            *self._user.impersonation(),
        ]
        return [(name, value) for name, value in headers if value]


def _verified_url(server: ServerUrl, tls_server_name: str) -> ServerUrl:
    """The URL to give libcurl, which checks the server's certificate against its host."""
    if not tls_server_name or server.scheme != "https":
        return server
    try:
        return server._replace(host=ascii_host(tls_server_name))
    except ValueError:
        raise KproxyError(
            f"{tls_server_name!r} is not a host name; correct the kubeconfig's tls-server-name"
        ) from None


@asynccontextmanager
async def connect(
    connection: ClientConnection, registry: CollectorRegistry | None = None
) -> AsyncIterator[Client]:
    """Check the kubeconfig and the credentials. The server need not be up yet."""
    async with aclosing(Client(connection, registry)) as client:
        await client.credentials.current()
        yield client
