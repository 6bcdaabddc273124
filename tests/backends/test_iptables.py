"""The back end against a real kernel, judged by the rules that it leaves there."""

import fcntl
import subprocess
import sys
from random import Random
from socket import AF_INET, AF_INET6, SOCK_DGRAM

import pytest
from msgspec.structs import replace
from prometheus_client import CollectorRegistry

from kproxy import kube_proxy
from kproxy.backends import modes
from kproxy.backends.iptables import drift, layout, render
from kproxy.backends.iptables.backend import IptablesBackend
from kproxy.backends.iptables.ruleset import Ruleset
from kproxy.config.settings import IptablesFlavor, Mode
from kproxy.core.net import Address, Family
from kproxy.core.objects import Key
from kproxy.core.plan import Algorithm, Capabilities, Change, Refusal
from kproxy.netfilter.errors import SyncError, UnsupportedError
from kproxy.netfilter.iptables import host, kernel, programs
from tests.iptables_plans import (
    PODS,
    SERVICES,
    Backend,
    by_key,
    forward,
    frontend,
    node_plan,
    nth,
    random_changes,
    random_node,
    service,
    simple_service,
)

ipv4_only = pytest.mark.parametrize("family", [Family.IPV4])


@pytest.fixture(params=list(Family))
def family(request):
    return request.param


@pytest.fixture(params=list(IptablesFlavor))
def flavor(request):
    return request.param


@pytest.fixture(autouse=True)
def inside(netns, monkeypatch, tmp_path):
    monkeypatch.setenv("XTABLES_LOCKFILE", str(tmp_path / "lock"))
    with netns.entered():
        yield


@pytest.fixture
def backend(family, flavor):
    return Backend(family, flavor, None)


@pytest.fixture
def iptables(netns, family, flavor):
    program = f"{'iptables' if family is Family.IPV4 else 'ip6tables'}-{flavor}"

    def run(arguments, suffix="", input=None):
        return netns.run(program + suffix, *arguments.split(), input=input)

    return run


@pytest.fixture
def serving(backend, family):
    """The node and plans that `backend` has synced."""
    node, plans = node_plan(family), by_key(simple_service(family, 1), simple_service(family, 2))
    backend.resync(node, plans)
    return node, plans


@pytest.fixture
def restores(monkeypatch):
    """The lines of each restore that follows."""
    seen, restore = [], programs.Programs._restore

    def spy(self, lines):
        seen.append(lines)
        return restore(self, lines)

    monkeypatch.setattr(programs.Programs, "_restore", spy)
    return seen


def differences(backend):
    return [difference for difference in backend.audit() if difference]


def present(changes):
    return {key: plan for key, plan in changes.items() if plan}


def test_any_history_ends_as_a_fresh_start_would(backend, family, flavor, monkeypatch):
    # Small commits show any chain that is used before it is written.
    monkeypatch.setattr(programs, "_COMMIT_LINES", 20)
    rng, plans = Random(f"{family} {flavor}"), {}
    for _ in range(5):
        backend, node = Backend(family, flavor, None), random_node(rng, family)
        old = backend.read().frontends
        plans = present(plans | random_changes(rng, family))
        gone = backend.resync(node, plans)
        assert backend.read() == render.listing(node, plans)
        assert gone == old.keys() - backend.read().frontends.keys()
        for _ in range(3):
            changes = random_changes(rng, family)
            backend.apply(changes)
            plans = present(plans | changes)
        assert backend.read() == render.listing(node, plans)
        assert not backend.flushed()
        assert differences(backend) == []


def test_the_script_loads_and_equals_the_listing(backend, family, iptables):
    rng = Random(1)
    node, plans = node_plan(family, service_metrics=True), present(random_changes(rng, family))
    iptables("--noflush", "-restore", "\n".join(render.script(node, plans)) + "\n")
    listing = backend.read()
    assert listing == render.listing(node, plans)
    lines = [line for lines in listing.lines.values() for line in lines]
    assert len(lines) == len(set(lines))
    assert plans
    for plan in plans.values():
        for port, each in plan.frontends():
            endpoints = {endpoint for pool in each.pools for endpoint in pool.endpoints}
            assert listing.frontends[each.frontend] == (f"{plan.key}:{port.port}", endpoints)


