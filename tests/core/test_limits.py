"""What one Service can cost the others."""

from ipaddress import ip_network
from itertools import islice
from unittest.mock import Mock

import pytest

from kproxy.backends.iptables.layout import LIST_LIMITS
from kproxy.core import limits, selection, verdicts
from kproxy.core.net import Family, parse_ip
from kproxy.core.objects import EndpointSlice, Service
from kproxy.core.plan import Algorithm, Capabilities, FrontendKind, ListLimits
from tests.histories import make
from tests.objects import World, reasons

SIX_LISTS = ListLimits(per_service=6, per_node=1000)


def ips(count, cidr="192.168.0.0/16"):
    return [str(ip) for ip in islice(ip_network(cidr).hosts(), count)]


def ports(count):
    return [{"name": f"p{n}", "port": 80 + n} for n in range(count)]


def add_slice(world, name, addresses, listed=1):
    metadata = {"labels": {"kubernetes.io/service-name": "large"}}
    endpoints = [{"addresses": [ip]} for ip in addresses]
    fields = {"addressType": "IPv4", "ports": ports(listed), "endpoints": endpoints}
    world.tracker.update(make(EndpointSlice, name, metadata=metadata, **fields))


def add_large(
    world, port_count=1, external=0, ingress=0, ranges=0, slices=1, each=1, listed=1, **more
):
    metadata = {"annotations": more.pop("annotations", {})}
    spec = more | {
        "clusterIP": "10.96.0.1",
        "ports": ports(port_count),
        "externalIPs": ips(external),
        "loadBalancerSourceRanges": [f"{ip}/32" for ip in ips(ranges)],
    }
    status = {"loadBalancer": {"ingress": [{"ip": ip} for ip in ips(ingress, "198.19.0.0/16")]}}
    world.tracker.update(make(Service, "large", metadata=metadata, spec=spec, status=status))
    for number in range(slices):
        add_slice(world, f"large-{number}", ips(each, f"10.{number}.0.0/16"), listed)


def served(plan):
    """How many frontends forward, to how many endpoints, for how many ranges, and if sticky."""
    forwarding = [each for _, each in plan.frontends() if each.pools]
    endpoints = max(len(each.pools[0].endpoints) for each in forwarding)
    ranges = max(len(each.source_ranges) for each in forwarding)
    assert forwarding[0].kind is FrontendKind.CLUSTER_IP
    return len(forwarding), endpoints, ranges, bool(plan.ports[0].affinity_seconds)


def in_mode(mode, **config):
    capabilities = Capabilities(lists=LIST_LIMITS if mode == "iptables" else None)
    return World(capabilities=dict.fromkeys(Family, capabilities), **config)


STICKY = {"sessionAffinity": "ClientIP"}


@pytest.mark.parametrize(
    ("limit", "at", "past", "left"),
    [
        ("PORTS", {"port_count": 6, "listed": 7}, {"port_count": 7}, (6, 1, 0, False)),
        ("PORTS_WITH_AFFINITY", {"port_count": 6, **STICKY}, {"port_count": 7}, (1, 1, 0, False)),
        ("ADDRESSES", {"external": 3, "ingress": 3}, {"ingress": 4}, (7, 1, 0, False)),
        ("FRONTENDS", {"port_count": 2, "external": 2}, {"external": 3}, (3, 1, 0, False)),
        ("SOURCE_RANGES", {"ranges": 6, "ingress": 1}, {"ranges": 7}, (2, 1, 6, False)),
        ("GUARDS", {"ranges": 3, "ingress": 2}, {"ranges": 4}, (2, 1, 4, False)),
        ("SLICES", {"slices": 6}, {"slices": 7}, (1, 6, 0, False)),
        ("LISTED_PORTS", {"slices": 2, "listed": 3}, {"listed": 4}, (1, 1, 0, False)),
        ("ENDPOINTS", {"slices": 2, "each": 3}, {"each": 4}, (1, 6, 0, False)),
        ("TARGETS", {"external": 1, "each": 3}, {"each": 4}, (2, 3, 0, False)),
        ("TARGETS", {"external": 20, "each": 6}, {"each": 7}, (21, 6, 0, False)),
        ("TARGETS", {"port_count": 2, "listed": 3, "each": 3}, {"each": 4}, (2, 3, 0, False)),
    ],
)
def test_past_each_limit_the_part_that_fits_is_served(monkeypatch, limit, at, past, left):
    monkeypatch.setattr(limits, limit, 6)
    world = in_mode("iptables")
    world.add("small", 2)
    add_large(world, **at)
    assert [reasons(plan) for plan in world.changes().values()] == [[], []]

    add_large(world, **at | past)
    [plan] = world.changes().values()
    assert (plan.key.name, reasons(plan), served(plan)) == ("large", ["LimitExceeded"], left)


