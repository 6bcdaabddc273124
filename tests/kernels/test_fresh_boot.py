"""kproxy as the first user of netfilter. It has no modprobe, so the kernel must load for it."""

import subprocess
import sys
from pathlib import Path

from hack.testbed import rules, wait
from hack.testbed.network import Family
from hack.testbed.probe import DROPPED, REFUSED
from tests.kernels import modules

CLIENTS = ["pod", "node-a", "outside"]


def test_init_only_sets_the_conntrack_sysctls_and_loads_legacy_iptables(bare_kernel):
    # In the first namespace, as on a node: no other may set the size of the table.
    kproxy = Path(sys.executable).with_name("kproxy")
    flags = ["--init-only", "--conntrack-min=400000", "--conntrack-udp-timeout=45s"]
    flags.append("--iptables-flavor=legacy")
    done = subprocess.run([kproxy, *flags], capture_output=True, text=True, check=True)
    assert "WARNING" not in done.stderr
    expected = {"max": 400000, "udp_timeout": 45, "tcp_timeout_established": 86400}
    sysctls = Path("/proc/sys/net/netfilter")
    assert {key: int((sysctls / f"nf_conntrack_{key}").read_text()) for key in expected} == expected
    assert int((sysctls / "nf_conntrack_buckets").read_text()) >= 100000
    assert {"ip_tables", "ip6_tables"} <= set(modules.loaded())
    # Deleting the guard of route_localnet shows that it was there, and frees its modules.
    for edit in ("-D INPUT -j KUBE-FIREWALL", "-D KUBE-FIREWALL 1", "-X KUBE-FIREWALL"):
        subprocess.run(["iptables-legacy", "-w", *edit.split()], check=True)


def test_the_first_start_after_a_boot_needs_no_modprobe(bare_cluster, mode_flags):
    """One Service after another needs a module that nothing before it did."""
    cluster, proxy = bare_cluster, bare_cluster.proxy
    both = {"families": list(Family)}

    def cluster_ips(service):
        return [service.frontend("cluster_ip", family) for family in Family]

    with cluster.batch():
        web, dns, signalling = (
            cluster.load_balancer("b1", protocol=protocol, **both)
            for protocol in ("TCP", "UDP", "SCTP")
        )
    for service in (web, dns, signalling):
        cluster.expect("outside", service.all_frontends(), {"b1"}, masqueraded=True)
        cluster.expect(["pod", "node-a"], cluster_ips(service), {"b1"})

    flows = [cluster.flow("pod", target) for target in cluster_ips(dns)]
    assert {flow.outcome() for flow in flows} == {"b1"}
    with cluster.batch():
        dns.set_endpoints("a1")
        web.set_endpoints("a1", "a2", "b1")
        signalling.set_endpoints()
    wait.eventually(lambda: {flow.outcome() for flow in flows}, {"a1"})
    cluster.expect("a1", cluster_ips(web), {"a1", "a2", "b1"})
    cluster.expect(CLIENTS, cluster_ips(signalling), {REFUSED})

    admitted = [
        f"{ip}/{128 if ':' in ip else 32}" for ip in cluster.network["outside"].addresses.values()
    ]
    web.update(sessionAffinity="ClientIP", loadBalancerSourceRanges=admitted)
    guarded = [web.frontend("load_balancer_ip", family) for family in Family]
    cluster.expect("stranger", guarded, {DROPPED})
    for target in guarded:
        assert cluster.outcomes("outside", target) in ({"a1"}, {"a2"}, {"b1"})
    warnings = [line for line in proxy.process.output().splitlines() if " WARNING " in line]
    assert [line for line in warnings if f"{signalling.name} lost its last" not in line] == []

    rules.flush(proxy)
    wait.eventually(lambda: {cluster.probe("pod", t).outcome for t in cluster_ips(dns)}, {"a1"})
    assert "ERROR" not in proxy.process.output()
