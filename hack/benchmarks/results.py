"""What a run has measured, by scenario, peer and figure, in seconds, bytes and plain ratios."""

import json
import math
import statistics
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Self

from hack.testbed.proxy import SETUPS, Setup

# The headline figures are of kproxy as it is shipped, with no mode given.
KPROXY = "kproxy/unset"
KUBE_PROXIES = [f"kube-proxy/{setup}" for setup in Setup]
PEERS = [*(f"kproxy/{setup}" for setup in SETUPS), *KUBE_PROXIES]
API_SERVER = "API server alone"

TITLES = {
    "cold": "Cold start",
    "update": "Update",
    "update_p99": "Update p99",
    "big": "Update of big",
    "sticky": "Update of sticky",
    "wide": "Update of one endpoint",
    "stall": "Slowest update of another Service",
    "rolling": "CPU time for a rolling update of big",
    "connect": "Connect",
    "steady_memory": "Steady memory",
    "peak_memory": "Peak memory",
    "rollout": "Replace all endpoints",
    "scale": "Change their number",
    "add": "Add Service",
    "delete": "Delete Service",
    "health": "Slowest health answer",
    "restart": "Restart",
    "idle_cpu": "Idle CPU",
    "churn_rate": "Churn reached",
    "churn_cpu": "Churn CPU",
    "churn_p99": "Churn p99",
    "churn_accepted_p99": "Churn p99 once written",
    "scrape": "Scrape",
    "connect_off": "Connect, metrics off",
    "connect_on": "Connect, metrics on",
    "packet_off": "Packet, metrics off",
    "packet_on": "Packet, metrics on",
}


@dataclass(frozen=True)
class Figure:
    value: float
    samples: int = 1
    over: bool = False  # the peer was stopped, so the value is a lower bound

    @classmethod
    def median(cls, samples: Sequence[float]) -> Self:
        return cls(statistics.median(samples), len(samples))

    @classmethod
    def p99(cls, samples: Sequence[float]) -> Self:
        """By nearest rank: of fewer than 100 samples, the largest."""
        return cls(sorted(samples)[math.ceil(0.99 * len(samples)) - 1], len(samples))

    def text(self, name: str) -> str:
        return f"{'over ' if self.over else ''}{quantity(name, self.value)}"


@dataclass
class Results:
    run: dict[str, str]  # the command, the hardware and the versions
    figures: dict[str, dict[str, dict[str, Figure]]] = field(default_factory=dict)
    failures: list[str] = field(default_factory=list)

    @classmethod
    def load(cls, path: Path) -> Self:
        saved = json.loads(path.read_text())
        results = cls(saved["run"], failures=saved["failures"])
        for scenario, peers in saved["figures"].items():
            for peer, figures in peers.items():
                for name, fields in figures.items():
                    results.add(scenario, peer, name, Figure(**fields))
        return results

    def save(self, path: Path) -> None:
        # Renamed into place, so that a run that is cut off leaves a whole file.
        partial = path.with_suffix(".partial")
        partial.write_text(json.dumps(asdict(self), indent=1) + "\n")
        partial.replace(path)

    def add(self, scenario: str, peer: str, name: str, figure: Figure) -> None:
        self.figures.setdefault(scenario, {}).setdefault(peer, {})[name] = figure

    def get(self, scenario: str, peer: str, name: str) -> Figure | None:
        return self.figures.get(scenario, {}).get(peer, {}).get(name)


def label(peer: str) -> str:
    """A peer's name in a table or a chart."""
    return "kproxy (default)" if peer == KPROXY else peer.replace("/", " ")


def quantity(name: str, value: float) -> str:
    """A value of the named figure, with its unit."""
    if name.endswith("_memory"):
        return f"{value / 2**20:,.0f} MiB"
    if name.endswith("_cpu"):
        return f"{value:.2%} of a core"
    if name.endswith("_rate"):
        return f"{value:,.0f}/s"
    if value >= 1:
        return f"{rounded(value)} s"
    return f"{rounded(value * 1e3)} ms" if value >= 1e-3 else f"{rounded(value * 1e6)} µs"


def rounded(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def heading(scenario: str) -> str:
    """`5000x2 from manifests` becomes `5,000 × 2 from manifests`."""
    size, space, rest = scenario.partition(" ")
    if size.startswith("mix"):
        return f"Mix of {int(size.removeprefix('mix')):,}"
    return " × ".join(f"{int(number):,}" for number in size.split("x")) + space + rest
