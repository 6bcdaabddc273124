import asyncio
import errno
import socket
import threading
from contextlib import asynccontextmanager

import pytest

from hack.testbed.wait import until
from kproxy.core.flows import End, Selector
from kproxy.core.net import Cidr, Family, Protocol
from kproxy.core.plan import TRANSLATED_LABEL
from kproxy.netfilter import conntrack
from kproxy.sync.conntrack_cleaner import ConntrackCleaner
from kproxy.sync_in_progress import SyncInProgress
from tests.flow_plans import Syncs, endpoint, frontend, port, routed, send, service, to, translate

A, B = endpoint("10.244.1.1"), endpoint("10.244.1.2")
DNS, WEB = frontend("10.96.0.10"), frontend("10.96.0.10", 53, Protocol.TCP)
# Whatever the plans say, the kernel sends every new flow to A.
RULES = "meta l4proto { tcp, udp } th dport { 53, 30053 } dnat ip to 10.244.1.1:5353"


def plan(*endpoints, front=DNS, name="dns"):
    return service(port(routed(front, to(*endpoints))), name=name)


def tracked(protocol=Protocol.UDP):
    return sorted(
        str(flow.destination) for flow in conntrack.flows(Family.IPV4, Selector(protocol))
    )


@pytest.fixture
def node(netns):
    translate(netns, RULES)
    with netns.entered():
        yield netns


@asynccontextmanager
async def running(in_progress=None):
    """A cleaner, a call that reports a sync, and one that gives what its next pass deletes."""
    passes = asyncio.Queue()
    cleaner = ConntrackCleaner(
        Family.IPV4,
        in_progress or SyncInProgress(),
        lambda seconds, deleted: passes.put_nowait(deleted),
    )
    task = asyncio.create_task(cleaner.run())
    syncs = Syncs()

    def sync(*changes, **more):
        cleaner.synced(syncs(*changes, **more))

    yield cleaner, sync, lambda: asyncio.wait_for(passes.get(), 30)
    assert not task.done()
    task.cancel()
    await asyncio.wait([task])


def test_start_keeps_valid_flows_and_deletes_those_stranded_meanwhile(node):
    async def scenario():
        for last in (10, 11, 12, 13):
            send(node, f"10.96.0.{last}", 53)
        moved = plan(B, front=frontend("10.96.0.11"), name="moved")
        async with running() as (_, sync, next_pass):
            sync((None, plan(A)), (None, moved), gone=[frontend("10.96.0.12")], full=True)
            assert await next_pass() == 2
            assert tracked() == ["10.96.0.10:53/udp", "10.96.0.13:53/udp"]
            sync((plan(A), None))
            assert await next_pass() == 1

    asyncio.run(scenario())


def test_start_deletes_the_labelled_flows_of_frontends_that_it_never_knew(node):
    async def scenario():
        send(node, "10.96.0.12", 53)
        node.run("nft", f"insert rule inet test nat ct label set {TRANSLATED_LABEL}")
        send(node, "10.96.0.10", 53)
        send(node, "10.96.0.11", 53)
        async with running() as (_, sync, next_pass):
            sync((None, plan(A)), full=True)
            assert await next_pass() == 1
        assert tracked() == ["10.96.0.10:53/udp", "10.96.0.12:53/udp"]

    asyncio.run(scenario())


def test_stop_first_deletes_the_unlabelled_flows_of_frontends_that_have_gone(node):
    async def scenario():
        send(node, "10.96.0.10", 53)
        async with running() as (_, sync, next_pass):
            sync((None, plan(A)))
            assert await next_pass() == 0
            sync((plan(A), None))
        assert tracked() == []

    asyncio.run(scenario())


def test_node_port_flows_are_deleted_only_on_this_nodes_addresses(node):
    async def scenario():
        send(node, "192.0.2.1", 30053)
        send(node, "10.0.0.7", 30053)
        async with running() as (_, sync, next_pass):
            sync((None, plan(B, front=frontend("", 30053))))
            assert await next_pass() == 1
        assert tracked() == ["10.0.0.7:30053/udp"]

    asyncio.run(scenario())


def test_frontend_that_changes_hands_keeps_its_valid_flows(node):
    async def scenario():
        send(node, "10.96.0.10", 53)
        async with running() as (_, sync, next_pass):
            sync((None, plan(A, B)))
            sync((None, plan(A, name="heir")), (plan(A, B), None))
            assert await next_pass() == 0

    asyncio.run(scenario())


@pytest.fixture
def dumps(monkeypatch):
    """The selector of each dump, with the number of entries that were read from it."""
    counts, flows = [], conntrack.flows

    def spy(family, wanted, **more):
        counts.append(count := [wanted, 0])
        for flow in flows(family, wanted, **more):
            count[1] += 1
            yield flow

    monkeypatch.setattr(conntrack, "flows", spy)
    return counts


def crowd(ip, count):
    for number in range(count):
        with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as client:
            client.bind(("", 10_000 + number))
            client.sendto(b"?", (ip, 53))


def test_passes_dump_only_what_a_change_can_have_stranded(node, dumps):
    async def scenario():
        async with running() as (cleaner, sync, next_pass):
            sync((plan(B), plan(A)))
            await next_pass()
            sync((plan(A), plan(A, B)))
            sync((None, plan(A, front=WEB, name="web")))
            await next_pass()
            assert [wanted for wanted, _ in dumps] == [
                Selector(Protocol.UDP, End.TARGET, B.ip, B.port),
                Selector(Protocol.TCP),
            ]
            cleaner.recheck_all()
            await next_pass()
            assert [wanted.protocol.name for wanted, _ in dumps[2:]] == ["UDP", "TCP", "SCTP"]

    asyncio.run(scenario())


