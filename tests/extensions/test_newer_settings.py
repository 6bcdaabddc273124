"""Settings that the reference kube-proxy is too old for, with real packets."""

import random
import socket
import struct
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from hack.testbed import objects, wait
from hack.testbed.network import IPV6
from hack.testbed.probe import REFUSED, RESET, UNROUTED, Flow
from hack.testbed.proxy import SETUPS
from hack.testbed.services import external_address
from kproxy.core.annotations import ALGORITHM
from tests.faults.support import running_under

# Both settings at once, so that the proxy restarts only once for this file.
pytestmark = pytest.mark.flags(
    "--nodeport-addresses=primary,localhost", "--feature-gates=AllowServiceExternalIPs=false"
)


@pytest.fixture
def ipv6(cluster):
    cluster.family = IPV6
    return cluster


def localhost(service):
    return service.node_port._replace(address="::1" if IPV6 in service.families else "127.0.0.1")


def answer(cluster, service):
    # A relay takes its time, unlike the kernel.
    with Flow(cluster.network.echo, cluster.network.node_a, localhost(service)) as flow:
        return flow.ask(wait.DEADLINE).outcome


def test_external_ips_get_no_rules_when_their_gate_is_off(cluster, family):
    web = cluster.load_balancer("a1")
    web.update(externalIPs=[external_address(family)])
    cluster.expect("pod", [web.cluster_ip, web.node_port, web.load_balancer_ip], {"a1"})
    cluster.expect("pod", web.external_ip, {UNROUTED})


@pytest.mark.setups(*SETUPS)
def test_localhost_follows_the_endpoints_beside_the_primary_address(cluster, family):
    web = cluster.service("a1", type="NodePort")
    secondary = web.node_port._replace(address=cluster.network.node_a.secondary_addresses[family])
    cluster.expect("outside", web.node_port, {"a1"})
    cluster.expect("outside", secondary, {REFUSED})
    for endpoints, outcome in [(["a1"], "a1"), (["b1"], "b1"), ([], REFUSED), (["a2"], "a2")]:
        web.set_endpoints(*endpoints)
        wait.eventually(lambda: answer(cluster, web), outcome)
    web.delete()
    wait.eventually(lambda: answer(cluster, web), REFUSED)


def test_the_relay_balances_as_the_service_asks(ipv6):
    def answers(service):
        wait.until(lambda: answer(ipv6, service) != REFUSED, "the listener")
        return [answer(ipv6, service) for _ in range(40)]

    web = ipv6.service("a1", "b1", type="NodePort")
    assert set(answers(web)) == {"a1", "b1"}
    sticky = ipv6.service("a1", "b1", type="NodePort", sessionAffinity="ClientIP")
    assert len(set(answers(sticky))) == 1
    turns = ipv6.service(type="NodePort")
    turns.patch({"metadata": {"annotations": {ALGORITHM: "round-robin"}}})
    turns.set_endpoints("a1", "b1")
    assert answers(turns) in (["a1", "b1"] * 20, ["b1", "a1"] * 20)


def test_the_relay_waits_for_a_port_that_is_taken(ipv6):
    web = ipv6.service(type="NodePort")
    with ipv6.network.node_a.entered():
        squatter = socket.create_server(localhost(web)[:2], family=socket.AF_INET6)
    with squatter:
        web.set_endpoints("a1")
        assert "cannot serve the node port [::1]" in wait.until(web.warnings, "an Event")[0]
    wait.eventually(lambda: answer(ipv6, web), "a1")


@pytest.mark.only_in_mode("nftables")
def test_the_relay_leaves_the_daemon_descriptors_of_its_own(ipv6):
    web = ipv6.service("a1", type="NodePort")
    with running_under(ipv6.proxy, ["prlimit", "--nofile=224"], "--nodeport-addresses=localhost"):
        with ExitStack() as held:

            def hold():
                flow = Flow(ipv6.network.echo, ipv6.network.node_a, localhost(web))
                return held.enter_context(flow).ask(wait.DEADLINE).outcome

            wait.eventually(hold, "a1")
            assert [hold() for _ in range(33)] == ["a1"] * 31 + [RESET] * 2
            assert ipv6.proxy.health().status == 200
        wait.eventually(lambda: answer(ipv6, web), "a1")


def test_the_relay_passes_on_data_half_closes_and_resets(ipv6):
    with ipv6.network["a1"].entered():
        server = socket.create_server(("::", 0), family=socket.AF_INET6)
    server.settimeout(wait.DEADLINE)
    web = ipv6.service(type="NodePort")
    web.set_endpoints("a1", ports=[objects.port(server.getsockname()[1], "TCP", "")])
    sent = random.Random(0).randbytes(8 << 20)

    def connect():
        client = ipv6.network.node_a.socket(socket.AF_INET6, socket.SOCK_STREAM)
        client.settimeout(wait.DEADLINE)
        return client.close() if client.connect_ex(localhost(web)[:2]) else client

    def reverse():
        with server.accept()[0] as connection, connection.makefile("rb") as stream:
            connection.sendall(stream.read()[::-1])

    with server, ThreadPoolExecutor(1) as pod:
        with wait.until(connect, "the listener") as client, client.makefile("rb") as stream:
            pod.submit(reverse)
            client.sendall(sent)
            client.shutdown(socket.SHUT_WR)
            assert stream.read() == sent[::-1]
        with connect() as client:
            with server.accept()[0] as connection:
                connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            with pytest.raises(ConnectionResetError):
                client.recv(1)
    # Nothing listens in the pod now.
    assert answer(ipv6, web) == RESET
