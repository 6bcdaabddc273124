"""The command line."""

import argparse
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hack.benchmarks.results import KPROXY, PEERS
from hack.benchmarks.workload import MAX_ENDPOINTS, MAX_SERVICES, Size

SMALL, MANY, LARGE = Size(1000, 10), Size(10_000, 2), Size(5000, 50)
MIX, LARGE_MIX = Size(1000), Size(5000)
# With the mode unset kproxy writes the same table as with `mode: nftables`.
_USUAL_PEERS = [peer for peer in PEERS if peer != "kproxy/nftables"]
_USUAL_FIGURES = ["connect", "update", "rolling", "rollout", "scale", "add"]
_FIGURES = [*_USUAL_FIGURES, "idle", "churn", "restart", "wide", "ports", "manifests", "metrics"]


@dataclass(frozen=True)
class Options:
    sizes: list[Size]
    peers: list[str]
    figures: list[str]
    in_depth: list[str]
    manifest_sizes: list[Size]
    wide_endpoints: int
    ports: int
    limit: float
    budget: float
    samples: int
    output: Path
    report: Path | None


def parse(arguments: Sequence[str] | None = None) -> Options:
    parser = argparse.ArgumentParser(
        prog="python -m hack.benchmarks",
        description="Measures kproxy beside kube-proxy. See hack/benchmarks/README.md.",
    )

    def add(flag: str, metavar: str, help: str, **more: Any) -> None:
        parser.add_argument(flag, metavar=metavar, help=help, **more)

    parser.add_argument("--complete", action="store_true", help="all sizes and all figures")
    add("--sizes", "SIZE", f"mixN, or Services x endpoints (default: {MIX})", nargs="*", type=_size)
    add("--peers", "PEER", "of %(choices)s", nargs="+", choices=PEERS, default=_USUAL_PEERS)
    add("--figures", "NAME", "of %(choices)s", nargs="*", choices=_FIGURES)
    add(
        "--in-depth",
        "PEER",
        f"the peers that get idle and the figures after it (default: {KPROXY})",
        nargs="+",
        choices=PEERS,
        default=[KPROXY],
    )
    add(
        "--manifest-sizes",
        "NxM",
        "for manifests, and the first for metrics (default: 5000x2 50000x2)",
        nargs="+",
        type=_size,
        default=[Size(5000, 2), Size(50_000, 2)],
    )
    default = " (default: %(default)s)"
    add("--wide-endpoints", "N", f"for wide{default}", type=_count, default=5000)
    add("--ports", "N", f"for ports{default}", type=_count, default=10_000)
    add("--limit", "SECONDS", f"for one start or change{default}", type=_seconds, default=100)
    add("--budget", "SECONDS", f"for sampling one figure{default}", type=_seconds, default=10)
    add("--samples", "N", f"the most for one figure{default}", type=_count, default=1000)
    add("--output", "FOLDER", f"for the results{default}", type=Path, default=Path("build/bench"))
    add("--report", "JSON", "only make the tables and the chart, from these results", type=Path)

    given = vars(parser.parse_args(arguments))
    complete = given.pop("complete")
    if given["sizes"] is None:
        given["sizes"] = [MIX, LARGE_MIX, SMALL, MANY, LARGE] if complete else [MIX]
    if given["figures"] is None:
        given["figures"] = _FIGURES if complete else _USUAL_FIGURES
    given["sizes"] = sorted(set(given["sizes"]))  # the cluster only grows
    return Options(**given)


def _size(text: str) -> Size:
    try:
        size = Size.parse(text)
    except ValueError:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a size such as {SMALL} or {MIX}"
        ) from None
    if not (0 < size.services <= MAX_SERVICES and 0 <= size.endpoints <= MAX_ENDPOINTS):
        raise argparse.ArgumentTypeError(f"sizes go from 1x1 to {MAX_SERVICES}x{MAX_ENDPOINTS}")
    return size


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def _seconds(text: str) -> float:
    try:
        if 0 < float(text) <= 3600:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds above 0, up to 3600")
