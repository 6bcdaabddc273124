"""Checks up front for the one privilege that everything else needs."""

import re
from pathlib import Path

from kproxy.errors import KproxyError

_CAP_NET_ADMIN = 12


def require_net_admin() -> None:
    effective = re.search(r"^CapEff:\s*(\w+)", Path("/proc/self/status").read_text(), re.MULTILINE)
    if effective and not int(effective[1], 16) >> _CAP_NET_ADMIN & 1:
        raise KproxyError(
            "not allowed to change the rules; run as root, or grant the capability NET_ADMIN"
        )
