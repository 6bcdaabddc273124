"""Following a real API server, with the rights of `system:node-proxier`."""

import asyncio
import json
import logging
import signal
import subprocess
import sys
import time

import pytest
from msgspec.structs import replace
from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.parser import text_string_to_metric_families

from hack.testbed import binaries, objects, web
from hack.testbed.control_plane import ADDRESS, SECOND_PORT
from hack.testbed.network import IPV4, Family
from hack.testbed.process import Process
from hack.testbed.proxy import METRICS_PORT
from hack.testbed.wait import DEADLINE
from kproxy.config.settings import ClientConnection
from kproxy.core.objects import (
    HEADLESS_LABEL,
    KINDS,
    PROXY_NAME_LABEL,
    EndpointSlice,
    Key,
    Node,
    Service,
)
from kproxy.errors import KproxyError
from kproxy.sources.api import client as client_module
from kproxy.sources.api import listing, source
from kproxy.sources.api.client import connect
from kproxy.sources.api.events import EventRecorder
from kproxy.sources.api.formats.json import JSON
from kproxy.sources.api.formats.protobuf import PROTOBUF
from kproxy.sources.api.reflector import Timing
from kproxy.sources.api.resources import resources
from kproxy.sources.api.source import ApiSource
from tests.sources.mock_api import Recorder, asynchronous, running, until

PORTS = [objects.port(80)]


@pytest.fixture
def connection(control_plane):
    with control_plane.namespace.entered():
        yield ClientConnection(kubeconfig=control_plane.kubeconfig, qps=-1)


@pytest.fixture
def create(control_plane):
    """Create an object that lasts until the end of the test."""
    created = []

    def create(item):
        created.append(control_plane.api.create(item))
        return created[-1]

    yield create
    for item in created:
        control_plane.api.delete(item)


def service(name, **spec):
    return objects.service(name, [IPV4], PORTS, **spec)


def node(name):
    return {"apiVersion": "v1", "kind": "Node", "metadata": {"name": name}}


@pytest.mark.parametrize(
    "options",
    [{}, {"content_type": JSON.media_type}, {"watch_list": True}],
    ids=["protobuf", "json", "streaming"],
)
@asynchronous
async def test_additions_changes_and_deletions_arrive(control_plane, connection, create, options):
    connection = replace(connection, **options)
    api, sink = control_plane.api, Recorder()
    async with connect(connection) as client, running(ApiSource(client, "mine").follow(sink)):
        await until(sink.is_listed)
        assert "kubernetes" in sink.objects[Service]
        create(node("theirs"))
        create(node("mine"))
        front = create(service("web"))
        piece = api.create(objects.endpoint_slice("web-1", "web", IPV4, PORTS, []))
        await until(lambda: {"mine", "web", "web-1"} <= set(sink.updates))
        assert sink.objects[Node].keys() == {"mine"}

        api.patch(piece, {"endpoints": [objects.endpoint("10.0.0.1")]})
        await until(lambda: sink.objects[EndpointSlice]["web-1"].endpoints)
        api.delete(piece)
        await until(lambda: "web-1" not in sink.objects[EndpointSlice])
        api.patch(front, {"metadata": {"labels": {PROXY_NAME_LABEL: "other"}}})
        await until(lambda: "web" not in sink.objects[Service])


@asynchronous
async def test_only_everything_includes_headless_and_foreign_services(
    control_plane, connection, create
):
    foreign = service("foreign")
    foreign["metadata"]["labels"] = {PROXY_NAME_LABEL: "other"}
    # Each label counts on one kind only.
    plain = service("plain")
    plain["metadata"]["labels"] = {HEADLESS_LABEL: ""}
    for item in (plain, service("headless", clusterIP="None"), foreign):
        create(item)
    for name, label in (("plain-1", PROXY_NAME_LABEL), ("headless-1", HEADLESS_LABEL)):
        piece = objects.endpoint_slice(name, name.removesuffix("-1"), IPV4, PORTS, [])
        piece["metadata"]["labels"][label] = ""
        create(piece)
    async with connect(connection) as client:
        ours = {obj.key.name for obj in await ApiSource(client, "mine").load()}
        every = {obj.key.name for obj in await ApiSource(client, "mine", everything=True).load()}
    assert {"plain", "plain-1"} <= ours
    selects = control_plane.selects_by_cluster_ip
    assert every - ours == {"foreign", "headless-1"} | ({"headless"} if selects else set())


