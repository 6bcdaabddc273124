"""Which kind of sync the reconciler asks for, and what a failure costs."""

from unittest.mock import Mock

import pytest
from msgspec.structs import replace

from kproxy.core import fallbacks
from kproxy.core.applied import Synced
from kproxy.core.endpoint_health import LEASE_SECONDS, ServiceHealth
from kproxy.core.net import Family
from kproxy.core.objects import Key, Service, ServiceCIDR
from kproxy.core.plan import HealthCheck, Refusal
from kproxy.netfilter.errors import SyncError
from kproxy.sync.reconciler import Failed, Reconciler
from tests.histories import History, make
from tests.objects import Objects
from tests.sync.fake_backend import FakeBackend
from tests.virtual_time import Clock

BAD = "10.244.0.66"


def endpoints(plan):
    pools = (pool for _, frontend in plan.frontends() for pool in frontend.pools)
    return {str(endpoint).removesuffix(":8080") for pool in pools for endpoint in pool.endpoints}


class Node(Objects):
    """Serves Services a and b. Its kernel refuses the endpoint BAD."""

    def __init__(self):
        super().__init__()
        self.backend = FakeBackend()
        self.backend.refuses = lambda plan: BAD in endpoints(plan)
        self.reconciler = Reconciler(self.backend)
        self.add("a", 1)
        self.add("b", 2)

    def sync(self):
        return self.reconciler.sync(self.tracker.drain())

    def settle(self):
        """Sync until one succeeds; return the kinds of write that it took."""
        self.backend.writes.clear()
        assert any(isinstance(self.sync(), Synced) for _ in range(5))
        return self.backend.writes

    def serves(self, name):
        return endpoints(self.backend.plans[Key("ns", name)])


@pytest.fixture
def node():
    node = Node()
    assert node.settle() == ["full"]
    return node


def test_an_ordinary_sync_is_partial_and_holds_only_what_changed(node):
    node.set_endpoints("a", "10.244.0.3")
    synced = node.sync()
    assert (synced.full, [change.after.key.name for change in synced.changes]) == (False, ["a"])
    assert node.serves("a") == {"10.244.0.3"}


def test_a_change_to_the_node_is_a_full_sync_that_names_what_went(node):
    node.tracker.update(make(ServiceCIDR, "main", spec={"cidrs": ["10.96.0.0/16"]}))
    node.tracker.delete(Service, Key("ns", "a"))
    synced = node.sync()
    assert synced.full
    assert [str(frontend) for frontend in synced.gone] == ["10.96.0.1:80/tcp"]


def test_a_refused_service_keeps_its_rules_and_costs_no_full_sync(node):
    node.set_endpoints("a", BAD)
    node.set_endpoints("b", "10.244.0.3")
    assert node.settle() == ["partial", "partial"]
    assert (node.serves("a"), node.serves("b")) == ({"10.244.0.1", "10.244.0.2"}, {"10.244.0.3"})
    assert node.backend.plans[Key("ns", "a")].warnings[0].reason == "RulesRefused"

    node.set_endpoints("b", "10.244.0.4")
    assert node.settle() == ["partial"]
    assert list(node.reconciler.retry_refused()) == [False]
    assert len(node.reconciler.applied.refused) == 1

    node.set_endpoints("a", "10.244.0.5")
    assert node.settle() == ["partial"]
    assert (node.serves("a"), len(node.reconciler.applied.refused)) == ({"10.244.0.5"}, 0)
    assert list(node.reconciler.retry_refused()) == []


@pytest.mark.parametrize("names_service", [True, False])
@pytest.mark.parametrize("running", [True, False])
def test_many_refused_services_cost_one_failed_write_and_return_together(running, names_service):
    node, bad = Node(), [f"s{number}" for number in range(10, 130, 3)]
    node.backend.names_service = names_service
    for number in range(10, 130):
        node.add(f"s{number}", number)
    if running:
        node.settle()
    for name in bad:
        node.set_endpoints(name, BAD)
    node.set_endpoints("a", "10.244.0.3")
    first, second = running, running and names_service
    assert node.settle() == ["partial" if each else "full" for each in (first, second)]
    assert (len(node.reconciler.applied.refused), node.serves("a")) == (40, {"10.244.0.3"})
    assert {len(node.serves(name)) for name in bad} == {2 if running else 0}

    node.set_endpoints(bad[0], BAD, "10.244.0.4")
    assert not any([*node.reconciler.retry_refused()])
    assert node.settle() == ["partial"]
    node.backend.refuses = lambda _: False
    assert all([*node.reconciler.retry_refused()])
    assert node.settle() == ["partial"]
    assert all(BAD in node.serves(name) for name in bad)


def balance(node, *ranges):
    spec = {"clusterIP": "10.96.0.1", "ports": [{"port": 80}], "loadBalancerSourceRanges": ranges}
    status = {"loadBalancer": {"ingress": [{"ip": "198.19.0.1"}]}}
    node.tracker.update(make(Service, "a", spec=spec, status=status))


def test_a_refused_guard_closes_only_what_it_guards(node):
    balance(node)
    node.settle()
    node.backend.refuses = lambda plan: any(each.source_ranges for _, each in plan.frontends())
    balance(node, "192.0.2.0/24")
    node.set_endpoints("a", "10.244.0.3")
    node.settle()
    [(_, _), (_, balanced)] = node.backend.plans[Key("ns", "a")].frontends()
    assert (node.serves("a"), balanced.outside) == ({"10.244.0.3"}, Refusal.SOURCE_RANGE)


