"""What the tests of `--endpoint-health` have in common."""

import socket
import struct

from hack.testbed import wait
from hack.testbed.network import Family
from hack.testbed.probe import ask_all
from kproxy.core.plan import Algorithm

BOTH = list(Family)
CLIENTS = ("pod", "node-a", "outside")
_TOTAL_RETRANSMISSIONS = struct.Struct("100xI")  # in struct tcp_info


def cut_off(cluster, host, *match):
    cluster.defer(restore := cluster.network[host].drop_packets(*match))
    return restore


def close_port(cluster, host):
    cluster.defer(restore := cluster.network[host].refuse_connections())
    return restore


def admit_only(cluster, host, *clients):
    """As a NetworkPolicy does, which always admits the pod's own node."""
    allowed = ", ".join(map(cluster.address, (*clients, cluster.network[host].node)))
    return cut_off(cluster, host, f"ip saddr != {{ {allowed} }}")


def annotate(service, name, value):
    service.patch({"metadata": {"annotations": {f"kproxy/{name}": value}}})
    return service


def with_each_algorithm(cluster, *endpoints):
    with cluster.batch():
        services = [cluster.load_balancer(*endpoints, families=BOTH) for _ in Algorithm]
        return [annotate(s, "algorithm", a) for s, a in zip(services, Algorithm, strict=True)]


def patient_outcomes(cluster, *routes, tries=20):
    """What becomes of connections that resend their SYN, as real clients do."""
    flows = [cluster.flow(*route) for route in routes for _ in range(tries)]
    return {answer.outcome for answer in ask_all(flows, wait.DEADLINE)}


def resent(client):
    """How many packets the client has had to send again."""
    info = client.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TOTAL_RETRANSMISSIONS.size)
    return _TOTAL_RETRANSMISSIONS.unpack(info)[0]


def connect(cluster, client, target):
    """The outcome of one patient connection, and how often its SYN was resent."""
    flow = cluster.flow(client, target)
    return flow.ask(wait.DEADLINE).outcome, resent(flow.socket)


def retries(cluster, **labels):
    return cluster.proxy.metric("kproxy_connection_retries_total", **labels)


def failing(cluster):
    return cluster.proxy.metric("kproxy_endpoints_failing")


def holds_refusals(cluster):
    """Whether the daemon's heartbeat has reached the kernel."""
    sets = (
        cluster.proxy.run("nft", f"list set {ip} kproxy-health heartbeat") for ip in ("ip", "ip6")
    )
    return all("elements" in each for each in sets)
