"""The timers and limits of endpoint health, on a virtual clock."""

import asyncio
from contextlib import asynccontextmanager
from functools import wraps
from unittest.mock import Mock

import pytest

from kproxy.config.settings import EndpointHealthMode
from kproxy.core import failures
from kproxy.core.endpoint_health import Cause, Severity
from kproxy.core.flows import Connection
from kproxy.core.net import Address, Family, Protocol, parse_ip
from kproxy.core.plan import Frontend
from kproxy.endpoint_health import monitor, rules, silence
from kproxy.endpoint_health.retry_counts import RetryCounts
from kproxy.endpoint_health.table import Attempt
from kproxy.sync.reconciler import Reconciler
from tests.objects import Objects
from tests.sync.fake_backend import FakeBackend
from tests.virtual_time import Clock, running

CLIENT = parse_ip("10.244.9.9")
A, B, C, D = (Address(parse_ip(f"10.244.0.{host}"), 8080) for host in range(1, 5))


class Node(Objects):
    """A monitor and a real reconciler, over a table and a network that a test fills in."""

    def __init__(self, monkeypatch, level):
        super().__init__()
        self.clock, self._reconciler = Clock(), Reconciler(FakeBackend())
        self.clock.now = 1000.0
        # What each endpoint makes of a probe, and when it last answered a client.
        self.accepts, self.answers, self.probes = {}, {}, []
        self.known_clients, self.sent, self.moves = set(), {}, []
        for module in (monitor, silence):
            monkeypatch.setattr(module, "time", self.clock)
        monkeypatch.setattr(monitor.prober, "probe", self._probe)
        monkeypatch.setattr(silence.conntrack, "find", lambda *_: {})
        monkeypatch.setattr(silence.conntrack, "delete_unanswered", self._delete)
        self.monitor = monitor.Monitor(Family.IPV4, level, self, Mock(), self._publish)
        self.serve(A, B, C, D)

    def serve(self, *endpoints, protocol="TCP", **spec):
        self.add("web", 1, ports=[{"port": 80, "protocol": protocol}], **spec)
        self.set_endpoints("web", *(str(each).partition(":")[0] for each in endpoints))
        self.sync()

    def sync(self):
        self.monitor.synced(self._reconciler.sync(self.tracker.drain()))

    def fail(self, endpoint, cause=Cause.NO_ANSWER):
        placement = self.monitor.place(connection(), endpoint)
        self.monitor.failed(placement, cause, self.clock.now, CLIENT)

    def severities(self):
        found = (each for health in self.monitor.health.values() for each in health.failures)
        return {each.endpoint: each.severity for each in found}

    def ejected(self):
        return {ip for ips in self._reconciler.applied.ejected.values() for ip in ips}

    def send_syn(self, endpoint, port=1):
        self.sent[Attempt(connection(port), endpoint.ip)] = self.clock.now

    @asynccontextmanager
    async def watching(self):
        async def mark_retrying(_):
            pass

        async def repeat(step):
            while True:
                await step()

        parts = self, self.monitor, Mock(), RetryCounts(), mark_retrying
        poll = silence.Silence(Family.IPV4, Protocol.TCP, *parts).poll
        async with running(repeat(self.monitor.recheck)), running(repeat(poll)):
            yield

    def waiting(self, protocol):
        ages = {attempt: self.clock.now - at for attempt, at in self.sent.items()}
        return {each: age for each, age in ages.items() if age < rules.WAITING_SECONDS}, True

    def last_answer(self, protocol, endpoint):
        return self.clock.now - self.answers[endpoint] if endpoint in self.answers else None

    def has_answered(self, protocol, endpoint, client):
        return endpoint in self.known_clients

    def _publish(self, health, urgent):
        self.tracker.health = health
        asyncio.get_running_loop().call_soon(self.sync)

    async def _probe(self, protocol, target, seconds):
        self.probes.append(target)
        if target not in self.accepts:
            await asyncio.sleep(seconds)
        return self.accepts.get(target)

    def _delete(self, family, endpoint_ips):
        self.moves += [round(self.clock.now - 1000, 1)] * len(endpoint_ips)


def connection(port=1):
    return Connection(Address(CLIENT, port), Frontend(parse_ip("10.96.0.1"), Protocol.TCP, 80))


@pytest.fixture
def node(monkeypatch):
    return Node(monkeypatch, EndpointHealthMode.EJECT)


def on_virtual_clock(test):
    @wraps(test)
    def run(node, **arguments):
        async def scenario():
            async with node.watching():
                await test(node, **arguments)

        node.clock.run(scenario())

    return run


