"""Keeps a sink up to date with one kind: list once, then watch from where the list ended."""

import asyncio
import logging
import random
import time
from collections.abc import Callable, Iterator
from contextlib import aclosing, contextmanager
from http import HTTPStatus
from typing import NamedTuple

from kproxy.core.objects import ApiObject, Key
from kproxy.sources.api import errors
from kproxy.sources.api.answer import Answer
from kproxy.sources.api.client import Client, Query
from kproxy.sources.api.errors import ApiError, RelistNeeded, TimedOut, Unreachable
from kproxy.sources.api.flow_control import Backoff, Retries
from kproxy.sources.api.formats.base import Event, MalformedResponse, Status, Undecodable
from kproxy.sources.api.listing import CACHED, LATEST, read_list, warn_undecodable
from kproxy.sources.api.outage import OutageLog
from kproxy.sources.api.resources import Resource
from kproxy.sources.base import Sink

log = logging.getLogger(__name__)

_STREAMING_LIST = {"sendInitialEvents": "true", "resourceVersionMatch": "NotOlderThan"}
# On the bookmark that follows the objects of a streaming list.
_END_ANNOTATION = "k8s.io/initial-events-end"
_SHORTEST_WATCH = 0.5
# After so many watches in a row have failed at one resourceVersion, that version is given up.
_TRIES_AT_ONE_VERSION = 3
# These statuses are about the client and not the resourceVersion, so a new list would not help.
_ABOUT_THE_CLIENT = (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN, HTTPStatus.TOO_MANY_REQUESTS)


class Timing(NamedTuple):
    """A reflector's timeouts and delays, in seconds. Each pair is a shortest and a longest."""

    # How long the server is asked to keep a watch open, as in client-go.
    watch: tuple[int, int] = (300, 600)
    # A quiet watch looks the same as one whose server has died behind a gateway. So a watch is
    # closed after this long without an event, and the next one gets this as its timeout: a live
    # server shows itself by ending it on time. Bookmarks come each minute, so a kind that changes
    # is never quiet.
    quiet_watch: tuple[int, int] = (90, 110)
    # Over HTTP/1.1 nothing else finds a dead connection, so every watch is this short.
    http1_watch: tuple[int, int] = (45, 50)
    # How late the server may be in ending a watch.
    grace: float = 5
    # A watch that stays open for this long ends an outage.
    recovery: float = 1
    retry: tuple[float, float] = (0.25, 15)
    retry_absent: tuple[float, float] = (60, 600)
    # How long a streaming list may pause before its end.
    streaming_pause: float = 10
    # A list that takes longer than this is reported.
    slow_list: float = 10
    # With no newer resourceVersion for this long, the server is asked whether etcd was restored.
    restore_check: float = 60


