"""What kproxy does as it exits beside a kube-proxy that has only just started.

As it starts, kube-proxy deletes the chains of its other modes, and with them the way into kproxy's
rules. A running kproxy repairs that, and takes its rules out again once kube-proxy has synced. If
it exits before then, nobody would, and its stale rules would go on serving.
"""

import logging
import time

from kproxy.core.net import Family
from kproxy.errors import KproxyError
from kproxy.kube_proxy import process, rules

log = logging.getLogger(__name__)

# The longest that kube-proxy is expected to take from its start to its first sync.
_START_SECONDS = 600
_POLL_SECONDS = 0.25

_cleaned_up_at: float | None = None


def note_cleanup() -> None:
    """Record that the way into our rules was deleted while the rules themselves stayed."""
    global _cleaned_up_at
    _cleaned_up_at = time.monotonic()


def give_way() -> None:
    """Leave the node to a kube-proxy that is starting or has synced. Our ports must be closed."""
    try:
        synced = [family for family in Family if rules.has_synced(family)]
        for family in Family if len(synced) < len(Family) and _is_starting() else synced:
            rules.close_gates(family)
    except (KproxyError, OSError) as error:
        log.warning("cannot give way to kube-proxy; run --cleanup if it is back: %s", error)


def _is_starting() -> bool:
    if _cleaned_up_at is None or time.monotonic() > _cleaned_up_at + _START_SECONDS:
        return False
    # `kube-proxy --cleanup` deletes the same chains, so wait to see whether one takes our ports.
    deadline = time.monotonic() + process.PORT_RETRY_SECONDS
    while not process.is_running():
        if time.monotonic() > deadline:
            return False
        time.sleep(_POLL_SECONDS)
    return True
