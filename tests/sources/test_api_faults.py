"""Following an API server that misbehaves."""

import asyncio
import logging
import random
from contextlib import asynccontextmanager
from itertools import pairwise

import pytest
from aiohttp import web
from prometheus_client import CollectorRegistry

from kproxy.config.settings import ClientConnection
from kproxy.core.objects import Key, Service, ServiceCIDR
from kproxy.errors import KproxyError
from kproxy.sources.api import client, events, flow_control, source, transport
from kproxy.sources.api import listing as api_listing
from kproxy.sources.api.flow_control import MAX_RETRY_AFTER, Backoff, Retries
from kproxy.sources.api.formats import json as json_format
from kproxy.sources.api.reflector import Timing
from tests.sources.mock_api import (
    MockApi,
    Recorder,
    asynchronous,
    encode,
    event,
    listing,
    refuse,
    reply,
    running,
    say_nothing,
    service,
    status,
    stream,
    until,
)

FAST = Timing(retry=(0.002, 0.01), retry_absent=(0.01, 0.01))
A, B, C = service("a", "1"), service("b", "2"), service("c", "3")


@pytest.fixture(autouse=True)
def _quick_and_alone(monkeypatch, tmp_path):
    monkeypatch.setattr(source, "TIMING", FAST)
    monkeypatch.setattr(events, "RETRY", FAST.retry)
    monkeypatch.setattr(flow_control, "BUSY_BACKOFF", FAST.retry)
    monkeypatch.delenv("KUBECONFIG", raising=False)
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)


def connect(api, registry=None, qps=-1, **options):
    return client.connect(ClientConnection(master=api.url, qps=qps, **options), registry)


@asynccontextmanager
async def following(api, registry=None, **options):
    sink = Recorder()
    async with (
        connect(api, registry, **options) as connected,
        running(source.ApiSource(connected, "node-a", registry).follow(sink)),
    ):
        yield sink


def versions(api, verb):
    return [request.query.get("resourceVersion") for request in api.seen(verb, "services")]


def warnings(caplog):
    ours = (record for record in caplog.records if record.name != "aiohttp.server")  # the mock's
    return [record.getMessage() for record in ours if record.levelno >= logging.WARNING]


# What might be caused by the position that a watch starts from.
WATCH_FAULTS = [
    *(refuse(code) for code in (404, 500, 503)),
    reply(b"<html>\nBad gateway\x1b[0m</html>", 502),
    stream(event("ADDED", B)[:30], then="end"),
    stream(event("ADDED", B)[:30], then="cut"),
    stream(then="end"),
]
REFUSALS_OF_THE_CLIENT = [
    refuse(401),
    refuse(403),
    refuse(429),
    stream(event("ERROR", status(429))),
]


@pytest.mark.parametrize(
    "faults", [[f] * 2 for f in WATCH_FAULTS] + [[f] * 4 for f in REFUSALS_OF_THE_CLIENT]
)
@asynchronous
async def test_a_failed_watch_resumes_from_its_bookmark_and_is_logged_once(faults, caplog):
    async with MockApi() as api:
        bookmark = event("BOOKMARK", {"metadata": {"resourceVersion": "7"}})
        api.script("list", "services", listing("1", A))
        api.script("watch", "services", stream(bookmark, event("ERROR", status(429))), *faults)
        api.script("watch", "services", stream(event("ADDED", C)))
        async with following(api) as sink:
            await until(lambda: "c" in sink.updates)
    assert sink.updates == ["a", "c"]
    assert versions(api, "list") == ["0"]
    assert versions(api, "watch") == ["1"] + ["7"] * (len(faults) + 1)
    [warning] = warnings(caplog)
    assert api.url in warning
    assert warning.isprintable()


