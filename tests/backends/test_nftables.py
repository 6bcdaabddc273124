"""What is particular to nftables. test_histories.py has what every back end must do."""

import socket
import subprocess
import sys
from unittest.mock import Mock

import pytest
from msgspec.structs import replace

from kproxy.backends.nftables import pools, render
from kproxy.backends.nftables.backend import NftablesBackend, Session
from kproxy.core.applied import Synced
from kproxy.core.net import Family
from kproxy.core.plan import Algorithm
from kproxy.host import netlink
from kproxy.netfilter import nf_tables
from kproxy.netfilter.errors import SyncError
from kproxy.netfilter.nf_tables import Connection
from kproxy.netfilter.nft.link import TableLink
from kproxy.netfilter.nft.objects import show_token
from kproxy.sync.reconciler import Reconciler
from tests.histories import History
from tests.objects import Objects, World

SYNC_AND_READ = """
from tests.backends.test_nftables import synced
backend, _ = synced(seed=3)
print(len(backend.read().frontends))
"""


def synced(seed):
    history = History(seed, Family.IPV4)
    backend = NftablesBackend(Family.IPV4, Session())
    reconciler = Reconciler(backend)
    for _ in range(16):
        assert isinstance(reconciler.sync(history.batch()), Synced)
    return backend, history


def add_set_as_later_nft_does(netns):
    """nft 1.1.3 stores this for `type ipv4_addr`, and 1.0.6 crashes on reading it."""
    netns.run("nft", "add table ip other")
    body = b"".join(
        [
            netlink.string(1, "other"),
            netlink.string(2, "addresses"),
            netlink.attribute(4, (7).to_bytes(4)),  # key type
            netlink.attribute(5, (4).to_bytes(4)),  # key length
            netlink.attribute(10, (1).to_bytes(4)),  # ID
            netlink.attribute(13, bytes.fromhex("00040200000003080004040000000100")),
        ]
    )
    with netns.entered():
        Connection().commit([netlink.message(10 << 8 | 9, netlink.CREATE, 2, body)])


def test_a_table_that_crashes_older_nft_is_never_read(netns, pytestconfig):
    add_set_as_later_nft_does(netns)
    with netns.entered():
        command = [sys.executable, "-c", SYNC_AND_READ]
        output = subprocess.check_output(command, cwd=pytestconfig.rootpath)
    assert int(output) > 0


def names(netns):
    listed = netns.run("nft", "--terse", "list", "table", "ip", "kproxy").splitlines()
    return {line for line in listed if line.startswith(("\tchain", "\tset", "\tmap"))}


@pytest.mark.parametrize("seed", range(3))
def test_two_rounds_of_removal_leave_what_a_fresh_start_writes(netns, seed):
    with netns.entered():
        backend, history = synced(seed)
        untidy = names(netns)
        backend.remove_unused()
        assert names(netns) == untidy
        backend.remove_unused()
        tidy = names(netns)
        backend.remove()
        backend.resync(*history.fresh_start())
    assert untidy > tidy == names(netns)


def test_an_audit_of_untouched_rules_finds_nothing(netns):
    with netns.entered():
        backend, _ = synced(seed=1)
        assert list(backend.audit()) == []
        netns.run("nft", "add table ip other")
        assert not backend.flushed()
        assert set(backend.audit()) == {None}


@pytest.mark.parametrize("algorithm", Algorithm)
def test_an_audit_knows_every_algorithms_chains(netns, algorithm):
    objects = Objects()
    objects.add("plain", 1, algorithm=algorithm)
    objects.add("sticky", 2, algorithm=algorithm, sessionAffinity="ClientIP")
    with netns.entered():
        backend = NftablesBackend(Family.IPV4, Session())
        assert isinstance(Reconciler(backend).sync(objects.tracker.drain()), Synced)
        netns.run("nft", "add table ip other")
        assert set(backend.audit()) == {None}


def test_an_audit_finds_a_hooked_chain_that_another_program_added(netns):
    with netns.entered():
        backend, _ = synced(seed=1)
        netns.run("nft", "add chain ip kproxy theirs { type filter hook input priority 0; }")
        assert list(backend.audit()) == ["chain theirs was added"]


