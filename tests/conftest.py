"""Fixtures over the test bed. A run that needs the kernel starts again in isolation."""

import os
from pathlib import Path

import pytest

from hack.testbed import SetupError, binaries, isolation, wait
from hack.testbed.cluster import Cluster
from hack.testbed.control_plane import GUEST_VARIABLE, ControlPlane, OuterControlPlane
from hack.testbed.namespace import Namespace
from hack.testbed.network import IPV4, Family, Network
from hack.testbed.proxy import SETUPS, UNSET, Implementation, Proxy, Setup, rules_of, setup_named


def pytest_addoption(parser):
    group = parser.getgroup("testbed")
    group.addoption(
        "--implementation",
        type=Implementation,
        choices=list(Implementation),
        default=Implementation.KPROXY,
        help="the proxy that scenarios run on",
    )
    group.addoption(
        "--proxy-setup",
        type=setup_named,
        choices=SETUPS,
        action="append",
        help="run every scenario that can in this set-up; may be repeated",
    )
    group.addoption("--seeds", type=int, default=3, help="random clusters to compare")
    group.addoption("--first-seed", type=int, default=0, help="the seed of the first of them")


def pytest_generate_tests(metafunc):
    if "setup" in metafunc.fixturenames:
        setups = metafunc.config.option.proxy_setup or SETUPS
        metafunc.parametrize("setup", setups, indirect=True, scope="session")


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(config, items):
    items[:] = [item for item in items if not _setup(item) or _runs_in_its_setup(item)]
    for item in items:
        # One worker takes all tests that share a cluster, so each is built once.
        if _setup(item):
            item.add_marker(pytest.mark.xdist_group(f"{_setup(item)}-{_is_fault(item)}"))
        if _repeats_the_other_flavour(item) or _repeats_a_fault(item):
            item.add_marker(pytest.mark.long)
    if config.option.implementation is Implementation.KUBE_PROXY:
        for item in items:
            for mark in item.iter_markers("differs"):
                if mark.kwargs.get("mode") in (None, _rules(item).mode):
                    [reason] = mark.args
                    xfail = pytest.mark.xfail(reason=reason, raises=AssertionError, strict=True)
                    item.add_marker(xfail)
    yield
    # Every proxy follows every change, so the fault tests' cluster ends before the other begins.
    # Scenarios with the same flags run together, which saves restarts.
    order = ("", *SETUPS)
    items.sort(key=lambda item: (order.index(_setup(item)), not _is_fault(item), _flags(item)))


def _runs_in_its_setup(item):
    """Whether this pair of a test and a set-up is run. docs/testing.md gives the rules."""
    setup, rules, option = _setup(item), _rules(item), item.config.option
    if any(mark.args[0] not in (rules.mode, rules) for mark in item.iter_markers("only_in_mode")):
        return False
    if mark := item.get_closest_marker("setups"):
        return setup in map(setup_named, mark.args)
    if "mode_flags" in item.fixturenames:
        unsets_the_mode = bool(item.callspec.params["mode_flags"])
        return setup is not UNSET and not (unsets_the_mode and setup is Setup.NFTABLES)
    if any(flag.startswith("--proxy-mode=") for flag in _flags(item)):
        return setup is not UNSET
    # The unset mode stands in for the explicit one that writes the same rules.
    return bool(option.proxy_setup) or setup is not rules_of(option.implementation, UNSET)


def _repeats_the_other_flavour(item):
    """Both flavours of iptables get the same rules, so `make test` takes most tests on one."""
    if _setup(item) is not Setup.IPTABLES_LEGACY or item.get_closest_marker("setups"):
        return False
    return all(mark.args[0] == "iptables" for mark in item.iter_markers("only_in_mode"))


def _repeats_a_fault(item):
    """Faults start many proxies, so `make test` takes them only with the mode unset."""
    if not (_is_fault(item) and _setup(item)):
        return False
    if "mode_flags" in item.fixturenames:
        return not item.callspec.params["mode_flags"]
    return _setup(item) is not UNSET


def _is_fault(item):
    return item.path.parent.name == "faults"


def _setup(item):
    return item.callspec.params["setup"] if "setup" in item.fixturenames else ""


def _rules(item):
    return rules_of(item.config.option.implementation, _setup(item))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_finish(session):
    fixtures = {name for item in session.items for name in item.fixturenames}
    if "isolated" in fixtures and not session.config.option.collectonly:
        _isolate(session.config, fixtures)