@ipv4_only
def test_a_sync_writes_only_the_chain_that_changed(backend, family, serving, restores):
    backend.apply(by_key(simple_service(family, 1, endpoints=3)))
    ((table, chain, *rules, commit),) = restores
    assert (table, commit, len(rules)) == ("*nat", "COMMIT", 3)
    assert chain.startswith(f":{layout.FRONTEND}")


def test_a_restart_over_the_right_rules_writes_nothing(family, flavor, restores):
    node, plans = (
        node_plan(family, service_metrics=True),
        present(random_changes(Random(2), family)),
    )
    IptablesBackend(family, flavor, None).resync(node, plans)
    restores.clear()
    IptablesBackend(family, flavor, None).resync(node, plans)
    assert restores == []


@ipv4_only
def test_filter_refuses_before_nat_stops_and_until_it_starts(backend, family, restores):
    node = node_plan(family)
    up = [simple_service(family, number) for number in (1, 257)]
    down = [service(p.key.name, frontend(p.cluster_ip, Refusal.NO_ENDPOINTS)) for p in up]
    backend.resync(node, by_key(up[0], down[1]))
    backend.apply(by_key(down[0], up[1]))
    commits = [text.split() for text in "\n".join(restores[-1]).split("COMMIT")[:-1]]
    assert [(words[0], words.count("REJECT")) for words in commits] == [
        ("*filter", 2),
        ("*nat", 0),
        ("*filter", 1),
    ]


@ipv4_only
def test_another_layout_is_replaced(backend, serving, monkeypatch, iptables):
    node, plans = serving
    old_chains = {word for word in iptables("-t nat -S").split() if layout.FRONTEND in word}
    monkeypatch.setattr(layout, "NAMES_VERSION", layout.NAMES_VERSION + 1)
    iptables("-t nat -N KPROXY-OBSOLETE")
    iptables("-t nat -A OUTPUT -j KPROXY-OBSOLETE")
    backend.resync(node, plans)
    assert backend.read() == render.listing(node, plans)
    assert old_chains
    assert not old_chains & set(iptables("-t nat -S").split())


@ipv4_only
@pytest.mark.parametrize("flush", ["-t nat -F", "-F", "-t nat -F OUTPUT", "-t nat -F KPROXY-IP"])
def test_a_flush_is_noticed_even_behind_a_sync(backend, family, serving, iptables, flush):
    node, plans = serving
    assert not backend.flushed()
    iptables(flush)
    changes = by_key(simple_service(family, 1, endpoints=5))
    backend.apply(changes)
    assert backend.flushed()
    backend.resync(node, plans)
    assert not backend.flushed()
    assert backend.read() == render.listing(node, plans)


@pytest.mark.parametrize("flavor", [IptablesFlavor.NFT])
def test_losing_the_tables_counts_as_a_flush(backend, serving, netns):
    netns.run("nft", "flush ruleset")
    assert backend.flushed()


def test_an_edit_is_found_and_mended(backend, family, serving, iptables):
    node, plans = serving
    assert differences(backend) == []
    rule = next(line for line in iptables("-t nat -S").splitlines() if "statistic" in line)
    _, chain, text = rule.split(" ", 2)
    iptables(f"-t nat -R {chain} 1 {text.replace(':8080', ':8081')}")
    assert differences(backend) == [f"chain {chain} in table nat was changed"]
    assert backend.read() != render.listing(node, plans)
    backend.resync(node, plans)
    assert backend.read() == render.listing(node, plans)