def test_rotating_chains_of_one_kind_are_copied_and_read_as_planned(netns):
    objects = Objects()
    for number in range(1, 101):
        objects.add(f"s{number}", number, algorithm="round-robin")
    batch, session = objects.tracker.drain(), Session()
    with netns.entered():
        backend = NftablesBackend(Family.IPV4, session)
        reconciler = Reconciler(backend)
        session.library.run = run = Mock(wraps=session.library.run)
        assert isinstance(reconciler.sync(batch), Synced)
        written = [line for call in run.call_args_list for line in call.args[0]]
        assert sum("numgen inc" in line for line in written) == 1
        listing = backend.read()
    assert listing == render.listing(batch.node, reconciler.applied.plans)
    assert sum("numgen inc" in line for line in listing.lines[None]) == 100


@pytest.mark.parametrize("affinity", ["None", "ClientIP"])
def test_a_few_endpoints_of_a_large_pool_cost_a_few_elements_and_no_rule(netns, affinity):
    objects, ips = Objects(), [f"10.244.{n // 250}.{n % 250}" for n in range(2000)]
    objects.add("large", 1, sessionAffinity=affinity, externalIPs=["192.0.2.1", "192.0.2.2"])
    objects.set_endpoints("large", *ips[1:1990])
    session = Session()
    with netns.entered():
        backend = NftablesBackend(Family.IPV4, session)
        reconciler = Reconciler(backend)
        assert isinstance(reconciler.sync(objects.tracker.drain()), Synced)
        session.kernel.commit = commit = Mock(wraps=session.kernel.commit)
        for endpoints in (ips[:1989], ips[3:1989], ips[3:1992]):
            objects.set_endpoints("large", *endpoints)
            assert isinstance(reconciler.sync(batch := objects.tracker.drain()), Synced)
            assert sum(map(len, commit.call_args.args[0])) < 1000
            assert backend.read() == render.listing(batch.node, reconciler.applied.plans)
        assert commit.call_count == 3
        netns.run("nft", "add table ip other")
        assert not any(backend.audit())
    assert {len(each.endpoints) for each in backend.read().frontends.values()} == {1989}


@pytest.mark.parametrize("algorithm", ["random", "consistent-hash"])
def test_endpoints_whose_tokens_collide_get_those_of_a_fresh_start(netns, monkeypatch, algorithm):
    monkeypatch.setattr(pools, "crc32", lambda data: data[3] % 2)
    objects = Objects()
    objects.add("sticky", 1, algorithm=algorithm, sessionAffinity="ClientIP")
    with netns.entered():
        backend = NftablesBackend(Family.IPV4, Session())
        reconciler = Reconciler(backend)
        for hosts in ("1234", "24", "0245", "045", "45", "5", "256", "1256"):
            objects.set_endpoints("sticky", *(f"10.244.0.{host}" for host in hosts))
            assert isinstance(reconciler.sync(batch := objects.tracker.drain()), Synced)
            listing = backend.read()
            [served] = listing.frontends.values()
            assert sorted(str(each.ip[-1]) for each in served.endpoints) == list(hosts)
            assert listing == render.listing(batch.node, reconciler.applied.plans)


def test_colliding_tokens_cost_no_more_than_a_few_tries_each(monkeypatch):
    monkeypatch.setattr(pools, "crc32", lambda _: 7)
    tries, tokens_for = [], pools.tokens_for
    monkeypatch.setattr(
        pools, "tokens_for", lambda *args: (tries.append(t) or t for t in tokens_for(*args))
    )
    world = World()
    world.add("sticky", 1, sessionAffinity="ClientIP")
    world.set_endpoints("sticky", *(f"10.244.0.{host}" for host in range(200)))
    batch = world.tracker.drain()
    render.listing(batch.node, world.planner.apply(batch))
    assert len(tries) < 10 * 200


def connect(netns, ip, port=80, priority=0):
    """Send a SYN, which the namespace keeps to itself."""
    netns.run("ip", "link", "set", "lo", "up")
    netns.run("ip", "address", "replace", "10.1.0.1/32", "dev", "lo")
    netns.run("ip", "route", "replace", "default", "dev", "lo", "src", "10.1.0.1")
    with socket.socket() as client:
        client.setsockopt(
            socket.SOL_SOCKET, socket.SO_PRIORITY, priority.to_bytes(4, sys.byteorder)
        )
        client.setblocking(False)
        client.connect_ex((ip, port))


