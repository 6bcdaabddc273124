"""Connects kubernetes_asyncio to the API server, with kproxy's reading of the kubeconfig.

The library's own loader and session would lose what kubectl can do: impersonation, SOCKS, CIDRs
in NO_PROXY, renewed tokens, and any proxy or tls-server-name for an exec.
"""

import os
import ssl
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from http import HTTPStatus
from typing import Any

import aiohttp
import aiohttp_socks as socks
from kubernetes_asyncio.client import ApiClient, Configuration, CoreV1Api
from kubernetes_asyncio.stream import WsApiClient

from kproxy import __version__
from kproxy.config.settings import ClientConnection
from kproxy.sources.api import errors, kubeconfig, proxies
from kproxy.sources.api.credentials import Credentials
from kproxy.sources.api.formats.json import JSON
from kproxy.sources.api.tls import Tls

TIMEOUT = aiohttp.ClientTimeout(total=300, sock_connect=10)
# PINGs keep a load balancer from closing the connection of a command that prints nothing yet.
_PING_SECONDS = 30
_SOCKS_ERRORS = (socks.ProxyError, socks.ProxyConnectionError, socks.ProxyTimeoutError, EOFError)


class _TlsContext(ssl.SSLContext):
    """Verifies the server by tls-server-name, which aiohttp_socks has no parameter for."""

    server_name = ""

    def wrap_bio(self, *arguments: Any, **options: Any) -> ssl.SSLObject:
        if self.server_name:
            options["server_hostname"] = self.server_name
        return super().wrap_bio(*arguments, **options)


class ApiSession:
    """The library's clients for one API server and user."""

    def __init__(self, connection: ClientConnection) -> None:
        self._cluster, self._user = kubeconfig.find(connection, or_pod=True)
        self.server = self._cluster.server
        self._credentials = Credentials(self._cluster, self._user)
        self._proxy = proxies.choose(self._cluster, os.environ)
        self._address: object = None

    @asynccontextmanager
    async def clients(self) -> AsyncIterator[tuple[CoreV1Api, CoreV1Api]]:
        """Yield a client for plain requests, and one for WebSockets."""
        configuration = Configuration(host=self.server)
        async with self._open(await self._tls()) as session:
            clients = ApiClient(configuration), WsApiClient(configuration, heartbeat=_PING_SECONDS)
            for client in clients:
                await client.rest_client.close()
                client.rest_client.pool_manager = session
            yield CoreV1Api(clients[0]), CoreV1Api(clients[1])

    @contextmanager
    def explaining_errors(self) -> Iterator[None]:
        """Turn a failed connection into an `ApiError` that says what to check."""
        try:
            yield
        except (OSError, aiohttp.ClientError, *_SOCKS_ERRORS) as error:
            raise errors.unreachable(self.server, self._proxy, _cause(error)) from None

    async def _tls(self) -> Tls:
        """The user's certificates, with the bundle of authorities that verifies the server."""
        tls = (await self._credentials.current()).tls
        *earlier, last = (tls._replace(authority=bundle) for bundle in tls.bundles())
        for candidate in earlier:
            with suppress(errors.ApiError), self.explaining_errors():
                async with self._open(candidate) as session:
                    await session.get(f"{self.server}/version", middlewares=())
                return candidate
        return last

    def _open(self, tls: Tls) -> aiohttp.ClientSession:
        context = _TlsContext(ssl.PROTOCOL_TLS_CLIENT)
        context.server_name = self._cluster.tls_server_name
        tls.load_into(context)
        context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN  # Go trusts an intermediate too.
        if not tls.verify:
            context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        elif not tls.authority:
            context.load_default_certs()
        proxy = self._proxy
        connector: aiohttp.BaseConnector
        if proxy and proxy.startswith("socks5h:"):
            url = proxy.replace("socks5h:", "socks5:", 1)
            proxy, connector = None, socks.ProxyConnector.from_url(url, rdns=True, ssl=context)
        else:
            connector = aiohttp.TCPConnector(ssl=context)
        return aiohttp.ClientSession(
            connector=connector, proxy=proxy, timeout=TIMEOUT, middlewares=[self._send]
        )

    async def _send(
        self, request: aiohttp.ClientRequest, handler: aiohttp.ClientHandlerType
    ) -> aiohttp.ClientResponse:
        """Add the user's credentials to a request, and raise `ApiError` if it is refused."""
        request.headers["User-Agent"] = f"kproxy/{__version__}"
        # The first request is to the API server. A redirect elsewhere must not get credentials.
        self._address = self._address or (request.url.host, request.url.port)
        if self._address == (request.url.host, request.url.port):
            authorization = (await self._credentials.current()).authorization
            headers = [("Authorization", authorization), *self._user.impersonation()]
            request.headers.extend([(name, value) for name, value in headers if value])
        response = await handler(request)
        if response.status < HTTPStatus.BAD_REQUEST:
            return response
        status = JSON.status(await response.read())
        cause = errors.one_line(status.message or response.reason or "")
        raise errors.ApiError(
            f"the API server answered {response.status}: {cause}",
            response.status,
            status.details.retry_after_seconds,
        )


def _cause(error: Exception) -> OSError:
    if isinstance(error, aiohttp.ClientConnectorCertificateError):
        error = error.certificate_error
    elif isinstance(error, aiohttp.ClientHttpProxyError):  # Its text has the proxy's password.
        return ConnectionError(f"the proxy answered {error.status}")
    return error if isinstance(error, OSError) else ConnectionError(str(error))
