"""Weights, least connections and the default algorithm, on real packets."""

from collections import Counter

import pytest

from hack.testbed import wait
from hack.testbed.probe import ask_all
from hack.testbed.services import Endpoint

STICKY = {"sessionAffinity": "ClientIP"}


def weighted(cluster, algorithm, weights, **spec):
    with cluster.batch():
        service = cluster.load_balancer(**spec)
        service.annotate("kproxy/algorithm", algorithm)
        for pod, weight in weights.items():
            service.set_endpoints(pod, slice=pod, weight=str(weight))
    return service


def spread(cluster, target, tries):
    return Counter(answer.outcome for answer in cluster.answers("pod", target, tries))


def hold(cluster, target, count):
    """Open connections that stay open; return them by the pod that they reached."""
    flows, held = [cluster.flow("pod", target) for _ in range(count)], {}
    for flow, answer in zip(flows, ask_all(flows), strict=True):
        held.setdefault(answer.outcome, []).append(flow)
    return held


def only_reaches(cluster, target, pods):
    """Wait until a count has left just these behind. Connections that close use turns up too."""
    wait.eventually(lambda: set(spread(cluster, target, 8)), pods)


def test_random_follows_the_weights_and_spares_open_flows(cluster, family):
    dns = weighted(cluster, "random", {"a3": 1}, protocol="UDP")
    flow, witness = (cluster.flow("pod", target) for target in (dns.cluster_ip, dns.external_ip))
    assert flow.outcome() == witness.outcome() == "a3"
    with cluster.batch():
        for pod, weight in {"a1": "1", "a2": "3", "a3": "0"}.items():
            dns.set_endpoints(pod, slice=pod, weight=weight)
        dns.update(externalIPs=None)
    wait.eventually(lambda: witness.outcome() == "a3", False)
    assert flow.outcome() == "a3"
    seen = spread(cluster, dns.cluster_ip, 400)
    # Six standard deviations.
    assert (set(seen), seen["a1"]) == ({"a1", "a2"}, pytest.approx(100, abs=52))


def test_round_robin_is_exact_with_slice_and_locality_weights(cluster, family):
    web = weighted(cluster, "round-robin", {"a1": 1, "a2": 3, "a3": 0})
    assert spread(cluster, web.cluster_ip, 40) == {"a1": 10, "a2": 30}
    with cluster.batch():
        web.set_endpoints(Endpoint("b1", zone="zone-a"), Endpoint("b2", zone="zone-b"))
        web.annotate("kproxy/locality-weights", "node=4,zone=2,other=1")
    assert spread(cluster, web.node_port, 38) == {"a1": 8, "a2": 24, "b1": 4, "b2": 2}


@pytest.mark.parametrize("spec", [{}, STICKY], ids=["plain", "sticky"])
@pytest.mark.parametrize("algorithm", ["random", "round-robin", "consistent-hash"])
def test_clients_are_placed_by_weight(cluster, crowd, algorithm, spec):
    web = weighted(cluster, algorithm, {"a1": 9, "a2": 1, "a3": 0}, **spec)
    seen = Counter(crowd(web.cluster_ip, 100))
    assert set(seen) <= {"a1", "a2"}
    assert seen["a1"] >= 70


def test_a_bad_weight_is_named_and_counts_as_one(cluster):
    web = weighted(cluster, "round-robin", {"a1": "heavy", "a2": 2})
    assert spread(cluster, web.cluster_ip, 30) == {"a1": 10, "a2": 20}
    cause = "'heavy' is not a whole number from 0 to 1000"
    message = f"annotation kproxy/weight of {web.name}-a1-ipv4: {cause}; skipping it"
    wait.eventually(lambda: set(web.warnings()), {message})


def test_an_endpoint_that_is_behind_catches_up_and_no_more(cluster, family):
    web = weighted(cluster, "least-connections", {"a1": 1, "a2": 1})
    hold(cluster, web.cluster_ip, 40)
    web.set_endpoints("b1", slice="b1", weight="2")
    only_reaches(cluster, web.cluster_ip, {"b1"})
    # Of its 40 turns the probes took 8 to 16. The rest of the burst rotates.
    burst = hold(cluster, web.cluster_ip, 80)
    assert 50 <= len(burst["b1"]) <= 64

    web.delete_slice("b1")
    assert "b1" not in spread(cluster, web.cluster_ip, 8)


def test_new_sticky_clients_go_to_the_endpoint_with_fewest_connections(cluster, crowd):
    with cluster.batch():
        web, witness = (
            weighted(cluster, "least-connections", {"a2": 1}, **s) for s in (STICKY, {})
        )
    for service in (web, witness):
        hold(cluster, service.cluster_ip, 30)
    with cluster.batch():
        for service in (web, witness):
            service.set_endpoints("a1", "b1")
    only_reaches(cluster, witness.cluster_ip, {"a1", "b1"})
    assert set(crowd(web.cluster_ip, 40)) == {"a1", "b1"}
    cluster.expect("pod", web.cluster_ip, {"a2"})


@pytest.mark.flags("--default-algorithm=least-connections")
def test_the_default_algorithm_counts_connections_from_before_a_restart(cluster):
    with cluster.batch():
        web, other = cluster.service("a1", "a2"), cluster.service("a1", "a2")
        rotating = weighted(cluster, "round-robin", {"a1": 1, "a2": 1})
    # A count in the middle of a burst would add a few turns. With no daemon, the rules only rotate.
    cluster.proxy.process.stop()
    held = {service: hold(cluster, service.cluster_ip, 40) for service in (web, other, rotating)}
    assert {len(flows) for by_pod in held.values() for flows in by_pod.values()} == {20}
    for service, pod in ((web, "a1"), (other, "a2"), (rotating, "a1")):
        for flow in held[service][pod]:
            flow.close()
    cluster.proxy.restart(*cluster.proxy.flags)
    only_reaches(cluster, web.cluster_ip, {"a1"})
    only_reaches(cluster, other.cluster_ip, {"a2"})
    assert spread(cluster, rotating.cluster_ip, 10) == {"a1": 5, "a2": 5}
