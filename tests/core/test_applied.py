"""The snapshot of what is applied: its indexes, and the form in which the commands get it."""

import pytest
from msgspec.structs import replace

from kproxy.core import snapshot
from kproxy.core.applied import by_frontend
from kproxy.core.least_connections import counted_pools
from kproxy.core.net import Family, parse_ip
from kproxy.core.plan import Frontend
from kproxy.sync.reconciler import Reconciler
from tests.flow_plans import Syncs, endpoint, frontend, port, routed, service, to
from tests.histories import History
from tests.sync.fake_backend import FakeBackend

HERE = parse_ip("192.0.2.1")


def histories(family, seeds=40):
    """Each snapshot of some random histories, with the plans that the kernel then holds."""
    for seed in range(seeds):
        history, backend = History(seed, family), FakeBackend()
        reconciler = Reconciler(backend)
        for _ in range(8):
            yield reconciler.sync(history.batch()).applied, dict(backend.plans)


@pytest.mark.parametrize("family", Family)
def test_every_snapshot_indexes_what_the_kernel_held_then_whatever_follows(family):
    for applied, plans in list(histories(family)):
        assert dict(applied.plans.items()) == plans
        assert {f: applied.frontends.get(f) for f in applied.frontends} == by_frontend(
            plans.values()
        )
        checked = [plans[key] for key in sorted(plans, reverse=True) if plans[key].health_check]
        assert applied.health_check_ports == {p.health_check.port: p.key for p in checked}
        assert set(applied.least_connections) == {k for k in plans if any(counted_pools(plans[k]))}
        assert set(applied.ejected) == {key for key in plans if plans[key].ejected_ips()}


@pytest.mark.parametrize("family", Family)
def test_the_commands_get_the_same_plans_and_weights(family):
    def weights(applied):
        slices = {key: applied.slices.get(key, ()) for key in applied.plans}
        return {k: [(e.ip, e.weight) for s in v for e in s.endpoints] for k, v in slices.items()}

    for applied, plans in histories(family, seeds=15):
        [read] = snapshot.decode(snapshot.encode(snapshot.Snapshot([applied], None, []))).families
        assert (read.node, dict(read.plans.items())) == (applied.node, plans)
        assert weights(read) == weights(applied)


def test_a_snapshot_that_is_cut_short_is_refused():
    applied = Syncs()((None, service(port(routed(frontend("10.96.0.10"), to()))))).applied
    header, _ = snapshot.encode(snapshot.Snapshot([applied], None, []))
    with pytest.raises(ValueError, match="truncated"):
        snapshot.decode([header])


def test_a_pool_is_written_once_however_many_frontends_share_it():
    verdict = to(endpoint("10.244.1.1", 54321))
    plans = [routed(frontend(f"10.96.0.{number}"), verdict) for number in range(1, 9)]
    applied = Syncs()((None, service(port(*plans)))).applied
    assert b"".join(snapshot.encode(snapshot.Snapshot([applied], None, []))).count(b"54321") == 1


def test_a_packet_meets_its_address_then_a_node_port_then_a_range():
    exact, node_port = frontend("192.0.2.1", 30053), frontend("", 30053)
    ports = replace(frontend("192.0.2.1", 30000), last_port=31000)
    services = [service(port(routed(f, to())), name=str(f)) for f in (exact, node_port, ports)]
    syncs = Syncs()

    def meets(applied, local_ips=(HERE,)):
        served = applied.frontend_at(Frontend(HERE, exact.protocol, 30053), local_ips)
        return served and served.plan.frontend

    snapshots = [syncs(*((None, each) for each in services)).applied]
    snapshots += [syncs((each, None)).applied for each in services]
    assert [meets(each) for each in snapshots] == [exact, node_port, ports, None]
    assert meets(snapshots[1], local_ips=()) == ports
