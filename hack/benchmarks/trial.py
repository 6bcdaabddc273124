"""One proxy on a node of its own, and the wait for packets to show what it has done."""

import os
import signal
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Self

from hack.benchmarks import usage
from hack.benchmarks.rig import CLUSTER_CIDRS, Rig
from hack.benchmarks.workload import cluster_ip, ingress_ip
from hack.testbed import procfs
from hack.testbed.proxy import Implementation, Proxy, setup_named

# A probe takes about 0.1 ms of CPU, which the proxy and the API server must not lack.
# The pause grows with the wait, so that it adds about 1% to a long one.
_MIN_PAUSE, _MAX_PAUSE, _PAUSE_SHARE = 0.0002, 0.02, 0.02
_MEMORY_PERIOD = 0.02
_SURELY_SILENT = 0.02


class OverLimitError(Exception):
    """The proxy took longer than the time limit."""


class Trial:
    def __init__(self, peer: str, folder: Path, source: str, limit: float, *flags: str) -> None:
        implementation, setup = peer.split("/")
        self.rig = Rig()
        self.proxy = Proxy(
            self.rig.node, Implementation(implementation), setup_named(setup), folder, source
        )
        self._flags = (f"--cluster-cidr={CLUSTER_CIDRS}", *flags)
        self._limit = limit
        self._peak_bytes = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self.rig:
            if hasattr(self.proxy, "process") and self.proxy.process.running:
                self._kill()

    def start(self, expected: Mapping[str, int]) -> float:
        """Seconds until each ClusterIP reaches an address at least as new as given."""
        started = ended = time.perf_counter()
        self.proxy.start(*self._flags)
        for ip, address in expected.items():
            ended = self._until(partial(self._reaches, ip, address), started)
        return ended - started

    def until_reached(self, number: int, address: int, started: float) -> float:
        """When a connection to a Service first reached this address or a newer one."""
        return self._until(partial(self._reaches, cluster_ip(number), address), started)

    def until_balanced_to(self, number: int, address: int, started: float) -> float:
        """The same for an outside client of the Service's load balancer."""
        reaches = partial(self._reaches, ingress_ip(number), address, from_outside=True)
        return self._until(reaches, started)

    def until_gone(self, number: int, started: float) -> float:
        """When a connection first reached no endpoint."""
        probe = partial(self.rig.probe, cluster_ip(number))
        while True:
            ended = self._until(lambda: not probe(0), started)
            if not probe(_SURELY_SILENT):  # otherwise that one was only late
                return ended

    def settle(self, limit: float) -> None:
        """Let the proxy finish whatever follows a sync."""
        usage.wait_for_calm(self.cpu_seconds, limit)

    def cpu_seconds(self) -> float:
        self.proxy.process.check_running()
        return usage.cpu_seconds(self.proxy.process.pid)

    def resident_bytes(self) -> int:
        self.proxy.process.check_running()
        resident = usage.resident_bytes(self.proxy.process.pid)
        self._peak_bytes = max(self._peak_bytes, resident)
        return resident

    def peak_bytes(self) -> int:
        return max(self._peak_bytes, usage.own_peak_bytes(self.proxy.process.pid))

    def _reaches(self, ip: str, address: int, *, from_outside: bool = False) -> bool:
        return self.rig.probe(ip, _MIN_PAUSE, from_outside=from_outside) >= address

    def _until(self, condition: Callable[[], bool], started: float) -> float:
        sampled = time.perf_counter()
        while not condition():
            now = time.perf_counter()
            if now - started > self._limit:
                raise OverLimitError
            # Only long waits pay for this, and only they give a child process time to grow.
            if now - sampled > _MEMORY_PERIOD:
                self.resident_bytes()
                sampled = now
            time.sleep(min(max((now - started) * _PAUSE_SHARE, _MIN_PAUSE), _MAX_PAUSE))
        return time.perf_counter()

    def _kill(self) -> None:
        """An `nft` or `iptables-restore` left running would slow the next peer down."""
        process = self.proxy.process
        process.send_signal(signal.SIGSTOP)
        children = procfs.family(process.pid)[1:]
        for child in children:
            with suppress(ProcessLookupError):
                os.kill(child, signal.SIGKILL)
        process.kill()
        for child in children:
            with suppress(ChildProcessError):  # orphans are ours, as the namespace's first process
                os.waitpid(child, 0)
