"""Clients that misbehave, and ports that are taken."""

import http.client
import socket
from contextlib import ExitStack, closing, suppress

import pytest

from hack.testbed import wait, web
from hack.testbed.proxy import HEALTH_PORT, METRICS_PORT
from hack.testbed.workload import Workload
from kproxy.serving.http import MAX_CONNECTIONS, MAX_HEAD_BYTES
from tests.faults.support import FLAGS, RATE, in_one_setup, logged, nothing_lost, running_under

pytestmark = in_one_setup


def send(node, port, data):
    with node.entered():
        client = socket.create_connection(("127.0.0.1", port), wait.DEADLINE)
    with suppress(ConnectionError):
        client.sendall(data)
    return client


def reply(client):
    with client, suppress(ConnectionError):
        return client.recv(100)
    return b""


def test_slow_idle_and_oversized_requests_are_bounded_and_hold_nothing_up(cluster):
    workload, proxy, node = Workload(cluster), cluster.proxy, cluster.proxy.node
    few_descriptors = ["prlimit", f"--nofile={MAX_CONNECTIONS}:"]
    with running_under(proxy, few_descriptors, *FLAGS), ExitStack() as clients:
        proxy.wait_ready()
        with nothing_lost(workload.stream(RATE)):
            before, quiet = proxy.metric("process_open_fds"), len(proxy.process.output())
            for port in (HEALTH_PORT, METRICS_PORT):
                for start in [b"", b"GET /healthz HTTP/1.1\r\nHo"] * MAX_CONNECTIONS:
                    clients.enter_context(send(node, port, start))
                for oversized in (
                    b"GET /" + b"a" * 2**20,
                    b"GET /healthz HTTP/1.1\r\nHost: " + b"a" * 2**20,
                    b"GET /healthz HTTP/1.1\r\nHost: a\r\n"
                    + b"A: b\r\n" * MAX_HEAD_BYTES
                    + b"\r\n",
                ):
                    assert reply(send(node, port, oversized))[9:12] in (b"400", b"")
                endless = b"POST /healthz HTTP/1.1\r\nHost: a\r\nContent-Length: 9999999999\r\n\r\n"
                assert reply(send(node, port, endless)).startswith(b"HTTP/1.1 ")

            cluster.expect("pod", cluster.service("b1").cluster_ip, {"b1"})
            wait.eventually(lambda: proxy.health().status, 200)
            assert proxy.metric("process_open_fds") < before + 2 * MAX_CONNECTIONS + 20
            assert proxy.process.output()[quiet:] == ""


def test_scrapes_go_on_while_new_connections_are_dropped(cluster):
    """A full conntrack table drops them. Its size is the whole machine's, so a rule stands in."""
    node = cluster.proxy.node
    scraper = http.client.HTTPConnection("127.0.0.1", METRICS_PORT, timeout=wait.DEADLINE)

    def scrape():
        with node.entered():
            scraper.request("GET", "/metrics")
        return scraper.getresponse().read()

    with closing(scraper), ExitStack() as stack:
        scrape()
        stack.callback(node.drop_packets(f"tcp dport {METRICS_PORT} tcp flags syn"))
        with node.entered(), pytest.raises(TimeoutError):
            socket.create_connection(("127.0.0.1", METRICS_PORT), 0.1)
        assert b"kproxy_build_info" in scrape()


def test_ports_that_are_taken_are_tried_again_while_the_rules_serve(cluster):
    proxy, node = cluster.proxy, cluster.proxy.node
    local = cluster.load_balancer("a1", externalTrafficPolicy="Local")
    ports = (HEALTH_PORT, METRICS_PORT, local.spec["healthCheckNodePort"])
    proxy.process.stop()
    with ExitStack() as squatters:
        with node.entered():
            for port in ports:
                squatters.enter_context(socket.create_server(("", port)))
        proxy.start(*FLAGS)
        logged(proxy.process, "cannot serve health")
        local.set_endpoints("a2")
        cluster.expect("outside", local.load_balancer_ip, {"a2"})
        assert "cannot serve the health check" in wait.until(local.warnings, "an Event")[0]

    def statuses():
        addresses = ("127.0.0.1", "127.0.0.1", cluster.address("node-a"))
        return {
            web.get(node, *each, "/healthz").status for each in zip(addresses, ports, strict=True)
        }

    wait.eventually(statuses, {200})