@pytest.mark.parametrize("wanted", [JSON, PROTOBUF], ids=["json", "protobuf"])
@asynchronous
async def test_lists_come_in_the_configured_format_and_decode_in_pieces(connection, create, wanted):
    for number in range(3):
        create(service(f"web-{number}"))
    async with connect(replace(connection, content_type=wanted.media_type)) as client:
        count = len((await client.get("/api/v1/services"))["items"])
        async with client.list("/api/v1/services", {}) as answer:
            body = await answer.read(1 << 20)
    assert answer.format is wanted
    assert len(wanted.list_decoder(Service).feed(body[:-10])) == count - 1


def varied_objects():
    """Objects that set every field that kproxy reads, and others that leave each out."""
    ports = [objects.port(80, name="a", targetPort="http"), objects.port(53, "UDP", "b")]
    full = objects.service(
        "full",
        list(Family),
        ports,
        type="LoadBalancer",
        selector={"app": "web", "empty": ""},
        externalIPs=["198.19.0.1", "198.19.0.2"],
        loadBalancerIP="198.19.0.3",
        loadBalancerSourceRanges=["192.0.2.0/24"],
        allocateLoadBalancerNodePorts=False,
        internalTrafficPolicy="Local",
        externalTrafficPolicy="Local",
        sessionAffinity="ClientIP",
        sessionAffinityConfig={"clientIP": {"timeoutSeconds": 7}},
    )
    full["metadata"] |= {"labels": {"a": "b"}, "annotations": {"c": "é\0", "d": "\0", "e": ""}}
    external = service("external")
    external["spec"] = {"type": "ExternalName", "externalName": "example.test"}
    alike = [
        objects.endpoint(f"10.0.0.{n}", "a", zone="z", for_zones=["z", "y"], for_nodes=["a"])
        for n in (1, 2)
    ]
    unlike = [
        objects.endpoint("10.0.0.3", ready=None) | {"hints": {}},
        objects.endpoint("10.0.0.4", "b", ready=False, serving=True, terminating=False),
        objects.endpoint("10.0.0.5", zone="z") | {"addresses": ["10.0.0.5", "10.0.0.6"]},
    ]
    taints = [{"key": key, "effect": "NoSchedule"} for key in ("a", "b")]
    return [
        full,
        external,
        service("node-port", type="NodePort"),
        service("headless", clusterIP="None"),
        objects.endpoint_slice("alike", "full", IPV4, [objects.port(53, "UDP", "b")], alike),
        objects.endpoint_slice("unlike", "full", IPV4, [{}], unlike),
        objects.endpoint_slice("bare", "full", IPV4, PORTS, [objects.endpoint("10.0.0.7")]),
        objects.endpoint_slice("empty", "full", IPV4, [], []),
        node("mine")
        | {
            "spec": {"podCIDRs": ["10.244.0.0/24", "fd00::/64"], "taints": taints},
            "status": {"addresses": [{"type": "InternalIP", "address": "10.0.0.1"}]},
        },
    ]


@asynchronous
async def test_protobuf_and_json_give_equal_objects(control_plane, connection, create):
    async def load(wanted):
        async with connect(replace(connection, content_type=wanted.media_type)) as client:
            loaded = await ApiSource(client, "mine", everything=True).load()
        return {(type(obj), obj.key.name): obj for obj in loaded}

    def watched():
        return {(kind, name): obj for kind in KINDS for name, obj in sink.objects[kind].items()}

    api, sink = control_plane.api, Recorder()
    async with (
        connect(connection) as client,
        running(ApiSource(client, "mine", everything=True).follow(sink)),
    ):
        await until(sink.is_listed)
        full, *_ = [create(item) for item in varied_objects()]
        ingress = [{"ip": "198.19.0.4", "ipMode": "Proxy"}, {"hostname": "example.test"}]
        api.patch(full, {"status": {"loadBalancer": {"ingress": ingress}}}, "status")
        leaving = api.create(service("leaving"))
        api.patch(leaving, {"metadata": {"finalizers": ["example.test/wait"]}})
        api.delete(leaving)
        try:
            expected = await load(JSON)
            assert expected[Service, "leaving"].metadata.deletion_timestamp
            assert await load(PROTOBUF) == expected
            await until(lambda: watched() == expected)
        finally:
            api.patch(leaving, {"metadata": {"finalizers": None}})


@asynchronous
async def test_idle_watches_are_renewed_without_a_list_or_a_fault(
    control_plane, connection, monkeypatch, caplog
):
    monkeypatch.setattr(source, "TIMING", Timing(watch=(1, 1), quiet_watch=(1, 1), grace=DEADLINE))
    caplog.set_level(logging.DEBUG, "kproxy")
    registry, sink = CollectorRegistry(), Recorder()

    def total(name):
        return sum(s.value for m in registry.collect() for s in m.samples if s.name == name)

    async with connect(connection, registry) as client:
        async with running(ApiSource(client, "mine").follow(sink)):
            await until(lambda: total("rest_client_requests_total") >= 12)
        refused = not control_plane.selects_by_cluster_ip
        assert total("rest_client_request_duration_seconds_count") == 4 + refused
    assert [line for line in caplog.messages if "going without servicecidrs" not in line] == []


