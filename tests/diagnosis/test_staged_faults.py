"""Faults staged in a real kernel. `trace` and `doctor` must name the true cause of each."""

from functools import partial

import pytest

from hack.testbed import objects, wait
from hack.testbed.neighbours import endpoint, ip
from hack.testbed.network import IPV4, IPV6
from kproxy.cli import trace as trace_command
from kproxy.diagnosis import conntrack_check
from kproxy.diagnosis.tracing import capture
from tests.faults.health import cut_off, retries

pytestmark = pytest.mark.only_in_mode("nftables")

POD = "--from=10.244.1.10"


@pytest.fixture
def impatient(monkeypatch):
    """For a packet that will get no answer."""
    monkeypatch.setattr(trace_command, "_PATIENCE_SECONDS", 0.02)


@pytest.fixture
def stage(cluster):
    def run(do, undo, host="node-a"):
        shell = "env", f"XTABLES_LOCKFILE={cluster.proxy.env['XTABLES_LOCKFILE']}", "sh", "-ec"
        cluster.network[host].run(*shell, do)
        cluster.defer(cluster.network[host].run, *shell, undo)

    return run


@pytest.fixture
def firewall(stage):
    def add(chains, family="inet"):
        stage(f"nft 'table {family} wall {{ {chains}; }}'", f"nft delete table {family} wall")

    return add


@pytest.fixture
def behind_kproxy(cluster, stage):
    """Puts a flavour's nat table to use, so that a later rule can go in front of kproxy's."""

    def use(iptables):
        idle = "POSTROUTING -s 192.0.2.1 -j RETURN"
        stage(f"{iptables} -w -t nat -A {idle}", f"{iptables} -w -t nat -D {idle}")
        listed = partial(cluster.proxy.run, iptables, "-w", "-t", "nat", "-S")
        wait.until(lambda: "KPROXY" in listed(), "kproxy's rules")

    return use


def rule(report):
    [found] = report["rules"]
    return tuple(found.values())


def test_a_healthy_node_gives_no_finding_and_is_left_as_it_was(
    cluster, cluster_dns, call, trace, doctor
):
    dns, web = cluster_dns(), cluster.service("a1", "b1", type="NodePort", families=[IPV4, IPV6])
    before = cluster.proxy.run("nft", "list", "tables")
    repairs = cluster.proxy.metric("kproxy_rule_repairs_total")

    _, output, _ = call("doctor")
    assert {line.split()[0] for line in output.splitlines()} == {"ok"}, output
    assert "and answers over UDP" in output
    assert f"a packet is forwarded to default/{dns.name}:53/udp, default/" in output
    assert doctor(web.name) == {}
    assert trace(dns.name, POD)["cause"] == "10.244.2.12:5353 answered"
    for family in (IPV4, IPV6):
        report = trace(web.name, f"--from={cluster.network['pod'].addresses[family]}")
        assert report["result"] == "answered"
        assert report["steps"][0]["inInterface"] == "veth-pod"
        assert report["steps"][-1]["outInterface"] == "veth-pod"

    assert cluster.proxy.run("nft", "list", "tables") == before
    cluster.sync()
    assert cluster.proxy.metric("kproxy_rule_repairs_total") == repairs


@pytest.mark.long
@pytest.mark.flags("--service-metrics")
def test_the_packet_that_doctor_holds_back_counts_against_no_endpoint(cluster, doctor):
    def unanswered(service):
        name = "kproxy_service_failed_connections_total"
        return sum(cluster.proxy.samples(name, service=service.name, reason="no_answer"))

    web = cluster.service("a1", "b1", type="NodePort", families=[IPV4, IPV6])
    silent, before = cluster.service("b2"), retries(cluster)
    assert doctor(web.name) == {}
    # Once a later connection has been given up, so have doctor's.
    cut_off(cluster, "b2")
    cluster.flow("pod", silent.cluster_ip)
    wait.eventually(lambda: unanswered(silent), 1)
    assert (unanswered(web), retries(cluster)) == (0, before)


