"""Kernel settings. One that cannot be set is a warning: containers often have them read-only."""

import logging
import os
from pathlib import Path

from kproxy.config.settings import Conntrack
from kproxy.host import modules

log = logging.getLogger(__name__)

_SYSCTLS = Path("/proc/sys")
_HASHSIZE = Path("/sys/module/nf_conntrack/parameters/hashsize")
_ROUTE_LOCALNET = "net/ipv4/conf/all/route_localnet"
_OOM_SCORE_ADJ = Path("/proc/self/oom_score_adj")

# Scaling by CPUs stops here, or a large machine would spend gigabytes on the table.
_MAX_SCALED_ENTRIES = 1 << 20
_ENTRIES_PER_BUCKET = 4


def read_sysctl(name: str) -> int | None:
    """A sysctl such as `net/ipv4/ip_forward`, or None if it cannot be read."""
    return _read(_SYSCTLS / name)


def conntrack_usage() -> tuple[int, int] | None:
    """The entries in use and their limit, where 0 is none. None if conntrack is not loaded."""
    used, limit = (read_sysctl(f"net/netfilter/nf_conntrack_{name}") for name in ("count", "max"))
    return None if used is None or limit is None else (used, limit)


def tune_conntrack(settings: Conntrack) -> None:
    prefix = "net/netfilter/nf_conntrack_"
    # After a boot, these settings do not exist until something has used conntrack.
    if not (_SYSCTLS / f"{prefix}max").exists():
        try:
            modules.load_conntrack()
        except OSError as error:
            log.warning("cannot load the module nf_conntrack_netlink: %s", error.strerror)
    if settings.max_per_core:
        scaled = settings.max_per_core * (os.cpu_count() or 1)
        entries = max(min(scaled, _MAX_SCALED_ENTRIES), settings.min)
        if _raise_to(_SYSCTLS / f"{prefix}max", entries):
            _raise_to(_HASHSIZE, entries // _ENTRIES_PER_BUCKET)
    wanted = {
        "tcp_timeout_established": settings.tcp_established_timeout,
        "tcp_timeout_close_wait": settings.tcp_close_wait_timeout,
        "tcp_be_liberal": settings.tcp_be_liberal,
        "udp_timeout": settings.udp_timeout,
        "udp_timeout_stream": settings.udp_stream_timeout,
    }
    for name, value in wanted.items():
        if value:
            # Less than a second must not round down to no time at all.
            _set(_SYSCTLS / f"{prefix}{name}", max(int(value), 1))


def enable_route_localnet() -> None:
    """Let a packet sent to 127.0.0.1 leave the node once it is translated."""
    _set(_SYSCTLS / _ROUTE_LOCALNET, 1)


def disable_route_localnet() -> None:
    _set(_SYSCTLS / _ROUTE_LOCALNET, 0)


def enable_strict_arp() -> None:
    """Have each interface answer ARP only for its own addresses, and ask only from them."""
    _set(_SYSCTLS / "net/ipv4/conf/all/arp_ignore", 1)
    _set(_SYSCTLS / "net/ipv4/conf/all/arp_announce", 2)


def set_oom_score(value: int) -> None:
    _set(_OOM_SCORE_ADJ, value)


def _read(path: Path) -> int | None:
    try:
        return int(path.read_text())
    except (OSError, ValueError):
        return None


def _raise_to(path: Path, value: int) -> bool:
    """Raise a limit. It is never lowered, because someone may have raised it for a reason."""
    return (_read(path) or 0) >= value or _set(path, value)


def _set(path: Path, value: int) -> bool:
    if _read(path) == value:
        return True
    try:
        with path.open("r+") as file:
            file.write(f"{value}\n")
    except OSError as error:
        log.warning("cannot set %s to %d: %s; carrying on without", path, value, error.strerror)
        return False
    log.debug("set %s to %d", path, value)
    return True