@pytest.mark.parametrize("fault", [*WATCH_FAULTS, stream(event("ERROR", status(500)))])
@asynchronous
async def test_a_version_at_which_every_watch_fails_is_left_by_a_list(fault):
    async def watch(request):
        return await (fault if request.query["resourceVersion"] == "1" else stream())(request)

    async with MockApi() as api:
        api.script("list", "services", listing("1", A), listing("2", B))
        api.script("watch", "services", *[watch] * 3)
        async with following(api) as sink:
            await until(lambda: "2" in versions(api, "watch"))
    assert sink.objects[Service].keys() == {"b"}


@pytest.mark.parametrize(("ending", "lists"), [("hang", 2), ("cut", 1)])
@asynchronous
async def test_watches_that_hang_lead_to_a_list_but_idle_ones_that_are_cut_do_not(
    ending, lists, monkeypatch
):
    timing = FAST._replace(http1_watch=(1, 1), grace=-0.7 if ending == "hang" else 60, recovery=0)
    monkeypatch.setattr(source, "TIMING", timing)
    async with MockApi() as api:
        api.script("watch", "services", *[stream(then=ending)] * 3)
        async with following(api):
            await until(lambda: len(versions(api, "watch")) == 4)
    assert len(versions(api, "list")) == lists


@asynchronous
async def test_a_body_that_is_read_late_arrives_whole():
    body = random.randbytes(3 * transport.MAX_UNREAD)
    async with MockApi() as api, connect(api) as connected:
        api.script("list", "large", stream(body, then="end"))
        async with connected.list("/large", {}) as answer:
            for _ in range(20):
                await connected.get("/other")
            assert await answer.read(len(body) + 1) == body


@pytest.mark.parametrize(
    "fault",
    [
        refuse(410),
        stream(event("ERROR", status(410))),
        stream(event("ERROR", status(500))),
        refuse(504, causes=[{"reason": "ResourceVersionTooLarge"}]),
        stream(b"not an event\n"),
        stream(event("INVENTED", B)),
        stream(b"x" * 2000, then="hang"),
    ],
)
@asynchronous
async def test_lost_history_relists_and_delivers_only_the_differences(fault, monkeypatch):
    monkeypatch.setattr(json_format, "MAX_EVENT", 1000)
    async with MockApi() as api:
        api.script("list", "services", listing("5", A, B, C), listing("9", A, service("b", "8")))
        api.script("watch", "services", fault)
        async with following(api) as sink:
            await until(lambda: "9" in versions(api, "watch"))
    assert sink.updates == ["a", "b", "c", "b"]
    assert sink.objects[Service].keys() == {"a", "b"}
    assert sink.kinds_listed.count(Service) == 1
    assert versions(api, "list") == ["0", "5"]


@asynchronous
async def test_the_passing_refusals_of_a_starting_server_are_not_warned_of(caplog):
    async with MockApi() as api:
        api.script("list", "services", listing("5", A), listing("9", A))
        api.script("watch", "services", stream(then="cut"), refuse(403), refuse(410))
        async with following(api):
            await until(lambda: "9" in versions(api, "watch"))
    assert warnings(caplog) == []


@asynchronous
async def test_a_version_that_cannot_be_listed_falls_back_to_the_latest():
    async with MockApi() as api:
        api.script("list", "services", listing("5", A), refuse(410), listing("2", B))
        api.script("watch", "services", refuse(410))
        async with following(api) as sink:
            await until(lambda: "2" in versions(api, "watch"))
    assert versions(api, "list") == ["0", "5", None]
    assert sink.objects[Service].keys() == {"b"}


@pytest.mark.parametrize(
    "fault",
    [
        reply(b"{}"),
        reply(b""),
        reply(b"<html>Sign in</html>"),
        reply(encode(status(200))),
        stream(b'{"metadata":{"resourceVersion":"6"},"items":[' + encode(B), then="end"),
        stream(b'{"metadata":{"resourceVersion":"6"},"items":[' + encode(B), then="cut"),
    ],
)
@asynchronous
async def test_a_broken_list_neither_completes_nor_deletes(fault):
    async with MockApi() as api:
        go = asyncio.Event()
        whole = stream(go, encode({"metadata": {"resourceVersion": "5"}, "items": [A]}), then="end")
        api.script("list", "services", fault, whole, fault, say_nothing)
        api.script("watch", "services", refuse(410))
        async with following(api) as sink:
            await until(lambda: len(versions(api, "list")) == 2)
            assert Service not in sink.kinds_listed
            go.set()
            await until(lambda: len(versions(api, "list")) == 4)
    assert sink.objects[Service].keys() == {"a"}


