"""kproxy runs when it is installed away from the checkout.

Tests have no network, so the new environment borrows this one's dependencies and build back end.
"""

import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from hack.testbed import web
from hack.testbed.process import Process
from kproxy import __version__

CHECKOUT = Path(__file__).parent.parent
PIP = [sys.executable, "-m", "pip", "--isolated", "--disable-pip-version-check"]
OFFLINE = ["--no-index", "--no-deps", "--no-build-isolation", "--no-cache-dir"]

SERVICE = """
apiVersion: v1
kind: Service
metadata: {name: web}
spec: {clusterIP: 10.96.0.10, ports: [{port: 80}]}
"""


def run(*command, cwd):
    return subprocess.run(command, cwd=cwd, check=True, stdout=subprocess.PIPE, text=True).stdout


@pytest.fixture
def source(tmp_path):
    """A copy of what a build needs, as it is now and not as it was last committed."""
    folder = tmp_path / "source"
    shutil.copytree(CHECKOUT / "kproxy", folder / "kproxy")
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(CHECKOUT / name, folder)
    return folder


def wheel(source):
    run(*PIP, "wheel", *OFFLINE, ".", cwd=source)
    [built] = source.glob("*.whl")
    return built


def git_url(source):
    author = ["-c", "user.name=kproxy tests", "-c", "user.email=", "-c", "commit.gpgSign=false"]
    run("git", "init", "--quiet", cwd=source)
    run("git", "add", ".", cwd=source)
    run("git", *author, "commit", "--quiet", "--message=Snapshot", cwd=source)
    return f"git+{source.as_uri()}"


def install(requirement, environment):
    venv.create(environment, symlinks=True)
    # The .pth files of a folder named in a .pth file are not read, so the checkout stays hidden.
    [packages] = environment.glob("lib/python*/site-packages")
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    pip = [*PIP, "--python", environment]
    run(*pip, "install", *OFFLINE, "--ignore-installed", requirement, cwd=environment)


@pytest.mark.long
@pytest.mark.parametrize("package", [wheel, git_url])
def test_an_installed_kproxy_programs_the_kernel(package, source, netns, tmp_path):
    environment = tmp_path / "environment"
    install(package(source), environment)
    shutil.rmtree(source)
    python, kproxy = environment / "bin/python", environment / "bin/kproxy"
    origin = run(python, "-c", "import kproxy; print(kproxy.__file__)", cwd=tmp_path)
    assert origin.startswith(str(environment))
    assert run(kproxy, "--version", cwd=tmp_path) == f"kproxy {__version__}\n"

    manifest = tmp_path / "web.yaml"
    manifest.write_text(SERVICE)
    flags = [f"--manifests={manifest}", "--conntrack-max-per-core=0"]
    daemon = Process(netns, [kproxy, *flags], tmp_path / "kproxy.log")
    daemon.until(lambda: web.get(netns, "127.0.0.1", 10256, "/readyz").status == 200, "a sync")
    rules = netns.run("nft", "list", "ruleset")
    assert daemon.stop() == 0
    assert "10.96.0.10" in rules