def test_a_long_pass_holds_up_no_other_service(node, monkeypatch):
    flows, go_on = conntrack.flows, threading.Event()

    def slow_if_whole(family, wanted, **more):
        assert wanted.end or go_on.wait(30)
        return flows(family, wanted, **more)

    async def scenario():
        send(node, "10.96.0.10", 53)
        async with running() as (_, sync, next_pass):
            sync((None, plan(A)), full=True)
            sync((plan(A), plan(B)))
            assert await next_pass() == 1
            go_on.set()
            assert await next_pass() == 0

    monkeypatch.setattr(conntrack, "flows", slow_if_whole)
    asyncio.run(scenario())


@pytest.mark.parametrize("by_filter", [True, False])
def test_a_crowd_leaves_its_endpoint_and_another_services_flows_stay(
    node, dumps, by_filter, monkeypatch
):
    other = plan(A, front=frontend("10.96.0.11"), name="other")
    if not by_filter:
        monkeypatch.setattr(conntrack, "delete_alike", lambda *_: None)

    async def scenario():
        crowd("10.96.0.10", 6000)
        send(node, "10.96.0.11", 53)
        async with running() as (_, sync, next_pass):
            sync((other, other), (plan(A), plan(B)))
            deleted = await next_pass()
            if by_filter:
                assert sum(count for _, count in dumps) < 2000
            else:
                deleted += await next_pass()
                assert dumps[-1][0] == Selector(Protocol.UDP)
            assert deleted == 6000
        assert tracked() == ["10.96.0.11:53/udp"]

    asyncio.run(scenario())


def test_a_crowd_that_some_clients_may_keep_is_judged_one_by_one(node):
    guarded = service(port(routed(DNS, to(A), source_ranges=(Cidr.parse("10.7.0.0/16"),))))

    async def scenario():
        crowd("10.96.0.10", 500)
        with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as allowed:
            allowed.bind(("10.7.0.1", 0))
            allowed.sendto(b"?", ("10.96.0.10", 53))
        async with running() as (_, sync, next_pass):
            sync((plan(A), guarded))
            assert await next_pass() == 500
        assert tracked() == ["10.96.0.10:53/udp"]

    asyncio.run(scenario())


def test_a_change_of_many_services_costs_one_dump(node, dumps):
    fronts = [frontend(f"10.96.0.{last}") for last in range(10, 30)]

    async def scenario():
        send(node, "10.96.0.29", 53)
        async with running() as (_, sync, next_pass):
            sync(*((None, plan(B, front=each, name=str(each))) for each in fronts))
            assert await next_pass() == 1
        assert dumps[0][0] == Selector(Protocol.UDP)

    asyncio.run(scenario())


def test_failed_pass_is_retried_and_remembers_what_was_gone(node, monkeypatch, caplog):
    def fail_once(*_):
        monkeypatch.undo()
        raise OSError(errno.ENOBUFS, "No buffer space available")

    async def scenario():
        send(node, "10.96.0.10", 53)
        async with running() as (_, sync, next_pass):
            sync(gone=[DNS], full=True)
            assert await next_pass() == 1

    monkeypatch.setattr(conntrack, "delete", fail_once)
    asyncio.run(scenario())
    assert "No buffer space available; retrying" in caplog.text


@pytest.fixture
def dumped(monkeypatch):
    """Set once a pass has read the table to its end."""
    event, flows = threading.Event(), conntrack.flows

    def spy(*args, **kwargs):
        yield from flows(*args, **kwargs)
        event.set()

    monkeypatch.setattr(conntrack, "flows", spy)
    return event


def test_flow_made_by_a_sync_that_has_not_been_reported_yet_stays(node, dumped):
    async def scenario():
        async with running(in_progress := SyncInProgress()) as (_, sync, next_pass):
            sync((None, plan(B)))
            with in_progress.running():
                send(node, "10.96.0.10", 53)
                assert await asyncio.to_thread(dumped.wait, 30)
                sync((plan(B), plan(A, B)))
            assert await next_pass() == 0
        assert tracked() == ["10.96.0.10:53/udp"]

    asyncio.run(scenario())


@pytest.mark.parametrize("answered_meanwhile", [False, True])
def test_tcp_handshake_is_deleted_unless_it_finishes_first(node, dumped, answered_meanwhile):
    async def scenario():
        async with running(in_progress := SyncInProgress()) as (_, sync, next_pass):
            sync((None, plan(B, front=WEB)))
            with in_progress.running():
                assert await asyncio.to_thread(dumped.wait, 30)
                if answered_meanwhile:
                    node.run("nft", "flush chain inet test silence")
                    until(lambda: client.connect_ex(("10.96.0.10", 53)) == 0, "the handshake")
            assert await next_pass() == (0 if answered_meanwhile else 1)

    # The SYN is tracked on its way out, and lost on its way in.
    node.run("nft", "add chain inet test silence { type filter hook input priority 0; }")
    node.run("nft", "add rule inet test silence tcp dport 5353 drop")
    with socket.create_server(("", 5353)), socket.socket() as client:
        client.setblocking(False)
        client.connect_ex(("10.96.0.10", 53))
        asyncio.run(scenario())
