"""Logs an outage once, however many watches meet it and however often they retry."""

import logging
from http import HTTPStatus

from kproxy.sources.api.faults import ApiError

log = logging.getLogger(__name__)


class OutageLog:
    def __init__(self, server: str) -> None:
        self._server = server
        self._failing: set[str] = set()
        self._reported: set[tuple[int, str]] = set()

    def failed(self, resource: str, error: ApiError) -> None:
        # Each missing right needs its own line. Otherwise the advice follows the last semicolon.
        forbidden = error.status == HTTPStatus.FORBIDDEN
        advice = "" if error.status else str(error).rpartition(";")[2]
        cause = error.status, resource if forbidden else advice
        level = logging.DEBUG if cause in self._reported else logging.WARNING
        log.log(level, "%s (still trying to follow %s)", error, resource)
        self._reported.add(cause)
        self._failing.add(resource)

    def recovered(self, resource: str) -> None:
        self._failing.discard(resource)
        if self._reported and not self._failing:
            self._reported.clear()
            log.info("following the API server at %s again", self._server)
