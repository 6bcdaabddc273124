import json
import os
import subprocess
import sys

import pytest

from kproxy import __version__
from kproxy.cli.main import main
from kproxy.config.options import HIDDEN, OPTIONS

KPROXY = [sys.executable, "-m", "kproxy"]


def run(*argv, **options):
    options.setdefault("stdout", subprocess.PIPE)
    return subprocess.run([*KPROXY, *argv], stderr=subprocess.PIPE, text=True, **options)


def test_help_lists_every_flag_with_the_useful_ones_first(capsys):
    assert main(["-h"]) == 0
    words = capsys.readouterr().out.replace(",", " ").split()
    assert {f"--{o.flag}" for o in OPTIONS if o.flag and o not in HIDDEN} <= set(words)
    assert words.index("--kubeconfig") < words.index("--conntrack-min") < words.index("--vmodule")


def test_help_loads_nothing_slow_or_tied_to_linux():
    imports = run("--help", env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}).stderr
    packages = {line.split()[-1].partition(".")[0] for line in imports.splitlines()}
    assert "kproxy" in packages
    assert not packages & {"aiohttp", "asyncio", "kubernetes_asyncio", "pyroute2", "uvloop", "yaml"}


@pytest.mark.parametrize("flag", ["--version", "--version=raw"])
def test_version_is_printed(capsys, flag):
    assert main([flag]) == 0
    assert capsys.readouterr().out == f"kproxy {__version__}\n"


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        (["--nope"], "unknown flag"),
        (["--masquerade-all", "false"], "write a boolean flag as --flag=false"),
        (["--config=no\nsuch\x1b[2Jfile"], r"cannot read the config file no\nsuch\x1b[2Jfile"),
        (["--write-config-to=."], "cannot write .: Is a directory"),
    ],
)
def test_an_error_is_one_line_and_exit_status_1(argv, message, tmp_path):
    done = run(*argv, cwd=tmp_path)
    [line] = done.stderr.splitlines()
    assert message in line
    assert (done.returncode, done.stdout) == (1, "")


def test_a_closed_pipe_is_not_an_error():
    reader, writer = os.pipe()
    os.close(reader)
    done = run("--help", stdout=writer)
    os.close(writer)
    assert (done.returncode, done.stderr) == (0, "")


def test_warnings_are_logged_in_the_chosen_format(tmp_path):
    done = run("--logging-format=json", "--profiling", f"--write-config-to={tmp_path}/config")
    assert json.loads(done.stderr)["msg"].startswith("--profiling has no effect")


@pytest.mark.parametrize(("mode", "route_localnet"), [("", "1"), ("nftables", "0")])
def test_init_only_sets_sysctls_and_exits(netns, mode, route_localnet):
    netns.sysctl({"ipv4/conf/all/route_localnet": 0})
    # The limit on entries is the whole machine's.
    flags = ["--conntrack-max-per-core=0", "--conntrack-udp-timeout=77s", f"--proxy-mode={mode}"]
    netns.run(*KPROXY, "--init-only", *flags)
    sysctls = ["netfilter/nf_conntrack_udp_timeout", "ipv4/conf/all/route_localnet"]
    values = netns.run("cat", *(f"/proc/sys/net/{name}" for name in sysctls))
    assert values.split() == ["77", route_localnet]
