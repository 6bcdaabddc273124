"""Masquerading, and the packet mark that asks for it."""

import pytest

from hack.testbed import config
from hack.testbed.network import IPV4, Family
from hack.testbed.proxy import SETUPS

pytestmark = pytest.mark.setups(*SETUPS)

FOREIGN_MARK = 0x1


def require_mark(cluster, mark):
    """Drop forwarded SYNs unless they carry the mark before masquerading, and lose only it."""
    node = cluster.network.node_a
    syn = "tcp flags == syn tcp dport 8080"
    rules = f"""
        table inet observer {{
            chain first {{
                type filter hook prerouting priority -300
                meta mark set {FOREIGN_MARK}
            }}
            chain before {{
                type filter hook postrouting priority 50
                {syn} meta mark != {mark | FOREIGN_MARK} drop
            }}
            chain after {{
                type filter hook postrouting priority 200
                {syn} meta mark != {FOREIGN_MARK} drop
            }}
        }}
    """
    node.run("nft", "-f", "-", input=rules)
    cluster.defer(node.run, "nft", "delete table inet observer")


def test_the_mark_is_set_and_cleared_without_disturbing_other_bits(cluster, family):
    web = cluster.load_balancer("b1")
    require_mark(cluster, 0x4000)
    cluster.expect("outside", web.frontends, {"b1"}, masqueraded=True)


def test_a_packet_that_enters_a_tunnel_is_masqueraded_only_once(cluster):
    here, there = cluster.network.nodes
    for number, (node, peer) in enumerate([(here, there), (there, here)], start=1):
        node.ip(
            f"link add tunnel up type vxlan id 1 dstport 4789 remote {peer.addresses[IPV4]}",
            f"address add 192.168.0.{number}/24 dev tunnel",
        )
        cluster.defer(node.ip, "link del tunnel")
    here.ip(f"route add {cluster.address('b1')} via 192.168.0.2")

    answer = cluster.probe("node-a", cluster.service("b1").cluster_ip, source=here.addresses[IPV4])
    assert (answer.outcome, answer.client) == ("b1", "192.168.0.1")
    tunnel_flows = ["conntrack", "--dump", "--proto", "udp", "--dport", "4789"]
    assert here.run(*tunnel_flows)
    assert not here.run(*tunnel_flows, "--src-nat")


@pytest.mark.flags("--masquerade-all")
def test_masquerade_all_covers_cluster_ips_alone(cluster, family):
    web = cluster.load_balancer("a1", externalTrafficPolicy="Local")
    cluster.expect(["pod", "outside"], web.cluster_ip, {"a1"}, masqueraded=True)
    cluster.expect(["pod", "outside"], web.external_frontends, {"a1"}, masqueraded=False)


def test_a_config_file_can_choose_another_bit(cluster):
    cluster.use_flags(config.masquerade_bit(cluster, 20, minSyncPeriod="1ms"))
    webs = [cluster.load_balancer("b1", families=[family]) for family in Family]
    require_mark(cluster, 1 << 20)
    for web in webs:
        cluster.expect("outside", web.frontends, {"b1"}, masqueraded=True)
