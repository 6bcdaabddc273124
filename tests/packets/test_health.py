"""What load balancers, the kubelet and Prometheus are told."""

import socket
from datetime import datetime

import pytest

from hack.testbed import wait, web
from hack.testbed.network import Family
from hack.testbed.objects import port
from hack.testbed.proxy import HEALTH_PORT, METRICS_PORT, SETUPS
from hack.testbed.services import draining, unready

LOCAL = {"externalTrafficPolicy": "Local"}
DOOMED = {"spec": {"taints": [{"key": "ToBeDeletedByClusterAutoscaler", "effect": "NoSchedule"}]}}


def check(cluster, service, node="node-a", path="/healthz"):
    number = service.spec["healthCheckNodePort"]
    return web.get(cluster.network["outside"], cluster.address(node), number, path)


def wait_for_check(cluster, service, status, count, node="node-a"):
    def observe():
        response = check(cluster, service, node)
        return response.status, response.status and response.json()["localEndpoints"]

    wait.eventually(observe, (status, count))


def test_the_health_check_port_counts_ready_local_pods(cluster, family):
    ports = [port(80, name="web"), port(81, name="admin")]
    service = cluster.load_balancer("a1", "a2", unready("a3"), "b1", ports=ports, **LOCAL)
    wait_for_check(cluster, service, 200, 2)
    response = check(cluster, service, path="/any/path")
    assert response.json() == {
        "service": {"namespace": "default", "name": service.name},
        "localEndpoints": 2,
        "serviceProxyHealthy": True,
    }
    assert response.headers["Content-Type"] == "application/json"
    assert response.headers["X-Content-Type-Options"] == "nosniff"
    assert response.headers["X-Load-Balancing-Endpoint-Weight"] == "2"


SIMPLE_PROBES = [
    [b"GET /healthz HTTP/1.0\r\n\r\n"],
    [b"GET /healthz HTTP/1.0\n\n"],
    [b"GET /healthz HTTP/1.1\nHost: a\n\r\n\n"],
    [b"GET /healthz HTTP/1.1\r", b"\nHost: a\r\n", b"\r", b"\n"],
    [b"HEAD /healthz?verbose HTTP/1.0\r\n\r\n"],
    [b"OPTIONS /healthz HTTP/1.0\r\n\r\n"],
    [b"OPTIONS * HTTP/1.0\r\n\r\n"],
    [b"GET http://a/healthz HTTP/1.1\r\nHost: a\r\n\r\n"],
    [b"GET /healthz HTTP/1.1\r\nHost:\r\n\r\n"],
    [b"GET /healthz HTTP/1.0\r\nUser-Agent: a\r\nUser-Agent: b\r\n c\r\n\r\n"],
    [b"GET /healthz HTTP/1.0\r\nCookie: " + b"a" * 10_000 + b"\r\n\r\n"],
    [b"GET /healthz HTTP/1.1\r\nHost: a\r\nConnection: close\r\n\r\n\r\n\0"],
    [b"POST /healthz HTTP/1.0\r\nContent-Length: 2\r\n\r\nhi"],
]


@pytest.mark.parametrize("half_close", [False, True])
def test_every_health_port_answers_the_probes_of_simple_load_balancers(cluster, half_close):
    service = cluster.load_balancer("a1", **LOCAL)
    wait_for_check(cluster, service, 200, 1)

    def status(address, pieces):
        with cluster.network.node_a.entered():
            client = socket.create_connection(address, wait.DEADLINE)
        with client:
            client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            for piece in pieces:
                # Corked, the end of the request and the FIN arrive together.
                client.send(piece, socket.MSG_MORE if half_close and piece is pieces[-1] else 0)
            if half_close:
                client.shutdown(socket.SHUT_WR)
            return client.recv(100)[9:12]

    addresses = [
        ("127.0.0.1", HEALTH_PORT),
        ("127.0.0.1", METRICS_PORT),
        (cluster.address("node-a"), service.spec["healthCheckNodePort"]),
    ]
    unanswered = [
        (address[1], pieces[0][:60], answer)
        for address in addresses
        for pieces in SIMPLE_PROBES
        if (answer := status(address, pieces)) != b"200"
    ]
    assert not unanswered, "\n".join(map(str, unanswered))


