"""ClientIP session affinity."""

import time

import pytest

from hack.testbed.network import Family
from hack.testbed.objects import port
from hack.testbed.services import unready

STICKY = {"sessionAffinity": "ClientIP"}
# Each port chooses for itself, so with this many a lost choice cannot pass by luck.
PORTS = [port(80 + n, name=f"p{n}") for n in range(16)]


def choices(cluster, service, client="pod"):
    return [
        cluster.probe(client, service.frontend("cluster_ip", family, n)).outcome
        for family in service.families
        for n in range(len(PORTS))
    ]


def lasting(seconds):
    return {"sessionAffinityConfig": {"clientIP": {"timeoutSeconds": seconds}}}


def test_a_client_keeps_its_endpoint_at_every_frontend(cluster, family):
    web = cluster.load_balancer("a1", "a2", "b1", **STICKY)
    for client in ("pod", "node-a", "outside"):
        source = cluster.address(client)
        chosen = cluster.probe(client, web.cluster_ip, source=source).outcome
        assert chosen in {"a1", "a2", "b1"}
        cluster.expect(client, web.frontends, {chosen}, source=source)


def test_clients_and_ports_choose_independently(cluster, family):
    web = cluster.service("a1", "a2", "b1", ports=PORTS, **STICKY)
    first = choices(cluster, web)
    assert len(set(first)) > 1
    assert choices(cluster, web, "a3") != first


def test_affinity_survives_changes_to_other_endpoints(cluster, family):
    web = cluster.service("a2", **STICKY)
    cluster.expect("pod", web.cluster_ip, {"a2"})
    for pods in (["a1", "a2", "b1"], ["a2", "b1", "b2"], ["a1", "a2"]):
        web.set_endpoints(*pods)
        cluster.expect("pod", web.cluster_ip, {"a2"})


def test_a_client_leaves_an_unready_endpoint_and_keeps_the_next(cluster, family):
    web = cluster.service("a1", **STICKY)
    cluster.expect("pod", web.cluster_ip, {"a1"})
    web.set_endpoints(unready("a1"), "b1")
    cluster.expect("pod", web.cluster_ip, {"b1"})
    web.set_endpoints(unready("a1"), "a2", "b1")
    cluster.expect("pod", web.cluster_ip, {"b1"})


def test_affinity_does_not_override_a_local_policy(cluster, family):
    web = cluster.load_balancer("b1", externalTrafficPolicy="Local", **STICKY)
    cluster.expect("outside", web.cluster_ip, {"b1"})
    web.set_endpoints("a1", "b1")
    cluster.expect("outside", web.external_frontends, {"a1"})


def test_affinity_can_be_turned_off(cluster, family):
    web = cluster.service("a1", "b1", **STICKY)
    assert len(cluster.outcomes("pod", web.cluster_ip)) == 1
    web.update(sessionAffinity="None")
    cluster.expect("pod", web.cluster_ip, {"a1", "b1"})


def test_the_timeout_runs_from_the_last_connection(cluster):
    timeout = 2
    config = lasting(timeout)
    web = cluster.service("a1", "a2", "b1", ports=PORTS, families=list(Family), **STICKY, **config)
    first = choices(cluster, web)
    # Time itself is under test, and any look would restart the timeout.
    for _ in range(10):
        time.sleep(timeout / 8)
        assert choices(cluster, web) == first
    time.sleep(timeout + 0.2)
    later = choices(cluster, web)
    assert later[: len(PORTS)] != first[: len(PORTS)]
    assert later[len(PORTS) :] != first[len(PORTS) :]


@pytest.mark.parametrize("stopped", [False, True], ids=["running", "stopped"])
@pytest.mark.differs("a client keeps its old timeout until it next connects", mode="nftables")
def test_a_new_timeout_applies_to_known_clients(cluster, stopped):
    options = {"ports": PORTS, "families": list(Family), **STICKY}
    with cluster.batch():
        lowered, untouched = (cluster.service("a1", "a2", "b1", **options) for _ in range(2))
        raised = cluster.service("a1", "a2", "b1", **options, **lasting(2))
    first = {web: choices(cluster, web) for web in (lowered, untouched)}
    if stopped:
        # A start can take longer than the short timeout.
        raised.update(**lasting(60))
        cluster.proxy.process.stop()
    first[raised], seen = choices(cluster, raised), time.monotonic()
    with cluster.batch():
        raised.update(**lasting(3600))
        lowered.update(**lasting(2))
    cluster.use_flags(*cluster.proxy.flags)
    # Time itself is under test, and any look would restart the timeout.
    time.sleep(max(seen + 2.2 - time.monotonic(), 0))
    later = choices(cluster, lowered)
    assert later[: len(PORTS)] != first[lowered][: len(PORTS)]
    assert later[len(PORTS) :] != first[lowered][len(PORTS) :]
    assert choices(cluster, raised) == first[raised]
    assert choices(cluster, untouched) == first[untouched]


def test_a_lower_timeout_keeps_the_clients_that_it_covers(cluster):
    web = cluster.service("a1", "a2", "b1", ports=PORTS, families=list(Family), **STICKY)
    first = choices(cluster, web)
    web.update(**lasting(60))
    assert choices(cluster, web) == first


@pytest.mark.only_in_mode("nftables")
def test_a_forwarded_packet_keeps_the_priority_that_a_neighbour_gave_it(cluster, family):
    web, node = cluster.service("a2", **STICKY), cluster.network.node_a
    syn, hook = "tcp flags == syn", "type filter hook prerouting priority"
    before = f"chain before {{ {hook} -150; {syn} meta priority set 1:2 accept; }}"
    after = f"chain after {{ {hook} -98; {syn} meta priority != 1:2 drop; }}"
    node.run("nft", "-f", "-", input=f"table inet classes {{\n{before}\n{after}\n}}\n")
    cluster.defer(node.run, "nft", "delete table inet classes")
    cluster.expect(["pod", "outside"], web.cluster_ip, {"a2"})


def test_affinity_survives_a_restart(cluster):
    web = cluster.service("a1", "a2", "b1", ports=PORTS, families=list(Family), **STICKY)
    first = choices(cluster, web)
    assert set(first) <= {"a1", "a2", "b1"}
    cluster.proxy.restart()
    assert choices(cluster, web) == first
