"""Conntrack clean-up that a killed kproxy left undone."""

from hack.testbed import wait
from hack.testbed.probe import Target
from hack.testbed.services import external_address
from tests.faults import saboteur
from tests.faults.support import sabotaged
from tests.packets.test_conntrack import entry_id, flow_to


def test_the_next_kproxy_ends_the_udp_flows_of_a_deleted_service_and_no_others(cluster, tmp_path):
    proxy, switch = cluster.proxy, tmp_path / "switch"
    with cluster.batch():
        doomed, kept = (cluster.load_balancer("a1", protocol="UDP") for _ in range(2))
        doomed.annotate("kproxy/port-ranges", "udp:8000-9000")
    # Another program leads to the same pod, as for a hostPort.
    host_port = Target(external_address(cluster.family), 8080, "UDP")
    table = f"""table ip other {{ chain nat {{ type nat hook prerouting priority -110;
        ip daddr {host_port.address} dnat to {cluster.address("a1")}; }}; }}"""
    proxy.run("nft", table)
    cluster.defer(proxy.run, "nft", "delete table ip other")

    cleaner = "kproxy.netfilter.conntrack.flows"
    with sabotaged(proxy, saboteur.hang_in, switch, cleaner, flags=()):
        proxy.wait_ready()
        targets = [*doomed.frontends, doomed.load_balancer_ip._replace(port=8081)]
        ending = [flow_to(cluster, c, to, "a1") for c in ("pod", "node-a") for to in targets]
        staying = [flow_to(cluster, "outside", to, "a1") for to in (host_port, *kept.frontends)]
        entries = [entry_id(cluster, flow) for flow in staying]
        switch.touch()
        doomed.delete()
        assert {flow.outcome() for flow in ending} == {"a1"}

    proxy.restart()
    wait.eventually(lambda: [flow.target for flow in ending if flow.outcome() == "a1"], [])
    assert all(entries)
    assert [entry_id(cluster, flow) for flow in staying] == entries
