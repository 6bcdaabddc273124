"""Posts Events on a best-effort basis: nothing waits for one, and one that fails is dropped."""

import asyncio
import logging
import time
from datetime import UTC, datetime
from http import HTTPStatus
from typing import NamedTuple

from kproxy.core.objects import Key
from kproxy.sources.api.client import Client
from kproxy.sources.api.errors import ApiError
from kproxy.sources.api.flow_control import Backoff

log = logging.getLogger(__name__)

MAX_QUEUED = 256
MAX_REMEMBERED = 4096
REPEAT_AFTER = 600.0
RETRY = (1.0, 30.0)
ATTEMPTS = 8

# Events carry kube-proxy's name, so that existing filters and alerts match them.
_CONTROLLER = "kube-proxy"
_MAX_NOTE_BYTES = 1024


class _Event(NamedTuple):
    """An Event that waits to be posted."""

    kind: str
    key: Key
    uid: str
    type: str
    reason: str
    message: str


class EventRecorder:
    """Queues Events and posts them in order. Call its methods on the event loop."""

    def __init__(self, client: Client, node_name: str) -> None:
        self._client = client
        self._node_name = node_name
        self._queue: asyncio.Queue[tuple[_Event, datetime]] = asyncio.Queue(MAX_QUEUED)
        self._queued_at: dict[_Event, float] = {}  # oldest first
        self._failing = False

    def service_warning(self, key: Key, uid: str, reason: str, message: str) -> None:
        self._record(_Event("Service", key, uid, "Warning", reason, message))

    def node_event(self, reason: str, message: str, *, warning: bool = False) -> None:
        # `kubectl describe node` finds the Events whose UID is the node's name.
        name, event_type = self._node_name, "Warning" if warning else "Normal"
        self._record(_Event("Node", Key("", name), name, event_type, reason, message))

    async def run(self) -> None:
        while True:
            await self._post(*await self._queue.get())

    def _record(self, event: _Event) -> None:
        now = time.monotonic()
        if event in self._queued_at and now - self._queued_at[event] < REPEAT_AFTER:
            return
        if self._queue.full():
            log.debug("too many Events are waiting; dropping %s for %s", event.reason, event.key)
            return
        self._queue.put_nowait((event, datetime.now(UTC)))
        self._queued_at.pop(event, None)
        self._queued_at[event] = now
        if len(self._queued_at) > MAX_REMEMBERED:
            del self._queued_at[next(iter(self._queued_at))]

    async def _post(self, event: _Event, when: datetime) -> None:
        path = f"/apis/events.k8s.io/v1/namespaces/{event.key.namespace or 'default'}/events"
        body = self._body(event, when)
        backoff = Backoff(*RETRY)
        for attempts_left in reversed(range(ATTEMPTS)):
            try:
                await self._client.post(path, body)
            except ApiError as error:
                if error.status == HTTPStatus.CONFLICT:  # an earlier attempt did arrive
                    break
                if attempts_left and _is_transient(error):
                    await asyncio.sleep(backoff.delay(error.retry_after))
                    continue
                level = logging.DEBUG if self._failing else logging.WARNING
                log.log(level, "cannot post the Event %s: %s", event.reason, error)
                self._failing = True
                return
            break
        self._failing = False

    def _body(self, event: _Event, when: datetime) -> dict[str, object]:
        """The Event's JSON. Long fields are cut, because the API would refuse them."""
        return {
            "apiVersion": "events.k8s.io/v1",
            "kind": "Event",
            "metadata": {"name": f"{event.key.name[:200].rstrip('.-')}.{time.time_ns():x}"},
            "eventTime": when.strftime("%Y-%m-%dT%H:%M:%S.%fZ"),
            "reportingController": _CONTROLLER,
            "reportingInstance": f"{_CONTROLLER}-{self._node_name}"[:128],
            "regarding": {
                "apiVersion": "v1",
                "kind": event.kind,
                "namespace": event.key.namespace,
                "name": event.key.name,
                "uid": event.uid,
            },
            "type": event.type,
            "action": "Proxy",
            "reason": event.reason,
            "note": event.message.encode(errors="replace")[:_MAX_NOTE_BYTES].decode(
                errors="ignore"
            ),
        }


def _is_transient(error: ApiError) -> bool:
    transient = (0, HTTPStatus.UNAUTHORIZED, HTTPStatus.TOO_MANY_REQUESTS)
    return error.status in transient or error.status >= HTTPStatus.INTERNAL_SERVER_ERROR