@asynchronous
async def test_a_watch_that_ends_within_an_event_is_reported_as_that(caplog):
    caplog.set_level(logging.DEBUG, "kproxy")
    async with MockApi() as api:
        api.script("watch", "services", stream(event("ADDED", B)[:30], then="end"))
        async with following(api):
            await until(lambda: len(versions(api, "watch")) == 2)
    assert "half a watch event" in caplog.text


@asynchronous
async def test_a_list_is_delivered_while_it_arrives():
    async with MockApi() as api:
        body = encode({"metadata": {"resourceVersion": "3"}, "items": [A, B, C]})
        api.script("list", "services", stream(body[:-10], then="hang"))
        async with following(api) as sink:
            await until(lambda: sink.updates == ["a", "b"])
            assert Service not in sink.kinds_listed


@asynchronous
async def test_a_silent_peer_is_left_and_staleness_shows_the_gap(monkeypatch, caplog):
    caplog.set_level(logging.INFO)
    monkeypatch.setattr(source, "TIMING", FAST._replace(http1_watch=(1, 1), grace=0.3))
    monkeypatch.setattr(client, "ANSWER_TIMEOUT", 1)
    registry, go = CollectorRegistry(), asyncio.Event()

    def staleness():
        return registry.get_sample_value("kproxy_api_staleness_seconds", {"resource": "services"})

    async with MockApi() as api:
        api.script("watch", "services", stream(then="hang"), say_nothing, stream(go))
        async with following(api, registry):
            await until(lambda: len(api.seen("watch", "services")) >= 3)
            assert "no answer in time" in caplog.text
            assert staleness() > 2
            go.set()
            await until(lambda: staleness() < 1 and "again" in caplog.text)
    assert versions(api, "list") == ["0"]


def test_silence_is_noticed_soon_but_no_request_is_given_up_before_the_server_would():
    timing = Timing()
    assert client.PROBE_AFTER + client.PROBE_TIMEOUT < 60
    assert max(timing.http1_watch) + timing.grace < 60
    assert max(timing.quiet_watch) + timing.grace < 120
    assert min(timing.quiet_watch) > 60  # the interval of the server's bookmarks
    assert client.ANSWER_TIMEOUT > 60  # its --request-timeout


@asynchronous
async def test_a_watch_that_waits_in_the_servers_queue_is_not_given_up(monkeypatch):
    monkeypatch.setattr(source, "TIMING", FAST._replace(http1_watch=(1, 1), grace=0.1))

    async def queued(request):
        await asyncio.sleep(1.3)
        return await stream(event("ADDED", B))(request)

    async with MockApi() as api:
        api.script("watch", "services", stream(then="cut"), queued)
        async with following(api) as sink:
            await until(lambda: "b" in sink.updates)
    assert len(api.seen("watch", "services")) == 2


@asynchronous
async def test_the_watch_that_ends_an_outage_is_kept(monkeypatch, caplog):
    caplog.set_level(logging.INFO)
    monkeypatch.setattr(source, "TIMING", FAST._replace(recovery=0.05))
    async with MockApi() as api:
        api.script("watch", "services", refuse(429), refuse(429))
        async with following(api):
            await until(lambda: "again" in caplog.text)
    assert [int(r.query["timeoutSeconds"]) >= 45 for r in api.seen("watch", "services")] == [
        True
    ] * 3


