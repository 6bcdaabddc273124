"""The HTTP server on the wire, over loopback."""

import asyncio
import http.client
import socket
import struct
import subprocess
import sys
from contextlib import ExitStack, closing

import pytest
import uvloop

from hack.testbed import wait
from kproxy.core.net import Address, parse_ip
from kproxy.serving import http as http_server
from kproxy.serving.files import FileBudget
from kproxy.serving.http import HttpServer
from kproxy.serving.listener import Listener
from kproxy.serving.messages import respond_text

ANY_PORT = Address(parse_ip("127.0.0.1"), 0)
GET = b"GET / HTTP/1.1\r\n\r\n"


def echo_path(request):
    return respond_text(request.path)


def connect(handler, data):
    """A client that has sent this before the server accepts it."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        client = socket.create_connection(listener.getsockname(), wait.DEADLINE)
        client.sendall(data)
        HttpServer(handler).accept(listener.accept()[0], 80)
    return client


def read_all(client):
    with client, client.makefile("rb") as stream:
        return stream.read()


def exchange(handler, data):
    async def run():
        return await asyncio.to_thread(read_all, connect(handler, data))

    head, _, body = uvloop.run(run()).partition(b"\r\n\r\n")
    return head.decode().split("\r\n"), body


@pytest.mark.parametrize(
    ("line", "status", "body"),
    [
        (b"GET /a?b#c HTTP/1.1", "HTTP/1.1 200 OK", b"/a"),
        (b"GET /%61%ff HTTP/1.0", "HTTP/1.0 200 OK", "/a\ufffd".encode()),
        (b"GET //a/b HTTP/1.1", "HTTP/1.1 200 OK", b"//a/b"),
        (b"GET http://[::1]:80/a?b HTTP/1.1", "HTTP/1.1 200 OK", b"/a"),
        (b"GET http://a HTTP/1.1", "HTTP/1.1 200 OK", b"/"),
        (b"OPTIONS * HTTP/1.1", "HTTP/1.1 200 OK", b""),
        (b"GET  /a  HTTP/1.1 ", "HTTP/1.1 200 OK", b"/a"),
        ("GET /é HTTP/1.1".encode(), "HTTP/1.1 200 OK", "/é".encode()),
        (b"GET *a HTTP/1.1", "HTTP/1.1 400 Bad Request", b"400 Bad Request"),
        (b"GET a HTTP/1.1", "HTTP/1.1 400 Bad Request", b"400 Bad Request"),
        (b"GET /", "HTTP/1.1 400 Bad Request", b"400 Bad Request"),
        (b"PRI * HTTP/2.0", "HTTP/1.1 400 Bad Request", b"400 Bad Request"),
        (b"\x16\x03\x01\xff", "HTTP/1.1 400 Bad Request", b"400 Bad Request"),
        (b"GET /" + b"a" * 60_000, "HTTP/1.1 400 Bad Request", b"400 Bad Request"),
        (b"GET http://" + b"a" * 60_000, "HTTP/1.1 400 Bad Request", b"400 Bad Request"),
    ],
    ids=lambda value: ascii(value[:20]),
)
def test_the_first_line_decides_the_answer(line, status, body):
    head, received = exchange(echo_path, line + b"\r\n\r\n")
    assert (head[0], received) == (status, body)
    assert {f"Content-Length: {len(body)}", "Connection: close"} < set(head)


@pytest.mark.parametrize(
    "rest",
    [
        b"Host: a\r\nConnection: Close\r\n\r\n",
        b"Host: a\r\nHost: b\r\n\r\n",
        b"Host: a\r\nno colon\r\n\r\n",
        b"Host: a\r\nA:" + b" " * 60_000 + b"\0\r\n\r\n",
        b"Host: a\r\n" + b"A: b\r\n" * 1000 + b"\r\n",
        b"Host: a\r\nContent-Length: 2\r\n\r\nhi",
        b"Host: a\r\nContent-Length: 9\r\n\r\n",
        b"Host: a\r\nTransfer-Encoding: chunked\r\n\r\nzz\r\n",
        b"Host: a\r\n\r\nGET /b HTTP/1.1\r\nHost: a\r\n\r\n",
    ],
    ids=lambda value: ascii(value[9:30]),
)
def test_an_unusual_request_is_answered_once_and_ends_the_connection(rest):
    head, body = exchange(echo_path, b"GET /a HTTP/1.1\r\n" + rest)
    assert (head[0], head[-1], body) == ("HTTP/1.1 200 OK", "Connection: close", b"/a")


def with_clients(handler, use):
    """Call `use` in a thread, with a function that connects an HTTP client to one server."""

    async def run():
        loop, server = asyncio.get_running_loop(), HttpServer(handler)

        def new_client():
            client = http.client.HTTPConnection(*listener.getsockname(), timeout=wait.DEADLINE)
            client.connect()
            client.auto_open = False
            loop.call_soon_threadsafe(server.accept, listener.accept()[0], 80)
            return clients.enter_context(closing(client))

        with socket.create_server(("127.0.0.1", 0)) as listener, ExitStack() as clients:
            await asyncio.to_thread(use, new_client)

    uvloop.run(run())


def get(client, path):
    client.request("GET", path)
    return client.getresponse().read().decode()


@pytest.mark.parametrize("repeats", [1, 5_000_000], ids=["small", "large"])
@pytest.mark.parametrize("late", [False, True])
def test_a_connection_carries_one_request_after_another(late, repeats):
    def handler(request):
        page = respond_text(request.path * repeats)
        return asyncio.ensure_future(asyncio.sleep(0, page)) if late else page

    def use(new_client):
        client = new_client()
        for path in ("/a", "/b", "/c"):
            assert get(client, path) == path * repeats

    with_clients(handler, use)


def test_the_connection_that_has_gone_longest_without_an_answer_makes_room(monkeypatch):
    monkeypatch.setattr(http_server, "MAX_CONNECTIONS", 2)

    def use(new_client):
        scraper, idle = new_client(), new_client()
        assert [get(idle, "/a"), get(scraper, "/b"), get(new_client(), "/c")] == ["/a", "/b", "/c"]
        assert idle.sock.recv(1) == b""
        assert get(scraper, "/d") == "/d"

    with_clients(echo_path, use)


def test_an_idle_connection_is_closed_in_the_end(monkeypatch):
    monkeypatch.setattr(http_server, "CONNECTION_SECONDS", 3600)
    monkeypatch.setattr(http_server, "KEEP_ALIVE_SECONDS", 0.01)

    def use(new_client):
        client = new_client()
        assert (get(client, "/a"), client.sock.recv(1)) == ("/a", b"")

    with_clients(echo_path, use)


def test_head_gives_the_length_without_the_body():
    head, body = exchange(echo_path, b"HEAD /abc HTTP/1.1\r\n\r\n")
    assert ("Content-Length: 4" in head, body) == (True, b"")


def test_a_request_that_has_arrived_is_answered_without_a_turn_of_the_loop():
    async def run():
        return read_all(connect(echo_path, GET))

    assert uvloop.run(run()).startswith(b"HTTP/1.1 200 OK")


def test_a_late_answer_may_be_larger_than_the_sockets_buffer():
    page = "0123456789" * 2_000_000

    def handler(request):
        return asyncio.ensure_future(asyncio.to_thread(respond_text, page))

    assert exchange(handler, GET)[1] == page.encode()


@pytest.mark.parametrize("late", [False, True])
def test_a_handler_that_fails_gives_status_500(late, caplog):
    def handler(request):
        return asyncio.ensure_future(asyncio.to_thread(int, "a")) if late else int("a")

    assert exchange(handler, GET)[0][0] == "HTTP/1.1 500 Internal Server Error"
    assert "cannot answer a request" in caplog.text


def test_an_answer_is_cancelled_when_its_client_resets():
    async def run():
        answer = asyncio.Future()
        with connect(lambda request: answer, GET) as client:
            client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        await asyncio.wait([answer], timeout=wait.DEADLINE / 2)
        return answer.cancelled()

    assert uvloop.run(run())


def test_a_listener_holds_a_file_of_its_allowance_only_while_it_is_open():
    async def run():
        files = FileBudget(1)
        with pytest.raises(OSError, match="Cannot assign"):
            Listener(Address(parse_ip("192.0.2.1"), 0), print, files)
        for _ in range(2):
            with closing(Listener(ANY_PORT, print, files)), pytest.raises(OSError, match="many"):
                Listener(ANY_PORT, print, files)

    uvloop.run(run())


def test_the_servers_do_not_import_aiohttp():
    modules = ", ".join(f"kproxy.serving.{name}" for name in ("health", "health_checks", "status"))
    code = f"import sys, {modules}; sys.exit('aiohttp' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
