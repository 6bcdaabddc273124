"""Incidents staged on the test bed. `doctor` must name the right cause of each, and no other."""

import json
import socket
import threading
from contextlib import suppress
from typing import NamedTuple

import pytest

from hack.testbed import objects, wait
from hack.testbed.network import IPV4
from kproxy.diagnosis import conntrack_check, probes
from tests.faults.health import close_port, cut_off, failing

pytestmark = pytest.mark.only_in_mode("nftables")

PORT = 7000
FREE_ON_THE_LAN = "172.18.0.200"


class Incident(NamedTuple):
    """`stage` returns the TARGET. `found` gives part of each check's finding that is not "ok"."""

    stage: object
    found: dict[str, str]
    # Whether connections through the Service fail depends on the endpoints that they draw.
    may_fail_to_connect: bool = False


def listening(cluster, pod, *, accepts=True, backlog=128):
    server = cluster.network[pod].socket(socket.AF_INET, socket.SOCK_STREAM)
    server.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    server.bind(("", PORT))
    server.listen(backlog)

    def serve():
        with server, suppress(OSError):
            while True:
                server.accept()[0].close()

    if accepts:
        threading.Thread(target=serve).start()
    cluster.defer(server.shutdown if accepts else lambda _: server.close(), socket.SHUT_RDWR)


def on_own_servers(cluster, **last):
    for pod in ("a1", "a2"):
        listening(cluster, pod)
    listening(cluster, "b1", **last)
    web = cluster.service()
    web.set_endpoints("a1", "a2", "b1", ports=[objects.port(PORT)])
    return web


def healthy(cluster, _):
    return on_own_servers(cluster).name


def crashed_pod(cluster, _):
    close_port(cluster, "b1")
    return cluster.service("a1", "a2", "b1").name


def wrong_target_port(cluster, _):
    web = cluster.service()
    web.set_endpoints("a1", "a2", "b1", ports=[objects.port(9999)])
    return web.name


def full_accept_queue(cluster, _):
    web = on_own_servers(cluster, accepts=False, backlog=0)
    with cluster.network["pod"].entered():
        cluster.defer(socket.create_connection((cluster.address("b1"), PORT)).close)
    return web.name


def slow_pod(cluster, _):
    return on_own_servers(cluster, accepts=False).name


def dead_pod(cluster, _):
    cut_off(cluster, "b1")
    return cluster.service("a1", "b1", "b2").name


def dead_pod_alone_on_its_node(cluster, _):
    cut_off(cluster, "b1")
    return cluster.service("a1", "b1").name


def dead_node(cluster, _):
    for pod in ("b1", "b2"):
        cut_off(cluster, pod)
    return cluster.service("a1", "b1", "b2").name


def full_conntrack(cluster, monkeypatch):
    """The limit is the whole machine's, so the table's size is faked, and its drops are staged."""
    monkeypatch.setattr(conntrack_check, "conntrack_usage", lambda: (1000, 1000))
    cut_off(cluster, "b1")
    return cluster.service("b1").name


def load_balancer_on_the_lan(cluster):
    web = cluster.service("a1", type="LoadBalancer")
    web.set_ingress({"ip": FREE_ON_THE_LAN})
    cluster.defer(cluster.proxy.node.ip, f"neighbour flush {FREE_ON_THE_LAN} nud all")
    return web.name


def unannounced(cluster, _):
    return load_balancer_on_the_lan(cluster)


def no_longer_announced(cluster, _):
    node, timers = cluster.proxy.node, "ipv4/neigh/eth0"
    node.sysctl({f"{timers}/delay_first_probe_time": 0, f"{timers}/retrans_time_ms": 50})
    cluster.defer(
        node.sysctl, {f"{timers}/delay_first_probe_time": 5, f"{timers}/retrans_time_ms": 1000}
    )
    node.ip(f"neighbour replace {FREE_ON_THE_LAN} lladdr 02:00:00:00:00:77 nud stale dev eth0")
    return load_balancer_on_the_lan(cluster)


def announced(cluster, _):
    address, node_b = f"{FREE_ON_THE_LAN}/32 dev eth0", cluster.network.node_b
    node_b.ip(f"address add {address}")
    cluster.defer(node_b.ip, f"address del {address}")
    return load_balancer_on_the_lan(cluster)


