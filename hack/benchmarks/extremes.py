"""Scenarios for kproxy alone: very many Services, a very wide one, and traffic metrics."""

import itertools
import json
import time
from collections.abc import Iterator
from pathlib import Path

from hack.benchmarks import workload
from hack.benchmarks.changes import Changes
from hack.benchmarks.comparison import CHECKED_SERVICES, health_checks, record_memory
from hack.benchmarks.inventory import SINGLE, WIDE
from hack.benchmarks.results import Figure
from hack.benchmarks.session import Session
from hack.benchmarks.trial import Trial
from hack.benchmarks.workload import Addresses, Shape, Size
from hack.benchmarks.writer import Write, Writer

# How many of the Services have traffic, for a scrape.
IN_USE = 200


def wide_service(session: Session, peer: str) -> None:
    inventory, endpoints = session.inventory, session.options.wide_endpoints
    deployment = inventory.deploy(WIDE, endpoints)
    with (
        session.measuring(f"{Size(1, endpoints)} in one Service", peer) as record,
        session.trial(peer) as trial,
    ):
        with session.limited(record, "cold"):
            record("cold", Figure(trial.start({workload.cluster_ip(WIDE): 1})))
        trial.settle(session.options.budget)
        with Writer(inventory.control_plane) as writer:
            changes = Changes(trial, inventory, writer)
            for name, samples in [
                ("update", changes.update()),
                ("wide", changes.one_of_many(deployment)),
            ]:
                with session.limited(record, name):
                    record(name, Figure.median(session.take(samples, share=0.5, least=3)))
    inventory.send(Write.of("DELETE", workload.service(WIDE)), *deployment.slices("DELETE"))


def many_ports(session: Session, peer: str) -> None:
    """How long a Service with very many ports holds up the rest, as it comes, changes and goes."""
    inventory, shape = session.inventory, Shape(2, ports=session.options.ports)
    service = workload.service(WIDE, shape)
    slices = [workload.endpoint_slice(WIDE, inventory.addresses.take(2), 0, shape) for _ in "12"]
    steps = [("POST", slices[0]), ("POST", service), ("PUT", slices[1]), ("DELETE", service)]
    with (
        session.measuring(f"1x{shape.ports} ports", peer) as record,
        session.trial(peer) as trial,
        Writer(inventory.control_plane) as writer,
    ):
        with session.limited(record, "cold"):
            trial.start({workload.cluster_ip(SINGLE): 1})
        delays, updates = [], Changes(trial, inventory, writer).update()
        with session.limited(record, "stall"), health_checks(trial) as answers:
            for step in steps:
                writer.send(Write.of(*step))
                delays += session.take(updates, share=0.2, least=3)
        record("stall", Figure(max(delays), len(delays)))
        if answers:
            record("health", Figure(max(answers), len(answers)))
    inventory.send(Write.of("DELETE", slices[1]))


def many_services(session: Session, peer: str) -> None:
    for size in session.options.manifest_sizes:
        manifests = _manifests(session, size)
        with (
            session.measuring(f"{size} from manifests", peer) as record,
            session.trial(peer, manifests=manifests) as trial,
        ):
            with session.limited(record, "cold"):
                record("cold", Figure(_start(trial, size)))
            trial.settle(session.options.budget)
            record_memory(record, trial)


def service_metrics(session: Session, peer: str) -> None:
    size = session.options.manifest_sizes[0]
    manifests = _manifests(session, size)
    with (
        session.measuring(f"{size} with Service metrics", peer) as record,
        session.trial(peer, manifests=manifests) as off,
        session.trial(peer, "--service-metrics", manifests=manifests) as on,
    ):
        for trial in (off, on):
            with session.limited(record, "cold"):
                _start(trial, size)
            # The counting rules follow those of the Services.
            trial.proxy.wait_ready()
            trial.settle(session.options.budget)
        # Two nodes take turns, so that the machine's moods fall on both alike.
        ips = [workload.cluster_ip(number) for number in size.spread(IN_USE)]
        for ip in ips:
            on.rig.time_connect(ip)
        for name, time_off, time_on in [
            ("connect", off.rig.time_connect, on.rig.time_connect),
            ("packet", off.rig.time_packet, on.rig.time_packet),
        ]:
            pairs = session.take(((time_off(ip), time_on(ip)) for ip in itertools.cycle(ips)), 0.3)
            record(f"{name}_off", Figure.median([seconds for seconds, _ in pairs]))
            record(f"{name}_on", Figure.median([seconds for _, seconds in pairs]))
        record(
            "scrape", Figure.median(session.take(_scrapes(on, len(set(ips))), share=0.3, least=3))
        )


def _scrapes(trial: Trial, in_use: int) -> Iterator[float]:
    while True:
        started = time.perf_counter()
        text = trial.proxy.metrics().text
        seconds = time.perf_counter() - started
        series = text.count("\nkproxy_service_connections_total{")
        # The Services by which the start was checked have had traffic too.
        if not in_use <= series <= in_use + CHECKED_SERVICES:
            raise RuntimeError(f"a scrape showed {series} Services, with {in_use} in use")
        yield seconds


def _start(trial: Trial, size: Size) -> float:
    return trial.start(dict.fromkeys(map(workload.cluster_ip, size.spread(CHECKED_SERVICES)), 1))


def _manifests(session: Session, size: Size) -> Path:
    """One JSON List, as `kubectl get -o json` gives."""
    path, addresses = session.scratch / f"{size}.json", Addresses()
    items = [session.inventory.node]
    for number in range(size.services):
        items.append(workload.service(number))
        items.append(workload.endpoint_slice(number, addresses.take(size.endpoints)))
    path.write_text(json.dumps({"apiVersion": "v1", "kind": "List", "items": items}))
    return path