def _isolate(config, fixtures):
    capture = config.pluginmanager.getplugin("capturemanager")
    try:
        with capture.global_and_fixture_disabled():
            if "control_plane" in fixtures:
                binaries.require("etcd", "kube-apiserver", "kube-proxy")
            isolation.isolate()
    except SetupError as error:
        raise pytest.UsageError(str(error)) from None


def pytest_configure(config):
    config.addinivalue_line("markers", "setups(*names): the test runs in just these set-ups")
    config.addinivalue_line("markers", "long: `make test-long` runs it, and `make test` does not")
    # Workers cannot start again by themselves, and what they will need is not known yet.
    if getattr(config.option, "numprocesses", None):
        _isolate(config, {"control_plane"})


def pytest_unconfigure(config):
    isolation.hand_back(config.rootpath / ".pytest_cache", config.rootpath / ".hypothesis")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.failed:
        for value in getattr(item, "funcargs", {}).values():
            proxies = value.proxies if isinstance(value, Cluster) else [value]
            for proxy in (p for p in proxies if isinstance(p, Proxy) and hasattr(p, "process")):
                section = (proxy.log.name, "\n".join(proxy.process.output().splitlines()[-30:]))
                if section not in report.sections:
                    report.sections.append(section)
    return report


@pytest.fixture(scope="session")
def isolated():
    """Root, in namespaces of this run's own. Any test that touches the kernel depends on it."""
    assert isolation.is_isolated(), "name this fixture as an argument, so that collection sees it"


@pytest.fixture
def netns(isolated):
    """An empty network namespace."""
    with Namespace() as namespace:
        yield namespace


@pytest.fixture
def network(isolated):
    """Nodes, pods and outside clients, with no proxy and no API server."""
    with Network() as network:
        yield network


@pytest.fixture(scope="session")
def control_plane(isolated, tmp_path_factory):
    if outer := os.environ.get(GUEST_VARIABLE):
        control_plane = OuterControlPlane(Path(outer))
    else:
        control_plane = ControlPlane(tmp_path_factory.mktemp("control-plane"))
    with control_plane:
        yield control_plane


@pytest.fixture(scope="session")
def fit_for_kube_proxy(control_plane):
    """For tests that run the real kube-proxy beside kproxy."""
    if not control_plane.selects_by_cluster_ip:
        pytest.skip("this API server is too old for the reference kube-proxy")


@pytest.fixture(scope="session")
def implementation(request):
    return request.config.option.implementation


@pytest.fixture(scope="session")
def setup(request):
    """What to give a `Cluster` or a `Proxy`. Their own `setup` names the rules that result."""
    return request.param


@pytest.fixture(scope="module", params=[(), ("--proxy-mode=",)], ids=["configured", "unset"])
def mode_flags(request, setup):
    """Naming this runs a scenario of the iptables set-ups once more, with the mode unset."""
    return request.param


@pytest.fixture(params=list(Family))
def family(request):
    """Naming this runs a scenario once per IP family; otherwise it runs on IPv4."""
    return request.param


@pytest.fixture(scope="session")
def shared_cluster(control_plane, implementation, setup, tmp_path_factory):
    with Cluster(control_plane, implementation, setup, tmp_path_factory.mktemp(setup)) as cluster:
        yield cluster


@pytest.fixture
def cluster(shared_cluster, request):
    """The cluster that scenarios share, with node-a's proxy running with the `flags` mark."""
    shared_cluster.use_flags(*_flags(request.node))
    shared_cluster.family = _family(request)
    yield shared_cluster
    shared_cluster.reset()


@pytest.fixture
def fresh_cluster(control_plane, implementation, setup, tmp_path, request):
    """A cluster of the test's own, for those that damage nodes or their rules."""
    with Cluster(control_plane, implementation, setup, tmp_path, _flags(request.node)) as cluster:
        cluster.family = _family(request)
        yield cluster


@pytest.fixture(autouse=True)
def _expected_failures_give_up_early(request, monkeypatch):
    if request.node.get_closest_marker("xfail"):
        monkeypatch.setattr(wait, "assertion_deadline", 1.5)


def _flags(item):
    mark = item.get_closest_marker("flags")
    return mark.args if mark else ()


def _family(request):
    return request.getfixturevalue("family") if "family" in request.fixturenames else IPV4
