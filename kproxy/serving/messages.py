"""HTTP/1 requests and responses, as far as probes and scrapes need them."""

import re
from collections.abc import Mapping
from email.utils import formatdate
from http import HTTPStatus
from string import punctuation
from typing import NamedTuple
from urllib.parse import quote, unquote

import h11

_MAX_HEAD_LINES = 100
# A path or a whole URL, with any query, or else `*`.
_TARGET = re.compile(r"(?:https?://[^/?#]*|(?=/|\*$))(?P<path>[^?#]*)")


class Request(NamedTuple):
    """The parts of a request that an answer depends on. No page reads a header or a body."""

    method: str
    # The path without the query. It is `*` in a request about the server as a whole.
    path: str
    version: str
    # The local port that the client connected to.
    port: int
    # Whether the connection can carry another request after this one.
    keep_alive: bool


class Response(NamedTuple):
    status: int
    headers: Mapping[str, str] = {}
    body: bytes = b""


def parse(head: bytes, port: int) -> Request | None:
    """Parse bytes that hold a request's whole head. None if it is no HTTP/1 request.

    Some load balancers' probes are typed by hand, and lack a Host or have a broken header. They
    are answered by their first line alone.
    """
    # Runs of spaces are shortened, as h11 can take half a minute to refuse a header with one.
    first, *rest = (b" ".join(line.split()) for line in head.split(b"\n")[:_MAX_HEAD_LINES])
    first = quote(first, safe=f"{punctuation} ").encode()
    return _parse([first, *rest], port) or _parse([first, b"Host:\nConnection: close\n\n"], port)


def _parse(lines: list[bytes], port: int) -> Request | None:
    parser = h11.Connection(h11.SERVER)
    parser.receive_data(b"\n".join(lines))
    try:
        request, _ = parser.next_event(), parser.next_event()
    except h11.RemoteProtocolError:
        return None
    if not isinstance(request, h11.Request) or not request.http_version.startswith(b"1."):
        return None
    if not (target := _TARGET.match(request.target.decode())):
        return None
    version = "1.0" if request.http_version == b"1.0" else "1.1"
    # A body or a pipelined request is never read, so either ends the connection.
    keep_alive = parser.their_state is h11.DONE and not parser.trailing_data[0]
    path = unquote(target["path"] or "/")
    return Request(request.method.decode(), path, version, port, keep_alive)


def encode(response: Response, request: Request | None) -> bytes:
    """Encode a response. As in Go it has the request's version, where h11 would write 1.1."""
    status, headers, body = response
    lines = (
        f"HTTP/{request.version if request else '1.1'} {status} {HTTPStatus(status).phrase}",
        *(f"{name}: {value}" for name, value in headers.items()),
        f"Content-Length: {len(body)}",
        f"Date: {formatdate(usegmt=True)}",
        *([] if request and request.keep_alive else ["Connection: close"]),
        "\r\n",
    )
    head = "\r\n".join(lines).encode()
    return head if request and request.method == "HEAD" else head + body


def respond(
    body: bytes, content_type: str, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    usual = {"Content-Type": content_type, "X-Content-Type-Options": "nosniff"}
    return Response(status, {**usual, **(headers or {})}, body)


def respond_text(text: str, status: int = 200) -> Response:
    return respond(text.encode(), "text/plain; charset=utf-8", status)


BAD_REQUEST = respond_text("400 Bad Request", 400)
NOT_FOUND = respond_text("404 page not found\n", 404)