@asynchronous
async def test_changes_around_a_restart_are_caught_up(
    control_plane, connection, create, monkeypatch
):
    monkeypatch.setattr(source, "TIMING", Timing(retry=(0.1, 0.5)))
    sink = Recorder()
    doomed = control_plane.api.create(service("doomed"))
    async with connect(connection) as client, running(ApiSource(client, "mine").follow(sink)):
        await until(lambda: sink.is_listed() and "doomed" in sink.objects[Service])
        control_plane.api_server.kill()
        await asyncio.to_thread(control_plane.start_api_server)
        control_plane.api.delete(doomed)
        create(service("fresh"))
        await until(lambda: sink.objects[Service].keys() & {"doomed", "fresh"} == {"fresh"})
    assert sink.updates.count("doomed") == 1


@asynchronous
async def test_the_current_version_of_each_kind_follows_etcd(control_plane, connection, create):
    written = int(create(node("another"))["metadata"]["resourceVersion"])
    async with connect(connection) as client:
        for resource in resources("mine", everything=False):
            if control_plane.has_service_cidrs or not resource.optional:
                assert int(await listing.current_version(client, resource)) >= written


@asynchronous
async def test_watches_that_start_together_on_a_new_connection_all_flow(connection):
    async def watch(client, all_open):
        async with client.watch("/api/v1/services", {"resourceVersion": "0"}) as answer:
            assert await answer.read(1)
            await all_open.wait()

    for _ in range(10):
        all_open = asyncio.Barrier(4)
        async with connect(connection) as client, asyncio.timeout(DEADLINE):
            await asyncio.gather(*(watch(client, all_open) for _ in range(4)))


@pytest.fixture(scope="module")
def restless_server(control_plane):
    """A server that answers one request in fifty with a GOAWAY, which is the most that it can."""
    with control_plane.second_api_server("--goaway-chance=0.02") as server:
        yield server


@pytest.fixture
def restless(restless_server, connection):
    return replace(connection, master=f"https://{ADDRESS}:{SECOND_PORT}")


@asynchronous
async def test_a_goaway_moves_requests_to_a_new_connection_and_loses_nothing(
    control_plane, restless, create, caplog
):
    opened = set()

    def note_connections():
        sockets = control_plane.namespace.run("ss", "-Htn", f"dport = :{SECOND_PORT}")
        opened.update(line.split()[3] for line in sockets.splitlines() if ADDRESS in line)
        return len(opened)

    caplog.set_level(logging.DEBUG, "kproxy")
    sink = Recorder()
    async with connect(restless) as client, running(ApiSource(client, "mine").follow(sink)):
        await until(sink.is_listed)
        for number in range(3):
            before = note_connections()
            for _ in range(100):  # all miss once in 10^17 times
                for _ in range(20):
                    assert (await client.get("/version"))["major"] == "1"
                if note_connections() > before:
                    break
            assert len(opened) > before
            create(service(f"web-{number}"))
        await until(lambda: {"web-0", "web-1", "web-2"} <= set(sink.updates))
    assert [line for line in caplog.messages if "going without servicecidrs" not in line] == []


@asynchronous
async def test_probes_keep_an_idle_watch_fresh_and_find_a_server_that_has_stopped(
    restless_server, restless, create, monkeypatch, caplog
):
    monkeypatch.setattr(client_module, "PROBE_AFTER", 0.05)
    monkeypatch.setattr(client_module, "PROBE_TIMEOUT", 1)
    caplog.set_level(logging.DEBUG, "kproxy")
    registry, sink = CollectorRegistry(), Recorder()

    def staleness():
        return registry.get_sample_value("kproxy_api_staleness_seconds", {"resource": "nodes"})

    async with (
        connect(restless) as client,
        running(ApiSource(client, "mine", registry).follow(sink)),
    ):
        await until(sink.is_listed)
        listed = time.monotonic()
        await until(lambda: time.monotonic() - staleness() > listed + 0.2)
        restless_server.send_signal(signal.SIGSTOP)
        try:
            await until(lambda: "no answer in time" in caplog.text)
            assert staleness() >= client_module.PROBE_TIMEOUT
            create(service("meanwhile"))
        finally:
            restless_server.send_signal(signal.SIGCONT)
        await until(lambda: "meanwhile" in sink.updates)