def test_a_forward_chain_whose_policy_is_drop(cluster, firewall, trace, doctor, family):
    web = cluster.service("b1", "a1")
    firewall(
        "chain fence { type filter hook forward priority 10; policy drop; "
        "ct state established accept; }"
    )
    report = trace(web.name, f"--from={cluster.address('pod')}")
    assert report["result"] == "dropped"
    assert rule(report) == ("nftables", "inet wall", "fence", None, "policy drop")
    findings = doctor(*([web.name] if family is IPV6 else []))
    assert findings.keys() == {"other tables", "pod path"}
    assert all(f.startswith("fail") and "inet wall, chain fence" in f for f in findings.values())


def test_a_rule_deep_in_another_table_rejects_pods(cluster, firewall, trace, doctor):
    web = cluster.service("b1")
    firewall(
        'chain inner { udp dport 1 drop; iifname "veth-*" ip daddr != 10.244.1.0/24 reject; }; '
        "chain fence { type filter hook forward priority 0; jump inner; }"
    )
    report = trace(web.name, POD)
    assert report["result"] == "rejected"
    assert rule(report)[:4] == ("nftables", "inet wall", "inner", 2)
    assert rule(report)[4].startswith('iifname "veth-*" ip daddr != 10.244.1.0/24 reject')
    [finding] = doctor(web.name).values()
    assert finding.startswith("fail")
    assert "rejected by nftables table inet wall, chain inner, rule 2" in finding


def test_a_firewall_drops_only_the_answers(cluster, firewall, trace):
    web = cluster.service("b1")
    firewall("chain fence { type filter hook forward priority 0; ct direction reply drop; }")
    report = trace(web.name, POD)
    assert report["cause"].startswith("10.244.2.11:8080 answered, but the answer was dropped by")
    assert rule(report)[4] == "ct direction reply drop"


def test_a_firewall_drops_udp(cluster, cluster_dns, firewall, doctor):
    cluster_dns()
    firewall("chain fence { type filter hook forward priority 0; udp dport 5353 drop; }")
    [finding] = doctor().values()
    assert finding.startswith("fail: from pod 10.244.1.")
    assert "rule 1: udp dport 5353 drop" in finding


def test_the_dns_server_is_not_on_its_target_port(cluster_dns, doctor):
    cluster_dns().set_endpoints("b2", ports=[objects.port(9999, "UDP")])
    [finding] = doctor().values()
    assert finding.startswith("fail: a UDP query fails at 1 of")
    assert "10.244.2.12:9999 (Connection refused)" in finding


def test_the_dns_server_fails_every_query(cluster_dns, doctor):
    cluster_dns(code=2)
    [finding] = doctor().values()
    assert "10.244.2.12:5353 (answers SERVFAIL)" in finding


def test_an_iptables_rule_drops_and_a_host_port_steals(
    cluster, stage, behind_kproxy, trace, doctor
):
    web = cluster.service("b1", type="NodePort")
    drop = f"-s 10.244.1.10/32 -d {web.cluster_ip.address}/32 -j DROP"
    stage(f"iptables-nft -t raw -A PREROUTING {drop}", "nft delete table ip raw")
    assert rule(trace(web.name, POD)) == ("iptables-nft", "raw", "PREROUTING", 1, drop)

    steal = f"-p tcp -m tcp --dport {web.node_port.port} -j DNAT --to-destination 10.244.1.12:8080"
    behind_kproxy("iptables-nft")
    stage(f"iptables-nft -t nat -I OUTPUT {steal}", f"iptables-nft -t nat -D OUTPUT {steal}")
    assert cluster.probe("node-a", web.node_port).outcome == "a2"
    report = trace(f"{web.node_port.address}:{web.node_port.port}")
    assert (report["result"], rule(report)) == (
        "stolen",
        ("iptables-nft", "nat", "OUTPUT", 1, steal),
    )
    [finding] = doctor(web.name).values()
    assert finding.startswith("fail")
    assert steal in finding


def test_another_table_translates_first(cluster, firewall, trace, family):
    web = cluster.service("b1")
    steal = f"tcp dport 80 dnat to {endpoint(cluster, 'a2')}"
    firewall(f"chain grab {{ type nat hook prerouting priority -110; {steal}; }}", ip(cluster))
    report = trace(web.name, f"--from={cluster.address('pod')}")
    assert (report["result"], rule(report)[2:]) == ("stolen", ("grab", 1, steal))


