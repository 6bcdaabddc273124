"""Results as Markdown tables, and all the files of a run."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from hack.benchmarks import chart, targets
from hack.benchmarks.results import TITLES, Figure, Results, heading, label

FILES = ("results.json", "results.md", "chart.svg")


def write(results: Results, folder: Path) -> None:
    data, tables, picture = (folder / name for name in FILES)
    results.save(data)
    tables.write_text(markdown(results), encoding="utf-8")
    picture.write_text(chart.svg(results), encoding="utf-8")


def markdown(results: Results) -> str:
    return "\n\n".join(_blocks(results)) + "\n"


def _blocks(results: Results) -> Iterator[str]:
    yield _table(["Run", ""], results.run.items())
    for scenario, peers in results.figures.items():
        yield f"### {heading(scenario)}"
        names = [name for name in TITLES if any(name in figures for figures in peers.values())]
        rows = ([TITLES[name], *(_cell(name, each) for each in peers.values())] for name in names)
        yield _table(["", *map(label, peers)], rows)
    if verdicts := targets.judge(results):
        yield "### Targets"
        yield _table(["Figure", "Target", "Reached", ""], verdicts)
    if results.failures:
        yield "### Failures"
        yield "\n".join(f"- {failure.splitlines()[0]}" for failure in results.failures)


def _cell(name: str, figures: Mapping[str, Figure]) -> str:
    if not (figure := figures.get(name)):
        return ""
    return figure.text(name) + (f" (of {figure.samples:,})" if name.endswith("_p99") else "")


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Padded, so that it also reads well in a terminal."""
    lines = [header, *rows]
    widths = [max(3, *map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)
