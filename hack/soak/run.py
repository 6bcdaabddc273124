"""The course of a run."""

import os
import random
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from hack.soak import faults, surges
from hack.soak.crowd import Crowd
from hack.soak.faults import Fault, Scene
from hack.soak.footprint import Footprint
from hack.soak.policies import denied_client
from hack.soak.report import Report, Surge, Usage, say
from hack.testbed import rules, wait
from hack.testbed.background import Background
from hack.testbed.cluster import Cluster
from hack.testbed.control_plane import ControlPlane
from hack.testbed.proxy import UNSET, AnySetup, Implementation, Proxy
from hack.testbed.workload import Workload

_CHECKS_PER_HALF = 10
_MIN_SECONDS_PER_CHECK = 10
_FAULTS_PER_HALF = 60
_HEALTH_PROBES_PER_SECOND = 5
# kproxy hands freed memory back every half minute.
_SHRINK_SECONDS = 45
_WARM_UP_SIZE = 1000


class Options(NamedTuple):
    seconds: float = 1200
    seed: int = 0
    setup: AnySetup = UNSET
    rate: float = 1200
    churn: float = 20
    services: int = 20
    endpoint_health: str = "retry"
    turnover: int = 15_000
    backlog: int = 5_000
    flows: int = 200_000


def soak(control_plane: ControlPlane, options: Options, folder: Path) -> Report:
    """kproxy is restarted only in the first half, so that a leak has the second to show in."""
    chance, report = random.Random(options.seed), Report()
    flags = (*faults.FLAGS, f"--endpoint-health={options.endpoint_health}")
    with Cluster(control_plane, Implementation.KPROXY, options.setup, folder, flags) as cluster:
        workload = Workload(cluster, options.seed, options.services)
        with (
            workload.stream(options.rate) as stream,
            denied_client(cluster, stream, report) as denied,
            workload.churn(options.churn) as churn,
        ):
            probes = Background(lambda: _probe(cluster.proxy, report), _HEALTH_PROBES_PER_SECOND)
            scene = Scene(cluster, workload, stream, churn, probes, chance, report)
            _gather_threads()
            started = time.monotonic()
            _half(scene, [*faults.RESTARTS, *faults.OTHERS], options.seconds / 2)
            report.usage.clear()
            with probes:
                _check(scene)
                _half(scene, faults.OTHERS, options.seconds / 2)
                with churn.paused(), denied.paused():
                    _surges(scene, options, flags)
            report.seconds = time.monotonic() - started
        report.ejections = cluster.proxy.log.read_text().count("WARNING ejected")
        report.made, report.lost, report.excused = stream.made, stream.lost, stream.excused
        report.changes = workload.changes
    return report


def _gather_threads() -> None:
    """Spread over busy cores, threads spend most of their time handing the interpreter round.

    The main thread stays free, because kproxy and the API server inherit its settings.
    """
    core = min(os.sched_getaffinity(0))
    for thread in threading.enumerate():
        if thread.native_id and thread is not threading.main_thread():
            os.sched_setaffinity(thread.native_id, {core})
            os.sched_setscheduler(thread.native_id, os.SCHED_BATCH, os.sched_param(0))


def _half(scene: Scene, choices: Sequence[Fault], seconds: float) -> None:
    deck = _deal(scene.chance, choices)
    between_checks = max(seconds / _CHECKS_PER_HALF, _MIN_SECONDS_PER_CHECK)
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        next_check = min(time.monotonic() + between_checks, end)
        while time.monotonic() < next_check:
            fault = next(deck)
            lost = len(scene.stream.lost)
            say(fault.__name__)
            fault(scene)
            scene.report.faults[fault.__name__] += 1
            scene.stream.lap()
            time.sleep(seconds / _FAULTS_PER_HALF / 2)
            if len(scene.stream.lost) > lost:
                say(f"lost: {scene.stream.lost[lost]}")
        _check(scene)


def _surges(scene: Scene, options: Options, flags: Sequence[str]) -> None:
    """A new process meets them all, with a series for each Service so that those can leak too."""
    cluster, report = scene.cluster, scene.report
    sizes = {
        surges.turnover: options.turnover,
        surges.backlog: options.backlog,
        surges.udp_churn: options.flows,
    }
    if not any(sizes.values()):
        return
    with scene.probes.paused():
        cluster.proxy.restart(*flags, "--service-metrics")
    cluster.sync()
    scene.stream.lap()
    crowd = Crowd(cluster.api, scene.chance)
    for surge, size in sizes.items():
        if size:
            say(surge.__name__)
            report.surges[surge.__name__] = _surge(cluster, partial(surge, scene, crowd), size)
            report.differences.append(rules.differences(cluster.proxy))


def _surge(cluster: Cluster, load: Callable[[int], None], size: int) -> Surge:
    """Python keeps the pages of its peak for reuse, so only a repeat shows a leak of memory."""
    before = Footprint.of(cluster.proxy)
    load(min(size, _WARM_UP_SIZE))
    cluster.sync()
    baseline = before._replace(mebibytes=Footprint.of(cluster.proxy).mebibytes)
    load(size)
    cluster.sync()
    return Surge(before, baseline, _after_shrinking(cluster.proxy, baseline))


def _after_shrinking(proxy: Proxy, start: Footprint) -> Footprint:
    with suppress(TimeoutError):  # The report says what has stayed.
        wait.until(
            lambda: not Footprint.of(proxy).grown_since(start), "a return", timeout=_SHRINK_SECONDS
        )
    return Footprint.of(proxy)


def _deal(chance: random.Random, choices: Sequence[Fault]) -> Iterator[Fault]:
    """Every fault comes once before any comes again."""
    while True:
        yield from chance.sample(choices, len(choices))


def _check(scene: Scene) -> None:
    proxy, report = scene.cluster.proxy, scene.report
    with scene.churn.paused():
        scene.cluster.sync()
        report.differences.append(rules.differences(proxy))
        usage = Usage(
            proxy.metric("process_resident_memory_bytes") / 2**20,
            int(proxy.metric("process_open_fds")),
        )
    report.usage.append(usage)
    say(
        f"{scene.stream.made:,} made, {len(scene.stream.lost)} lost, "
        f"rules {'differ' if report.differences[-1] else 'right'}, "
        f"{usage.mebibytes:.1f} MiB, {usage.descriptors} descriptors"
    )


def _probe(proxy: Proxy, report: Report) -> None:
    with report.timing("/livez answered"):
        report.not_live += proxy.health("/livez").status != 200