def test_a_rule_keeps_services_from_conntrack(cluster, firewall, trace, impatient):
    web = cluster.service("b1")
    firewall("chain early { type filter hook prerouting priority -300; tcp dport 80 notrack; }")
    report = trace(web.name, POD)
    assert (report["result"], rule(report)[4]) == ("untranslated", "tcp dport 80 notrack")


@pytest.mark.parametrize(
    ("table", "hook", "action", "result"),
    [
        ("filter", "FORWARD", "-j REJECT --reject-with icmp-port-unreachable", "rejected"),
        ("raw", "PREROUTING", "-j DROP", "dropped"),
        ("raw", "PREROUTING", "-j CT --notrack", "untranslated"),
        ("nat", "PREROUTING", "-j DNAT --to-destination 10.244.1.12:8080", "stolen"),
    ],
)
def test_legacy_iptables(cluster, stage, behind_kproxy, trace, table, hook, action, result):
    web, iptables = cluster.service("b1"), f"iptables-legacy -w -t {table}"
    if table == "nat":
        behind_kproxy("iptables-legacy")
    stage(
        f"{iptables} -N WALL; {iptables} -A WALL -p udp -j RETURN; "
        f"{iptables} -A WALL -p tcp {action}; {iptables} -I {hook} -s 10.244.1.10 -j WALL",
        f"{iptables} -D {hook} -s 10.244.1.10 -j WALL; {iptables} -F WALL; {iptables} -X WALL",
    )
    report = trace(web.name, POD)
    assert report["result"] == result
    assert rule(report) == ("iptables-legacy", table, "WALL", 2, f"-p tcp {action}")


def test_a_legacy_policy_drops(cluster, stage, trace):
    web, policy = cluster.service("b1"), "iptables-legacy -w -t mangle -P FORWARD"
    stage(f"{policy} DROP", f"{policy} ACCEPT")
    assert rule(trace(web.name, POD)) == (
        "iptables-legacy",
        "mangle",
        "FORWARD",
        None,
        "policy DROP",
    )


def test_a_queue_that_nobody_reads(cluster, stage, trace):
    web, queue = cluster.service("b1"), "FORWARD -p tcp -j NFQUEUE --queue-num 7"
    stage(f"iptables-nft -t mangle -A {queue}", f"iptables-nft -t mangle -D {queue}")
    assert trace(web.name, POD)["cause"].startswith("queued for a program that did not pass it on")


def test_a_black_hole_route(cluster, stage, trace):
    web = cluster.service("b1")
    stage("ip route add blackhole 10.244.2.11", "ip route del blackhole 10.244.2.11")
    cause = "this node has a blackhole route to 10.244.2.11"
    assert trace(web.name, POD)["cause"] == f"not passed on: {cause}"


def test_the_next_node_has_no_route_to_the_pod(cluster, stage, trace):
    web = cluster.service("b1")
    route = "unreachable 10.244.2.11 metric 0 table local"
    stage(f"ip route add {route}", f"ip route del {route}", "node-b")
    assert trace(web.name, POD)["cause"].endswith("172.18.0.12 answered: host unreachable")


def test_an_endpoint_whose_pod_has_gone(cluster, stage, trace, impatient):
    web = cluster.service("10.244.1.99")
    stage("ip route add 10.244.1.99 dev veth-a1", "ip route del 10.244.1.99")
    assert trace(web.name, POD)["cause"].endswith("10.244.1.99 is not found on veth-a1")


def test_the_endpoint_drops_it(cluster, stage, trace, impatient):
    web = cluster.service("b1")
    stage("iptables-nft -A INPUT -p tcp -j DROP", "iptables-nft -F INPUT", "b1")
    assert (
        trace(web.name, POD)["cause"] == "it left by eth0 for 10.244.2.11:8080, and no answer came"
    )


def test_rp_filter_refuses_an_answer_that_takes_another_way(cluster, stage, firewall, trace):
    web, strict = cluster.service("b1"), "sysctl -w net.ipv4.conf.eth0.rp_filter"
    stage(f"{strict}=1", f"{strict}=0")
    marking = 'iifname "veth-pod" meta mark set 1'
    firewall(f"chain steer {{ type filter hook prerouting priority -150; {marking}; }}")
    # Pods' packets leave by eth0, while the main table says that the endpoint is elsewhere.
    stage(
        "ip route add 10.244.2.11 via 172.18.0.12 table 7; "
        "ip rule add fwmark 1/1 table 7; "
        "ip route add 10.244.2.11 dev veth-a3",
        "ip route del 10.244.2.11; ip rule del table 7; ip route flush table 7",
    )
    assert trace(web.name, POD)["cause"].endswith(
        "rp_filter refuses 10.244.2.11 on eth0, as the route back is by veth-a3"
    )


