"""The memory and CPU time of a process with its children, from /proc."""

import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from hack.testbed import procfs

_TICK = 1 / os.sysconf("SC_CLK_TCK")


def resident_bytes(pid: int) -> int:
    total, command = _status_bytes(pid, "VmRSS"), procfs.read(pid, "cmdline")
    for child in procfs.family(pid)[1:]:
        with suppress(OSError):
            # Between vfork and exec a child shows its parent's memory as its own.
            if procfs.read(child, "cmdline") != command:
                total += _status_bytes(child, "VmRSS")
    return total


def own_peak_bytes(pid: int) -> int:
    return _status_bytes(pid, "VmHWM")


def cpu_seconds(pid: int) -> float:
    """User and system time, with that of running and finished children."""
    seconds = 0.0
    for member in procfs.family(pid):
        with suppress(OSError):
            finished_children = sum(map(int, procfs.stat(member)[13:15])) * _TICK
            seconds += time.clock_gettime(_cpu_clock(member)) + finished_children
    return seconds


def machine_cpu_seconds() -> float:
    user, nice, system, _, _, irq, softirq = map(int, Path("/proc/stat").read_text().split()[1:8])
    return (user + nice + system + irq + softirq) * _TICK


def wait_for_calm(cpu: Callable[[], float], limit: float) -> None:
    """Return once `cpu` grows by under a fifth of a core, or after `limit` seconds."""
    window = min(0.25, limit)
    for _ in range(round(limit / window)):
        before = cpu()
        time.sleep(window)
        if cpu() - before < window / 5:
            return


def _cpu_clock(pid: int) -> int:
    """As clock_getcpuclockid(3), which Python lacks. A few syncs take less than a tick of /proc."""
    return ~pid << 3 | 2


def _status_bytes(pid: int, field: str) -> int:
    _, found, rest = procfs.read(pid, "status").partition(f"{field}:".encode())
    return int(rest.split()[0]) * 1024 if found else 0  # a zombie has no memory