def perhaps_announced_here(cluster, _):
    speaker = cluster.proxy.node.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(0x806))
    cluster.defer(speaker.close)
    return load_balancer_on_the_lan(cluster)


INCIDENTS = [
    Incident(healthy, {}),
    Incident(crashed_pod, {"closed port": "10.244.2.11:8080, though others accept"}, True),
    Incident(wrong_target_port, {"target port": "targetPort, now 9999", "connect": "10 of 10"}),
    Incident(full_accept_queue, {"accept queue": "10.244.2.11:7000 ignores connections"}, True),
    Incident(slow_pod, {"slow pod": "warn: much slower than the others"}),
    Incident(dead_pod, {"endpoints": "unreachable even directly: 10.244.2.11:8080"}, True),
    Incident(dead_pod_alone_on_its_node, {"endpoints": "unreachable even directly"}, True),
    Incident(dead_node, {"pod network": "the endpoints on node-b are unreachable"}, True),
    Incident(full_conntrack, {"conntrack": "a full table drops", "not tried": "conntrack is full"}),
    Incident(unannounced, {"load balancer": f"fail: nobody on eth0 announces {FREE_ON_THE_LAN}"}),
    Incident(no_longer_announced, {"load balancer": "fail: nobody on eth0 announces"}),
    Incident(announced, {}),
    Incident(perhaps_announced_here, {"load balancer": "note: no other host on eth0 announces"}),
]


@pytest.mark.parametrize("incident", INCIDENTS, ids=lambda each: each.stage.__name__)
def test_the_right_cause_and_no_other(cluster, doctor, monkeypatch, incident):
    monkeypatch.setattr(probes, "TIMEOUT_SECONDS", 0.6)
    findings = doctor(incident.stage(cluster, monkeypatch))
    if incident.may_fail_to_connect:
        assert findings.pop("connect", "Mend the endpoints above.").endswith("endpoints above.")
    assert findings.keys() == incident.found.keys(), findings
    assert [check for check, text in incident.found.items() if text not in findings[check]] == []


@pytest.mark.long
def test_source_ports_run_out(cluster, doctor, trace):
    dns = cluster.service("b1", type="NodePort", protocol="UDP")
    cut_off(cluster, "b1")
    cluster.defer(cluster.proxy.run, "conntrack", "--flush")
    before = cluster.proxy.metric("kproxy_conntrack_insert_failures_total")
    for client in ("outside", "stranger"):
        with cluster.network[client].socket(socket.AF_INET, socket.SOCK_RAW, 17) as raw:
            for port in range(20_000, 60_000):
                header = port.to_bytes(2) + dns.node_port.port.to_bytes(2) + b"\0\x08\0\0"
                raw.sendto(header, (dns.node_port.address, 0))
    assert cluster.proxy.metric("kproxy_conntrack_insert_failures_total") > before + 10_000

    report = trace(f"{dns.node_port.address}:{dns.node_port.port}/udp")
    assert report["cause"].startswith("dropped by conntrack, as no source port is free")
    [finding] = (text for text in doctor().values() if not text.startswith("note"))
    assert "masqueraded flows to 10.244.2.11:8080/udp use up the 64512 source ports" in finding


def test_a_silent_endpoint_that_is_kept_in_is_not_called_ejected(cluster, call):
    web = cluster.service("b1")
    cut_off(cluster, "b1")
    cluster.flow("pod", web.cluster_ip).ask(0.01)
    wait.until(lambda: failing(cluster), "the daemon to notice")

    def explained():
        return json.loads(call("explain", web.name, "-ojson")[1])

    [note] = wait.until(lambda: explained()["notes"], "a note")
    assert "does not answer" in note
    assert "ejected" not in note
    assert explained()["frontends"][0]["routes"][0]["endpoints"][0]["share"] == 1


@pytest.mark.parametrize("command", ["connections", "trace", "doctor"])
def test_another_nodes_name_is_refused_for_this_kernel(cluster, call, command):
    web = cluster.service("a1", families=[IPV4])
    status, _, errors = call(command, web.name, "--hostname-override=node-b")
    assert (status, "this machine is not node-b" in errors) == (2, True)
    assert call(command, web.name, "--hostname-override=node-a")[2] == ""
