"""`kproxy/backends` and `kproxy/drain`, on real packets."""

import json
from collections import Counter

from hack.testbed import rules, wait
from hack.testbed.network import Family


def test_a_split_follows_its_shares_and_its_services_and_moves_no_flow(cluster):
    both = {"families": list(Family)}
    with cluster.batch():
        stable, canary = cluster.service("a1", **both), cluster.service("a2", "b1", **both)
        web = cluster.load_balancer("a3", **both)
        web.annotate("kproxy/algorithm", "round-robin")
        web.annotate("kproxy/backends", f"{stable.name}=80,{canary.name}=20")
    for target in web.all_frontends():
        seen = Counter(each.outcome for each in cluster.answers("outside", target, 20))
        assert seen == {"a1": 16, "a2": 2, "b1": 2}
    explained = json.loads(rules.kproxy(cluster.proxy, "explain", web.name, "-ojson").stdout)
    shares = sorted([f"80% to {stable.name}", f"20% to {canary.name}"], key=lambda s: s.split()[-1])
    assert explained["notes"] == [f"default/{web.name}:80 sends {', '.join(shares)}"]
    assert rules.differences(cluster.proxy) == ""

    web.annotate("kproxy/backends", f"{stable.name}=100,{canary.name}=0")
    held = cluster.flow("pod", web.cluster_ip)
    assert held.outcome() == "a1"
    web.annotate("kproxy/backends", f"{stable.name}=0,{canary.name}=100")
    cluster.expect("pod", web.cluster_ip, {"a2", "b1"})
    assert held.outcome() == "a1"
    canary.set_endpoints()
    cluster.expect("pod", web.cluster_ip, {"a1"})
    stable.delete()
    cluster.expect("pod", web.cluster_ip, {"a3"})
    assert "there is no Service" in wait.until(web.warnings, "an Event")[0]


def test_a_drained_pod_keeps_its_flows_and_connections_shows_when_it_is_done(cluster):
    with cluster.batch():
        web, dns = cluster.service("a1"), cluster.service("a1", protocol="UDP")
    flows = [cluster.flow("pod", each.cluster_ip) for each in (web, dns)]
    assert [flow.outcome() for flow in flows] == ["a1", "a1"]
    with cluster.batch():
        for service in (web, dns):
            service.set_endpoints("a1", "a2", "b1")
            service.annotate("kproxy/drain", "pod/a1,node/node-b")
    cluster.expect("pod", [web.cluster_ip, dns.cluster_ip], {"a2"})
    assert [flow.outcome() for flow in flows] == ["a1", "a1"]

    def states():
        report = json.loads(rules.kproxy(cluster.proxy, "connections", web.name, "-ojson").stdout)
        return {each["endpoint"].partition(":")[0]: each["state"] for each in report["endpoints"]}

    a1, a2, b1 = map(cluster.address, ("a1", "a2", "b1"))
    assert states() == {a1: "draining", a2: "in use", b1: "drained"}
    flows[0].close()
    assert states()[a1] == "drained"
    assert "drained by kproxy/drain" in rules.kproxy(cluster.proxy, "explain", web.name).stdout