@pytest.mark.parametrize("mode", ["nftables", "iptables"])
def test_what_many_frontends_share_counts_once(mode):
    world = in_mode(mode)
    hashed = {"kproxy/algorithm": "consistent-hash"} if mode == "nftables" else {}
    ranges = 1000 if mode == "nftables" else 100
    add_large(world, 2, ingress=499, ranges=ranges, each=510, listed=2, annotations=hashed)
    plan = world.changes()["large"]
    assert (reasons(plan), served(plan)) == ([], (1000, 510, ranges, False))


def test_past_a_limit_ready_endpoints_are_kept_and_one_more_address_displaces_none(monkeypatch):
    monkeypatch.setattr(limits, "ENDPOINTS", 1)
    monkeypatch.setattr(limits, "ADDRESSES", 1)
    world = World()
    world.add("web", 1, externalIPs=["192.0.2.9", "192.0.2.1"])
    endpoints = [
        {"addresses": [f"10.244.0.{n}"], "conditions": {"ready": n > 1}} for n in (3, 1, 2)
    ]
    fields = {"addressType": "IPv4", "ports": [{"name": "", "port": 80}], "endpoints": endpoints}
    metadata = {"labels": {"kubernetes.io/service-name": "web"}}
    world.tracker.update(make(EndpointSlice, "web", metadata=metadata, **fields))
    [_, external] = world.changes()["web"].ports[0].frontends
    assert str(external.frontend) == "192.0.2.9:80/tcp"
    assert [str(each) for each in external.pools[0].endpoints] == ["10.244.0.2:80"]


def test_the_nodes_own_sources_do_not_multiply_the_guards_of_iptables():
    world = in_mode("iptables", bind_address=parse_ip("192.168.0.1"))
    add_large(world, ingress=499, ranges=1)
    plan = world.changes()["large"]
    assert (reasons(plan), served(plan)) == ([], (500, 1, 2, False))
    assert all(each.admits(each.frontend.ip) for _, each in plan.frontends())


@pytest.mark.parametrize(
    ("mode", "asked", "gets"),
    [
        ("nftables", Algorithm.ROUND_ROBIN, Algorithm.ROUND_ROBIN),
        ("nftables", Algorithm.LEAST_CONNECTIONS, Algorithm.ROUND_ROBIN),
        ("iptables", Algorithm.ROUND_ROBIN, Algorithm.RANDOM),
    ],
)
def test_an_algorithm_that_works_for_each_frontend_gives_way_before_any_endpoint(mode, asked, gets):
    world = in_mode(mode, default_algorithm=asked)
    add_large(world, external=999, each=501)
    plan = world.changes()["large"]
    assert (plan.ports[0].algorithm, served(plan)) == (gets, (1000, 501, 0, False))
    assert reasons(plan) == ["LimitExceeded"] * (gets is not asked)


def test_past_the_ranges_that_one_address_may_have_the_youngest_are_refused(monkeypatch):
    monkeypatch.setattr(limits, "RANGE_CLAIMS", 2)
    world = World()
    for number in (3, 1, 2):
        annotations = {"kproxy/port-ranges": f"udp:{number}000-{number}999"}
        metadata = {"creationTimestamp": f"202{number}", "annotations": annotations}
        spec = {"clusterIP": f"10.96.0.{number}", "externalIPs": ["192.0.2.1"]}
        world.tracker.update(make(Service, f"s{number}", metadata=metadata, spec=spec))
    plans = world.changes()
    assert [reasons(plans[f"s{n}"]) for n in (1, 2, 3)] == [[], [], ["LimitExceeded"]]
    assert [str(each.frontend) for _, each in plans["s3"].frontends()] == [
        "10.96.0.3:3000-3999/udp"
    ]


