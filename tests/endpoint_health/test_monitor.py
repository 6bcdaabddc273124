"""The monitor's timers and its rules of evidence, on a virtual clock.

tests/faults/test_endpoint_health.py shows the same monitor with real packets.
"""

import asyncio
from contextlib import asynccontextmanager
from types import SimpleNamespace
from unittest.mock import create_autospec

import pytest

from kproxy.core.ejection import EndpointHealth, Member, Silence
from kproxy.core.net import Family, Protocol
from kproxy.endpoint_health import monitor, prober
from kproxy.endpoint_health.observer import MAX_WAITING, Waiting
from kproxy.endpoint_health.report import Report
from kproxy.worker import Worker
from tests.flow_plans import endpoint, frontend, port, routed, service, to
from tests.virtual_time import Clock, running

NODES = {
    endpoint("10.244.1.1"): "node-a",
    **{endpoint(f"10.244.2.{number}"): "node-b" for number in (1, 2, 3)},
}
A, B1, B2, B3 = (address.ip for address in NODES)
PORT = port(routed(frontend("10.96.0.10", 80), to(*NODES)))


class Node:
    """Stands in for all that is around the monitor: its table, the pods and what is applied."""

    def __init__(self, clock):
        self.clock = clock
        self.report = create_autospec(Report, instance=True)
        self.pool = list(NODES)
        # How long each address takes to answer a probe. One that is missing never does.
        self.latency = dict.fromkeys((A, B1, B2, B3), 0.001)
        # When each client began to wait, and when each endpoint last answered a client.
        self.waits, self.answers = {}, {}
        self.error = None
        self.saved = self.published = EndpointHealth()
        self.probes = []

    @asynccontextmanager
    async def monitored(self):
        watcher = monitor.Monitor(Family.IPV4, Worker(), self, self.report)
        watcher.synced(self)
        assert await watcher.start(lambda health: setattr(self, "published", health))
        async with running(watcher.run()):
            yield

    @property
    def silent(self):
        return set(self.published.silent)

    def leave_waiting(self, ip, protocol=Protocol.TCP, client=0):
        self.waits[Waiting(client.to_bytes(4), ip, protocol)] = self.clock.now

    async def lose(self, ip):
        """Cut an endpoint off while a client tries it; return how long it took to be found."""
        del self.latency[ip]
        self.leave_waiting(ip)
        return await self.clock.seconds_until(lambda: ip in self.silent)

    async def restore(self, ip, latency=0.001):
        """Let an endpoint answer again; return how long it stayed out."""
        self.latency[ip] = latency
        return await self.clock.seconds_until(lambda: ip not in self.silent)

    # The prober.

    async def probe(self, targets, seconds, stop):
        self.probes += [target.ip for target in targets]
        taken = {target.ip: self.latency.get(target.ip, seconds) for target in targets}
        await asyncio.sleep(min(max(taken.values()), seconds))
        return {ip: latency for ip, latency in taken.items() if latency < seconds}

    # What is applied.

    def members(self, ips, nodes):
        return [
            Member(address, NODES[address], service(PORT), PORT, tuple(self.pool), False)
            for address in self.pool
            if address.ip in ips or NODES[address] in nodes
        ]

    def count_nodes(self):
        return 2

    # The observer.

    def waiting(self):
        if self.error:
            raise self.error
        return {each: self.clock.now - since for each, since in self.waits.items()}

    def last_answers(self, ips):
        ages = {ip: self.clock.now - at for ip, at in self.answers.items() if ip in ips}
        return {ip: age for ip, age in ages.items() if age < 10}

    def forget_waiting(self):
        self.waits.clear()

    def save(self, health):
        self.saved = health

    def load(self):
        return self.saved

    def install(self):
        pass

    def has_answered(self, waits):
        return False

    def answers_udp(self, endpoints):
        return any(address.ip in self.answers for address in endpoints)

    def overflowed(self):
        return False


@pytest.fixture
def node(monkeypatch):
    node = Node(Clock())
    monkeypatch.setattr(monitor, "time", node.clock)
    monkeypatch.setattr(prober, "probe", node.probe)
    # The poller waits on this event in its thread. Here it returns, and the loop does the waiting.
    event = SimpleNamespace(wait=lambda seconds: True, set=lambda: None)
    monkeypatch.setattr(monitor, "threading", SimpleNamespace(Event=lambda: event))
    return node


def monitored(scenario):
    """Make a test of a coroutine function, which runs beside a monitor."""

    def test(node):
        async def main():
            async with node.monitored():
                await scenario(node)

        node.clock.run(main())

    return test


@monitored
async def test_nothing_is_probed_while_clients_are_answered_in_time(node):
    for _ in range(100):
        node.leave_waiting(B1)
        await asyncio.sleep(0.14)
        node.forget_waiting()
    assert node.probes == []


@monitored
async def test_a_dead_endpoint_is_found_before_its_client_resends_the_syn(node):
    assert await node.lose(B1) < 0.8
    assert node.silent == {B1}
    assert node.published.answering == {A, B2, B3}
    await node.clock.seconds_until(lambda: node.saved == node.published, limit=0.1)


