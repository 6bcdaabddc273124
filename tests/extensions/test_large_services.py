"""Large pools, very many ClientIP clients, and Services past the limits, on real packets."""

from collections import Counter
from ipaddress import ip_network

import pytest

from hack.testbed import rules, wait
from hack.testbed.network import IPV4, IPV6
from hack.testbed.probe import DROPPED
from kproxy.backends.base import TABLE
from kproxy.backends.nftables import pools
from kproxy.backends.nftables.layout import TOKEN_TAG, layout_of
from kproxy.core import balancing, limits
from kproxy.core.net import Family
from kproxy.netfilter.nf_tables import Connection
from kproxy.netfilter.nft.link import Lifetime, TableLink
from kproxy.netfilter.nft.objects import NUMBER
from tests.faults.manifests import manifest_proxy, outcome, web_manifests, write_manifests
from tests.faults.support import running_under

STICKY = {"sessionAffinity": "ClientIP"}
MANY = {IPV4: ip_network("10.244.1.128/25"), IPV6: ip_network("fd00:10:244:1::100/121")}
in_nftables = pytest.mark.only_in_mode("nftables")


@pytest.fixture
def many(cluster, family):
    """The addresses of a large pool, all of which pod a1 answers at."""
    network, pod, node = MANY[family], cluster.network["a1"], cluster.network.node_a
    routes = {
        pod: f"local {network} dev lo",
        node: f"{network} via {cluster.address('a1')} dev veth-a1 onlink",
    }
    for host, route in routes.items():
        host.ip(f"route add {route}")
        cluster.defer(host.ip, f"route del {route}")
    return [str(address) for address in network][1:-1]


def reached(cluster, target, tries):
    answers = (a for _ in range(tries // 200) for a in cluster.answers("pod", target, 200))
    return Counter(answer.server and answer.server.address for answer in answers)


@in_nftables
def test_a_large_pool_is_served_evenly_at_every_frontend_as_it_changes(cluster, many):
    web = cluster.load_balancer(*many[:110])
    assert balancing.MOST_OWN_SLOTS < 105
    web.set_endpoints(*many[5:50], *many[60:120])
    seen = sum((reached(cluster, target, 600) for target in web.frontends), Counter())
    # Each gets about 23, and under 2 or over 60 less than once in a million runs.
    assert seen.keys() == {*many[5:50], *many[60:120]}
    assert 2 <= min(seen.values()) <= max(seen.values()) <= 60
    assert rules.differences(cluster.proxy) == ""


@in_nftables
def test_a_client_of_a_large_pool_stays_until_its_own_endpoint_leaves(cluster, many):
    web = cluster.service(*many[:120], **STICKY)
    [first] = reached(cluster, web.cluster_ip, 200)
    others = [address for address in many if address != first]
    web.set_endpoints(first, *others[60:])
    assert reached(cluster, web.cluster_ip, 200).keys() == {first}
    web.set_endpoints(*others)
    [second] = reached(cluster, web.cluster_ip, 200)
    web.set_endpoints(*many)
    assert reached(cluster, web.cluster_ip, 200).keys() == {second} != {first}


@in_nftables
def test_a_client_sticks_when_more_than_65535_others_do(cluster):
    web, layout = cluster.service("a1", "a2", "b1", **STICKY), layout_of(Family.IPV4)
    lifetime = Lifetime(20_000, 20_000, NUMBER.pack(TOKEN_TAG))
    others = {number.to_bytes(12): lifetime for number in range(70_000)}
    with cluster.network.node_a.entered():
        kernel = Connection()
    link = TableLink(kernel, Family.IPV4, TABLE)
    name = layout.sticky_clients(pools.identifier("default", web.name, "", 6, size=16)).name
    cluster.defer(kernel.commit, [link.empty(name)])
    kernel.commit(list(link.put_expiring(name, others)))
    assert len(cluster.outcomes("pod", web.cluster_ip)) == 1
    assert len(link.lifetimes(name).keys() - others.keys()) >= 1


def test_affinity_leaves_no_priority_on_a_packet(cluster, family):
    web, node = cluster.service("b1", **STICKY), cluster.network.node_a
    hook = "type filter hook postrouting priority 200"
    chain = f"{hook}; ct status dnat tcp dport 8080 meta priority & f000:0 != none drop"
    node.run("nft", f"add table inet classes; add chain inet classes out {{ {chain}; }}")
    cluster.defer(node.run, "nft", "delete table inet classes")
    cluster.expect(["pod", "node-a"], web.cluster_ip, {"b1"})


def addresses(count):
    return [str(ip) for ip in ip_network("198.19.128.0/21")][1 : count + 1]


def test_past_a_limit_the_part_that_fits_is_served_and_a_gauge_says_so(cluster):
    ips, gauge = addresses(limits.ADDRESSES + 1), "kproxy_services_over_limit"
    huge = cluster.service("a1", externalIPs=ips)
    [warning] = wait.until(huge.warnings, "an Event")
    assert warning == "only the first 1,000 of its 1,001 addresses of externalIPs are served"
    cluster.expect("pod", [huge.cluster_ip, huge.cluster_ip._replace(address=ips[-2])], {"a1"})
    wait.eventually(lambda: cluster.proxy.metric(gauge), 1)
    huge.update(externalIPs=ips[1:])
    cluster.expect("pod", huge.cluster_ip._replace(address=ips[-1]), {"a1"})
    wait.eventually(lambda: cluster.proxy.metric(gauge), 0)


def test_a_guard_past_the_limit_closes_only_its_own_address(network, setup, tmp_path):
    path, pod, ips = tmp_path / "manifests.json", network["pod"], addresses(20)
    others = [f"{ip}/32" for ip in ip_network("192.168.0.0/16")][: limits.SOURCE_RANGES - 1]
    spec = {"loadBalancerSourceRanges": [f"{pod.addresses[IPV4]}/32", *others]}
    pods = [network["a1"].addresses[IPV4]]
    service, members = web_manifests("web", "10.96.0.1", pods, "web", type="LoadBalancer", **spec)
    # With so many ports iptables has room for no guard, and nftables for a few.
    service["spec"]["ports"] += [{"name": f"p{n}", "port": n} for n in range(100, 110)]
    service["status"] = {"loadBalancer": {"ingress": [{"ip": ip} for ip in ips]}}
    write_manifests(path, [service, members])
    proxy = manifest_proxy(network.node_a, setup, path)
    with running_under(proxy, []) as process:
        proxy.wait_ready()
        assert "of its load balancer IPs admit nobody" in process.output()
        seen = [outcome(network.echo, pod, ip) for ip in ("10.96.0.1", ips[0], ips[-1])]
        assert seen == ["a1", "a1" if proxy.setup.mode == "nftables" else DROPPED, DROPPED]
