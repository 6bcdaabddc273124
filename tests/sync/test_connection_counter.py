"""When connections are counted, and what the kernel is given, on a virtual clock."""

import asyncio
from itertools import pairwise
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from kproxy.core.net import Family, Protocol
from kproxy.core.plan import Algorithm
from kproxy.netfilter import conntrack
from kproxy.sync import connection_counter
from tests.flow_plans import Syncs, endpoint, frontend, port, routed, service, to
from tests.virtual_time import Clock, running

A, B, C = (endpoint(f"10.244.1.{number}") for number in (1, 2, 3))
WEB = frontend("10.96.0.10", 80, Protocol.TCP)


def plan(*endpoints, algorithm=Algorithm.LEAST_CONNECTIONS):
    return service(replace(port(routed(WEB, to(*endpoints))), algorithm=algorithm))


class Node:
    """A counter, with stand-ins for conntrack and for the kernel's lists of turns."""

    def __init__(self, clock):
        self.clock = clock
        self.counter = connection_counter.ConnectionCounter(Family.IPV4, self._catch_up)
        self.flows, self.cpu_per_count, self.error = [], 0, None
        self.during_count = lambda: None
        # When each count began, and each list of turns that the kernel was given.
        self.counts, self.given = [], []
        self._plan, self._syncs = None, Syncs()

    def sync(self, plan, *, full=False):
        before, self._plan = self._plan, plan
        self.counter.synced(self._syncs(*[(before, plan)] * (before != plan), full=full))

    def connect(self, *targets, destination=WEB):
        for target in targets:
            self.flows.append(SimpleNamespace(destination=destination, target=target, active=True))

    def dump(self, family):
        self.counts.append(self.clock.now)
        self.clock.cpu += self.cpu_per_count
        flows = list(self.flows)
        self.during_count()
        if self.error:
            raise self.error
        return flows

    async def _catch_up(self, lists):
        self.given += [each.turns for each in lists]


@pytest.fixture
def node(monkeypatch):
    node = Node(Clock())
    monkeypatch.setattr(connection_counter, "time", node.clock)
    monkeypatch.setattr(conntrack, "translated_flows", node.dump)
    monkeypatch.setattr(conntrack, "identity", id)
    monkeypatch.setattr(conntrack, "is_active", lambda flow: flow.active)
    return node


def counting(scenario):
    """Make a test of a coroutine function, which runs beside a counter."""

    def test(node):
        async def main():
            async with running(node.counter.run()):
                await scenario(node)

        node.clock.run(main())

    return test


@counting
async def test_conntrack_is_read_every_second_but_only_while_a_service_needs_it(node):
    for other in (plan(A, B, algorithm=Algorithm.RANDOM), plan(A)):
        node.sync(other, full=True)
        await asyncio.sleep(50)
    node.sync(plan(A, B))
    await asyncio.sleep(3.5)
    node.sync(None)
    await asyncio.sleep(100)
    assert node.counts == [100, 101, 102, 103]


@counting
async def test_a_lagging_endpoint_is_given_its_turns_once(node):
    node.connect(A, A, A, B)
    node.connect(A, destination=frontend("10.96.0.11", 80, Protocol.TCP))
    node.sync(plan(A, B))
    await asyncio.sleep(10)
    assert node.given == [(B, B)]


@counting
async def test_turns_are_withdrawn_when_the_leaders_connections_close(node):
    node.connect(A, A)
    node.sync(plan(A, B))
    await asyncio.sleep(0.5)
    for flow in node.flows:
        flow.active = False
    await asyncio.sleep(10)
    assert node.given == [(B, B), ()]


@counting
async def test_a_turn_that_a_closed_connection_used_is_given_again(node):
    node.connect(A, A)
    node.sync(plan(A, B))
    await asyncio.sleep(0.5)
    node.connect(B, B)
    node.flows[-1].active = False
    await asyncio.sleep(10)
    assert node.given == [(B, B), (B,)]


@counting
async def test_turns_that_a_sync_dropped_are_given_again_at_once(node):
    node.connect(A)
    node.sync(plan(A, B))
    await asyncio.sleep(0.1)
    node.sync(plan(A, B), full=True)
    await asyncio.sleep(0.1)
    node.sync(plan(A, B, C))
    await asyncio.sleep(0.1)
    assert node.given == [(B,), (B,), (B, C)]


@counting
async def test_a_count_that_began_before_a_change_is_not_used_for_it(node):
    node.connect(A)
    node.sync(plan(A, B))

    def change_once():
        node.during_count = lambda: None
        node.sync(plan(A, C))
        node.connect(C, C, C)

    node.during_count = change_once
    await node.clock.seconds_until(lambda: node.given)
    assert (len(node.counts), node.given) == (2, [(A, A)])


@counting
async def test_the_timer_spends_at_most_a_twentieth_of_a_core(node):
    node.cpu_per_count = 0.5
    node.sync(plan(A, B))
    await asyncio.sleep(100)
    gaps = [later - earlier for earlier, later in pairwise(node.counts)]
    assert gaps[-5:] == [10] * 5
    assert min(gaps) == 10


@counting
async def test_changes_are_counted_at_once_until_they_have_spent_a_tenth_of_a_core(node):
    node.cpu_per_count = 0.2
    await asyncio.sleep(1000)
    for number in range(1000):
        node.sync(plan(A, B if number % 2 else C))
        await asyncio.sleep(0.1)
    # Ten seconds' share is saved, however long the quiet was. That pays for five counts.
    assert node.counts[:5] == pytest.approx([1000, 1000.1, 1000.2, 1000.3, 1000.4])
    assert len(node.counts) == pytest.approx(5 + 100 * 0.1 / 0.2, abs=1)


def test_after_an_error_it_waits_half_a_minute_and_gives_the_turns_again(node, caplog):
    async def scenario():
        async with running(node.counter.run()):
            node.connect(A)
            node.sync(plan(A, B))
            await asyncio.sleep(0.5)
            node.error = OSError("no buffer space")
            await asyncio.sleep(1)
            node.error = None
            await asyncio.sleep(31)

    node.clock.run(scenario())
    assert (node.counts, node.given) == ([0, 1, 32], [(B,), (B,)])
    assert caplog.text.count("no buffer space") == 1