@monitored
async def test_one_wait_for_a_live_endpoint_is_counted_and_probed_once(node):
    node.leave_waiting(B1)
    await asyncio.sleep(20)
    assert (node.probes, node.silent) == ([B1], set())
    assert sum(call.args[0] for call in node.report.unanswered.call_args_list) == 1


@monitored
async def test_many_waiting_clients_cause_at_most_a_probe_a_second(node):
    for client in range(100):
        node.leave_waiting(B1, client=client)
        await asyncio.sleep(0.1)
    assert 8 <= len(node.probes) <= 10


@monitored
async def test_an_endpoint_that_flaps_stays_out_twice_as_long_each_time(node):
    for least in (0, 5, 10, 20):
        await node.lose(B1)
        assert least - 0.2 < await node.restore(B1) < least + 1.2


@monitored
async def test_flaps_are_forgotten_after_ten_minutes(node):
    for _ in range(3):
        await node.lose(B1)
        await node.restore(B1)
    await asyncio.sleep(601)
    await node.lose(B1)
    assert await node.restore(B1) < 1.2


@monitored
async def test_clients_may_try_again_after_five_minutes_of_unanswered_probes(node):
    await node.lose(B1)
    assert 299 < await node.clock.seconds_until(lambda: not node.silent, limit=400) < 304
    assert node.published == EndpointHealth()


@monitored
async def test_an_answer_to_a_client_ends_a_silence_although_probes_fail(node):
    await node.lose(B1)
    await asyncio.sleep(5)
    node.answers[B1] = node.clock.now
    assert await node.clock.seconds_until(lambda: not node.silent) < 3.2


@monitored
async def test_an_endpoint_that_leaves_its_service_is_forgotten(node):
    await node.lose(B1)
    node.pool = [address for address in node.pool if address.ip != B1]
    assert await node.clock.seconds_until(lambda: not node.silent) < 1.2


@monitored
async def test_a_slow_endpoint_is_taken_for_dead_only_once(node):
    await node.lose(B1)
    await node.restore(B1, latency=0.7)
    await asyncio.sleep(2)
    node.probes.clear()
    node.leave_waiting(B1)
    await asyncio.sleep(10)
    assert node.probes == [B1]
    assert node.report.silent.call_count == 1


@monitored
async def test_probes_prove_nothing_once_an_endpoint_has_answered_a_client_during_one(node):
    del node.latency[B1]
    node.leave_waiting(B1)
    await node.clock.seconds_until(lambda: node.probes)
    await asyncio.sleep(0.1)
    node.answers[B1] = node.clock.now
    await asyncio.sleep(30)
    node.leave_waiting(B1, client=1)
    await asyncio.sleep(5)
    assert (node.probes, node.report.silent.call_count) == ([B1, B1], 0)


@monitored
async def test_a_udp_endpoint_is_silent_only_if_its_service_answers_at_all(node):
    del node.latency[B1]
    node.leave_waiting(B1, Protocol.UDP)
    await asyncio.sleep(5)
    assert (node.probes, node.silent) == ([B1], set())
    node.answers[A] = node.clock.now
    node.leave_waiting(B1, Protocol.UDP, client=1)
    await node.clock.seconds_until(lambda: node.silent == {B1}, limit=1)


@monitored
async def test_two_silent_endpoints_condemn_the_rest_of_their_node_if_it_is_silent_too(node):
    del node.latency[B3]
    await node.lose(B1)
    await asyncio.sleep(5)
    assert node.silent == {B1}
    await node.lose(B2)
    await node.clock.seconds_until(lambda: node.silent == {B1, B2, B3}, limit=1)


@monitored
async def test_two_silent_endpoints_leave_a_live_one_on_their_node_in_use(node):
    await node.lose(B1)
    await node.lose(B2)
    await asyncio.sleep(5)
    assert node.silent == {B1, B2}


@monitored
async def test_a_flood_is_discarded_and_the_monitor_goes_on_after_a_pause(node):
    for client in range(MAX_WAITING + 1):
        node.leave_waiting(B1, client=client)
    await node.clock.seconds_until(lambda: not node.waits, limit=0.3)
    assert (node.probes, node.report.overflowed.call_count) == ([], 1)
    assert 2 < await node.lose(B1) < 3


def test_an_error_from_the_kernel_is_logged_sparingly_and_outlasted(node, caplog):
    async def scenario():
        async with node.monitored():
            node.error = OSError("no buffer space")
            await asyncio.sleep(10)
            node.error = None
            await node.lose(B1)

    node.clock.run(scenario())
    assert caplog.text.count("no buffer space") == 5


def test_an_earlier_daemons_findings_hold_from_the_start_and_keep_their_age(node):
    del node.latency[B1]
    node.saved = EndpointHealth({B1: Silence(int(node.clock.time()) - 290, "")}, frozenset({A}))

    async def scenario():
        async with node.monitored():
            assert node.silent == {B1}
            return await node.clock.seconds_until(lambda: not node.silent)

    assert 10 < node.clock.run(scenario()) < 14