def trickle(*pieces, pause=0.02):
    async def handle(request):
        response = web.StreamResponse()
        await response.prepare(request)
        for piece in pieces:
            await response.write(piece)
            await asyncio.sleep(pause)
        return response

    return handle


HEAD = b'{"metadata":{"resourceVersion":"5"},"items":['


@asynchronous
async def test_a_list_that_trickles_is_reported_and_then_asked_for_again(monkeypatch, caplog):
    monkeypatch.setattr(source, "TIMING", FAST._replace(slow_list=0.3))
    monkeypatch.setattr(client, "ANSWER_TIMEOUT", 0.6)
    async with MockApi() as api:
        api.script("list", "services", trickle(HEAD, *[b" "] * 100_000), listing("6", A))
        async with following(api) as sink:
            await until(lambda: Service in sink.kinds_listed)
    slow, given_up = warnings(caplog)
    assert "has not sent the whole list in 0.3 s, and the rules wait for it" in slow
    assert "no answer in time" in given_up


@asynchronous
async def test_a_slow_list_is_waited_for_while_it_brings_objects(monkeypatch):
    monkeypatch.setattr(client, "ANSWER_TIMEOUT", 0.6)
    monkeypatch.setattr(api_listing, "ANSWER_TIMEOUT", 0.6)
    items = [encode(service(f"s{number}", "1")) + b"," for number in range(50)]
    async with MockApi() as api:
        api.script("list", "services", trickle(HEAD, *items, encode(A), b"]}"))
        async with following(api) as sink:
            await until(lambda: Service in sink.kinds_listed)
    assert len(sink.objects[Service]) == 51


@asynchronous
async def test_a_watch_that_trickles_is_left(monkeypatch):
    monkeypatch.setattr(source, "TIMING", FAST._replace(http1_watch=(1, 1), grace=0))
    async with MockApi() as api:
        api.script("watch", "services", trickle(*[b" "] * 100_000), stream(event("ADDED", A)))
        async with following(api) as sink:
            await until(lambda: "a" in sink.updates)


@pytest.mark.parametrize("cut", [True, False], ids=["after a fault", "unannounced"])
@asynchronous
async def test_after_a_restore_of_etcd_everything_is_listed_again(cut, monkeypatch, caplog):
    monkeypatch.setattr(source, "TIMING", FAST._replace(restore_check=3600 if cut else 0.05))
    restored = service("a", "1", clusterIP="10.96.0.9")  # another object, under a known version
    async with MockApi() as api:
        api.script("list", "services", listing("9", A, B), listing("4", restored))
        api.script("revision", "services", listing("4"))
        api.script("watch", "services", stream(then="cut" if cut else "idle"))
        async with following(api) as sink:
            await until(lambda: "4" in versions(api, "watch") and api.seen("list", "nodes")[1:])
    assert {name: s.spec.cluster_ip for name, s in sink.objects[Service].items()} == {
        "a": "10.96.0.9"
    }
    assert versions(api, "list") == ["0", None]
    [warning] = warnings(caplog)
    assert "went back from revision 9 to 4" in warning


@pytest.mark.parametrize("answer", [listing("9"), listing("10"), listing("opaque"), refuse(503)])
@asynchronous
async def test_a_server_that_has_not_gone_back_is_not_listed_again(answer, monkeypatch):
    monkeypatch.setattr(source, "TIMING", FAST._replace(restore_check=0.02))
    async with MockApi() as api:
        api.script("list", "services", listing("9", A))
        api.script("revision", "services", *[answer] * 3)
        async with following(api):
            await until(lambda: len(api.seen("revision", "services")) > 3)
    assert versions(api, "list") == ["0"]


@asynchronous
async def test_a_command_waits_for_a_busy_server_but_not_for_ever():
    busy = refuse(429, headers={"Retry-After": "1"})
    async with MockApi() as api, connect(api) as connected:
        api.script("list", "services", busy, listing("1", A))
        assert len(await source.ApiSource(connected, "node-a").load()) == 1
        first, second = api.seen("list", "services")
        assert second.time - first.time > 0.99
        api.script("list", "busy", *[refuse(429)] * 21)
        with pytest.raises(KproxyError, match="answered 429"):
            await connected.get("/busy")
        assert await connected.get("/busy")