def test_forwarding_is_off_for_one_interface(cluster, stage, trace):
    web, setting = cluster.service("b1"), "sysctl -w net/ipv4/conf/veth-pod/forwarding"
    stage(f"{setting}=0", f"{setting}=1")
    report = trace(web.name, POD)
    assert report["cause"] == "not passed on: forwarding is off for veth-pod"
    assert report["nextStep"] == f"{setting}=1"


def test_a_link_on_the_way_has_a_smaller_mtu(cluster, stage, doctor, family):
    web, link = cluster.service("a1", "b1"), "ip link set to-node-b mtu"
    stage(f"{link} 1450", f"{link} 1500", "gateway")
    [finding] = doctor(web.name).values()
    assert finding.startswith(f"fail: packets of 1450 bytes reach {cluster.address('b1')}, but")


def test_a_smaller_mtu_that_a_router_reports_is_no_fault(cluster, stage, doctor):
    web, link = cluster.service("b1"), "ip link set veth-b1 mtu"
    stage(f"{link} 1400", f"{link} 1500", "node-b")
    cluster.defer(cluster.proxy.node.ip, "route flush cache")
    assert doctor(web.name) == {}


@pytest.mark.parametrize("protocol", ["TCP", "UDP"])
def test_a_wrong_target_port(cluster, trace, protocol):
    web = cluster.service(protocol=protocol)
    web.set_endpoints("b1", ports=[objects.port(9999, protocol)])
    report = trace(web.name, POD)
    assert report["cause"] == "nothing listens at 10.244.2.11:9999"
    assert "targetPort, now 9999" in report["nextStep"]


def test_kproxys_own_refusals_come_with_their_reason(cluster, trace):
    with cluster.batch():
        empty = cluster.service(selector={"app": "wbe"})
        empty.set_endpoints()
        far = cluster.service("b1", internalTrafficPolicy="Local")
        closed = cluster.load_balancer("b1", loadBalancerSourceRanges=["203.0.113.0/24"])
    for target, result, reason in (
        (empty.name, "rejected", "its selector app=wbe matches no pods"),
        (far.name, "dropped", "the policy is Local, and no endpoint is on this node"),
        (f"{closed.load_balancer_ip.address}:80", "dropped", "not in loadBalancerSourceRanges"),
    ):
        report = trace(target, POD)
        assert (report["result"], rule(report)[1]) == (result, "ip kproxy")
        assert reason in report["cause"]


def test_conntrack_is_full(cluster, firewall, trace, doctor, monkeypatch):
    """The limit is the whole machine's, so the table's size is faked, and so is the drop."""
    web = cluster.service("b1")
    firewall("chain full { type filter hook prerouting priority -200; tcp dport 80 drop; }")
    # Conntrack reports no event for what it drops.
    take = capture._Sorter.take
    monkeypatch.setattr(capture._Sorter, "take", lambda s, e: e.table != "wall" and take(s, e))
    assert "by no rule of nftables or iptables" in trace(web.name, POD)["cause"]
    monkeypatch.setattr(conntrack_check, "conntrack_usage", lambda: (1000, 1000))
    assert trace(web.name, POD)["cause"].startswith("dropped by conntrack, whose table is full")
    assert "a full table drops new connections" in doctor("--kubeconfig=/absent")["conntrack"]


def test_a_firewall_forwards_for_pods_but_not_for_outside_clients(cluster, firewall, doctor):
    cluster.service("b1", type="NodePort")
    firewall(
        "chain fence { type filter hook forward priority 0; "
        'ct state established accept; iifname "veth-*" accept; drop; }'
    )
    findings = doctor()
    assert findings.keys() == {"other tables", "outside path"}
    assert findings["other tables"].startswith("note")
    assert (
        "dropped by nftables table inet wall, chain fence, rule 3: drop" in findings["outside path"]
    )
