"""Which failing endpoints are avoided or ejected."""

import pytest

from kproxy.core.endpoint_health import Cause, Failure, ServiceHealth, Severity, with_health
from kproxy.core.net import Address, Family, Protocol
from kproxy.endpoint_health.report import is_reporter
from tests.objects import World

INTERMITTENT, FAILING, DOWN, CONFIRMED = Severity


def address(host):
    return Address(bytes((10, 244, 0, host)), 8080)


def hosts(addresses):
    return [each.ip[-1] for each in addresses]


def pool_of(size, failing, answering=(), protocol=Protocol.TCP, **service):
    world = World()
    world.add("web", 1, **service)
    world.set_endpoints("web", *(f"10.244.0.{host}" for host in range(1, size + 1)))
    plan = world.changes()["web"]
    failures = (Failure(protocol, address(h), 0, Cause.REFUSED, s) for h, s in failing.items())
    health = ServiceHealth(plan.key, Family.IPV4, (*failures,), frozenset(map(address, answering)))
    [[pool], [before]] = (
        each.ports[0].pools().values() for each in (with_health(plan, health), plan)
    )
    assert pool.whole() == pool.for_retries().whole() == before
    return pool


@pytest.mark.parametrize(
    ("size", "failing", "avoided"),
    [
        (2, {1: INTERMITTENT}, [1]),
        (3, {1: FAILING, 2: FAILING}, [1, 2]),
        (3, {1: FAILING, 2: INTERMITTENT}, [1]),
        (3, {1: INTERMITTENT, 2: INTERMITTENT}, []),
        (2, {1: FAILING, 2: DOWN}, []),
        (2, {9: DOWN}, []),
        (2, {1: CONFIRMED}, [1]),
    ],
)
def test_a_retry_avoids_what_fails_and_always_has_an_endpoint(size, failing, avoided):
    pool = pool_of(size, failing)
    assert (hosts(pool.avoided), len(pool.endpoints)) == (avoided, size)
    assert set(hosts(pool.for_retries().endpoints)) == set(range(1, size + 1)) - set(avoided)


@pytest.mark.parametrize(
    "service", [{"sessionAffinity": "ClientIP"}, {"algorithm": "consistent-hash"}], ids=str
)
def test_a_pinned_client_avoids_only_what_is_down(service):
    assert hosts(pool_of(3, {1: FAILING, 2: DOWN}, **service).avoided) == [2]


def test_a_failure_in_another_protocol_does_not_count():
    assert pool_of(2, {1: CONFIRMED}, [2], Protocol.UDP) == pool_of(2, {})


@pytest.mark.parametrize(
    ("size", "confirmed", "answering", "ejected"),
    [
        (2, [2], [1], [2]),
        (2, [2], [], []),
        (2, [2], [9], []),  # what answers is in another pool
        (2, [1, 2], [], []),
        (3, [3, 2], [1], [2, 3]),
        (5, [5, 4, 3], [1], [4, 5]),  # the first to fail go first
        (5, [5, 4, 3], [1, 2], [3, 4, 5]),
    ],
)
def test_over_half_go_only_if_all_the_rest_answer(size, confirmed, answering, ejected):
    pool = pool_of(size, dict.fromkeys(confirmed, CONFIRMED), answering)
    assert (hosts(pool.ejected), len(pool.endpoints)) == (ejected, size - len(ejected))


def test_what_a_policy_could_explain_is_not_ejected():
    assert pool_of(2, {2: DOWN}, [1]).ejected == ()


@pytest.mark.parametrize(("nodes", "least", "most"), [(3, 3, 3), (5000, 1, 20)])
def test_only_a_few_nodes_report_a_dead_one(nodes, least, most):
    assert least <= sum(is_reporter(f"node-{n}", "dead", nodes) for n in range(nodes)) <= most
