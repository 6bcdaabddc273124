"""Logs an outage once, however many watches meet it and however often they retry."""

import logging
from http import HTTPStatus

from kproxy.sources.api.errors import ApiError

log = logging.getLogger(__name__)


class OutageLog:
    """Warns once for each cause of an outage, and says when it is over.

    Errors that pass at once are routine, and get no warning: load balancers cut watches, and a
    server that is starting answers 403 and then 410.
    """

    def __init__(self, server: str) -> None:
        self._server = server
        # The causes of each resource's failures since it last worked.
        self._causes: dict[str, set[str]] = {}
        self._reported: set[str] = set()

    def failed(self, resource: str, error: ApiError, *, at_once: bool) -> None:
        cause = _cause(resource, error)
        met = self._causes.setdefault(resource, set())
        if (at_once or cause in met) and cause not in self._reported:
            self._reported.add(cause)
            log.warning("%s (still trying to follow %s)", error, resource)
        else:
            log.debug("following %s: %s", resource, error)
        met.add(cause)

    def recovered(self, resource: str) -> None:
        self._causes.pop(resource, None)
        if self._reported and not self._causes:
            self._reported.clear()
            log.info("following the API server at %s again", self._server)


def _cause(resource: str, error: ApiError) -> str:
    """A key that is equal for errors with the same remedy, so that they are logged once."""
    if error.status == HTTPStatus.FORBIDDEN:
        return f"no right to {resource}"
    _, _, advice = str(error).rpartition(";")
    return str(error.status or advice)
