"""HTTP/2, against a loopback server that does what a real API server cannot be made to."""

import asyncio
import gzip
import json
import re
from collections import deque
from typing import NamedTuple

import pytest
from h2 import events
from h2.config import H2Configuration
from h2.connection import H2Connection
from h2.errors import ErrorCodes
from h2.settings import SettingCodes, Settings
from hyperframe.frame import GoAwayFrame

from kproxy.config.settings import ClientConnection
from kproxy.errors import KproxyError
from kproxy.sources.api import client as client_module
from kproxy.sources.api import source, transport
from kproxy.sources.api.client import connect
from kproxy.sources.api.reflector import Timing
from tests.sources import mock_api
from tests.sources.mock_api import MockApi, Recorder, asynchronous, running, service, until


class Exchange(NamedTuple):
    """A request, and the means to answer it."""

    peer: "Peer"
    id: int
    headers: dict
    body: bytearray

    def head(self, status="200", *headers):
        self.peer.h2.send_headers(self.id, [(":status", status), *headers])
        self.peer.flush()

    def data(self, data, *, end=False):
        self.peer.h2.send_data(self.id, data, end_stream=end, pad_length=3)
        self.peer.flush()

    def answer(self):
        self.head()
        self.data(b"{}", end=True)

    def reset(self, code):
        self.peer.h2.reset_stream(self.id, code)
        self.peer.flush()

    def go_away(self, last):
        self.peer.transport.write(GoAwayFrame(last_stream_id=last).serialize())


class Peer(asyncio.Protocol):
    """The server's end of one connection."""

    def __init__(self, server):
        self.closed = False
        self.h2 = H2Connection(H2Configuration(client_side=False, header_encoding="utf-8"))
        self.h2.local_settings = Settings(client=False, initial_values=server.settings)
        self._server, self._exchanges = server, {}

    def connection_made(self, transport):
        self.transport = transport
        self._server.peers.append(self)
        self.h2.initiate_connection()
        self.flush()

    def connection_lost(self, _):
        self.closed = True

    def data_received(self, data):
        for event in self.h2.receive_data(data):
            if isinstance(event, events.RequestReceived):
                exchange = Exchange(self, event.stream_id, dict(event.headers), bytearray())
                self._exchanges[event.stream_id] = exchange
            elif isinstance(event, events.DataReceived):
                self._exchanges[event.stream_id].body.extend(event.data)
                self.h2.acknowledge_received_data(len(event.data), event.stream_id)
            elif isinstance(event, events.StreamEnded):
                self._server.handle(self._exchanges[event.stream_id])
        self.flush()

    def flush(self):
        self.transport.write(self.h2.data_to_send())


class Server:
    """Handles requests by its script while there is one, and then answers `{}`."""

    peer_class = Peer

    def __init__(self, tls, folder):
        self.peers, self.requests, self.script, self.settings = [], [], deque(), {}
        self._tls, self._folder = tls, folder
        tls.set_alpn_protocols(["h2"])

    async def __aenter__(self):
        loop = asyncio.get_running_loop()
        self._listener = await loop.create_server(
            lambda: self.peer_class(self), "127.0.0.1", ssl=self._tls
        )
        self.port = self._listener.sockets[0].getsockname()[1]
        return self

    async def __aexit__(self, *_):
        self._listener.close()

    def handle(self, exchange):
        self.requests.append(exchange)
        (self.script.popleft() if self.script else Exchange.answer)(exchange)

    def connect(self, user=None, **cluster):
        return connect(write_kubeconfig(self._folder, self.port, user, **cluster))


def write_kubeconfig(folder, port, user=None, **cluster):
    cluster = {"server": f"https://127.0.0.1:{port}", "certificate-authority": "ca.crt"} | cluster
    config = {"clusters": [{"cluster": cluster}], "users": [{"user": user}]}
    (folder / "config").write_text(json.dumps(config))
    return ClientConnection(kubeconfig=folder / "config", qps=-1)


@pytest.fixture
def server(server_tls, tmp_path):
    return Server(server_tls, tmp_path)


