from xml.etree import ElementTree

import pytest

from hack.benchmarks import chart, options, report, targets
from hack.benchmarks.results import KPROXY, KUBE_PROXIES, Figure, Results


def cold_starts(ours, *theirs):
    """At the size where the target is a fifteenfold lead."""
    results = Results({"kube-proxy": "v1.34.3", "Hardware": "<2 cores>"})
    for peer, figure in zip([KPROXY, *KUBE_PROXIES], [ours, *theirs], strict=False):
        results.add("5000x50", peer, "cold", figure)
    return results


def verdict(results, what):
    [found] = [each for each in targets.judge(results) if each.what.startswith(what)]
    return found


@pytest.mark.parametrize(
    ("ours", "theirs", "reached", "outcome"),
    [
        (Figure(5), [Figure(90), Figure(75)], "15", "met"),
        (Figure(5), [Figure(100, over=True), Figure(74)], "14.8", "missed"),
        (Figure(5), [Figure(100, over=True)], "over 20", "met"),
        (Figure(20), [Figure(100, over=True)], "over 5", "unknown"),
        (Figure(20), [Figure(100, over=True), Figure(120)], "over 5", "missed"),
        (Figure(100, over=True), [Figure(50)], "over 100 s", "missed"),
    ],
)
def test_a_lead_is_over_the_best_mode_and_a_limit_makes_it_a_bound(ours, theirs, reached, outcome):
    found = verdict(cold_starts(ours, *theirs), "Cold start")
    assert found.reached.startswith(reached)
    assert found.outcome == outcome


@pytest.mark.parametrize(
    ("name", "value", "what", "outcome"),
    [
        ("restart", 6, "Restart", "met"),
        ("restart", 6.1, "Restart", "missed"),
        ("idle_cpu", 0.004, "Idle", "met"),
        ("idle_cpu", 0.006, "Idle", "missed"),
    ],
)
def test_growth_and_ceilings_are_judged(name, value, what, outcome):
    results = cold_starts(Figure(4))
    results.add("5000x50", KPROXY, name, Figure(value))
    assert verdict(results, what).outcome == outcome


@pytest.mark.parametrize("source", ["", " from manifests"])
@pytest.mark.parametrize(("seconds", "outcome"), [(22, "met"), (23, "missed")])
def test_ten_times_the_services_may_take_eleven_times_as_long(source, seconds, outcome):
    results = Results({})
    results.add(f"5000x2{source}", KPROXY, "cold", Figure(2))
    results.add(f"50000x2{source}", KPROXY, "cold", Figure(seconds))
    assert verdict(results, "Cold start").outcome == outcome


def test_without_a_rival_there_is_no_verdict():
    assert targets.judge(cold_starts(Figure(4))) == []


def test_the_p99_is_by_nearest_rank():
    assert Figure.p99(range(1, 201)) == Figure(198, 200)
    assert Figure.p99([3, 1, 2]) == Figure(3, 3)


def test_saved_results_give_the_same_tables_and_chart(tmp_path):
    results = cold_starts(Figure(0.25), Figure(100, over=True))
    report.write(results, tmp_path)
    loaded = Results.load(tmp_path / "results.json")
    assert loaded == results
    assert "| over 100 s" in report.markdown(loaded)
    assert {"250 ms", "over 100 s"} <= set(ElementTree.fromstring(chart.svg(loaded)).itertext())


@pytest.mark.parametrize("argument", ["--sizes=10", "--sizes=0x5", "--budget=0", "--samples=-1"])
def test_a_bad_option_is_named(argument, capsys):
    with pytest.raises(SystemExit):
        options.parse([argument])
    assert f"argument {argument.partition('=')[0]}: " in capsys.readouterr().err
