"""`python -m hack.benchmarks.balancing`: the targets for shares, ranges and default algorithms."""

import argparse
import compileall
import resource
import statistics
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import count, islice, product
from pathlib import Path

import kproxy
from hack.benchmarks import workload
from hack.benchmarks.changes import Changes, quiet_after
from hack.benchmarks.inventory import SINGLE, WIDE, Inventory
from hack.benchmarks.results import quantity
from hack.benchmarks.targets import Verdict
from hack.benchmarks.trial import Trial
from hack.benchmarks.workload import Size, cluster_ip
from hack.benchmarks.writer import Write, Writer
from hack.testbed import SetupError, binaries, isolation, releases
from hack.testbed.control_plane import ControlPlane
from hack.testbed.proxy import SETUPS

_LIMIT_SECONDS = 100
_SAMPLES, _ROUNDS = 30, 3
_PLAIN = "plain"  # this checkout, with no default algorithm
# Two percentage points are then over four standard deviations of a random share.
_CONNECTIONS = 10_000


class Bench:
    """Each public method yields the verdicts on some targets."""

    def __init__(self, inventory: Inventory, setup: str, scratch: Path) -> None:
        self._inventory, self._setup, self._scratch = inventory, setup, scratch
        self._numbers = count(WIDE)

    def shares(self) -> Iterator[Verdict]:
        with self._trial() as trial:
            trial.start({cluster_ip(SINGLE): 1})
            held = self._join(trial, 100, seconds=1)
            what = "Of 100 at 100 a second, to a new fourth"
            yield _verdict(what, "≥ 90", held[3], held[3] >= 90)
            held = self._join(trial, 400, seconds=0)
            over = max(held) / statistics.mean(held) - 1
            what = "After 400 at once, the most above the mean"
            yield _verdict(what, "≤ 20%", f"{over:.1%}, of {held}", over <= 0.2)
            for algorithm in ("random", "round-robin", "least-connections"):
                for weights in ((1, 3, 0), (1, 99)):
                    error = 100 * self._share_error(trial, algorithm, weights)
                    what = f"Weights {' : '.join(map(str, weights))}, {algorithm}"
                    yield _verdict(what, "≤ 2 points off", f"{error:.2f}", error <= 2)

    def ranges(self) -> Iterator[Verdict]:
        numbers = [self._service(port_ranges=f"tcp:{ports}") for ports in ("8080", "8080-58079")]
        with self._trial() as trial, Writer(self._inventory.control_plane) as writer:
            trial.rig.port = workload.TARGET_PORT
            trial.start({cluster_ip(number): self._slice(number) for number in numbers})
            times: list[list[float]] = [[], []]
            for _ in range(_SAMPLES):
                for number, samples in zip(numbers, times, strict=True):
                    write, address = self._inventory.slice("PUT", number, 1)
                    started = time.perf_counter()
                    writer.send(write)
                    samples.append(
                        quiet_after(trial.until_reached(number, address, started) - started)
                    )
        one, wide = map(statistics.median, times)
        yield _ratio("Update, 50,000 ports against one", "update", wide, one, 1.2)

    def defaults(self, size: Size, algorithms: Sequence[str], baseline: str) -> Iterator[Verdict]:
        self._inventory.grow(size)
        runs: dict[str, Callable[[], dict[str, float]]] = {_PLAIN: self._measure}
        runs |= {each: partial(self._measure, f"--default-algorithm={each}") for each in algorithms}
        if baseline:
            runs[baseline] = partial(self._measure, commit=baseline)
        # They take turns, so that the machine's moods fall on all alike.
        rounds = [{key: run() for key, run in runs.items()} for _ in range(_ROUNDS)]

        def median(key: str, name: str) -> float:
            return statistics.median(each[key][name] for each in rounds)

        for algorithm, name in product(algorithms, ("cold", "update", "scale")):
            what = f"{name}, {size}, {algorithm} for all against random"
            yield _ratio(what, name, median(algorithm, name), median(_PLAIN, name), 2)
        if baseline:
            for name in rounds[0][_PLAIN]:
                what = f"{name}, {size}, against {baseline}"
                yield _ratio(what, name, median(_PLAIN, name), median(baseline, name), 1.1)

    def _measure(self, *flags: str, commit: str = "") -> dict[str, float]:
        inventory = self._inventory
        with (
            self._trial("--proxy-mode=", *flags) as trial,
            Writer(inventory.control_plane) as writer,
        ):
            if commit:
                folder = Path(tempfile.mkdtemp(dir=self._scratch))
                releases.install_kproxy(commit, folder)
                compileall.compile_dir(folder, quiet=1)
                trial.proxy.env["PYTHONPATH"] = str(folder)
            figures = {"cold": trial.start(dict.fromkeys(inventory.frontends(20), 1))}
            trial.settle(5)
            changes = Changes(trial, inventory, writer)
            # Of Services with several endpoints, as one endpoint needs no algorithm.
            for name, samples in (("update", changes.rollout()), ("scale", changes.scale())):
                figures[name] = statistics.median(islice(samples, _SAMPLES))
            return figures | {"steady_memory": trial.resident_bytes()}

    def _join(self, trial: Trial, arrivals: int, seconds: float) -> list[int]:
        """What each endpoint holds after three had 100 each, a fourth joined, and more arrived."""
        number = self._service(algorithm="least-connections")
        first = self._slice(number, endpoints=3)
        trial.until_reached(number, first, time.perf_counter())
        with ExitStack() as sockets:
            held = Counter(trial.rig.hold(cluster_ip(number), sockets) for _ in range(300))
            trial.settle(5)
            trial.until_reached(number, self._slice(number, part=1), time.perf_counter())
            started = time.perf_counter()
            for arrival in range(arrivals):
                time.sleep(max(0, started + seconds * arrival / arrivals - time.perf_counter()))
                held[trial.rig.hold(cluster_ip(number), sockets)] += 1
        return [held[first + n] for n in range(4)]

    def _share_error(self, trial: Trial, algorithm: str, weights: Sequence[int]) -> float:
        number = self._service(algorithm=algorithm)
        addresses = [self._slice(number, part, weight=w) for part, w in enumerate(weights)]
        # Slices are watched in order, so this one shows that the others have arrived.
        write, address = self._inventory.slice("PUT", SINGLE, 1)
        self._inventory.send(write)
        trial.until_reached(SINGLE, address, time.perf_counter())
        trial.until_reached(number, 1, time.perf_counter())
        # Least connections balances what is open, and the rest balance what arrives.
        total = 2000 if algorithm == "least-connections" else _CONNECTIONS
        with ExitStack() as sockets:
            seen = Counter(
                trial.rig.probe(cluster_ip(number), 1)
                if total == _CONNECTIONS
                else trial.rig.hold(cluster_ip(number), sockets)
                for _ in range(total)
            )
        pairs = zip(addresses, weights, strict=True)
        return max(abs(seen[address] / total - weight / sum(weights)) for address, weight in pairs)

    def _service(self, *, algorithm: str = "random", port_ranges: str = "") -> int:
        service = workload.service(number := next(self._numbers))
        service["metadata"]["annotations"]["kproxy/algorithm"] = algorithm
        if port_ranges:
            service["metadata"]["annotations"]["kproxy/port-ranges"] = port_ranges
        self._inventory.send(Write.of("POST", service))
        return number

    def _slice(self, number: int, part: int = 0, *, endpoints: int = 1, weight: int = 1) -> int:
        """Add a slice; return its first address."""
        addresses = self._inventory.addresses.take(endpoints)
        item = workload.endpoint_slice(number, addresses, part)
        item["metadata"]["annotations"]["kproxy/weight"] = str(weight)
        self._inventory.send(Write.of("POST", item))
        return addresses[0]

    @contextmanager
    def _trial(self, *flags: str) -> Iterator[Trial]:
        control_plane = self._inventory.control_plane
        folder = Path(tempfile.mkdtemp(dir=self._scratch))
        source = f"--kubeconfig={control_plane.kubeconfig}"
        with Trial(f"kproxy/{self._setup}", folder, source, _LIMIT_SECONDS, *flags) as trial:
            control_plane.connect(trial.rig.node)
            yield trial


