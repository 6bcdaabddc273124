"""Every back end, on a real kernel, against seeded histories."""

import pytest

from hack.testbed.namespace import Namespace
from kproxy.backends import modes
from kproxy.config.settings import IptablesFlavor, Mode
from kproxy.core.applied import Synced
from kproxy.core.least_connections import CatchUp, counted_pools
from kproxy.core.net import Family
from kproxy.core.plan import Algorithm
from kproxy.sync.reconciler import Reconciler
from tests.histories import History

CHOICES = [
    modes.Choice(Mode.NFTABLES, None),
    *(modes.Choice(Mode.IPTABLES, flavor) for flavor in IptablesFlavor),
]

pytestmark = [
    pytest.mark.parametrize("choice", CHOICES, ids=str),
    pytest.mark.parametrize("ip_family", Family),
]


@pytest.fixture(autouse=True)
def _small_is_large(monkeypatch):
    """Histories are small. This has some of their pools shared, and tables filled in parts."""
    monkeypatch.setattr("kproxy.core.balancing.MOST_OWN_SLOTS", 2)
    monkeypatch.setattr("kproxy.backends.nftables.table._SERVICES_PER_PART", 2)


def begin(seed, family, choice):
    history = History(seed, family, capabilities=modes.usual_capabilities(choice.mode))
    return history, modes.open_backends(choice)[family]


@pytest.mark.parametrize("seed", range(4))
def test_any_history_ends_in_the_ruleset_of_a_fresh_start(netns, choice, ip_family, seed):
    with netns.entered():
        history, backend = begin(seed, ip_family, choice)
        reconciler = Reconciler(backend)
        for step in range(21):
            assert isinstance(reconciler.sync(history.batch()), Synced)
            if history.rng.random() < 0.3:
                backend.remove_unused()
            if step % 10 == 0:
                assert backend.read() == modes.renderer(choice.mode).listing(*history.fresh_start())


def test_turns_are_no_part_of_the_ruleset(netns, choice, ip_family):
    with netns.entered():
        capabilities = modes.usual_capabilities(choice.mode)
        default = Algorithm.LEAST_CONNECTIONS
        history = History(7, ip_family, capabilities=capabilities, default_algorithm=default)
        backend, given = modes.open_backends(choice)[ip_family], 0
        reconciler = Reconciler(backend)
        for _ in range(10):
            assert isinstance(reconciler.sync(history.batch()), Synced)
            lists = [
                CatchUp(plan, frontend, pool, tuple(history.rng.choices(pool.endpoints, k=5)))
                for plan in reconciler.applied.plans.values()
                for frontend, pool in counted_pools(plan)
            ]
            reconciler.catch_up(lists)
            given += len(lists)
        assert given
        netns.run("nft", "add table ip theirs")  # or the audit has no cause to look
        assert not any(backend.audit())
        assert backend.read() == modes.renderer(choice.mode).listing(*history.fresh_start())


def test_a_restart_with_other_settings_and_objects_converges(netns, choice, ip_family):
    with netns.entered():
        before = set()
        for seed in range(10, 16):
            history, backend = begin(seed, ip_family, choice)
            for _ in range(10):
                history.batch()
            node, plans = history.fresh_start()
            gone = backend.resync(node, plans)
            listing = backend.read()
            assert listing == modes.renderer(choice.mode).listing(node, plans)
            assert gone == before - listing.frontends.keys()
            before = set(listing.frontends)


@pytest.mark.parametrize("seed", range(20, 22))
def test_the_rendered_script_loads_and_equals_what_a_sync_writes(isolated, choice, ip_family, seed):
    history, _ = begin(seed, ip_family, choice)
    for _ in range(10):
        history.batch()
    node, plans = history.fresh_start()
    program = f"{'iptables' if ip_family is Family.IPV4 else 'ip6tables'}-{choice.flavor}-restore"
    script = "".join(f"{line}\n" for line in modes.renderer(choice.mode).script(node, plans))
    with Namespace() as loaded, Namespace() as synced:
        loaded.run(*([program] if choice.flavor else ["nft", "-f", "-"]), input=script)
        with loaded.entered():
            from_script = modes.open_backends(choice)[ip_family].read()
        with synced.entered():
            backend = modes.open_backends(choice)[ip_family]
            backend.resync(node, plans)
            assert backend.read() == from_script
    assert from_script.frontends