@ipv4_only
@pytest.mark.parametrize("flavor", [IptablesFlavor.LEGACY])
def test_a_large_legacy_table_sits_out_audits_unless_others_change_its_size(
    backend, family, serving, iptables, monkeypatch
):
    monkeypatch.setattr(drift, "_LEGACY_RULES_PER_AUDIT", kernel.legacy_size(family, "nat") // 2)
    rule = next(line for line in iptables("-t nat -S").splitlines() if "statistic" in line)
    _, chain, text = rule.split(" ", 2)
    changed = [f"chain {chain} in table nat was changed"]
    backend.apply(by_key(simple_service(family, 3)))
    iptables(f"-t nat -R {chain} 1 {text.replace(':8080', ':8081')}")
    assert [differences(backend) for _ in range(3)] == [[], [], changed]
    backend.resync(serving[0], backend.plans)
    iptables(f"-t nat -D {chain} 1")
    assert differences(backend) == changed


@ipv4_only
def test_syncs_between_the_steps_of_an_audit_are_no_drift(backend, family, iptables):
    node = node_plan(family)
    backend.resync(node, by_key(*(simple_service(family, n) for n in range(1, 60))))
    iptables("-N THEIRS")
    steps = 0
    for steps, difference in enumerate(backend.audit(), 1):
        assert difference is None
        gone = {Key("default", f"s{60 - steps}"): None}
        backend.apply(gone | by_key(simple_service(family, 30 - steps, endpoints=3)))
    assert steps > 2


def test_watching_unchanged_rules_starts_no_program(backend, family, serving, monkeypatch):
    backend.apply(by_key(simple_service(family, 3)))
    with monkeypatch.context() as patch:
        patch.setenv("PATH", "")
        assert not backend.flushed()
    assert differences(backend) == []
    monkeypatch.setenv("PATH", "")
    assert differences(backend) == []


@ipv4_only
def test_one_family_does_not_take_the_other_for_a_stranger(backend, family, flavor, monkeypatch):
    backends = modes.open_backends(modes.Choice(Mode.IPTABLES, flavor))
    for each, writer in backends.items():
        writer.resync(node_plan(each), by_key(simple_service(each, 1)))
    assert differences(backends[family]) == []
    backends[Family.IPV6].sync([Change(None, simple_service(Family.IPV6, 2))])
    monkeypatch.setenv("PATH", "")
    assert not backends[family].flushed()
    assert differences(backends[family]) == []


def test_other_programs_rules_are_never_changed(backend, family, iptables):
    def rules():
        return [iptables(f"-t {table} -S") for table in layout.TABLES]

    for table in layout.TABLES:
        iptables(f"-t {table} -N THEIRS")
        iptables(f"-t {table} -A OUTPUT -j THEIRS")
    posing = '*nat\n-A OUTPUT -m comment --comment "not -j KPROXY-IP" -j THEIRS\nCOMMIT\n'
    iptables("--noflush", "-restore", posing)
    iptables("-P FORWARD DROP")
    before = rules()
    backend.resync(node_plan(family, service_metrics=True), by_key(simple_service(family, 1)))
    iptables("-t nat -I OUTPUT -j THEIRS")
    assert not backend.flushed()
    assert differences(backend) == []
    iptables("-t nat -D OUTPUT 1")
    assert backend.remove()
    kube_proxy.remove_shared_chains()
    assert rules() == before
    assert not backend.remove()


@ipv4_only
def test_kube_proxys_chains_are_taken_only_once_it_has_stopped(backend, family, iptables):
    theirs = """*nat
:THEIRS -
:KUBE-SERVICES -
:KUBE-NODEPORTS -
:KUBE-POSTROUTING -
-A OUTPUT -j THEIRS
-A OUTPUT -m comment --comment "kubernetes service portals" -j KUBE-SERVICES
-A OUTPUT -j THEIRS
-A KUBE-SERVICES -j KUBE-NODEPORTS
-A KUBE-POSTROUTING -j RETURN
COMMIT
"""

    def goals(chain):
        return [line.split()[-1] for line in iptables(f"-t nat -S {chain}").splitlines()[1:]]

    iptables("--noflush", "-restore", theirs)
    backend.resync(node := node_plan(family), {})
    assert goals("KUBE-SERVICES") == ["KUBE-NODEPORTS"]
    assert "KUBE" not in iptables("-S")
    backend.take_over()
    assert goals("KUBE-SERVICES") == ["KPROXY-SERVICES"]
    assert goals("OUTPUT") == ["THEIRS", "KUBE-SERVICES", "THEIRS"]
    assert backend.read() == render.listing(node, {})
    assert not backend.flushed()
    assert differences(backend) == []


@ipv4_only
def test_a_new_hook_takes_the_old_ones_place_behind_a_network_policy(backend, family, iptables):
    for chain in ("POLICY", "KPROXY-FORWARD", "FIREWALL"):
        iptables(f"-N {chain}")
        iptables(f"-A FORWARD -j {chain}")
    backend.resync(node_plan(family), {})
    hooks = [line.split()[-1] for line in iptables("-S FORWARD").splitlines()[1:]]
    assert hooks == ["POLICY", "KUBE-PROXY-FIREWALL", "KUBE-FORWARD", "FIREWALL"]


@pytest.mark.parametrize(
    ("rules", "found"),
    [
        ("-A FORWARD -s 192.0.2.1 -j DROP", []),
        ("-P INPUT DROP", [("INPUT", False)]),
        ('-A FORWARD -m comment --comment "all else" -j REJECT', [("FORWARD", False)]),
        ("-A FORWARD -j KPROXY-X; -A FORWARD -j THEIRS; -A THEIRS -j DROP", [("FORWARD", True)]),
        ("-A FORWARD -j DROP; -A FORWARD -j KPROXY-X", [("FORWARD", False)]),
        ("-A FORWARD -j THEIRS; -A THEIRS -j RETURN; -A THEIRS -j DROP", []),
    ],
)
@ipv4_only
def test_a_firewall_is_found_however_it_refuses(family, flavor, iptables, rules, found):
    lines = ["*filter", ":THEIRS -", ":KPROXY-X -", *rules.split("; "), "COMMIT\n"]
    iptables("--noflush", "-restore", "\n".join(lines))
    assert [(each.chain, each.opened) for each in host.refusing_chains(family, flavor)] == found


@ipv4_only
def test_a_chain_that_others_jump_to_does_not_stop_a_resync(backend, serving, iptables):
    iptables("-t nat -N THEIRS")
    iptables("-t nat -A THEIRS -j KPROXY-IP-1")
    backend.resync(serving[0], {})
    assert backend.read().frontends == {}


@ipv4_only
def test_a_refused_rule_names_its_line_and_service(backend, family, serving):
    node, plans = serving
    endpoint = Address(nth(PODS[family], 1), 70000)
    bad = service("bad", frontend(nth(SERVICES[family], 9), forward([endpoint])))
    # This one's refusal is committed to filter before nat is refused.
    empty = service("empty", frontend(nth(SERVICES[family], 8), Refusal.NO_ENDPOINTS))
    with pytest.raises(SyncError, match=r"default/bad: .*--to-destination \S+:70000") as caught:
        backend.apply(by_key(empty, bad))
    assert caught.value.service == bad.key
    assert backend.read() == render.listing(node, plans)
    assert not backend.flushed()
    backend.apply(by_key(empty))
    assert backend.read() == render.listing(node, plans | by_key(empty))
    assert differences(backend) == []


@ipv4_only
def test_names_stay_text(backend, family):
    plan = replace(simple_service(family, 1), key=Key('a" -j DROP\n', "\x1b" + "x" * 300))
    backend.resync(node_plan(family), by_key(plan))
    assert backend.read() == render.listing(node_plan(family), by_key(plan))


@ipv4_only
@pytest.mark.parametrize("flavor", [IptablesFlavor.LEGACY])
def test_the_wait_for_the_lock_ends(backend, family, serving, tmp_path, monkeypatch):
    monkeypatch.setattr(programs, "_LOCK_WAIT_SECONDS", 1)
    with (tmp_path / "lock").open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        with pytest.raises(SyncError, match="xtables lock") as caught:
            backend.apply(by_key(simple_service(family, 3)))
    assert caught.value.service is None


@ipv4_only
def test_missing_matches_are_reported_and_then_neither_used_nor_drift(
    backend, family, iptables, monkeypatch
):
    absent = ("recent", "nfacct", "sctp")
    assert backend.probe(node_plan(family)) == Capabilities(
        hashing=False, lists=layout.LIST_LIMITS, labels=True
    )
    monkeypatch.setattr(kernel, "has_extension", lambda _f, _l, name: name not in absent)
    capabilities = backend.probe(node_plan(family))
    assert capabilities == Capabilities(
        hashing=False, affinity=False, sctp=False, lists=layout.LIST_LIMITS, labels=True
    )
    node = node_plan(family, capabilities=capabilities)
    (port,) = simple_service(family, 1).ports
    plans = by_key(service("turns", *port.frontends, algorithm=Algorithm.ROUND_ROBIN))
    backend.resync(node, plans)
    assert backend.read() == render.listing(node, plans)
    assert not any(f"-m {name}" in iptables("", "-save") for name in absent)


@ipv4_only
def test_counters_can_be_read_in_the_middle_of_a_sync(backend, family, monkeypatch):
    plan = simple_service(family, 1)
    frontends = [each.frontend for _, each in plan.frontends()]
    backend.resync(node_plan(family, service_metrics=True), by_key(plan))
    whole, seen, render_service = backend.counters(frontends), [], Ruleset._render

    def render_and_read(*arguments):
        seen.append(backend.counters(frontends))
        return render_service(*arguments)

    monkeypatch.setattr(Ruleset, "_render", render_and_read)
    backend.apply(by_key(simple_service(family, 1, endpoints=3)))
    assert whole
    assert seen == [whole, whole]


def test_looking_creates_no_table(backend, family, flavor, netns):
    backend.probe(node_plan(family))
    assert backend.read().frontends == backend.counters([]) == {}
    assert not backend.remove()
    assert list(host.refusing_chains(family, flavor)) == []
    host.detect_flavor()
    assert kernel.legacy_tables(family) == []
    assert netns.run("nft", "list tables") == ""


def test_without_the_programs_only_the_probe_fails(backend, family, flavor, iptables, monkeypatch):
    iptables("-P INPUT DROP")
    monkeypatch.setenv("PATH", "")
    assert not backend.remove()
    with pytest.raises(UnsupportedError, match="install iptables"):
        backend.probe(node_plan(family))


def test_a_kernel_without_a_table_is_unsupported(backend, family, flavor):
    backend.prepare()
    if flavor is IptablesFlavor.LEGACY:
        with pytest.raises(UnsupportedError, match="has no absent table"):
            programs.Programs(family, flavor).require_table("absent")


def test_the_flavour_is_kubelets_or_else_where_the_rules_are(family, flavor, iptables, netns):
    (other,) = set(IptablesFlavor) - {flavor}
    netns.run(f"iptables-{other}", "-A", "INPUT", "-j", "ACCEPT")
    assert host.detect_flavor() == (other, "most of the host's rules are there")
    iptables("-t mangle -N KUBE-IPTABLES-HINT")
    for _ in range(3):
        netns.run(f"iptables-{other}", "-A", "INPUT", "-j", "ACCEPT")
    assert host.detect_flavor() == (flavor, "kubelet's KUBE-IPTABLES-HINT chain is there")


def test_a_chain_that_an_earlier_proxy_left_does_not_decide_the_flavour(flavor, iptables, netns):
    (other,) = set(IptablesFlavor) - {flavor}
    unused = host.detect_flavor()
    for program in (f"iptables-{other}", f"ip6tables-{other}"):
        netns.run(program, "-t", "nat", "-N", "KUBE-MARK-MASQ")
        netns.run(program, "-t", "nat", "-A", "KUBE-MARK-MASQ", "-j", "MARK", "--or-mark", "0x4000")
    assert host.detect_flavor() == unused
    iptables("-t nat -A POSTROUTING -j RETURN")
    assert host.detect_flavor() == (flavor, "most of the host's rules are there")


def test_both_families_report_their_rules_in_one_registry(flavor, netns):
    registry = CollectorRegistry()
    for family, program in zip(Family, ("iptables", "ip6tables"), strict=True):
        backend, node = Backend(family, flavor, registry), node_plan(family)
        backend.resync(node, by_key(simple_service(family, 1)))
        backend.apply(by_key(simple_service(family, 1, endpoints=7)))
        rules = netns.run(f"{program}-{flavor}", "-t", "nat", "-S").count("\n-A ")
        name = "kubeproxy_sync_proxy_rules_iptables"
        labels = {"ip_family": family, "table": "nat"}
        assert registry.get_sample_value(f"{name}_total", labels) == rules
        assert registry.get_sample_value(f"{name}_last", labels) == 7


def test_many_rules_load_in_a_user_namespace():
    program = """
from kproxy.backends.iptables.backend import IptablesBackend, IptablesFlavor
from tests.iptables_plans import Family, by_key, node_plan, simple_service
backend = IptablesBackend(Family.IPV6, IptablesFlavor.NFT, None)
plans = by_key(*(simple_service(Family.IPV6, n, 10) for n in range(200)))
backend.resync(node_plan(Family.IPV6), plans)
print(len(backend.read().frontends))
"""
    command = ["unshare", "--map-root-user", "--net", sys.executable, "-c", program]
    assert subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout == "200\n"


def test_legacy_traffic_is_no_reason_to_read_the_rules_again(family, netns):
    backend = IptablesBackend(family, IptablesFlavor.LEGACY, None)
    backend.resync(node_plan(family), {})
    before = kernel.legacy_checksum(family, "filter")
    domain, address = (AF_INET, "127.0.0.1") if family is Family.IPV4 else (AF_INET6, "::1")
    with netns.socket(domain, SOCK_DGRAM) as sender:
        sender.bind((address, 0))
        sender.sendto(b"counted", sender.getsockname())
    assert kernel.legacy_checksum(family, "filter") == before