class Reflector:
    """Lists and watches one resource into a sink, as client-go's Reflector does into a store."""

    def __init__(
        self,
        client: Client,
        resource: Resource,
        sink: Sink,
        outages: OutageLog,
        retries: Retries,
        resumed: asyncio.Event,
        timing: Timing,
    ) -> None:
        """`resumed` is set whenever a watch opens after a fault."""
        self.resource = resource
        # The resourceVersion that the next watch starts from.
        self.version = CACHED
        self._client = client
        self._sink = sink
        self._outages = outages
        self._retries = retries
        self._resumed = resumed
        self._timing = timing
        # The resourceVersion of each object delivered, by "namespace/name": one string is half
        # the size of a Key.
        self._delivered: dict[str, str] = {}
        # During a list, the delivered objects that it has not yet included. Any left were deleted.
        self._unseen: set[str] = set()
        self._must_list = True
        self._listed = False
        self._absent = False
        self._last_contact = time.monotonic()
        # Whether a watch is open, and known to work.
        self._watching = False
        # Whether the last watch brought no event.
        self._quiet = False
        # How many watches in a row have failed since `version` last changed.
        self._failures = 0

    def staleness(self) -> float:
        """Seconds since the server last showed that we are up to date."""
        return 0 if self._absent else time.monotonic() - self._up_to_date_at()

    def forget_versions(self) -> None:
        """Start from a new list, and deliver all of it: the server may reuse its versions."""
        self.version, self._must_list = CACHED if self._absent else LATEST, True
        self._delivered = dict.fromkeys(self._delivered, "")

    def _up_to_date_at(self) -> float:
        # An open watch with no events is up to date for as long as its connection shows life.
        watching = self._watching and not self._must_list
        return max(self._last_contact, self._client.alive_at if watching else 0)

    async def run(self) -> None:
        absent_backoff = Backoff(*self._timing.retry_absent)
        while True:
            try:
                await self._follow()
            except ApiError as error:
                if self._is_absent(error):
                    self._mark_absent(error)
                    await asyncio.sleep(absent_backoff.delay())
                    continue
                if older := self.resource.for_older_server(error.status):
                    self.resource = older
                    continue
                if isinstance(error, RelistNeeded) or self._failures >= _TRIES_AT_ONE_VERSION:
                    self._schedule_relist()
                at_once = not self._listed or isinstance(error, TimedOut)
                self._outages.failed(self.resource.name, error, at_once=at_once)
                await self._retries.wait(error.retry_after)
            else:
                self._recovered()

    async def _follow(self) -> None:
        """List if need be, and then watch until the watch ends."""
        if self._must_list and self._client.streams_lists:
            await self._stream_list()
        if self._must_list:
            await self._list()
        await self._watch({})

    async def _list(self) -> None:
        self._unseen = set(self._delivered)
        with _after(self._timing.slow_list, self._report_slow_list):
            version = await read_list(self._client, self.resource, self.version, self._update)
        self._end_list(version)

    def _report_slow_list(self) -> None:
        error = ApiError(
            f"the API server at {self._client.server} has not sent the whole list in "
            f"{self._timing.slow_list:g} s, and the rules wait for it; "
            "check the server's load and any proxy in front of it"
        )
        self._outages.failed(self.resource.name, error, at_once=True)

    async def _stream_list(self) -> None:
        """List and then watch in one request. If the server cannot, `_must_list` stays set."""
        self._unseen = set(self._delivered)
        try:
            await self._watch(_STREAMING_LIST)
        except ApiError as error:
            if not self._must_list or error.retry_after or isinstance(error, Unreachable):
                raise
            log.debug("no streaming list of %s: %s", self.resource.name, error)

    def _recovered(self) -> None:
        self._retries.recovered()
        self._outages.recovered(self.resource.name)

    def _schedule_relist(self) -> None:
        # If a list has failed too, the server cannot serve anything from our version.
        if self._must_list:
            self.forget_versions()
        self._must_list, self._failures = True, 0

    def _is_absent(self, error: ApiError) -> bool:
        # A 403 counts only before the first list, because a starting server forbids everything.
        forbidden = error.status == HTTPStatus.FORBIDDEN and self.version == CACHED
        return self.resource.optional and (forbidden or error.status == HTTPStatus.NOT_FOUND)

    def _mark_absent(self, error: ApiError) -> None:
        if not self._absent:
            # An old server's roles lack the right too, so a 403 need not be anyone's mistake.
            text = "going without %s, as is normal before Kubernetes 1.33: %s"
            log.info(text, self.resource.name, error)
        self._outages.recovered(self.resource.name)
        self._unseen = set(self._delivered)
        self._end_list(CACHED)
        self._absent = self._must_list = True

    def _end_list(self, version: str) -> None:
        self._absent, self._must_list, self.version = False, False, version
        self._last_contact = time.monotonic()
        gone, self._unseen = self._unseen, set()
        for name in gone:
            self._delete(name)
        if not self._listed:
            self._listed = True
            self._sink.listed(self.resource.kind)

    async def _watch(self, options: Query) -> None:
        timing, http2 = self._timing, self._client.uses_http2
        silence = random.randint(*(timing.quiet_watch if http2 else timing.http1_watch))
        seconds = random.randint(*timing.watch) if http2 and not self._quiet else silence
        query = {**self.resource.selectors, **options, "timeoutSeconds": str(seconds)}
        query |= {"resourceVersion": self.version, "allowWatchBookmarks": "true"}
        opened_at = None
        try:
            async with self._client.watch(self.resource.path, query) as answer:
                opened_at = time.monotonic()
                await self._read_events(answer, silence + timing.grace, seconds > silence)
            if time.monotonic() - opened_at < _SHORTEST_WATCH:
                raise errors.malformed_response(self._client.server, "a watch that ended at once")
        except ApiError as error:
            if not self._must_list and self._may_be_about_the_version(error, opened_at):
                self._failures += 1
            raise
        self._failures = 0

    def _may_be_about_the_version(self, error: ApiError, opened_at: float | None) -> bool:
        """Whether a watch from another resourceVersion might not have failed like this."""
        if error.status:
            return error.status not in _ABOUT_THE_CLIENT
        if opened_at is None:
            return False
        # Load balancers routinely cut a watch that has been idle for a while.
        was_cut = isinstance(error, Unreachable) and not isinstance(error, TimedOut)
        return not (was_cut and time.monotonic() - opened_at > self._timing.recovery)

    async def _read_events(self, answer: Answer, silence: float, may_be_quiet: bool) -> None:
        def event_timeout() -> float:
            return self._timing.streaming_pause if self._must_list else silence

        def stayed_open() -> None:
            self._watching = True
            self._recovered()

        if self._retries.failing:
            self._resumed.set()
        self._retries.reconnected()
        # After a fault, a watch that opens may only be about to fail again.
        self._watching, self._quiet = not self._retries.failing, True
        decoder = answer.format.watch_decoder(self.resource.kind)
        answer.allow(event_timeout())
        try:
            with _after(self._timing.recovery, stayed_open):
                async with aclosing(answer.pieces()) as pieces:
                    async for piece in pieces:
                        for event in decoder.feed(piece):
                            self._apply(event)
                            answer.allow(event_timeout())
        except MalformedResponse as error:
            # A new list is needed, as resuming the watch would fetch the same bad event again.
            malformed = errors.malformed_response(self._client.server, str(error))
            raise RelistNeeded(str(malformed)) from None
        except TimedOut:
            if self._must_list:  # a server that ignores sendInitialEvents never marks their end
                raise errors.malformed_response(self._client.server, "a list with no end") from None
            if not may_be_quiet:
                raise
            self._quiet = True
        else:
            if decoder.mid_event:
                raise errors.malformed_response(self._client.server, "half a watch event")
            if not self._must_list and self._watching:
                self._last_contact = time.monotonic()
        finally:
            self._last_contact, self._watching = self._up_to_date_at(), False

    def _apply(self, event: Event | Status) -> None:
        if isinstance(event, Status):
            error = errors.from_status(self._client.server, event)
            if error.status == HTTPStatus.TOO_MANY_REQUESTS:
                raise error
            # As in client-go: a watch from the same version might fail in the same way for ever.
            raise RelistNeeded(str(error), error.status, error.retry_after)
        obj = event.object
        match event.type:
            case "ADDED" | "MODIFIED":
                self._update(obj)
            case "DELETED":
                self._delete(f"{obj.metadata.namespace}/{obj.metadata.name}")
            case "BOOKMARK":
                annotations = {} if isinstance(obj, Undecodable) else obj.metadata.annotations
                if self._must_list and annotations.get(_END_ANNOTATION) == "true":
                    self._end_list(obj.metadata.resource_version)
            case _:
                raise MalformedResponse("a watch event of an unknown type")
        if not self._must_list:  # a list's objects come in no order of version
            self.version = obj.metadata.resource_version or self.version
            self._last_contact, self._quiet, self._failures = time.monotonic(), False, 0

    def _update(self, obj: ApiObject | Undecodable) -> None:
        """Deliver the object unless the sink has this version."""
        metadata = obj.metadata
        name, version = f"{metadata.namespace}/{metadata.name}", metadata.resource_version
        self._unseen.discard(name)
        if not version or self._delivered.get(name) != version:
            self._delivered[name] = version
            if isinstance(obj, Undecodable):
                warn_undecodable(self.resource, obj)
            else:
                self._sink.update(obj)

    def _delete(self, name: str) -> None:
        if self._delivered.pop(name, None) is not None:
            self._sink.delete(self.resource.kind, Key(*name.split("/", 1)))


@contextmanager
def _after(seconds: float, callback: Callable[[], None]) -> Iterator[None]:
    """Call `callback` if the block is still running after `seconds`."""
    timer = asyncio.get_running_loop().call_later(seconds, callback)
    try:
        yield
    finally:
        timer.cancel()
