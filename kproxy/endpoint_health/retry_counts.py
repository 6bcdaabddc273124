"""How often each connection has been retried. That bounds its retries, and spaces them out."""

from typing import NamedTuple

from kproxy.core.flows import Connection

_REMEMBERED_SECONDS, _MAX_CONNECTIONS = 20, 8192


class Retried(NamedTuple):
    """A connection's number of retries, and the monotonic time of the last."""

    times: int = 0
    at: float = 0


class RetryCounts:
    """The connections that were retried lately, oldest first."""

    def __init__(self) -> None:
        self._retried: dict[Connection, Retried] = {}

    def of(self, connection: Connection, now: float) -> Retried:
        found = self._retried.get(connection)
        return found if found and now - found.at < _REMEMBERED_SECONDS else Retried()

    def add(self, connection: Connection, now: float) -> None:
        times = self.of(connection, now).times + 1
        self._retried.pop(connection, None)
        self._retried[connection] = Retried(times, now)
        while True:
            oldest = next(iter(self._retried))
            if self.of(oldest, now).times and len(self._retried) <= _MAX_CONNECTIONS:
                return
            del self._retried[oldest]