@asynchronous
async def test_retry_after_is_honoured_in_a_header_and_in_an_event():
    async with MockApi() as api:
        api.script("list", "services", refuse(429, headers={"Retry-After": "1"}))
        api.script("watch", "nodes", stream(event("ERROR", status(429, retryAfterSeconds=1))))
        async with following(api):
            await until(lambda: api.seen("list", "services")[1:] and api.seen("watch", "nodes")[1:])
    for first, second, *_ in (api.seen("list", "services"), api.seen("watch", "nodes")):
        assert second.time - first.time > 0.99


@asynchronous
async def test_a_watch_that_reconnects_wakes_the_others(monkeypatch):
    monkeypatch.setattr(Backoff, "delay", lambda *_: delays.pop(0) if delays else 3600)
    delays, back = [3600, 0], asyncio.Event()

    async def refuse_second(request):
        await back.wait()
        return await refuse(503)(request)

    async with MockApi() as api:
        api.script("watch", "services", refuse(503), stream(event("ADDED", A)))
        api.script("watch", "nodes", refuse_second)
        async with following(api) as sink:
            await until(lambda: delays == [0])
            back.set()
            await until(lambda: "a" in sink.updates)


@asynchronous
async def test_watches_that_keep_failing_wake_each_other_only_once():
    group = []
    one, other = Retries(Backoff(0, 0), group), Retries(Backoff(3600, 3600), group)
    await one.wait()
    async with running(other.wait()) as waiting:
        await asyncio.sleep(0)
        one.reconnected()
        await waiting
    async with running(other.wait()) as waiting:
        await one.wait()
        one.reconnected()
        assert not (await asyncio.wait([waiting], timeout=0.02))[0]
        one.recovered()
        await waiting


def end_of_list(version):
    annotations = {"k8s.io/initial-events-end": "true"}
    return event("BOOKMARK", {"metadata": {"resourceVersion": version, "annotations": annotations}})


@asynchronous
async def test_a_streaming_list_is_whole_only_at_its_bookmark_and_replaces_the_last(caplog):
    go, gone = asyncio.Event(), event("ERROR", status(410))
    early = event("BOOKMARK", {"metadata": {"resourceVersion": "2"}})
    first = stream(event("ADDED", B), early, event("ADDED", A), go, end_of_list("5"), gone)
    async with MockApi() as api:
        second = stream(event("ADDED", B), end_of_list("9"), then="cut")
        api.script("watch", "services", first, second)
        async with following(api, watch_list=True) as sink:
            await until(lambda: "a" in sink.updates)
            assert Service not in sink.kinds_listed
            go.set()
            await until(lambda: "9" in versions(api, "watch"))
    asked = [request.query.get("sendInitialEvents") for request in api.seen("watch", "services")]
    assert (asked[:3], versions(api, "watch")[:3]) == (["true", "true", None], ["0", "5", "9"])
    assert (sink.updates, sink.objects[Service].keys()) == (["b", "a"], {"b"})
    assert versions(api, "list") == warnings(caplog) == []


