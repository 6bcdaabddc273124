"""Random clusters, served by kproxy and by the real kube-proxy from one API server.

With the mode unset, the reference is kube-proxy with its mode unset, which is iptables. Otherwise
it is kube-proxy's nftables mode, whose verdicts kproxy follows in all of its modes.
"""

import random
from contextlib import ExitStack
from ipaddress import ip_address, ip_network

import pytest

from hack.testbed.cluster import Cluster
from hack.testbed.network import CLUSTER_CIDRS, ECHO_PORTS, EXTERNAL_CIDRS, IPV4, IPV6, LAN, Family
from hack.testbed.objects import port
from hack.testbed.probe import DROPPED, REFUSED, UNROUTED, Flow, ask_all
from hack.testbed.proxy import SETUPS, UNSET, Implementation, Setup
from hack.testbed.services import Endpoint, external_address

CLIENTS = ["pod", "a1", "node-a", "outside"]
HOSTS = ["a1", "a2", "b1", "b2", "node-a", "node-b", "stranger"]
SERVICES = 4
# Connections per case. While the two proxies seem to differ, more follow, to rule out chance.
ROUNDS = [3, 12, 50, 100]


def pytest_generate_tests(metafunc):
    first, count = metafunc.config.option.first_seed, metafunc.config.option.seeds
    metafunc.parametrize("seed", range(first, first + count))


@pytest.fixture(scope="module")
def reference(control_plane, fit_for_kube_proxy, setup, tmp_path_factory):
    folder = tmp_path_factory.mktemp("reference")
    theirs = UNSET if setup is UNSET else Setup.NFTABLES
    with Cluster(control_plane, Implementation.KUBE_PROXY, theirs, folder) as cluster:
        yield cluster


@pytest.mark.setups(*SETUPS)
def test_every_client_fares_the_same_at_every_frontend(cluster, reference, seed):
    rng = random.Random(seed)
    with reference.batch(), cluster.batch():
        services = [create(cluster, rng) for _ in range(SERVICES)]
    compare(cluster, reference, services)

    with reference.batch(), cluster.batch():
        for service in services:
            rng.choice([change_policies, change_endpoints])(service, rng)
    compare(cluster, reference, services)


def create(cluster, rng):
    families = rng.choice([[IPV4], [IPV6], [IPV4, IPV6], [IPV6, IPV4]])
    protocols = rng.choices(["TCP", "UDP"], k=rng.choice([1, 1, 1, 2]))
    service = cluster.service(
        type=rng.choice(["ClusterIP", "NodePort", "LoadBalancer", "LoadBalancer"]),
        families=families,
        ports=[port(80 + n, protocol, f"p{n}") for n, protocol in enumerate(protocols)],
        externalIPs=[external_address(family) for family in families if rng.random() < 0.5],
    )
    if service.spec["type"] == "LoadBalancer":
        modes = ["VIP", "VIP", "VIP", "Proxy"]
        service.set_ingress(
            *({"ip": external_address(family), "ipMode": rng.choice(modes)} for family in families)
        )
    change_policies(service, rng)
    change_endpoints(service, rng)
    return service


def change_policies(service, rng):
    spec = {"internalTrafficPolicy": rng.choice(["Cluster", "Cluster", "Local"])}
    if "externalTrafficPolicy" in service.spec:
        spec["externalTrafficPolicy"] = rng.choice(["Cluster", "Local"])
    if service.spec["type"] == "LoadBalancer":
        ranges = [*LAN.values(), *CLUSTER_CIDRS.values(), "172.18.0.100/32", "fd00:172:18::64/128"]
        spec["loadBalancerSourceRanges"] = rng.sample(ranges, rng.choice([0, 0, 1, 3]))
    service.update(**spec)


def change_endpoints(service, rng):
    hosts = rng.sample(HOSTS, rng.choice([0, 1, 2, 2, 3, 4]))
    zone_hints, node_hints = rng.choice([0, 0.8, 1]), rng.choice([0, 0, 0.8, 1])
    endpoints = [
        Endpoint(
            host,
            ready=rng.choice([True, True, None, False, False]),
            serving=rng.choice([True, None, False]),
            terminating=rng.choice([True, True, None, False]),
            for_zones=[rng.choice(["zone-a", "zone-b"])] if rng.random() < zone_hints else [],
            for_nodes=[rng.choice(["node-a", "node-b"])] if rng.random() < node_hints else [],
        )
        for host in hosts
    ]
    cut = rng.randint(0, len(endpoints))
    for name, members in [("first", endpoints[:cut]), ("second", endpoints[cut:])]:
        ports = [
            port(rng.choice(ECHO_PORTS), p["protocol"], p["name"]) for p in service.spec["ports"]
        ]
        service.set_endpoints(*members, slice=name, ports=ports)


def compare(ours, theirs, services):
    cases = {
        (client, target): service
        for service in services
        for client in CLIENTS
        for target in targets(ours, theirs, service, client)
    }
    seen = {(cluster, case): set() for cluster in (ours, theirs) for case in cases}
    unsettled = list(cases)
    for tries in ROUNDS:
        observe(seen, [(cluster, case) for cluster in (ours, theirs) for case in unsettled], tries)
        unsettled = [
            case
            for case in unsettled
            if seen[ours, case] != seen[theirs, case]
            and not is_deliberate(theirs, cases[case], case, seen[ours, case], seen[theirs, case])
        ]
    assert not unsettled, "\n".join(
        f"{case} of {cases[case].name}:\n  ours   {seen[ours, case]}\n  theirs {seen[theirs, case]}"
        f"\n  {cases[case].spec}\n  {cases[case].endpoints}"
        for case in unsettled[:5]
    )


def targets(ours, theirs, service, client):
    """Every frontend. Proxies in the same mode must also agree on where else a node port is."""
    frontends, node = service.all_frontends(), ours.network.node_a
    if ours.proxy.configured_mode != theirs.proxy.configured_mode:
        return frontends
    moves = [(node.addresses[family], node.secondary_addresses[family]) for family in Family]
    # Neither proxy serves ::1, where kube-proxy still drops for a Local policy and kproxy refuses.
    if client == "node-a":
        moves.append((node.addresses[IPV4], "127.0.0.1"))
    others = [t._replace(address=new) for old, new in moves for t in frontends if t.address == old]
    return [*frontends, *others]


def is_deliberate(reference, service, case, ours, theirs):
    """Whether this is one of two known differences from iptables mode, on a port with no endpoint.

    kproxy refuses the node's own connections to an external address, which kube-proxy leaves to
    routing. It drops a client outside the source ranges, which kube-proxy refuses.
    """
    client, target = case
    if reference.setup.mode != "iptables":
        return False
    if ip_address(target.address) not in ip_network(EXTERNAL_CIDRS[Family.of(target.address)]):
        return False
    known = [({REFUSED}, {UNROUTED})] if client == "node-a" else []
    if service.spec.get("loadBalancerSourceRanges"):
        known.append(({DROPPED}, {UNROUTED if client == "node-a" else REFUSED}))
    return tuple({outcome for outcome, *_ in each} for each in (ours, theirs)) in known


def observe(seen, keys, tries):
    keys = keys * tries
    with ExitStack() as stack:
        flows = [stack.enter_context(connect(cluster, *case)) for cluster, case in keys]
        for key, answer in zip(keys, ask_all(flows), strict=True):
            seen[key].add((answer.outcome, answer.client, answer.server))


def connect(cluster, client, target):
    return Flow(cluster.network.echo, cluster.network[client], target)