def watch(client):
    return client.watch("/things", {})


@asynchronous
async def test_requests_share_a_connection(server):
    server.script.append(Exchange.head)
    url = {"tls-server-name": "kubernetes"}
    async with server, server.connect({"token": "secret"}, **url) as client, watch(client):
        assert await asyncio.gather(*(client.get("/a b") for _ in range(5))) == [{}] * 5
    watching, getting, *_ = (request.headers for request in server.requests)
    assert len(server.peers) == 1
    assert watching[":authority"] == f"127.0.0.1:{server.port}"
    assert watching["accept"] == "application/vnd.kubernetes.protobuf, application/json"
    assert (getting[":path"], getting["authorization"]) == ("/a%20b", "Bearer secret")


@asynchronous
async def test_a_name_with_a_final_dot_matches_the_certificate(server):
    async with server, server.connect(**{"tls-server-name": "kubernetes."}) as client:
        assert await client.get("/") == {}


@asynchronous
async def test_an_answer_outlives_a_goaway_and_then_its_connection_closes(server):
    server.script.append(lambda exchange: (exchange.head(), exchange.go_away(exchange.id)))
    async with server, server.connect() as client:
        async with watch(client) as answer:
            await client.get("/")
            watching = server.requests[0]
            watching.data(b"late", end=True)
            assert await answer.read(100) == b"late"
        await until(lambda: watching.peer.closed)
        assert [peer.closed for peer in server.peers] == [True, False]


@pytest.mark.parametrize(
    "turn_away",
    [lambda request: request.go_away(0), lambda request: request.reset(ErrorCodes.REFUSED_STREAM)],
    ids=["goaway", "refused"],
)
@asynchronous
async def test_a_request_that_was_not_processed_is_sent_again_but_not_for_ever(server, turn_away):
    async with server, server.connect() as client:
        server.script.append(turn_away)
        assert await client.post("/", {"a": 1}) == {}
        assert [request.body for request in server.requests] == [b'{"a": 1}'] * 2
        server.script.extend([turn_away] * 10)
        with pytest.raises(KproxyError, match="cannot reach"):
            await client.get("/")


@pytest.mark.parametrize(
    ("fault", "expected"),
    [
        (lambda request: request.reset(ErrorCodes.INTERNAL_ERROR), "reset by server"),
        (lambda request: (request.head(), request.peer.transport.close()), "connection broke"),
        (lambda request: request.peer.transport.write(b"HTTP/1.1 200 OK"), "FRAME_SIZE_ERROR"),
        (lambda request: request.head("many"), "Invalid HTTP header"),
        (lambda request: None, "no answer in time"),
        (Exchange.head, "no answer in time"),
        (lambda r: (r.head("200", ("content-encoding", "gzip")), r.data(b"{}..")), "not gzip"),
    ],
)
@asynchronous
async def test_a_fault_is_named_and_the_next_request_works(server, monkeypatch, fault, expected):
    server.script.append(fault)
    async with server, server.connect() as client:
        with monkeypatch.context() as patch:
            if "in time" in expected:
                patch.setattr(client_module, "ANSWER_TIMEOUT", 0.05)
            with pytest.raises(KproxyError, match=expected):
                await client.get("/")
        assert await client.get("/") == {}


@asynchronous
async def test_other_traffic_does_not_prolong_the_wait_for_a_silent_answer(server, monkeypatch):
    monkeypatch.setattr(client_module, "ANSWER_TIMEOUT", 0.2)
    server.script.append(Exchange.head)
    async with server, server.connect() as client:
        silent = asyncio.create_task(client.get("/"))
        await until(lambda: server.requests)
        for _ in range(100):
            # As a server does when it has read the body of an Event.
            server.peers[0].h2.increment_flow_control_window(1)
            server.peers[0].flush()
            if (await asyncio.wait([silent], timeout=0.02))[0]:
                break
        assert "no answer in time" in str(silent.exception())