@pytest.mark.parametrize(
    "fault",
    [
        refuse(422),
        stream(event("ERROR", status(500))),
        stream(event("ADDED", C), then="end"),
        stream(event("ADDED", C), then="hang"),
    ],
    ids=["gate off", "old etcd", "no end", "ignored"],
)
@asynchronous
async def test_a_streaming_list_that_fails_gives_way_to_a_plain_one(fault, monkeypatch, caplog):
    monkeypatch.setattr(source, "TIMING", FAST._replace(streaming_pause=0.05))
    async with MockApi() as api:
        api.script("watch", "services", fault)
        api.script("list", "services", listing("5", A))
        async with following(api, watch_list=True) as sink:
            await until(lambda: "5" in versions(api, "watch"))
    assert sink.objects[Service].keys() == {"a"}
    assert (versions(api, "list"), warnings(caplog)) == (["0"], [])


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, "application/vnd.kubernetes.protobuf, application/json"),
        ({"content_type": "application/json"}, "application/json"),
        ({"content_type": "application/cbor"}, "application/json"),
        (
            {"accept_content_types": "application/json, */*,application/vnd.kubernetes.protobuf"},
            "application/json, application/vnd.kubernetes.protobuf",
        ),
    ],
)
@asynchronous
async def test_only_formats_that_can_be_read_are_asked_for(options, expected):
    async with MockApi() as api, following(api, **options):
        await until(lambda: api.seen("watch", "services"))
    assert {request.headers["Accept"] for request in api.requests} == {expected}


def test_backoff_doubles_with_jitter_up_to_its_limit():
    backoff = Backoff(1, 8)
    delays = [backoff.delay() for _ in range(6)]
    assert all(top / 2 <= d <= top for d, top in zip(delays, [1, 2, 4, 8, 8, 8], strict=True))
    assert len(set(delays[3:])) == 3
    backoff.reset()
    assert backoff.delay(retry_after=1e9) <= MAX_RETRY_AFTER + 1


@asynchronous
async def test_an_outage_of_every_watch_is_one_warning_that_names_the_address(caplog):
    registry = CollectorRegistry()
    async with MockApi() as api:
        labels = {"code": "<error>", "host": api.host, "method": "GET"}
    async with following(api, registry):
        await until(
            lambda: (registry.get_sample_value("rest_client_requests_total", labels) or 0) > 20
        )
    [warning] = warnings(caplog)
    assert f"cannot reach the API server at {api.url}" in warning
    assert "--master" in warning


@asynchronous
async def test_a_server_that_cannot_select_by_cluster_ip_is_asked_without(caplog):
    async with MockApi() as api:
        api.script("list", "services", refuse(400), listing("1", A))
        async with following(api) as sink:
            await until(lambda: api.seen("watch", "services"))
    requests = api.seen("list", "services") + api.seen("watch", "services")
    assert ["fieldSelector" in request.query for request in requests] == [True, False, False]
    assert sink.objects[Service].keys() == {"a"}
    assert not warnings(caplog)


@pytest.mark.parametrize("code", [404, 403])
@asynchronous
async def test_absent_service_cidrs_count_as_listed_until_they_appear(code, caplog):
    caplog.set_level(logging.INFO)
    async with MockApi() as api:
        go = asyncio.Event()
        cidr = {"metadata": {"name": "main", "resourceVersion": "4"}}
        body = encode({"metadata": {"resourceVersion": "4"}, "items": [cidr]})
        api.script("list", "servicecidrs", *[refuse(code)] * 3, stream(go, body, then="end"))
        async with following(api) as sink:
            await until(sink.is_listed)
            go.set()
            await until(lambda: sink.objects[ServiceCIDR])
    assert sink.kinds_listed.count(ServiceCIDR) == 1
    assert sum("going without servicecidrs" in message for message in caplog.messages) == 1
    assert not warnings(caplog)


@asynchronous
async def test_service_cidrs_outlast_a_passing_refusal():
    async with MockApi() as api:
        api.script("list", "servicecidrs", listing("4", {"metadata": {"name": "main"}}))
        api.script("watch", "servicecidrs", refuse(403))
        async with following(api) as sink:
            await until(lambda: len(api.seen("watch", "servicecidrs")) == 2)
    assert sink.objects[ServiceCIDR].keys() == {"main"}


