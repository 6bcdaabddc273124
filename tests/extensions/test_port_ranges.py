"""The `kproxy/port-ranges` annotation, on real packets. Pods answer on 8080 and 8081."""

from hack.testbed import objects, wait
from hack.testbed.network import IPV4
from hack.testbed.probe import DROPPED, REFUSED
from hack.testbed.services import external_address

RANGES = "kproxy/port-ranges"


def ranged(cluster, ranges, *pods, **spec):
    with cluster.batch():
        service = cluster.load_balancer(*pods, **spec)
        service.annotate(RANGES, ranges)
    return service


def at(target, port, protocol="TCP"):
    return target._replace(port=port, protocol=protocol)


def test_each_port_leads_to_itself_unless_it_is_declared(cluster, family):
    every = "tcp:8080-8081,udp:1000-51000,sctp:8081"
    sip = ranged(cluster, every, "a1", ports=[objects.port(8081, "UDP")])
    reached = {("TCP", 8080): 8080, ("TCP", 8081): 8081, ("SCTP", 8081): 8081}
    reached |= {("UDP", 8080): 8080, ("UDP", 8081): 8080}
    for address in (sip.cluster_ip, sip.external_ip, sip.load_balancer_ip):
        for client in ("pod", "a1", "node-a", "outside"):
            for (protocol, port), expected in reached.items():
                answer = cluster.probe(client, at(address, port, protocol))
                assert (answer.outcome, answer.server.port) == ("a1", expected)

    sip.annotate(RANGES, "tcp:8081-9000")
    cluster.expect("pod", at(sip.cluster_ip, 8080), {REFUSED})
    cluster.expect("pod", at(sip.cluster_ip, 8081), {"a1"})
    sip.set_endpoints()
    cluster.expect("outside", at(sip.external_ip, 8081), {REFUSED})


def test_policies_and_source_ranges_apply(cluster, family):
    allowed = [f"{cluster.address('outside')}/{32 if family is IPV4 else 128}"]
    spec = {"externalTrafficPolicy": "Local", "loadBalancerSourceRanges": allowed}
    game = ranged(cluster, "tcp:8000-9000", "a1", "b1", **spec)
    cluster.expect("outside", at(game.load_balancer_ip, 8081), {"a1"}, masqueraded=False)
    cluster.expect("stranger", at(game.load_balancer_ip, 8081), {DROPPED})
    cluster.expect("pod", at(game.external_ip, 8081), {"a1", "b1"})


def test_a_client_sticks_to_one_pod_at_every_port(cluster, family):
    spec = {"sessionAffinity": "ClientIP"}
    sip = ranged(cluster, "udp:8000-9000", "a1", "a2", "a3", "b1", "b2", **spec)
    for client in ("pod", "node-a", "outside", "stranger"):
        signalled = cluster.probe(client, sip.cluster_ip).outcome
        media = [at(sip.cluster_ip, 8080, "UDP"), at(sip.external_ip, 8081, "UDP")]
        cluster.expect(client, media, {signalled})


def test_the_older_service_gets_an_overlap_and_node_ports_win(cluster, family):
    shared = [external_address(family), cluster.address("node-a")]
    with cluster.batch():
        old = ranged(cluster, "tcp:8081-9000", "a1", externalIPs=shared, name=f"a-{id(shared)}")
        wide = "tcp:8000-9000,tcp:30000-32767"
        young = ranged(cluster, wide, "a2", externalIPs=shared, ports=[objects.port(81)])
    cluster.expect("outside", at(old.external_ip, 8080), {"a2"})
    cluster.expect("outside", [at(old.external_ip, 8081), old.node_port], {"a1"})
    wait.eventually(lambda: any("yields to" in text for text in young.warnings()), True)
    old.delete()
    cluster.expect("outside", at(old.external_ip, 8081), {"a2"})


def test_udp_flows_leave_a_removed_endpoint_and_a_removed_range(cluster, family):
    rtp = ranged(cluster, "udp:8000-9000", "a1")
    flow = cluster.flow("pod", at(rtp.cluster_ip, 8081, "UDP"))
    assert flow.outcome() == "a1"
    rtp.set_endpoints("a2")
    wait.eventually(flow.outcome, "a2")
    rtp.annotate(RANGES, "udp:9000-8000,tcp:8081")
    wait.eventually(flow.outcome, REFUSED)
    cluster.expect("pod", rtp.cluster_ip, {"a2"})
    cluster.expect("pod", at(rtp.cluster_ip, 8081, "TCP"), {"a2"})
    message = f"annotation {RANGES}: 'udp:9000-8000' ends before it starts; skipping that entry"
    wait.eventually(lambda: set(rtp.warnings()), {message})
