import pytest

from testbed.probe import DROPPED, REFUSED

pytestmark = pytest.mark.usefixtures("family")
CLIENTS = ["pod", "node-a", "outside"]


@pytest.mark.parametrize("protocol", ["TCP", "UDP", "SCTP"])
def test_every_client_reaches_every_endpoint(cluster, protocol):
    web = cluster.service("a1", "b1", protocol=protocol)
    for client in CLIENTS:
        assert cluster.outcomes(client, web.cluster_ip) == {"a1", "b1"}


@pytest.mark.parametrize("protocol", ["TCP", "UDP"])
def test_a_service_without_endpoints_refuses(cluster, protocol):
    web = cluster.service(protocol=protocol)
    for client in CLIENTS:
        assert cluster.outcomes(client, web.cluster_ip) == {REFUSED}


def test_local_policy_drops_when_all_endpoints_are_elsewhere(cluster):
    web = cluster.service("b1", internalTrafficPolicy="Local")
    for client in CLIENTS:
        assert cluster.outcomes(client, web.cluster_ip) == {DROPPED}
