"""What the plan makes of weights and port ranges, and their fallbacks."""

import pytest

from kproxy.core.balancing import shares
from kproxy.core.cluster import first_batch
from kproxy.core.endpoint_health import Cause, Failure, ServiceHealth, Severity
from kproxy.core.net import Address, Family, Protocol, parse_ip
from kproxy.core.objects import EndpointSlice, Key, Node, Service
from kproxy.core.plan import Algorithm, Capabilities, ListLimits
from kproxy.core.planner import Planner
from kproxy.core.proxy_config import ProxyConfig
from tests.histories import make

NODE = make(Node, "here", metadata={"labels": {"topology.kubernetes.io/zone": "x"}})
DRAINING = {"conditions": {"ready": False, "terminating": True}}


def service(name="web", number=1, spec=(), **annotations):
    annotations = {f"kproxy/{key.replace('_', '-')}": text for key, text in annotations.items()}
    metadata = {"annotations": annotations, "creationTimestamp": str(number)}
    spec = {"clusterIP": f"10.96.0.{number}", "ports": [{"port": 80}], **dict(spec)}
    return make(Service, name, metadata=metadata, spec=spec)


def endpoint(number, weight="1", of="web", **fields):
    labels = {"kubernetes.io/service-name": of}
    return make(
        EndpointSlice,
        f"{of}-{number}",
        metadata={"labels": labels, "annotations": {"kproxy/weight": weight}},
        addressType="IPv4",
        ports=[{"name": "", "port": 8080}],
        endpoints=[{"addresses": [f"10.244.0.{number}"], **fields}],
    )


def plans(*objects, limits=(), **config):
    batch = first_batch(Family.IPV4, ProxyConfig(node_name="here", **config), [NODE, *objects])
    return {key.name: plan for key, plan in Planner(**dict(limits)).apply(batch).items()}


def percent(plan):
    port, frontend = next(plan.frontends())
    return {a.ip[-1]: round(100 * share) for a, share in shares(port, frontend.pod.pool).items()}


def reasons(plan):
    return [warning.reason for warning in plan.warnings]


def hint(zone):
    return {"hints": {"forZones": [{"name": zone}]}}


@pytest.mark.parametrize(
    ("locality", "endpoints", "expected"),
    [
        ("", [endpoint(1), endpoint(2, "3"), endpoint(3, "0")], {1: 25, 2: 75}),
        ("", [endpoint(1, "0"), endpoint(2, "0")], {1: 50, 2: 50}),
        ("", [endpoint(1, "0"), endpoint(2, **DRAINING)], {1: 100}),
        ("", [endpoint(1, "0", **DRAINING), endpoint(2, **DRAINING)], {2: 100}),
        ("", [endpoint(1, "0", **hint("x")), endpoint(2, **hint("y"))], {2: 100}),
        ("", [endpoint(1, "lots"), endpoint(2, "3")], {1: 25, 2: 75}),
        (
            "node=5,zone=2",
            [endpoint(1, nodeName="here", zone="x"), endpoint(2, zone="x"), endpoint(3, "3")],
            {1: 50, 2: 20, 3: 30},
        ),
        ("zone=1,other=0", [endpoint(1, zone="x"), endpoint(2)], {1: 100}),
        (
            "zone=1,other=0",
            [endpoint(1, "0", zone="x"), endpoint(2), endpoint(3, "3")],
            {2: 25, 3: 75},
        ),
    ],
)
def test_shares(locality, endpoints, expected):
    assert percent(plans(service(locality_weights=locality), *endpoints)["web"]) == expected


def test_a_node_whose_endpoints_all_weigh_nothing_fails_its_health_check_but_serves():
    local = service(
        spec={
            "externalTrafficPolicy": "Local",
            "healthCheckNodePort": 31000,
            "internalTrafficPolicy": "Local",
        }
    )
    here = endpoint(1, "0", nodeName="here")
    assert plans(local, here)["web"].health_check.local_endpoints == 1
    plan = plans(local, here, endpoint(2))["web"]
    assert (plan.health_check.local_endpoints, percent(plan)) == (0, {1: 100})