@asynchronous
async def test_a_connection_that_is_full_is_joined_by_another(server):
    server.settings[SettingCodes.MAX_CONCURRENT_STREAMS] = 1
    server.script.append(Exchange.head)
    async with server, server.connect() as client, watch(client):
        for _ in range(4):
            await client.get("/")
    assert [server.peers.index(request.peer) for request in server.requests] == [0, 1, 1, 1, 1]


@asynchronous
async def test_a_body_waits_for_the_servers_window(server):
    async with server, server.connect() as client:
        await client.post("/", "x" * 200_000)
    assert json.loads(server.requests[0].body) == "x" * 200_000


@asynchronous
async def test_an_unread_answer_holds_up_only_itself(server):
    def room():
        return unread.peer.h2.local_flow_control_window(unread.id)

    server.script.append(Exchange.head)
    async with server, server.connect() as client, watch(client) as answer:
        await client.get("/")
        unread, sent = server.requests[0], 0
        for _ in range(4):
            while room() > 16_004:
                unread.data(bytes(16_000))
                sent += 16_000
            assert await client.get("/") == {}
        assert transport.MAX_UNREAD < sent < 24 << 20  # libcurl's own window is 10 MiB
        assert await answer.read(sent) == bytes(sent)
        await until(lambda: room() > 16_004)


@asynchronous
async def test_a_burst_of_frames_is_read_though_the_connection_ends_with_it(server):
    def burst(request):
        request.head()
        for _ in range(500):
            request.peer.h2.send_data(request.id, b"x")
        request.data(b"", end=True)
        request.peer.transport.close()

    server.script.append(burst)
    async with server, server.connect() as client, watch(client) as answer:
        assert await answer.read(1000) == b"x" * 500


@asynchronous
async def test_a_watch_may_come_in_several_gzip_members(server):
    def members(request):
        request.head("200", ("content-encoding", "gzip"))
        request.data(gzip.compress(bytes(1 << 17)) + gzip.compress(b"a"))
        request.data(gzip.compress(b"b"), end=True)

    server.script.append(members)
    async with server, server.connect() as client, watch(client) as answer:
        assert await answer.read(1 << 20) == bytes(1 << 17) + b"ab"


@asynchronous
async def test_a_rotated_certificate_gets_a_new_connection(server, pki, tmp_path):
    def install(name):
        pem = (pki / f"{name}.crt").read_text() + (pki / f"{name}.key").read_text()
        (tmp_path / "me.pem").write_text(pem)

    install("alice")
    user = {"client-certificate": "me.pem", "client-key": "me.pem"}
    async with server, server.connect(user) as client:
        await client.get("/")
        install("bob")
        await client.get("/")
        certificate = server.requests[1].peer.transport.get_extra_info("peercert")
        assert certificate["subject"][0][0][1] == "bob"
        await until(lambda: server.peers[0].closed)


@pytest.mark.parametrize("source", ["tokenFile", "exec"])
@asynchronous
async def test_a_refused_token_is_replaced_on_the_same_connection(server, tmp_path, source):
    path = tmp_path / "token"

    def issue(token):
        path.write_text(json.dumps({"status": {"token": token}}) if source == "exec" else token)

    version = "client.authentication.k8s.io/v1"
    plugin = {"apiVersion": version, "command": "cat", "args": [str(path)]}
    issue("old")
    server.script.append(lambda request: (request.head("401"), request.data(b"", end=True)))
    async with server, server.connect({source: plugin if source == "exec" else "token"}) as client:
        with pytest.raises(KproxyError, match="renew the token"):
            await client.get("/")
        issue("new")
        await client.get("/")
    sent = [request.headers["authorization"] for request in server.requests]
    assert (sent, len(server.peers)) == (["Bearer old", "Bearer new"], 1)


@asynchronous
async def test_a_redirect_is_followed_without_the_token(server):
    def redirect(request):
        request.head("307", ("location", f"{elsewhere.url}/version"))
        request.data(b"moved", end=True)

    server.script.append(redirect)
    async with server, MockApi() as elsewhere, server.connect({"token": "secret"}) as client:
        assert await client.get("/version")
    [followed] = elsewhere.requests
    assert "Authorization" not in followed.headers
    assert followed.headers["Host"] == elsewhere.host


