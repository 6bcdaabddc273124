"""`--init-only` turns route_localnet on only behind a rule that keeps neighbours off loopback."""

import socket
import subprocess
import sys

import pytest

from hack.testbed import wait
from hack.testbed.network import IPV4

# The limit on entries is the whole machine's.
INIT_ONLY = [sys.executable, "-m", "kproxy", "--init-only", "--conntrack-max-per-core=0"]
ROUTE_LOCALNET = "/proc/sys/net/ipv4/conf/all/route_localnet"
# As kubelet passes it to iptables.
KUBELETS_RULE = [
    *("KUBE-FIREWALL", "-m", "comment", "--comment", "block incoming localnet connections"),
    *("--dst", "127.0.0.0/8", "!", "--src", "127.0.0.0/8"),
    *("-m", "conntrack", "!", "--ctstate", "RELATED,ESTABLISHED,DNAT", "-j", "DROP"),
]


@pytest.mark.parametrize(
    ("command", "flush"),
    [
        ([*INIT_ONLY, "--iptables-flavor=nft"], "iptables-nft -F"),
        ([*INIT_ONLY, "--iptables-flavor=legacy"], "iptables-legacy -w -F"),
        (["env", "PATH=/nonexistent", *INIT_ONLY], "nft flush ruleset"),
    ],
    ids=["nft", "legacy", "no-iptables"],
)
def test_a_neighbour_cannot_reach_loopback(network, command, flush):
    node, neighbour, private = network.node_a, network["outside"], ("127.0.0.5", 7777)
    neighbour.sysctl({"ipv4/conf/all/route_localnet": 1})
    neighbour.ip(f"route add {private[0]} via {node.addresses[IPV4]} table local")
    node.run(*command)
    assert node.run("cat", ROUTE_LOCALNET) == "1\n"

    udp = socket.AF_INET, socket.SOCK_DGRAM
    with node.socket(*udp) as server, neighbour.socket(*udp) as client:
        server.bind(("0.0.0.0", private[1]))
        server.settimeout(wait.DEADLINE)
        client.sendto(b"private", private)
        client.sendto(b"public", (node.addresses[IPV4], private[1]))
        assert server.recv(16) == b"public"

        with node.socket(*udp) as local:
            local.sendto(b"local", private)
        assert server.recv(16) == b"local"

        node.run(*flush.split())
        client.sendto(b"unguarded", private)
        assert server.recv(16) == b"unguarded"


@pytest.mark.parametrize("flavor", ["nft", "legacy"])
def test_the_guard_is_kubelets_own_and_is_added_only_where_it_is_missing(netns, flavor):
    iptables = [f"iptables-{flavor}", "-w"]
    netns.run(*iptables, "-N", "KUBE-FIREWALL")
    netns.run(*iptables, "-A", *KUBELETS_RULE)
    netns.run(*iptables, "-I", "INPUT", "-j", "KUBE-FIREWALL")
    kubelets = netns.run(*iptables, "-S")
    for damage in (["-Z"], ["-F"]):
        netns.run(*iptables, *damage)
        netns.run(*INIT_ONLY, f"--iptables-flavor={flavor}")
        assert netns.run(*iptables, "-S") == kubelets


def test_where_no_rule_can_be_written_the_sysctl_stays_off(netns):
    netns.sysctl({"ipv4/conf/all/route_localnet": 0})
    # nftables refuses to make a base chain of a regular one.
    netns.run("nft", "add table ip localnet-guard; add chain ip localnet-guard input")
    command = ["env", "PATH=/nonexistent", *INIT_ONLY]
    with netns.entered():
        done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "not setting route_localnet" in done.stderr
    assert netns.run("cat", ROUTE_LOCALNET) == "0\n"
