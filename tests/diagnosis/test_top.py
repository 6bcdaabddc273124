"""`top` beside a real daemon, and over more nodes than a test bed has."""

import asyncio
import json

import msgspec
import pytest
from textual.widgets import DataTable

from hack.testbed import wait
from kproxy.cli import remote
from kproxy.cli.commands import COMMANDS
from kproxy.cli.core_api import CoreApi
from kproxy.cli.main import main
from kproxy.cli.top.cluster import whole_cluster
from kproxy.cli.top.screen import Screen
from kproxy.config.flags import parse_flags
from kproxy.diagnosis import top_node
from kproxy.diagnosis.top import Peer, ServiceLoad, Top, merged
from kproxy.errors import KproxyError
from tests.faults.health import close_port, cut_off, holds_refusals, patient_outcomes

NODES = [f"node-{number:03}" for number in range(500)]


def service_in(call, name, *flags):
    status, output, errors = call("top", "-ojson", *flags)
    assert status == 0, errors
    [found] = (each for each in json.loads(output)["services"] if each["service"].endswith(name))
    return found


def test_without_service_metrics_it_shows_live_connections(cluster, call, monkeypatch):
    web = cluster.service("a1", type="NodePort")
    for client, target in [("pod", web.cluster_ip)] * 3 + [("outside", web.node_port)]:
        assert cluster.flow(client, target).outcome() == "a1"
    assert service_in(call, web.name)["live"] == 4
    clients = service_in(call, web.name, web.name)["clients"]
    assert [(each["address"], each["live"]) for each in clients] == [
        (cluster.address("pod"), 3),
        (cluster.address("outside"), 1),
    ]
    text = call("top")[1]
    assert "need --service-metrics, which is off on node-a" in text
    assert "CONN/S" not in text
    assert call("top", "absent")[::2] == (
        2,
        "kproxy: there is no Service default/absent with a ClusterIP\n",
    )
    monkeypatch.setattr(top_node, "MAX_ENTRIES", 2)
    assert "estimated from a sample on node-a" in call("top")[1]


@pytest.mark.flags("--service-metrics")
def test_the_endpoint_that_refuses_is_the_odd_one_out(cluster, call):
    web = cluster.service("a1", "a2", "b1")
    web.annotate("kproxy/algorithm", "round-robin")
    wait.until(lambda: holds_refusals(cluster), "the heartbeat")
    close_port(cluster, "b1")
    assert patient_outcomes(cluster, ("pod", web.cluster_ip)) == {"a1", "a2"}
    found = service_in(call, web.name, web.name)
    assert {each["address"]: each["odd"] for each in found["endpoints"] if each["odd"]} == {
        cluster.address("b1"): "fails"
    }
    assert (found["savedPerSecond"] > 0, found["failuresPerSecond"]) == (True, 0)
    assert found["bytesPerSecond"] > found["connectionsPerSecond"] > 0


@pytest.mark.flags("--service-metrics")
def test_a_retry_makes_the_service_slow_and_not_the_endpoint_that_takes_it(cluster, call, family):
    web = cluster.service("a1", "b1")
    web.annotate("kproxy/algorithm", "round-robin")
    cut_off(cluster, "b1")
    assert patient_outcomes(cluster, ("pod", web.cluster_ip), tries=6) == {"a1"}
    found = service_in(call, web.name, web.name)
    slowest = {each["address"]: each["handshakes"][-1] for each in found["endpoints"]}
    assert slowest == {cluster.address("a1"): 0, cluster.address("b1"): 0}
    assert found["handshakes"][-1] == 3


@pytest.mark.parametrize(
    ("loads", "odd"),
    [
        ([{"handshakes": [9, 0, 0, 0]}] * 2 + [{"handshakes": [1, 8, 0, 0]}], ["", "", "slow"]),
        ([{"handshakes": [0, 9, 0, 0]}] * 3, ["", "", ""]),
        ([{"handshakes": [9, 0, 0, 0]}, {"handshakes": [0, 1, 0, 0]}], ["", ""]),
        ([{"live": 9}, {"live": 9, "unanswered": 8}], ["", "fails"]),
        ([{"failing_on": 1}] * 2, ["", ""]),
        ([{"live": 9}] * 2 + [{"failing_on": 1}] * 2, ["", "", "fails", "fails"]),
        ([{"live": 9, "unanswered": 9}], [""]),
    ],
)
def test_only_an_endpoint_that_differs_is_odd(loads, odd):
    peers = [Peer(address=str(number), **load) for number, load in enumerate(loads)]
    [service] = merged([Top(services=[ServiceLoad(service="a/b", endpoints=peers)])]).services
    assert [peer.odd for peer in sorted(service.endpoints, key=lambda p: p.address)] == odd