@asynchronous
async def test_a_redirect_cannot_lead_out_of_http(server, tmp_path):
    def redirect(request):
        request.head("307", ("location", f"file://{tmp_path}/config"))
        request.data(b"", end=True)

    server.script.append(redirect)
    async with server, server.connect() as client:
        with pytest.raises(KproxyError, match='"file" is disabled'):
            await client.get("/version")


class Gateway(Server):
    """Answers lists and probes, and leaves watches open and silent, whatever their timeout."""

    def handle(self, exchange):
        self.requests.append(exchange)
        exchange.head()
        if "watch=true" not in exchange.headers[":path"]:
            exchange.data(b'{"metadata":{"resourceVersion":"1"},"items":[]}', end=True)

    def watches(self):
        return [r for r in self.requests if re.search("/services.*watch=true", r.headers[":path"])]

    def timeouts(self):
        paths = (watch.headers[":path"] for watch in self.watches())
        return [int(re.search(r"timeoutSeconds=(\d+)", path)[1]) for path in paths]


@asynchronous
async def test_a_dead_server_behind_a_live_gateway_is_noticed(
    server_tls, tmp_path, monkeypatch, caplog
):
    monkeypatch.setattr(source, "TIMING", Timing(quiet_watch=(1, 1), grace=0, retry=(0, 0)))
    monkeypatch.setattr(client_module, "PROBE_AFTER", 0.1)
    gateway = Gateway(server_tls, tmp_path)
    async with (
        gateway,
        gateway.connect() as client,
        running(source.ApiSource(client, "mine").follow(Recorder())),
    ):
        await until(lambda: len(gateway.watches()) == 2)
        assert not caplog.messages  # so far, it may only be a quiet cluster
        await until(lambda: len(gateway.watches()) == 3)
    long, short, after = gateway.watches()
    assert long.peer is short.peer is not after.peer
    assert 300 <= gateway.timeouts()[0] <= 600
    assert gateway.timeouts()[1] == 1
    assert "no answer in time" in caplog.messages[0]


@asynchronous
async def test_watches_are_long_again_once_a_kind_has_events(server_tls, tmp_path):
    gateway = Gateway(server_tls, tmp_path)
    async with (
        gateway,
        gateway.connect() as client,
        running(source.ApiSource(client, "mine").follow(Recorder())),
    ):
        for number, body in enumerate([b"", mock_api.event("BOOKMARK", service("", "2"))]):
            await until(lambda number=number: gateway.watches()[number:])
            gateway.watches()[number].data(body, end=True)
        await until(lambda: gateway.watches()[2:])
    assert [seconds >= 300 for seconds in gateway.timeouts()] == [True, False, True]


@asynchronous
async def test_watches_do_not_wait_for_each_other_if_the_server_lacks_http2(server_tls, tmp_path):
    async def stay(client):
        async with watch(client):
            await all_open.wait()

    all_open = asyncio.Barrier(4)
    async with MockApi(server_tls) as api:
        api.script("watch", "things", *[mock_api.stream(then="hang")] * 4)
        async with connect(write_kubeconfig(tmp_path, api.host.partition(":")[2])) as client:
            await asyncio.gather(*(stay(client) for _ in range(4)))
    assert len(api.requests) == 4


@pytest.mark.parametrize("disabled", ["", "1"])
@asynchronous
async def test_without_http2_watches_are_short(server_tls, tmp_path, monkeypatch, disabled):
    monkeypatch.setenv("DISABLE_HTTP2", disabled)
    server_tls.set_alpn_protocols(["h2", "http/1.1"] if disabled else ["http/1.1"])
    async with MockApi(server_tls) as api:
        connection = write_kubeconfig(tmp_path, api.host.partition(":")[2])
        async with (
            connect(connection) as client,
            running(source.ApiSource(client, "mine").follow(Recorder())),
        ):
            await until(lambda: api.seen("watch", "services"))
    assert 45 <= int(api.seen("watch", "services")[0].query["timeoutSeconds"]) <= 50
