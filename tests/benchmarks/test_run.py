"""Tiny runs, for the shape of the results. Nothing here is about speed."""

import subprocess
import sys

import pytest

from hack.benchmarks import options
from hack.benchmarks.results import API_SERVER, KPROXY, TITLES, Figure, Results
from hack.benchmarks.session import Session
from hack.benchmarks.trial import Trial

pytestmark = pytest.mark.long

RIVAL = "kube-proxy/iptables-legacy"


def test_a_complete_run_has_every_figure(fit_for_kube_proxy, pytestconfig, tmp_path):
    """The run starts its own control plane; naming the fixture has the programs fetched."""
    arguments = (
        f"--complete --peers {KPROXY} {RIVAL} --sizes 5x2 mix8 --manifest-sizes 3x2"
        " --wide-endpoints 120 --ports 5 --budget 0.05 --samples 3"
    )
    command = [sys.executable, "-m", "hack.benchmarks", f"--output={tmp_path}", *arguments.split()]
    subprocess.run(command, cwd=pytestconfig.rootpath, check=True)
    results = Results.load(tmp_path / "results.json")
    figures = [
        (name, figure)
        for peers in results.figures.values()
        for each in peers.values()
        for name, figure in each.items()
    ]
    # A start can be over before the first health check.
    assert {name for name, _ in figures} | {"health"} == TITLES.keys()
    for name, figure in figures:
        assert not figure.over, name
        assert figure.value > 0 or name.endswith("_cpu"), name
    assert list(results.figures["5x2"]) == [API_SERVER, KPROXY, RIVAL]
    for peer in (KPROXY, RIVAL):
        own = results.figures["5x2"][peer]
        assert own["update"].samples == 3
        assert own["update"].value <= own["update_p99"].value
        assert 2**20 < own["steady_memory"].value <= own["peak_memory"].value < 2**30
    assert results.run["kube-proxy"].startswith("v1.")
    assert "5 × 2" in (tmp_path / "results.md").read_text()  # noqa: RUF001


def test_a_peer_past_the_limit_is_stopped_and_the_run_goes_on(isolated, tmp_path):
    chosen = options.parse([f"--output={tmp_path}", "--limit=0.05", "--budget=0.01"])
    session = Session(chosen, None, Results({"kube-proxy": "", "Hardware": ""}), tmp_path)
    no_services = tmp_path / "empty"
    no_services.mkdir()
    with (
        session.measuring("1x1", KPROXY) as record,
        Trial(KPROXY, tmp_path, f"--manifests={no_services}", chosen.limit) as trial,
        session.limited(record, "cold"),
    ):
        trial.start({"10.96.1.0": 1})
    assert not trial.proxy.process.running
    saved = Results.load(tmp_path / "results.json")
    assert saved.figures == {"1x1": {KPROXY: {"cold": Figure(0.05, over=True)}}}
    assert not saved.failures