def test_a_service_has_only_so_many_warnings_and_a_limit_is_among_them(monkeypatch):
    monkeypatch.setattr(limits, "ENDPOINTS", 1)
    world = World()
    world.add("noisy", 1, externalIPs=[f"nonsense-{n}" for n in range(100)])
    expected = ["InvalidValue"] * (limits.WARNINGS - 1) + ["LimitExceeded"]
    assert reasons(world.changes()["noisy"]) == expected


def test_one_more_loser_of_a_frontend_replans_no_other_claimant(monkeypatch):
    world = World()
    for number in range(1, 20):
        world.add(f"s{number}", number, created="2025", externalIPs=["192.0.2.1"])
    world.changes()
    monkeypatch.setattr(verdicts, "plan_service", spy := Mock(wraps=verdicts.plan_service))
    world.add("young", 20, created="2026", externalIPs=["192.0.2.1"])
    assert reasons(world.changes()["young"]) == ["FrontendConflict"]
    assert spy.call_count == 1


def test_one_endpoint_of_a_large_service_is_merged_alone(monkeypatch):
    world = World()
    add_large(world, slices=10, each=100)
    world.changes()
    monkeypatch.setattr(selection, "candidates", spy := Mock(wraps=selection.candidates))
    add_slice(world, "large-3", [*ips(99, "10.3.0.0/16"), "10.200.0.1"])
    [pool] = world.changes()["large"].ports[0].frontends[0].pools
    assert (len(pool.endpoints), str(pool.endpoints[-1])) == (1000, "10.200.0.1:80")
    assert [len(call.args[0]) for call in spy.call_args_list] == [1, 1]


def test_with_affinity_a_rotation_counts_each_frontend_as_a_port(monkeypatch):
    monkeypatch.setattr(limits, "PORTS_WITH_AFFINITY", 6)
    world, spec = World(), {"ports": ports(4), "sessionAffinity": "ClientIP"}
    world.add("random", 1, externalIPs=["192.0.2.1"], **spec)
    world.add("few", 2, algorithm="round-robin", **spec)
    world.add("many", 3, algorithm="round-robin", externalIPs=["192.0.2.3"], **spec)
    plans = world.changes()
    assert [reasons(plans[name]) for name in ("random", "few", "many")] == [
        [],
        [],
        ["LimitExceeded"],
    ]
    assert {(port.algorithm, port.affinity_seconds) for port in plans["many"].ports} == {
        (Algorithm.RANDOM, 10800)
    }


def test_an_endpoint_counts_only_for_the_ports_that_its_slice_lists(monkeypatch):
    monkeypatch.setattr(limits, "TARGETS", 6)
    world = World()
    add_large(world, port_count=5, slices=6, listed=1)
    assert reasons(world.changes()["large"]) == []


@pytest.mark.parametrize("in_lists", [True, False])
def test_past_its_recent_lists_a_service_is_served_at_random(in_lists):
    world = World(
        capabilities=dict.fromkeys(Family, Capabilities(lists=SIX_LISTS if in_lists else None))
    )
    for name, count in [("at", 3), ("past", 4)]:
        add_large(world, port_count=2, listed=2, each=count, sessionAffinity="ClientIP")
        plan = world.changes()["large"]
        limited = in_lists and name == "past"
        assert reasons(plan) == ["LimitExceeded"] * limited
        assert [bool(port.affinity_seconds) for port in plan.ports] == [not limited] * 2
        assert len(plan.ports[0].frontends[0].pools[0].endpoints) == count


@pytest.mark.parametrize(
    ("default", "gets"),
    [(Algorithm.RANDOM, Algorithm.RANDOM), (Algorithm.ROUND_ROBIN, Algorithm.ROUND_ROBIN)],
)
def test_a_rotation_takes_lists_for_each_frontend_unless_it_is_the_default(default, gets):
    capabilities = dict.fromkeys(Family, Capabilities(lists=SIX_LISTS))
    world = World(capabilities=capabilities, default_algorithm=default)
    metadata = {"annotations": {"kproxy/algorithm": "round-robin"}}
    spec = {"clusterIP": "10.96.0.1", "ports": ports(1), "externalIPs": ips(1)}
    world.tracker.update(make(Service, "large", metadata=metadata, spec=spec))
    add_slice(world, "large-0", ips(4))
    assert world.changes()["large"].ports[0].algorithm is gets