def test_a_new_table_keeps_clients_for_a_timeout_that_has_grown(netns):
    objects = Objects()
    with netns.entered():
        backend = NftablesBackend(Family.IPV4, Session())
        reconciler = Reconciler(backend)
        for seconds in (60, 3600):
            config = {"clientIP": {"timeoutSeconds": seconds}}
            objects.add("sticky", 1, sessionAffinity="ClientIP", sessionAffinityConfig=config)
            batch = objects.tracker.drain()
            assert isinstance(reconciler.sync(batch), Synced)
            connect(netns, "10.96.0.1")
        backend.resync(replace(batch.node, masquerade_mark=1), reconciler.applied.plans)
        link = TableLink(Connection(), Family.IPV4, "kproxy")
        [name] = (name for name in link.sets() if name.startswith("sticky-clients"))
        [client] = link.lifetimes(name).values()
    assert client.left > 3_000_000


@pytest.mark.parametrize("priority", [0, 6, 0x1_0002, 0xE123_4567])
@pytest.mark.parametrize(
    ("target", "endpoint"),
    [
        (("10.96.0.1", 8080), "10.244.0.1"),
        # These are not translated, as each frontend is its own endpoint.
        (("192.0.2.1", 8080), "192.0.2.1"),
        (("10.1.0.1", 8080), "10.1.0.1"),
    ],
    ids=["cluster-ip", "own-address", "own-node-port"],
)
def test_affinity_leaves_a_packet_its_own_priority(netns, target, endpoint, priority):
    objects, ports = Objects(), [{"port": 8080, "nodePort": 8080}]
    spec = {"type": "NodePort", "ports": ports, "externalIPs": ["192.0.2.1"]}
    objects.add("sticky", 1, sessionAffinity="ClientIP", **spec)
    objects.set_endpoints("sticky", endpoint)
    objects.add("plain", 2)
    rule = f"tcp dport 8080 tcp flags == syn meta priority {show_token(priority)} counter"
    netns.run("nft", "add table ip classes")
    for hook, place in (("output", -98), ("postrouting", 200)):
        chain = f"type filter hook {hook} priority {place}; {rule};"
        netns.run("nft", f"add chain ip classes {hook} {{ {chain} }}")
    with netns.entered():
        backend = NftablesBackend(Family.IPV4, Session())
        assert isinstance(Reconciler(backend).sync(objects.tracker.drain()), Synced)
        # A new client, a known one, and a Service without affinity.
        for address in (target, target, ("10.96.0.2", 80)):
            connect(netns, *address, priority)
    assert netns.run("nft", "list table ip classes").count("packets 3 ") == 2
    assert "elements" not in netns.run("nft", "list map ip kproxy priorities")


def test_a_catch_all_element_is_noticed_and_repaired(netns):
    with netns.entered():
        backend, history = synced(seed=3)
        right = backend.read()
        netns.run("nft", "add element ip kproxy services { * : drop }")
        assert "map services was changed" in backend.audit()
        assert backend.read() != right
        backend.resync(*history.fresh_start())
        assert backend.read() == right


def test_a_gap_in_the_list_of_chains_does_not_cost_the_live_table(netns, monkeypatch):
    def table():
        return netns.run("nft", "--handle", "list", "table", "ip", "kproxy").splitlines()[0]

    with netns.entered():
        backend, history = synced(seed=3)
        before = table()
        # What another program's commits can do to a dump, at its worst.
        monkeypatch.setattr(Connection, "ask_whole", lambda *_: [])
        backend.resync(*history.fresh_start())
    assert table() == before


def test_a_table_that_another_program_owns_is_named_as_the_cause(netns):
    with netns.entered():
        owner = Connection()
        flags = netlink.attribute(nf_tables.TABLE_FLAGS, (2).to_bytes(4))
        owner.commit([nf_tables.message(nf_tables.NEW_TABLE, 0, Family.IPV4, "kproxy", flags)])
        with pytest.raises(SyncError, match="table kproxy has `flags owner`"):
            NftablesBackend(Family.IPV4, Session()).resync(*History(1, Family.IPV4).fresh_start())