@pytest.mark.parametrize(
    ("answering", "expected"), [(2, {2: 25, 3: 75}), (4, {1: 50, 2: 12, 3: 38})]
)
def test_ejection_keeps_the_others_weights_and_needs_an_answer_from_one_in_use(answering, expected):
    first, other = (Address(parse_ip(f"10.244.0.{number}"), 8080) for number in (1, answering))
    failure = Failure(Protocol.TCP, first, 0, Cause.REFUSED, Severity.CONFIRMED)
    health = (ServiceHealth(Key("ns", "web"), Family.IPV4, (failure,), frozenset({other})),)
    endpoints = (endpoint(number, weight) for number, weight in enumerate("4130", 1))
    assert percent(plans(service(), *endpoints, health=health)["web"]) == expected


def test_weights_past_the_slot_limit_count_as_equal_but_for_zero():
    endpoints = (endpoint(1), endpoint(2, "99"), endpoint(3, "0"))
    plan = plans(service(), *endpoints, limits={"slot_limit": 50})["web"]
    assert (percent(plan), reasons(plan)) == ({1: 50, 2: 50}, ["SlotLimitReached"])


def test_where_hashing_is_the_default_it_goes_on_past_the_slot_limit():
    hashed = Algorithm.CONSISTENT_HASH
    objects = (service(), endpoint(1), endpoint(2))
    plan = plans(*objects, limits={"slot_limit": 50}, default_algorithm=hashed)["web"]
    assert (plan.ports[0].algorithm, plan.ports[0].plain_hash) == (hashed, True)
    assert reasons(plan) == ["SlotLimitReached"]


@pytest.mark.parametrize(("has_recent", "counted"), [(True, ["old"]), (False, [])])
def test_least_connections_rotates_where_it_has_no_lists(has_recent, counted):
    names = ("old", "young")
    found = plans(
        *(service(name, n, algorithm="least-connections") for n, name in enumerate(names, 1)),
        *(endpoint(n, of=name) for name in names for n in (1, 2)),
        capabilities={Family.IPV4: Capabilities(affinity=has_recent, lists=ListLimits(10_000, 3))},
    )
    for name, plan in found.items():
        expected = ("round-robin", ["AlgorithmUnavailable"])
        assert (plan.ports[0].algorithm, reasons(plan)) == (
            ("least-connections", []) if name in counted else expected
        )


def test_a_kernel_without_ranges_serves_the_declared_ports():
    capabilities = {Family.IPV4: Capabilities(port_ranges=False)}
    plan = plans(service(port_ranges="udp:1-9"), capabilities=capabilities)["web"]
    assert ([port.port for port in plan.ports], reasons(plan)) == ([80], ["PortRangesUnavailable"])


def test_a_range_keeps_what_older_ranges_leave_and_is_told_of_others_ports():
    shared = {"externalIPs": ["192.0.2.1"]}
    found = plans(
        service("old", 1, shared, port_ranges="tcp:90-99,udp:1-999"),
        service("young", 2, shared | {"ports": [{"port": 95}]}, port_ranges="tcp:85-100"),
    )
    assert [str(each.frontend) for port, each in found["young"].frontends() if port.last_port] == [
        "10.96.0.2:85-100/tcp",
        "192.0.2.1:85-89/tcp",
        "192.0.2.1:100-100/tcp",
    ]
    assert [warning.message for plan in found.values() for warning in plan.warnings] == [
        "ExternalIP 192.0.2.1:90-99/tcp yields to ExternalIP 192.0.2.1:95/tcp of ns/young",
        "ExternalIP 192.0.2.1:85-100/tcp yields to ExternalIP 192.0.2.1:90-99/tcp of ns/old",
    ]
