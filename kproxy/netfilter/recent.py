"""The lists of iptables' `recent` match, in the network namespace of the calling thread."""

import os
import re
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from kproxy.core.net import format_ip, parse_ip

_LISTS = Path("/proc/thread-self/net/xt_recent")
_ENTRY = re.compile(r"^src=(\S+) ttl: \d+ last_seen: (\d+)", re.MULTILINE)
_CLOCK_MONOTONIC_COARSE = 6
# A 32-bit kernel's count of ticks wraps here.
_WRAP = 1 << 32


def has_lists() -> bool:
    return any(_LISTS.glob("*"))


def exists(name: str) -> bool:
    """A list exists for as long as some rule names it."""
    return (_LISTS / name).exists()


def ages(name: str) -> dict[bytes, float]:
    """The seconds since each address in a list was last seen; none if there is no such list."""
    try:
        entries = _ENTRY.findall((_LISTS / name).read_text())
    except FileNotFoundError:
        return {}
    # The list gives times in kernel ticks. The coarse clock moves once a tick, and times(2) gives
    # the count of ticks, rounded down to a hundredth of a second.
    tick = time.clock_getres(_CLOCK_MONOTONIC_COARSE)
    now = (os.times().elapsed + 0.01) / tick + 1
    return {parse_ip(ip): (now - int(seen)) % _WRAP * tick for ip, seen in entries}


def edit(name: str, *, add: Iterable[bytes], remove: Iterable[bytes]) -> None:
    """Remove addresses from a list, if it exists, and note others as just seen, in order."""
    with suppress(FileNotFoundError), (_LISTS / name).open("r+b", buffering=0) as entries:
        for sign, ips in (("-", remove), ("+", add)):
            for ip in ips:
                entries.seek(0)  # The kernel takes one command at a time, and only at the start.
                entries.write(f"{sign}{format_ip(ip)}\n".encode())
