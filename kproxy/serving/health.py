"""The health port: /healthz, /livez and /readyz."""

import json
import time
from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from typing import Protocol

from kproxy.metrics.daemon import Metrics
from kproxy.serving.messages import NOT_FOUND, Request, Response, respond
from kproxy.sync.sync_loop import SyncLoop

_NEVER = "0001-01-01T00:00:00Z"


class Thread(Protocol):
    """A worker thread, which makes the proxy unhealthy if it hangs."""

    def busy_seconds(self) -> float:
        """How long it has been at its current step."""


class Health:
    """Answers the health port.

    The proxy is healthy unless some work has waited for `timeout` seconds, so an idle proxy is
    healthy. Losing the API server does not count, as a restart would not bring it back. Until the
    first sync the node may have no rules, so /healthz and /readyz also wait for that.
    """

    def __init__(
        self,
        loops: Sequence[SyncLoop],
        threads: Sequence[Thread],
        timeout: float,
        node_eligible: Callable[[], bool],
        metrics: Metrics,
    ) -> None:
        self._loops, self._threads, self._timeout = loops, threads, timeout
        self._node_eligible, self._metrics = node_eligible, metrics

    def healthy(self) -> bool:
        return all(map(self._keeps_up, self._loops))

    def handle(self, request: Request) -> Response:
        match request.path:
            case "/healthz":
                eligible = self._node_eligible()
                response = self._report(eligible and self._has_synced(), nodeEligible=eligible)
                self._metrics.healthz.labels(response.status).inc()
            case "/livez":
                response = self._report(True)
                self._metrics.livez.labels(response.status).inc()
            case "/readyz":
                response = self._report(self._has_synced())
            case _:
                response = NOT_FOUND
        return response

    def _has_synced(self) -> bool:
        return all(loop.first_sync.is_set() for loop in self._loops)

    def _keeps_up(self, loop: SyncLoop) -> bool:
        waited = time.monotonic() - loop.waiting_since if loop.waiting_since else 0
        return max(waited, *(each.busy_seconds() for each in self._threads)) < self._timeout

    def _report(self, condition: bool, **extra: bool) -> Response:
        now, healthy = time.time(), self.healthy()
        good = healthy and condition
        latest = max(loop.last_synced or 0 for loop in self._loops)
        body = {
            "lastUpdated": _timestamp(now if good else latest),
            "currentTime": _timestamp(now),
            **extra,
            "healthy": healthy,
            "status": {
                loop.family: {
                    "lastUpdated": _timestamp(loop.last_synced),
                    "healthy": self._keeps_up(loop),
                }
                for loop in self._loops
            },
        }
        text = json.dumps(body, separators=(",", ":"))
        return respond(text.encode(), "application/json", 200 if good else 503)


def _timestamp(seconds: float | None) -> str:
    if not seconds:
        return _NEVER
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
