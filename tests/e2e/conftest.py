"""One cluster serves every test. Each module brings its own proxy, and removes it again."""

import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from hack.testbed import SetupError, binaries, isolation
from tests.e2e import cluster as clusters
from tests.e2e import images
from tests.e2e.workload import Workload

# What kubelet, kube-proxy or kproxy would change for the whole host if they were not confined.
HOST_SETTINGS = [
    Path("/proc/sys/vm/overcommit_memory"),
    Path("/proc/sys/kernel/panic"),
    Path("/proc/sys/kernel/panic_on_oops"),
    Path("/proc/sys/net/netfilter/nf_conntrack_max"),
    Path("/sys/module/nf_conntrack/parameters/hashsize"),
]


def pytest_configure(config):
    if not (images.FOLDER / "kube-proxy.tar").exists():
        raise pytest.UsageError("the images have not been built; run `make e2e`")
    try:
        with config.pluginmanager.getplugin("capturemanager").global_and_fixture_disabled():
            isolation.isolate()
    except SetupError as error:
        raise pytest.UsageError(str(error)) from None


def pytest_unconfigure(config):
    isolation.hand_back(config.rootpath / ".pytest_cache")


def pytest_collection_modifyitems(items):
    for item in items:
        item.add_marker(pytest.mark.timeout(900))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.failed and (cluster := item.funcargs.get("cluster")):
        for command in (
            "get pods --all-namespaces --output=wide",
            "get events --all-namespaces --field-selector=type=Warning",
            "logs -n kube-system --selector=pod-template-generation --all-containers --prefix",
        ):
            with suppress(RuntimeError):
                report.sections.append((command, cluster.kubectl(*command.split())))
    return report


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    before = {path: path.read_text() for path in HOST_SETTINGS if path.exists()}
    with clusters.running(tmp_path_factory.mktemp("cluster")) as cluster:
        yield cluster
    assert {path: path.read_text() for path in before} == before


@pytest.fixture(scope="session")
def workload(cluster):
    return Workload(cluster)


@pytest.fixture(scope="session")
def plugin(cluster, tmp_path_factory):
    """Runs `kubectl kproxy` on the outside host, with nothing but ~/.kube/config."""
    home = tmp_path_factory.mktemp("home")
    (home / ".kube").mkdir()
    (home / ".kube/config").write_text(cluster.kubectl("config", "view", "--raw"))
    # This PATH has no nft or iptables, and no kubectl for a refused WebSocket to fall back on.
    env = {"HOME": str(home), "PATH": str(Path(sys.executable).parent)}

    def run(*arguments):
        with cluster.outside.entered():
            command = [binaries.find("kubectl"), "kproxy", *arguments]
            done = subprocess.run(command, env=env, capture_output=True, text=True, check=False)
        print(done.stdout, done.stderr)
        return done

    return run
