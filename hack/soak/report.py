"""What a run saw, and whether that is a pass."""

import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from statistics import median
from typing import NamedTuple

from hack.soak.footprint import Footprint
from hack.testbed.stream import Failure

# One process lives through the second half. It may grow by this much.
_MEMORY_GROWTH = 1.25
_MORE_DESCRIPTORS = 10
_FAILURES_SHOWN = 20


class Usage(NamedTuple):
    mebibytes: float
    descriptors: int


class Surge(NamedTuple):
    before: Footprint
    # The same, but with the memory that a warm-up left.
    baseline: Footprint
    after: Footprint


class Report:
    def __init__(self) -> None:
        self.seconds = 0.0
        self.made = self.changes = self.not_live = self.ejections = self.moved = 0
        self.lost: list[Failure] = []
        self.excused: list[Failure] = []
        self.faults: Counter[str] = Counter()
        self.storm_rates: list[float] = []
        # One of each for every check of the kernel; no difference is the empty string.
        self.differences: list[str] = []
        self.usage: list[Usage] = []
        self.surges: dict[str, Surge] = {}
        self.timings: defaultdict[str, list[float]] = defaultdict(list)

    @contextmanager
    def timing(self, what: str) -> Iterator[None]:
        started = time.monotonic()
        yield
        self.timings[what].append(time.monotonic() - started)

    def problems(self) -> list[str]:
        problems = [f"lost: {failure}" for failure in self.lost[:_FAILURES_SHOWN]]
        problems += [f"the rules differed:\n{text}" for text in self.differences if text]
        if self.ejections:
            problems.append(f"healthy endpoints were ejected {self.ejections} times")
        if self.moved:
            problems.append(f"a ClientIP client moved {self.moved} times")
        if self.not_live:
            problems.append(f"/livez failed {self.not_live} times")
        first, last = self.usage[0], self.usage[-1]
        if last.mebibytes > _MEMORY_GROWTH * first.mebibytes:
            problems.append("memory grew")
        if last.descriptors > first.descriptors + _MORE_DESCRIPTORS:
            problems.append("descriptors leaked")
        for name, surge in self.surges.items():
            if grown := surge.after.grown_since(surge.baseline):
                problems.append(f"{name} left more behind: {', '.join(grown)}")
        return problems

    def lines(self) -> Iterator[str]:
        memory, descriptors = zip(*self.usage, strict=True)
        rows = {
            "time": f"{self.seconds:.0f} s",
            "new connections": f"{self.made:,} ({self.made / self.seconds:,.0f} a second)",
            "lost": _count(self.lost),
            "failed while rules were damaged": _count(self.excused),
            "ClientIP moves, ejections": f"{self.moved}, {self.ejections}",
            "changes": f"{self.changes:,}",
            "faults": ", ".join(f"{name} {n}" for name, n in sorted(self.faults.items())),
            "checks of the kernel": f"{len(self.differences)}, "
            f"{sum(map(bool, self.differences))} with a difference",
            "memory, second half": "{:.1f} MiB, then {:.1f}; at most {:.1f}".format(*_ends(memory)),
            "descriptors, second half": "{}, then {}; at most {}".format(*_ends(descriptors)),
        }
        for name, surge in self.surges.items():
            rows[f"before {name}"] = f"{surge.before}; {surge.baseline.mebibytes:.1f} MiB warmed up"
            rows[f"after {name}"] = str(surge.after)
        if self.storm_rates:
            rows["changes a second in a storm"] = f"median {median(self.storm_rates):.0f}"
        for what, times in sorted(self.timings.items()):
            rows[what] = f"median {median(times):.3f} s, at most {max(times):.3f} s"
        yield from (f"{name:<33}{value}" for name, value in rows.items())
        yield from self.problems() or ["passed"]


def say(text: str) -> None:
    """With the time as kproxy's log has it."""
    print(time.strftime("%X", time.gmtime()), text, flush=True)


def _count(failures: list[Failure]) -> str:
    held = sum(failure.held for failure in failures)
    return f"{len(failures) - held:,} new connections, {held:,} requests on open flows"


def _ends(values: tuple[float, ...]) -> tuple[float, float, float]:
    return values[0], values[-1], max(values)
