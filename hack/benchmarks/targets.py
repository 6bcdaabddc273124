"""The project's speed and memory targets, judged within one run."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from hack.benchmarks.options import LARGE, LARGE_MIX, MANY, MIX, SMALL
from hack.benchmarks.results import (
    KPROXY,
    KUBE_PROXIES,
    TITLES,
    Results,
    heading,
    quantity,
    rounded,
)
from hack.benchmarks.workload import Size
from hack.testbed.proxy import Setup

_MIX_FIGURES = ("cold", "update", "big", "sticky", "add", "steady_memory", "peak_memory")
# How many times better than the kube-proxy mode that is best at that figure.
_LEADS: dict[Size, dict[str, float]] = {
    MIX: dict(zip(_MIX_FIGURES, (1.6, 30, 25, 25, 25, 2, 2.5), strict=True)),
    LARGE_MIX: dict(zip(_MIX_FIGURES, (3.5, 200, 150, 150, 100, 4, 6), strict=True)),
    SMALL: {"cold": 1, "update": 15, "steady_memory": 1, "peak_memory": 1},
    MANY: {"cold": 2.5, "update": 100, "steady_memory": 2.2, "peak_memory": 3},
    LARGE: {"cold": 15, "update": 700, "steady_memory": 6, "peak_memory": 10},
}
_WIDE = "1x5000 in one Service"
_BASE, _TENFOLD = "5000x2", "50000x2"


class Verdict(NamedTuple):
    what: str
    target: str
    reached: str
    outcome: str  # met, missed, or unknown when a time limit hides the answer


def judge(results: Results) -> list[Verdict]:
    """A verdict for each target whose figures the run has."""
    return [verdict for verdict in _all(results) if verdict]


def _all(results: Results) -> Iterator[Verdict | None]:
    small, many, large = map(str, (SMALL, MANY, LARGE))
    for size, leads in _LEADS.items():
        for name, factor in leads.items():
            yield _lead(results, str(size), name, KPROXY, KUBE_PROXIES, factor)
    for name in ("update", "connect"):
        yield _growth(results, KPROXY, (large, name), (small, name), 1.5)
    for scenario in (small, many, large):
        yield _growth(results, KPROXY, (scenario, "restart"), (scenario, "cold"), 1.5)
        yield _ceiling(results, scenario, "idle_cpu", 0.005)
    yield _ceiling(results, large, "churn_cpu", 0.5)
    yield _ceiling(results, large, "churn_p99", 0.1)
    for name, source in itertools.product(
        ("cold", "steady_memory", "peak_memory"), ("", " from manifests")
    ):
        yield _growth(results, KPROXY, (_TENFOLD + source, name), (_BASE + source, name), 11)
    yield _growth(results, KPROXY, (_TENFOLD, "update"), (_BASE, "update"), 2)
    yield _growth(results, KPROXY, (_WIDE, "wide"), (_WIDE, "update"), 3)
    for size in _LEADS:
        yield _ceiling(results, str(size), "health", 0.05)
    yield _ceiling(results, "5000x2 with Service metrics", "scrape", 0.1)
    for setup in (Setup.IPTABLES_NFT, Setup.IPTABLES_LEGACY):
        peer, rivals = f"kproxy/{setup}", [f"kube-proxy/{setup}"]
        for scenario in (small, many, large):
            yield _lead(results, scenario, "update", peer, rivals, 3)
        for size, name in itertools.product((MIX, LARGE_MIX), (*_MIX_FIGURES, "rolling")):
            yield _lead(results, str(size), name, peer, rivals, 1)
        yield _lead(results, large, "cold", peer, rivals, 5)
        yield _growth(results, peer, (many, "connect"), (small, "connect"), 1.3)


def _lead(
    results: Results, scenario: str, name: str, peer: str, rivals: list[str], factor: float
) -> Verdict | None:
    ours = results.get(scenario, peer, name)
    theirs = {rival: figure for rival in rivals if (figure := results.get(scenario, rival, name))}
    if not ours or not any(rival in results.figures[scenario] for rival in rivals):
        return None
    what = _what(peer, scenario, name)
    target = "no worse" if factor == 1 else f"{factor:g}× better"
    if not theirs:
        return Verdict(what, target, "kube-proxy did not get that far", "unknown")
    rival, best = min(theirs.items(), key=lambda item: item[1].value)
    if ours.over:
        return Verdict(what, target, ours.text(name), "unknown" if best.over else "missed")
    ratio = best.value / ours.value
    reached = f"{'over ' if best.over else ''}{rounded(ratio)}× against {rival}"
    if len(theirs) < len(rivals):
        reached += f" ({len(theirs)} of {len(rivals)} modes measured)"
    close = [figure for figure in theirs.values() if figure.value / ours.value < factor]
    outcome = "met" if not close else "unknown" if all(each.over for each in close) else "missed"
    return Verdict(what, target, reached, outcome)


def _growth(
    results: Results, peer: str, of: tuple[str, str], base: tuple[str, str], factor: float
) -> Verdict | None:
    figure, baseline = (results.get(scenario, peer, name) for scenario, name in (of, base))
    if not figure or not baseline or baseline.over:
        return None
    ratio = figure.value / baseline.value
    against = TITLES[base[1]].lower() if of[0] == base[0] else f"that at {heading(base[0])}"
    reached = f"{'over ' if figure.over else ''}{rounded(ratio)}×"
    outcome = "missed" if ratio > factor else "unknown" if figure.over else "met"
    return Verdict(_what(peer, *of), f"at most {factor:g}× {against}", reached, outcome)


def _ceiling(results: Results, scenario: str, name: str, most: float) -> Verdict | None:
    if not (figure := results.get(scenario, KPROXY, name)):
        return None
    outcome = "missed" if figure.value >= most else "unknown" if figure.over else "met"
    target, reached = f"under {quantity(name, most)}", figure.text(name)
    # The API server may not give the rate that was asked for.
    if name.startswith("churn_") and (rate := results.get(scenario, KPROXY, "churn_rate")):
        reached += f" at {rate.text('churn_rate')}"
    return Verdict(_what(KPROXY, scenario, name), target, reached, outcome)


def _what(peer: str, scenario: str, name: str) -> str:
    return f"{TITLES[name]}, {heading(scenario)}, {peer}"