def _verdict(what: str, target: str, reached: object, met: bool) -> Verdict:
    return Verdict(what, target, str(reached), "met" if met else "missed")


def _ratio(what: str, name: str, ours: float, base: float, most: float) -> Verdict:
    reached = f"{ours / base:.2f}× ({quantity(name, ours)} and {quantity(name, base)})"
    return _verdict(what, f"≤ {most:g}×", reached, ours / base <= most)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m hack.benchmarks.balancing")
    parser.add_argument("--setup", choices=SETUPS, default=SETUPS[0], help="for shares and ranges")
    parser.add_argument("--services", type=int, default=10_000, help="0 leaves that part out")
    parser.add_argument("--defaults", nargs="*", default=["round-robin"], help="algorithms")
    parser.add_argument("--baseline", default="", help="a commit to compare plain Services with")
    options = parser.parse_args()
    binaries.require("etcd", "kube-apiserver")
    compileall.compile_dir(kproxy.__path__[0], quiet=1)
    isolation.isolate()
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    missed = False
    with (
        tempfile.TemporaryDirectory(prefix="kproxy-bench-") as scratch,
        ControlPlane(Path(scratch, "control-plane")) as control_plane,
    ):
        bench = Bench(Inventory(control_plane), options.setup, Path(scratch))
        parts = [bench.shares(), bench.ranges()]
        if options.services:
            parts.append(
                bench.defaults(Size(options.services, 2), options.defaults, options.baseline)
            )
        for verdict in (verdict for part in parts for verdict in part):
            print(f"| {' | '.join(verdict)} |", flush=True)
            missed |= verdict.outcome == "missed"
    sys.exit(missed)


if __name__ == "__main__":
    try:
        main()
    except SetupError as error:
        sys.exit(f"benchmarks: {error}")