def test_a_service_that_keeps_its_old_endpoints_gets_its_new_guard(node):
    balance(node)
    node.settle()
    balance(node, "192.0.2.0/24")
    node.set_endpoints("a", BAD)
    node.settle()
    [(_, _), (_, balanced)] = node.backend.plans[Key("ns", "a")].frontends()
    assert [str(cidr) for cidr in balanced.source_ranges] == ["192.0.2.0/24"]
    assert node.serves("a") == {"10.244.0.1", "10.244.0.2"}


def test_a_refused_service_with_no_rules_fails_its_health_check(node):
    plan = replace(node.backend.plans[Key("ns", "a")], health_check=HealthCheck(31000, 2))
    [fallback] = fallbacks.when_refused(plan, None, "bad rule")
    assert fallback.health_check == HealthCheck(31000, 0)


def test_a_refused_service_does_not_keep_a_frontend_that_it_gave_up(node):
    node.add("a", 1, externalIPs=["192.0.2.1"])
    node.settle()
    node.add("a", 1)
    node.set_endpoints("a", BAD)
    node.settle()
    frontends = node.backend.plans[Key("ns", "a")].frontends()
    assert [str(each.frontend) for _, each in frontends] == ["10.96.0.1:80/tcp"]


def test_a_refused_full_sync_is_followed_by_another_even_if_the_node_changes_back(node):
    node.tracker.update(make(ServiceCIDR, "main", spec={"cidrs": ["10.96.0.0/16"]}))
    node.set_endpoints("a", BAD)
    assert node.sync().refused
    node.tracker.delete(ServiceCIDR, make(ServiceCIDR, "main").key)
    assert node.settle() == ["full"]


def test_a_kernel_that_cannot_be_read_is_logged_and_not_repaired(node, caplog):
    node.backend.flushed = Mock(side_effect=SyncError("no buffer space"))
    node.backend.audit = lambda: iter(node.backend.flushed, None)
    assert (node.reconciler.flushed(), list(node.reconciler.audit())) == (False, [])
    assert caplog.text.count("no buffer space") == 2


def test_a_service_whose_old_rules_are_refused_too_gets_none(node):
    node.backend.refuses = lambda plan: plan.key.name == "a" and plan.ports
    node.reconciler.invalidate()
    assert node.settle() == ["full"] * 2
    assert (node.serves("a"), len(node.serves("b"))) == (set(), 2)


def test_blaming_a_service_that_has_no_rules_left_is_no_progress(node):
    node.backend.refuses = lambda plan: plan.key.name == "a"
    node.set_endpoints("a", "10.244.0.3")
    assert [bool(node.sync().refused) for _ in range(3)] == [True, False, False]


def test_after_an_unexplained_failure_no_change_is_lost(node):
    node.backend.broken = True
    node.set_endpoints("a", "10.244.0.3")
    assert [node.sync().full for _ in range(2)] == [False, True]
    node.backend.broken = False
    (change,) = node.sync().changes
    assert endpoints(change.before) == {"10.244.0.1", "10.244.0.2"}
    assert endpoints(change.after) == node.serves("a") == {"10.244.0.3"}


def test_a_sync_that_trips_over_a_flush_blames_no_service(node):
    node.backend.flush()
    node.set_endpoints("a", "10.244.0.3")
    failed = node.sync()
    assert (failed.flushed, failed.refused) == (True, ())
    assert node.settle() == ["full"]
    assert node.serves("a") == {"10.244.0.3"}


def test_nothing_is_checked_or_removed_while_the_kernel_is_unknown(node):
    node.backend.flush()
    node.backend.edit = "chain x was changed"
    assert node.reconciler.flushed()
    assert list(node.reconciler.audit()) == [None, "chain x was changed"]
    node.reconciler.invalidate()
    node.reconciler.remove_unused()
    assert not node.reconciler.flushed()
    assert (list(node.reconciler.audit()), node.backend.removals) == ([], 0)


def test_whatever_fails_on_the_way_the_kernel_and_the_listeners_end_up_right():
    for seed in range(100):
        history, backend = History(seed, Family.IPV4), FakeBackend()
        reconciler, told, rng = Reconciler(backend), {}, history.rng
        for step in range(25):
            faulty = step < 20
            backend.broken = faulty and rng.random() < 0.1
            backend.refuses = lambda plan, f=faulty, r=rng: f and plan.ports and r.random() < 0.1
            if faulty and rng.random() < 0.05:
                backend.flush()
            if not faulty:
                list(reconciler.retry_refused())
                if reconciler.flushed():
                    reconciler.invalidate()
            result = reconciler.sync(history.batch())
            for before, after in () if isinstance(result, Failed) else result.changes:
                assert told.pop((after or before).key, None) == before, f"seed {seed}"
                told |= {after.key: after} if after else {}
        assert (backend.node, backend.plans) == history.fresh_start(), f"seed {seed}"
        assert told == backend.plans, f"seed {seed}"


def test_the_health_lease_is_renewed_in_time_and_only_while_endpoints_fail(node, monkeypatch):
    monkeypatch.setattr("kproxy.sync.reconciler.time", clock := Clock())

    def renewals_in_a_lease():
        node.settle()
        before = node.backend.renewals
        for _ in range(2 * LEASE_SECONDS):
            clock.now += 0.5
            node.reconciler.maintain()
        return node.backend.renewals - before

    key = Key("ns", "a")
    assert renewals_in_a_lease() == 0
    node.tracker.health = {key: ServiceHealth(key, Family.IPV4, ())}
    assert renewals_in_a_lease() == 3
    node.tracker.health = {}
    assert renewals_in_a_lease() == 0