@asynchronous
async def test_an_undecodable_object_is_skipped_and_can_still_be_deleted(caplog):
    async with MockApi() as api:
        api.script("list", "services", listing("3", A, service("b\nad", "2", ports=7), C))
        changes = [
            event("MODIFIED", service("a", "4", ports="x")),
            event("DELETED", service("c", "5", ports="x")),
            event("ADDED", service("d", "6")),
        ]
        api.script("watch", "services", stream(*changes))
        async with following(api) as sink:
            await until(lambda: "d" in sink.updates)
    assert sink.objects[Service].keys() == {"a", "d"}
    first, second = warnings(caplog)
    assert first.startswith(r"skipping Service 'default/b\nad'")
    assert "spec.ports" in second


@asynchronous
async def test_a_fault_in_the_sink_ends_following():
    class Broken(Recorder):
        def update(self, obj):
            raise OSError("not the network's")

    async with MockApi() as api, connect(api) as connected:
        api.script("list", "services", listing("1", A))
        with pytest.raises(ExceptionGroup) as raised:
            await source.ApiSource(connected, "node-a").follow(Broken())
    assert raised.group_contains(OSError, match="not the network's")


@asynchronous
async def test_loading_tolerates_absent_service_cidrs_but_no_other_fault():
    async with MockApi() as api, connect(api) as connected:
        api.script("list", "services", listing("2", A, service("b", "2", ports=7)), refuse(503))
        api.script("list", "servicecidrs", refuse(404))
        api_source = source.ApiSource(connected, "node-a")
        assert [obj.key.name for obj in await api_source.load()] == ["a"]
        with pytest.raises(KproxyError, match="answered 503"):
            await api_source.load()


@asynchronous
async def test_loading_asks_an_older_server_again_but_only_once():
    async with MockApi() as api, connect(api) as connected:
        api.script("list", "services", refuse(400), listing("2", A), refuse(400), refuse(400))
        api_source = source.ApiSource(connected, "node-a")
        assert [obj.key.name for obj in await api_source.load()] == ["a"]
        with pytest.raises(KproxyError, match="answered 400"):
            await api_source.load()


@asynchronous
async def test_requests_beyond_the_burst_are_paced():
    registry = CollectorRegistry()
    async with MockApi() as api, connect(api, registry, qps=20, burst=3) as connected:
        start = asyncio.get_running_loop().time()
        await asyncio.gather(*(connected.get("/x") for _ in range(9)))
        assert asyncio.get_running_loop().time() - start > 6 / 20 - 0.01
    labels = {"host": api.host, "verb": "GET", "le": "0.005"}
    assert (
        registry.get_sample_value("rest_client_rate_limiter_duration_seconds_bucket", labels) >= 3
    )


@asynchronous
async def test_an_event_is_retried_after_a_passing_fault_and_dropped_after_a_refusal(caplog):
    async with MockApi() as api, connect(api) as connected:
        busy = refuse(503, headers={"Retry-After": "1"})
        api.script("create", "events", busy, refuse(409), refuse(403), refuse(403))
        recorder = events.EventRecorder(connected, "node-a")
        for reason in ("Retried", "Refused", "RefusedToo", "Sent"):
            recorder.node_event(reason, "")
        async with running(recorder.run()):
            await until(lambda: len(api.requests) == 5)
    assert [a.body == b.body for a, b in pairwise(api.requests)] == [True, False, False, False]
    assert api.requests[1].time - api.requests[0].time > 0.99
    [warning] = warnings(caplog)
    assert "cannot post the Event Refused" in warning


@asynchronous
async def test_events_beyond_the_queue_are_dropped_but_may_be_recorded_later(monkeypatch):
    monkeypatch.setattr(events, "MAX_QUEUED", 2)
    async with MockApi() as api, connect(api) as connected:
        recorder = events.EventRecorder(connected, "node-a")
        for name in "abcd":
            recorder.service_warning(Key("default", name), "", "Bad", f"about-{name}")
        async with running(recorder.run()):
            await until(lambda: len(api.requests) == 2)
            recorder.service_warning(Key("default", "d"), "", "Bad", "about-d")
            await until(lambda: len(api.requests) == 3)
    assert b"about-d" in api.requests[2].body