def test_a_probe_that_only_connects_is_let_go_at_once(cluster):
    with cluster.network.node_a.entered():
        client = socket.create_connection(("127.0.0.1", HEALTH_PORT), 10)
    with client:
        client.shutdown(socket.SHUT_WR)
        assert client.recv(1) == b""


def test_the_health_check_follows_a_pod_to_another_node(cluster, family):
    cluster.use_node_b()
    service = cluster.load_balancer("a1", **LOCAL)
    wait_for_check(cluster, service, 200, 1)
    wait_for_check(cluster, service, 503, 0, "node-b")
    service.set_endpoints("b1")
    wait_for_check(cluster, service, 503, 0)
    wait_for_check(cluster, service, 200, 1, "node-b")


def test_a_draining_pod_fails_the_health_check_but_still_serves(cluster, family):
    service = cluster.load_balancer(draining("a1"), **LOCAL)
    wait_for_check(cluster, service, 503, 0)
    cluster.expect("outside", service.external_frontends, {"a1"})


@pytest.mark.differs("both families try to bind the wildcard, and one warns", mode="iptables")
def test_a_dual_stack_service_is_checked_in_both_families(cluster):
    service = cluster.load_balancer("a1", families=list(Family), **LOCAL)
    for cluster.family in Family:
        wait_for_check(cluster, service, 200, 1)
    cluster.sync()
    assert not service.warnings()


def test_the_health_check_port_closes_with_its_service(cluster, family):
    service = cluster.load_balancer("a1", **LOCAL)
    wait_for_check(cluster, service, 200, 1)
    service.delete()
    wait.eventually(lambda: check(cluster, service).status, 0)


@pytest.mark.parametrize(("path", "extra"), [("/healthz", {"nodeEligible": True}), ("/livez", {})])
def test_a_working_proxy_reports_itself_healthy(cluster, path, extra):
    cluster.sync()
    response = cluster.proxy.health(path)
    assert response.status == 200
    assert response.headers["Content-Type"] == "application/json"
    assert response.headers["X-Content-Type-Options"] == "nosniff"
    body = response.json()
    families = body.pop("status")
    times = [body.pop("lastUpdated"), body.pop("currentTime")]
    times += [status.pop("lastUpdated") for status in families.values()]
    assert body == {"healthy": True, **extra}
    assert families == {"IPv4": {"healthy": True}, "IPv6": {"healthy": True}}
    assert all(datetime.fromisoformat(time).tzinfo for time in times)


def test_a_node_about_to_be_removed_fails_healthz_alone(cluster):
    service = cluster.load_balancer("a1", **LOCAL)
    cluster.patch_node(DOOMED)
    wait.eventually(lambda: cluster.proxy.health().status, 503)
    body = cluster.proxy.health().json()
    assert (body["nodeEligible"], body["healthy"]) == (False, True)
    assert cluster.proxy.health("/livez").status == 200
    wait_for_check(cluster, service, 200, 1)
    cluster.patch_node({"spec": {"taints": None}})
    wait.eventually(lambda: cluster.proxy.health().status, 200)


@pytest.mark.differs("it has no readiness endpoint")
def test_a_synced_proxy_is_ready(cluster):
    assert cluster.proxy.health("/readyz").status == 200


@pytest.mark.setups(*SETUPS)
def test_the_metrics_port_names_the_mode(cluster):
    assert cluster.proxy.metrics("/proxyMode").text == cluster.setup.mode
    assert cluster.proxy.metrics("/healthz").text == "ok"


def test_changes_and_syncs_are_counted(cluster):
    names = ["service_changes_total", "endpoint_changes_total", "duration_seconds_count"]

    def read():
        return [cluster.proxy.metric(f"kubeproxy_sync_proxy_rules_{name}") for name in names]

    before = read()
    cluster.service("a1")
    wait.eventually(
        lambda: [new > old for new, old in zip(read(), before, strict=True)], [True] * 3
    )


@pytest.mark.parametrize("policy", ["internal", "external"])
def test_ports_without_a_local_endpoint_are_counted(cluster, family, policy):
    def read():
        name = "kubeproxy_sync_proxy_rules_no_local_endpoints_total"
        return cluster.proxy.metric(name, ip_family=family, traffic_policy=policy)

    service = cluster.load_balancer("b1", **{f"{policy}TrafficPolicy": "Local"})
    wait.eventually(read, 1)
    service.set_endpoints("a1")
    wait.eventually(read, 0)
