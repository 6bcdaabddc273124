"""Tiny runs, for the shape of the results. Nothing here is about speed."""

import subprocess
import sys

import pytest

from benchmarks.results import API_SERVER, KPROXY, TITLES, Figure, Results

RIVAL = "kube-proxy/iptables-legacy"


@pytest.fixture
def bench(control_plane, pytestconfig, tmp_path):
    """A run starts its own control plane; naming the fixture has the programs fetched."""

    def run(arguments):
        command = [sys.executable, "-m", "benchmarks", f"--output={tmp_path}", *arguments.split()]
        subprocess.run(command, cwd=pytestconfig.rootpath, check=True)
        return Results.load(tmp_path / "results.json")

    return run


def test_a_complete_run_has_every_figure(bench, tmp_path):
    results = bench(
        f"--complete --peers {KPROXY} {RIVAL} --sizes 5x2 --manifest-sizes 3x2"
        " --wide-endpoints 120 --budget 0.05 --samples 3"
    )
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


def test_a_peer_past_the_limit_is_over_it_and_the_run_goes_on(bench):
    results = bench(f"--peers {RIVAL} --sizes 2x1 3x2 --figures add --limit 0.001 --budget 0.05")
    for size in ("2x1", "3x2"):
        assert results.get(size, RIVAL, "cold") == Figure(0.001, over=True)
        assert results.get(size, RIVAL, "add") is None
