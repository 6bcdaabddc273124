"""`kproxy/backends` and `kproxy/drain`, from objects to shares."""

import pytest
from msgspec.structs import replace

from kproxy.core.cluster import ClusterTracker
from kproxy.core.net import Family
from kproxy.core.planner import Planner
from kproxy.core.proxy_config import ProxyConfig
from tests.core.test_weights_and_ranges import DRAINING, endpoint, percent, plans, reasons, service

UNREADY = {"conditions": {"ready": False, "serving": False}}
LOCAL = {"type": "LoadBalancer", "externalTrafficPolicy": "Local", "healthCheckNodePort": 30000}


def split(backends, *endpoints, **options):
    backing = service("stable", 2, drain="pod/p1", backends="web=1"), service("canary", 3)
    return plans(service(backends=backends, **options), *backing, *endpoints)["web"]


def pod(number, of, **fields):
    return endpoint(number, of=of, targetRef={"name": f"p{number}"}, **fields)


@pytest.mark.parametrize(
    ("backends", "endpoints", "expected"),
    [
        (
            "stable=80,canary=20",
            [pod(1, "stable"), *(pod(n, "canary") for n in (2, 3))],
            [80, 10, 10],
        ),
        (" Stable = 75% , canary=25,", [pod(1, "stable"), pod(2, "canary")], [75, 25]),
        ("stable=1,canary=1", [pod(1, "stable"), pod(1, "canary"), pod(2, "canary")], [75, 25]),
        ("web=3,canary=1", [pod(1, "web"), pod(2, "canary")], [75, 25]),
        ("stable=1,canary=1", [pod(1, "stable"), pod(2, "canary", **UNREADY)], [100]),
        ("stable=1,canary=1", [pod(1, "stable"), pod(2, "canary", **DRAINING)], [100]),
        ("stable=1,canary=0", [pod(1, "stable"), pod(2, "canary"), pod(3, "web")], [100]),
        ("stable=1,canary=0", [pod(1, "canary"), pod(2, "web")], [100]),
        ("stable=1,canary=1", [pod(1, "web"), pod(2, "canary", **DRAINING)], [100]),
    ],
)
def test_shares_follow_the_services_and_not_their_sizes(backends, endpoints, expected):
    plan = split(backends, *endpoints)
    assert (percent(plan), reasons(plan)) == (dict(enumerate(expected, 1)), [])


def test_slice_weights_count_within_a_backing_service():
    endpoints = endpoint(1, "3", of="stable"), endpoint(2, of="stable"), endpoint(3, of="canary")
    assert percent(split("stable=4,canary=1", *endpoints)) == {1: 60, 2: 20, 3: 20}


def test_a_bad_entry_and_a_missing_service_spoil_nothing_else():
    plan = split("stable=3,gone=9,a/b=1,canary,canary=1", pod(1, "stable"), pod(2, "canary"))
    assert percent(plan) == {1: 75, 2: 25}
    assert reasons(plan) == ["BackendMissing", "InvalidValue", "InvalidValue"]


def test_a_backing_service_whose_port_has_another_name_counts_for_nothing():
    other = pod(2, "canary", nodeName="elsewhere")
    other = replace(other, ports=tuple(replace(port, name="other") for port in other.ports))
    plan = split("canary=1", pod(1, "web", nodeName="here"), other, spec=LOCAL)
    assert (percent(plan), reasons(plan)) == ({1: 100}, ["BackendMissing"])
    assert plan.health_check.local_endpoints == 1


@pytest.mark.parametrize(
    ("drain", "left"),
    [
        ("pod/p1", {2, 3}),
        ("node/here, Zone/y", {3}),
        ("pods/p3,rack/7", {1, 2}),
        ("pod/p1,pod/p2,pod/p3", {1, 2, 3}),
    ],
)
def test_a_drain_never_leaves_none_and_keeps_flows(drain, left):
    endpoints = pod(1, "web", nodeName="here"), pod(2, "web", zone="y"), pod(3, "web")
    plan = plans(service(drain=drain), *endpoints)["web"]
    [pool] = plan.ports[0].pools().values()
    assert (set(percent(plan)), {a.ip[-1] for a in pool.draining}) == (left, {1, 2, 3} - left)


def test_a_drained_backing_service_gives_up_its_share():
    plan = split("stable=9,canary=1", pod(1, "stable"), pod(2, "canary"), drain="pod/p1")
    assert percent(plan) == {2: 100}


@pytest.mark.parametrize("options", [{"canary": 0}, {"canary": 1, "drain": "node/here"}], ids=str)
def test_a_node_with_only_idle_endpoints_fails_the_health_check(options):
    backends, drain = f"stable=1,canary={options['canary']}", options.get("drain", "")
    endpoints = pod(1, "stable"), pod(2, "canary", nodeName="here")
    assert split(backends, *endpoints, spec=LOCAL, drain=drain).health_check.local_endpoints == 0


def test_a_change_to_a_backing_service_replans_only_those_that_name_it(monkeypatch):
    tracker, planner = ClusterTracker(Family.IPV4, ProxyConfig(node_name="here")), Planner()
    for obj in (service(backends="canary=1"), service("canary", 2), service("other", 3)):
        tracker.update(obj)
    planner.apply(tracker.drain())
    planned, plan = [], planner._plan
    monkeypatch.setattr(planner, "_plan", lambda key, n: planned.append(key.name) or plan(key, n))
    tracker.update(pod(1, "canary"))
    assert {key.name for key in planner.apply(tracker.drain())} == {"web", "canary"}
    assert sorted(planned) == ["canary", "web"]