def test_following_takes_one_connection_and_neither_aiohttp_nor_yarl(connection):
    program = """if True:
        import asyncio, pathlib, subprocess, sys, os
        from kproxy.config.settings import ClientConnection
        from kproxy.sources.api.client import connect
        from kproxy.sources.opening import ApiSource

        class Sink(set):
            update, listed = lambda *_: None, set.add

        async def main(sink):
            async with connect(ClientConnection(kubeconfig=pathlib.Path(sys.argv[1]))) as client:
                following = asyncio.create_task(ApiSource(client, "mine").follow(sink))
                while len(sink) < 4:
                    await asyncio.sleep(0.005)
                await client.get("/version")
                sockets = subprocess.getoutput("ss -Htnp").count(f"pid={os.getpid()},")
                print(sockets, sorted({"aiohttp", "yarl"} & sys.modules.keys()))
                following.cancel()

        asyncio.run(main(Sink()))
    """
    command = [sys.executable, "-c", program, connection.kubeconfig]
    assert subprocess.check_output(command, text=True) == "1 []\n"


@pytest.mark.parametrize(
    ("user", "expected"),
    [
        ({"token": "wrong"}, "answered 401.*renew the token"),
        ({"as": "nobody"}, '"nobody" cannot list resource "services".*system:node-proxier'),
    ],
)
@asynchronous
async def test_a_refusal_says_what_to_change(control_plane, connection, tmp_path, user, expected):
    config = json.loads(control_plane.admin_kubeconfig.read_text())
    config["users"][0]["user"] |= user
    (tmp_path / "config").write_text(json.dumps(config))
    async with connect(ClientConnection(kubeconfig=tmp_path / "config")) as client:
        with pytest.raises(KproxyError, match=expected):
            await ApiSource(client, "mine").load()


@asynchronous
async def test_events_are_accepted_and_repeats_are_sent_once(control_plane, connection):
    def posted():
        items = control_plane.api.request("GET", "/apis/events.k8s.io/v1/events")["items"]
        return {e["metadata"]["name"]: e for e in items if e["reason"].startswith("Trial")}

    long_name = ".".join(["n" * 49] * 5)
    async with connect(connection) as client:
        recorder = EventRecorder(client, long_name)
        for _ in range(3):
            recorder.service_warning(Key("kube-system", "dns"), "uid-1", "TrialClash", "é" * 2000)
        recorder.node_event("TrialStart", "")
        async with running(recorder.run()):
            await until(lambda: any(e["reason"] == "TrialStart" for e in posted().values()))
    clash, start = sorted(posted().values(), key=lambda e: e["reason"])
    assert (clash["type"], clash["regarding"]["uid"], clash["note"]) == (
        "Warning",
        "uid-1",
        "é" * 512,
    )
    assert (start["type"], start["regarding"]["name"]) == ("Normal", long_name)


@pytest.fixture
def kube_proxy_metrics(control_plane, fit_for_kube_proxy, netns, create, tmp_path):
    def scrape():
        return web.get(netns, "127.0.0.1", METRICS_PORT, "/metrics").text

    create(
        node("mine") | {"status": {"addresses": [{"type": "InternalIP", "address": "10.0.0.1"}]}}
    )
    control_plane.connect(netns)
    flags = ["--hostname-override=mine", "--proxy-mode=nftables", "--conntrack-max-per-core=0"]
    command = [binaries.find("kube-proxy"), f"--kubeconfig={control_plane.kubeconfig}", *flags]
    process = Process(netns, command, tmp_path / "kube-proxy.log")
    process.until(lambda: "rest_client_response_size_bytes" in scrape(), "kube-proxy's metrics")
    yield scrape()
    process.kill()


@asynchronous
async def test_request_metrics_have_kube_proxys_labels_and_buckets(kube_proxy_metrics, connection):
    def shapes(text):
        lines = [line for line in text.splitlines() if line.startswith("rest_client_")]
        return {
            (sample.name, frozenset(sample.labels), float(sample.labels.get("le", 0)))
            for family in text_string_to_metric_families("\n".join(lines))
            for sample in family.samples
            if not sample.name.endswith("_created")
        }

    registry = CollectorRegistry()
    async with connect(connection, registry) as client:
        await client.get("/version")
    ours = shapes(generate_latest(registry).decode())
    theirs = shapes(kube_proxy_metrics)
    names = {name for name, *_ in ours}
    assert "rest_client_request_duration_seconds_bucket" in names
    assert ours == {shape for shape in theirs if shape[0] in names}
