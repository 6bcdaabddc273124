"""Two Services that claim one address and port."""

import time

import pytest

from hack.testbed import wait
from hack.testbed.probe import Target
from hack.testbed.services import external_address
from tests.packets.marks import decided_in_the_plan

pytestmark = pytest.mark.differs("it has no rule for who wins, and warns nobody")


def wait_for_warning(service):
    wait.eventually(lambda: bool(service.warnings()), True)


def claim(cluster, service, address):
    # Not synced, because a contested address can stop kube-proxy from syncing at all.
    with cluster.unsynced():
        service.update(externalIPs=[address])


def test_the_older_service_wins_in_any_order_and_the_other_takes_over(cluster, family):
    older = cluster.service("a1", name=f"z-older-{family.lower()}")
    time.sleep(1 - time.time() % 1)  # creation times are in whole seconds
    newer = cluster.service("a2", name=f"a-newer-{family.lower()}")
    for order in ([older, newer], [newer, older]):
        contested = Target(external_address(family), 80)
        for service in order:
            claim(cluster, service, contested.address)
        wait_for_warning(newer)
        cluster.sync()
        cluster.expect("outside", contested, {"a1"})
        cluster.expect("outside", newer.cluster_ip, {"a2"})
    older.delete()
    cluster.expect("outside", contested, {"a2"})


@decided_in_the_plan
@pytest.mark.parametrize("kind", ["cluster_ip", "load_balancer_ip"])
def test_an_external_ip_loses_to_other_kinds_of_address_however_old(cluster, family, kind):
    loser = cluster.service("a2")
    contested = cluster.load_balancer("a1").frontend(kind)
    claim(cluster, loser, contested.address)
    wait_for_warning(loser)
    cluster.sync()
    cluster.expect("pod", contested, {"a1"})


@decided_in_the_plan
def test_a_load_balancer_ip_loses_to_a_cluster_ip_however_old(cluster, family):
    loser = cluster.load_balancer("a2")
    contested = cluster.service("a1").cluster_ip
    with cluster.unsynced():
        loser.set_ingress({"ip": contested.address})
    wait_for_warning(loser)
    cluster.sync()
    cluster.expect("pod", contested, {"a1"})
    cluster.expect("pod", [loser.node_port, loser.external_ip], {"a2"})