@on_virtual_clock
async def test_one_failure_never_makes_an_endpoint_down_and_is_forgotten(node):
    node.fail(A)
    await asyncio.sleep(failures.FORGET_SECONDS - 1)
    assert node.severities() == {A: Severity.FAILING}
    assert await node.clock.seconds_until(lambda: not node.severities()) < 2


@on_virtual_clock
async def test_refused_probes_make_it_down_and_an_accepted_one_brings_it_back(node):
    node.accepts[A] = False
    node.fail(A, Cause.REFUSED)
    assert (
        1.5 <= await node.clock.seconds_until(lambda: node.severities()[A] >= Severity.DOWN) < 2.6
    )
    node.probes.clear()
    await asyncio.sleep(10)
    assert len(node.probes) == 5
    node.accepts[A] = True
    assert await node.clock.seconds_until(lambda: not node.severities()) < 4


@on_virtual_clock
async def test_an_endpoint_that_answers_others_is_never_down_nor_probed_for_long(node):
    for _ in range(50):
        node.fail(A)
        await asyncio.sleep(0.1)
        node.answers[A] = node.clock.now
        await asyncio.sleep(0.1)
        assert node.severities()[A] < Severity.DOWN
    assert node.severities() == {A: Severity.INTERMITTENT}
    assert len(node.probes) == 1


@on_virtual_clock
async def test_two_failures_with_an_answer_between_them_do_not_make_it_down(node):
    node.fail(A)
    await asyncio.sleep(0.2)
    node.answers[A] = node.clock.now
    await asyncio.sleep(2.5)
    node.fail(A)
    assert node.severities() == {A: Severity.INTERMITTENT}


@on_virtual_clock
async def test_refused_probes_get_nothing_ejected(node):
    node.accepts[A], node.answers[B], node.known_clients = False, node.clock.now, {A}
    node.fail(A, Cause.REFUSED)
    await asyncio.sleep(10)
    assert (node.severities(), node.ejected()) == ({A: Severity.DOWN}, set())


@pytest.mark.parametrize(
    ("cause", "answered", "is_ejected"),
    [
        (Cause.NO_ANSWER, "this client", True),
        (Cause.NO_ANSWER, "another", False),
        (Cause.NO_ANSWER, "nobody", False),
        (Cause.REJECTED, "nobody", False),
        (Cause.REFUSED, "nobody", True),
        (Cause.REFUSED, "another", False),
    ],
)
@on_virtual_clock
async def test_only_what_no_policy_explains_gets_it_ejected(node, cause, answered, is_ejected):
    node.answers = dict.fromkeys([B] if answered == "nobody" else [A, B], node.clock.now - 5)
    node.known_clients = {A} if answered == "this client" else set()
    for _ in range(3):
        node.fail(A, cause)
        await asyncio.sleep(1)
    assert node.ejected() == ({A.ip} if is_ejected else set())


@on_virtual_clock
async def test_the_records_and_the_probes_of_a_large_failure_are_bounded(node):
    endpoints = [Address(bytes((10, 244, n >> 8, n & 255)), 8080) for n in range(1, 301)]
    node.serve(*endpoints)
    for each in endpoints:
        node.fail(each)
    await asyncio.sleep(1.9)
    assert len(node.severities()) == len(set(node.probes)) == failures.MAX_PER_SERVICE


@pytest.mark.parametrize("resends", [(1, 2, 4, 8), (1, 1, 1, 1, 1, 2, 4, 8)], ids=["old", "6.5"])
@on_virtual_clock
async def test_each_endpoint_gets_longer_to_answer_than_the_last(node, resends):
    node.serve(*(Address(bytes((10, 244, 0, n)), 8080) for n in range(1, 9)))
    for seconds in resends:
        node.send_syn((A, B, C, D)[len(node.moves)])
        await asyncio.sleep(seconds)
    assert len(node.moves) == 3
    for move, resend in zip(node.moves, (1, 3, 7), strict=True):
        assert resend - 0.5 <= move < resend


@on_virtual_clock
async def test_after_a_late_answer_the_first_move_is_skipped_for_a_minute(node):
    node.serve(A)
    node.send_syn(A)
    await asyncio.sleep(1.5)
    node.sent.clear()
    await asyncio.sleep(1)
    node.serve(A, B)
    node.send_syn(A, port=2)
    await asyncio.sleep(2)
    node.sent.clear()
    await asyncio.sleep(62)
    assert node.moves == []
    node.send_syn(A, port=3)
    await asyncio.sleep(1)
    assert len(node.moves) == 1


@on_virtual_clock
async def test_a_pinned_client_that_gave_up_after_one_syn_is_not_moved(node):
    node.serve(A, B, sessionAffinity="ClientIP")
    node.send_syn(A)
    await asyncio.sleep(10)
    assert node.moves == []
    node.send_syn(A, port=2)
    await asyncio.sleep(1)
    assert len(node.moves) == 1
