"""Finding kube-proxy, and removing what it left."""

import shutil
import socket
import subprocess
import sys
from contextlib import contextmanager

import pytest

from kproxy import kube_proxy
from kproxy.core.net import Family
from kproxy.netfilter.errors import SyncError

KEPT = """*mangle
:KUBE-IPTABLES-HINT -
COMMIT
*filter
:KUBE-FIREWALL -
:KUBE-KUBELET-CANARY -
-A INPUT -j KUBE-FIREWALL
COMMIT
*nat
:KUBE-MARK-MASQ -
:CNI-HOSTPORT -
-A KUBE-MARK-MASQ -j MARK --set-xmark 0x4000/0x4000
-A CNI-HOSTPORT -j KUBE-MARK-MASQ
-A OUTPUT -j CNI-HOSTPORT
-A PREROUTING -j KUBE-MARK-MASQ
COMMIT
"""
LEFT = """*mangle
:KUBE-PROXY-CANARY -
COMMIT
*filter
:KUBE-SERVICES -
:KUBE-FORWARD -
-I FORWARD -m comment --comment "kubernetes forwarding rules" -j KUBE-FORWARD
COMMIT
*nat
:KUBE-SERVICES -
:KUBE-NODEPORTS -
:KUBE-SVC-A -
:KUBE-SEP-A -
:KUBE-SVL-A -
:KUBE-EXT-A -
:KUBE-FW-A -
-I OUTPUT -m comment --comment "kubernetes service portals" -j KUBE-SERVICES
-A KUBE-SERVICES -j KUBE-SVC-A
-A KUBE-SVC-A -j KUBE-SEP-A
-A KUBE-SEP-A -j KUBE-MARK-MASQ
COMMIT
"""
LISTEN = "import socket; s = socket.create_server(('127.0.0.1', 10249)); print(flush=True); input()"


@pytest.fixture(autouse=True)
def inside(netns):
    with netns.entered():
        yield


def remove_all():
    for family in Family:
        kube_proxy.disable(family)
    list(kube_proxy.remove_leftovers())


@contextmanager
def running(*command):
    """A program that prints a line once it is ready, and ends after reading another."""
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        yield
        process.stdin.write(b"\n")


@pytest.mark.parametrize("flavor", ["nft", "legacy"])
@pytest.mark.parametrize(("family", "name"), [("IPv4", "iptables"), ("IPv6", "ip6tables")])
def test_its_chains_go_and_everyone_elses_stay(netns, family, name, flavor):
    def rules():
        return [netns.run(f"{name}-{flavor}", "-S", "-t", t) for t in ("mangle", "filter", "nat")]

    netns.run(f"{name}-{flavor}-restore", "-w", "--noflush", input=KEPT)
    before = rules()
    assert kube_proxy.leftovers() == []
    netns.run(f"{name}-{flavor}-restore", "-w", "--noflush", input=LEFT)
    assert kube_proxy.leftovers() == [f"{family} iptables chains ({flavor})"]
    remove_all()
    kube_proxy.remove_shared_chains()
    assert rules() == before
    assert kube_proxy.leftovers() == []


@pytest.mark.parametrize("flavor", ["nft", "legacy"])
def test_the_chains_of_a_kube_proxy_that_starts_during_the_removal_stay(netns, flavor):
    def restore(text):
        netns.run(f"iptables-{flavor}-restore", "-w", "--noflush", input=text)

    restore(KEPT + LEFT)
    kube_proxy.disable(Family.IPV4)
    restore("*nat\n:KUBE-PROXY-CANARY -\n-A KUBE-SERVICES -j KUBE-SVC-A\nCOMMIT\n")
    before = netns.run(f"iptables-{flavor}", "-w", "-t", "nat", "-S")
    with pytest.raises(kube_proxy.RestartedError):
        list(kube_proxy.remove_leftovers())
    assert netns.run(f"iptables-{flavor}", "-w", "-t", "nat", "-S") == before


def test_the_mark_chain_goes_once_nothing_jumps_to_it(netns):
    netns.run("iptables-nft", "-t", "nat", "-N", "KUBE-MARK-MASQ")
    kube_proxy.remove_shared_chains()
    assert "KUBE" not in netns.run("iptables-nft", "-t", "nat", "-S")


def test_a_table_that_cannot_go_is_named(netns):
    table = "add table ip kube-proxy { flags owner; chain services {}; }"
    own = f"nft.cmd('{table}'); print(flush=True); input()"
    with running("/usr/bin/python3", "-c", f"import nftables; nft = nftables.Nftables(); {own}"):
        with pytest.raises(SyncError, match="flags owner"):
            remove_all()
        assert kube_proxy.leftovers() == ["IPv4 nftables table"]


def test_its_chains_go_even_from_a_table_that_iptables_cannot_list(netns):
    netns.run("iptables-nft-restore", "--noflush", input=KEPT + LEFT)
    netns.run("nft", "add rule ip nat OUTPUT ct state established accept")
    remove_all()
    assert kube_proxy.leftovers() == []
    assert "KUBE-SERVICES" not in netns.run("nft", "list table ip nat")


def test_its_nftables_tables_go_without_any_program(netns, monkeypatch):
    netns.run("nft", "add table ip kube-proxy; add table ip6 kube-proxy; add table ip theirs")
    netns.run("nft", "add chain ip kube-proxy services; add chain ip6 kube-proxy services")
    with monkeypatch.context() as patch:
        patch.setenv("PATH", "")
        assert kube_proxy.leftovers() == ["IPv4 nftables table", "IPv6 nftables table"]
        remove_all()
    assert netns.run("nft", "list tables") == "table ip theirs\n"


def test_a_program_of_that_name_counts_only_in_this_namespace(tmp_path):
    program = shutil.copy("/bin/sh", tmp_path / "kube-proxy")
    with running("unshare", "--net", program, "-c", "echo; read line"):
        assert not kube_proxy.is_running()
    with running(program, "-c", "echo; read line"):
        assert kube_proxy.is_running()


@pytest.mark.parametrize("address", ["('127.0.0.1', 10249)", "('::', 10256), family=10"])
def test_an_unknown_listener_on_its_port_counts(address):
    with running(sys.executable, "-c", LISTEN.replace("('127.0.0.1', 10249)", address)):
        assert kube_proxy.is_running()


def test_an_unprivileged_process_cannot_keep_its_stale_rules_in_force(tmp_path):
    with running(sys.executable, "-c", f"import os, socket; os.setuid(65534); {LISTEN}"):
        assert not kube_proxy.is_running()
    program = shutil.copy("/bin/sh", tmp_path / "kube-proxy")
    as_nobody = ("setpriv", "--reuid=65534", "--inh-caps=+dac_override")
    with running(*as_nobody, "--ambient-caps=+dac_override", program, "-c", "echo; read line"):
        assert not kube_proxy.is_running()


def test_kproxys_own_listeners_do_not_count_under_any_name(tmp_path):
    script = tmp_path / "kube-proxy"
    script.write_text(LISTEN)
    with socket.create_server(("127.0.0.1", 10256)), running(sys.executable, script):
        assert not kube_proxy.is_running()
