"""`make soak`, in short, and that its instruments can fail."""

import re
import subprocess
import sys

import pytest

from hack.soak.footprint import Footprint
from hack.soak.report import Report, Surge, Usage
from hack.testbed import wait
from hack.testbed.workload import Workload
from tests.faults.support import RATE, in_one_setup


@pytest.mark.long
@pytest.mark.timeout(400)
@pytest.mark.usefixtures("control_plane")  # has the programs fetched while there is a network
def test_a_short_soak_passes(request, tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    command = [sys.executable, "-m", "hack.soak", "--seconds=12", "--services=4", "--rate=500"]
    command += ["--turnover=60", "--backlog=100", "--flows=1000"]
    done = subprocess.run(
        command, cwd=request.config.rootpath, stdout=subprocess.PIPE, text=True, check=False
    )
    assert done.returncode == 0, done.stdout
    assert re.search(r"^new connections +[1-9]", done.stdout, re.MULTILINE)


@in_one_setup
def test_the_stream_counts_what_a_node_without_rules_loses(cluster):
    with Workload(cluster).stream(RATE) as stream:
        cluster.proxy.process.stop()
        cluster.proxy.run("nft", "flush ruleset")
        # An earlier test's legacy nat table would go on translating the open flows.
        cluster.proxy.run("conntrack", "-F")
        kinds = {(protocol, held) for protocol in ("TCP", "UDP") for held in (True, False)}
        wait.eventually(lambda: {(f.target.protocol, f.held) for f in list(stream.lost)}, kinds)

    report = Report()
    report.lost, report.differences = stream.lost[:1], ["", "+ a rule"]
    report.usage = [Usage(60, 30), Usage(90, 60)]
    assert len(report.problems()) == 4


def test_a_surge_fails_the_soak_by_what_it_leaves_behind():
    report, before = Report(), Footprint(mebibytes=50, files=30, rules=1000, series=400)
    report.usage = [Usage(50, 30)]
    warm = before._replace(mebibytes=56)
    report.surges["turnover"] = Surge(before, warm, Footprint(62, 31, 1000, 800))
    report.surges["backlog"] = Surge(before, warm, Footprint(58, 30, 900, 400))
    assert report.problems() == ["turnover left more behind: mebibytes, series"]