@pytest.fixture
def large_cluster(monkeypatch, tmp_path):
    """500 nodes, each with one client of two Services. One is down, and one has no kproxy."""

    def address(node):
        return "10.{}.{}.2".format(*divmod(NODES.index(node), 256))

    async def node_names(*_):
        return NODES

    async def pods(*_):
        spec = {"containers": [{"name": "kproxy"}]}
        return [{"metadata": {"name": n}, "spec": spec | {"nodeName": n}} for n in NODES[1:]]

    async def pods_on(_, node):
        owner = {"kind": "ReplicaSet", "name": "cart-5d9c", "controller": True}
        labels = {"pod-template-hash": "5d9c"}
        metadata = {"namespace": "shop", "name": f"cart-{node}[red]", "labels": labels}
        status = {"podIPs": [{"ip": address(node)}]}
        return [{"metadata": metadata | {"ownerReferences": [owner]}, "spec": {}, "status": status}]

    async def exec(_, node, container, command):
        if node == NODES[1]:
            raise KproxyError("no route to host")
        web = ServiceLoad(service="shop/web", live=5, connections_per_second=2)
        services = [web, ServiceLoad(service="shop/db", live=1, failures_per_second=1)]
        if command[-1] == "shop/web":
            waiting = 5 * (node == NODES[7])
            web.clients = [Peer(address=address(node), node=node, live=5, unanswered=waiting)]
            services = [web]
        answer = Top(nodes=[node], services=services)
        return msgspec.json.format(msgspec.json.encode(answer)).decode()

    for method in (node_names, pods, pods_on, exec):
        monkeypatch.setattr(CoreApi, method.__name__, method)
    (tmp_path / "config").write_text("clusters: [{cluster: {server: 'http://127.0.0.1:1'}}]")
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "config"))


def test_nodes_add_up_and_those_that_cannot_be_asked_are_named(large_cluster, capsys):
    assert main(["top", "--all-nodes", "--sort-by=failures"]) == 1
    lines = capsys.readouterr().out.splitlines()
    assert lines[0] == "Services with traffic on 498 nodes"
    assert [line.split()[:5] for line in lines[3:5]] == [
        ["shop/db", "498", "0", "0", "498"],
        ["shop/web", "2490", "0", "996", "0"],
    ]
    assert lines[5:] == [
        "note: could not ask node-000: no kproxy pod of the namespace kube-system runs there",
        "note: could not ask node-001: no route to host",
    ]


def test_clients_are_shown_by_workload_with_the_odd_one_first(large_cluster, capsys):
    main(["top", "--all-nodes", "-n", "shop", "web"])
    lines = capsys.readouterr().out.splitlines()
    start = next(n for n, line in enumerate(lines) if line.startswith("CLIENTS OF"))
    assert lines[start + 1].split() == ["Deployment/cart", "498", "clients", "2490", "5"]
    assert lines[start + 2].split()[0] == "shop/cart-node-007[red]"
    assert lines[start + 2].endswith("<- gets no answer")
    assert len(lines) < 20


def test_without_the_right_to_list_pods_it_shows_addresses(large_cluster, monkeypatch, capsys):
    async def pods_on(*_):
        raise KproxyError("pods is forbidden")

    monkeypatch.setattr(CoreApi, "pods_on", pods_on)
    main(["top", "--all-nodes", "shop/web"])
    output = capsys.readouterr().out
    assert "10.0.7.2" in output
    assert "as they cannot be listed: pods is forbidden" in output


def test_the_screen_sorts_opens_a_service_and_goes_back(large_cluster):
    asyncio.run(use_the_screen())


async def use_the_screen():
    flags, _ = parse_flags([], COMMANDS["top"].options)
    async with whole_cluster(remote.connection(flags), flags) as source:
        screen = Screen(source, None, "connections")
        async with screen.run_test(size=(140, 40)) as pilot:
            first, second = screen.query(DataTable)

            async def shown(table, row, *cells):
                async with asyncio.timeout(wait.DEADLINE):
                    while table.row_count <= row or not set(cells) <= {
                        cell.plain for cell in table.get_row_at(row)
                    }:
                        await pilot.pause(0.02)

            await shown(first, 0, "shop/web", "2490")
            await pilot.press("f")
            await shown(first, 0, "shop/db")
            # The cursor has followed its Service to the second row.
            await pilot.press("enter")
            await shown(second, 1, "shop/cart-node-007[red]")
            await pilot.press("escape")
            await shown(first, 0, "shop/db")
            assert not second.display
