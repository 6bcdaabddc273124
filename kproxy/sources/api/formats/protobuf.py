"""Decodes lists and watches in Kubernetes' protobuf.

An object or a list is four magic bytes and then an `Unknown`, whose `raw` is the message itself. A
watch is `WatchEvent`s, each after its length in four bytes.
"""

from collections.abc import Iterator, Sequence

from google.protobuf.message import DecodeError

from kproxy.core.objects import ApiObject, Kind
from kproxy.sources.api.formats.base import (
    MAX_EVENT,
    Event,
    Format,
    MalformedResponse,
    Status,
    StatusCause,
    StatusDetails,
    Undecodable,
)
from kproxy.sources.api.formats.protobuf_objects import decode
from kproxy.sources.api.formats.protobuf_schema import parse

_MAGIC = b"k8s\0"
_LENGTH_SIZE = 4
_LENGTH_DELIMITED = 2  # the wire type of every field of an Unknown and of a list
_UNKNOWN_RAW = 2
_LIST_METADATA, _LIST_ITEMS = 1, 2
_NOT_A_LIST = "an answer that is not a whole list"


class ListDecoder:
    """Decodes a list piece by piece.

    It parses the `Unknown` and the list by hand, as the library parses only whole messages.
    """

    def __init__(self, kind: Kind) -> None:
        self.resource_version = ""
        self._kind = kind
        self._pending = bytearray()
        self._past_magic = False
        # Parsing goes on once `_pending` has this many bytes.
        self._needed = len(_MAGIC)
        # The bytes of the list that are still to come; None before it begins.
        self._remaining: int | None = None

    def feed(self, chunk: bytes) -> Sequence[ApiObject | Undecodable]:
        self._pending += chunk
        if len(self._pending) < self._needed:
            return ()
        data, at, items = bytes(self._pending), 0, []
        if not self._past_magic:
            if not data.startswith(_MAGIC):
                raise MalformedResponse(_NOT_A_LIST)
            self._past_magic, at = True, len(_MAGIC)
        self._needed = 0
        while field := _field(data, at):
            number, start, end = field
            if self._remaining is None and number == _UNKNOWN_RAW:
                self._remaining, at = end - start, start
                continue
            if end > len(data):
                self._needed = end - at
                break
            if self._remaining:
                self._remaining -= end - at
                if number == _LIST_ITEMS:
                    items.append(decode(self._kind, data[start:end]))
                elif number == _LIST_METADATA:
                    self.resource_version = _list_version(data[start:end])
            at = end
        if self._needed > MAX_EVENT:
            raise MalformedResponse(f"a list with an item over {MAX_EVENT >> 20} MiB")
        del self._pending[:at]
        return items

    def finish(self) -> Sequence[ApiObject | Undecodable]:
        if self._remaining != 0 or self._pending or not self.resource_version:
            raise MalformedResponse(_NOT_A_LIST)
        return ()


def _field(data: bytes, at: int) -> tuple[int, int, int] | None:
    """A field's number, and where its value starts and ends. None until that has arrived."""
    try:
        tag, length, shift = data[at], 0, 0
        while True:
            at += 1
            byte = data[at]
            length |= (byte & 0x7F) << shift
            # A tag's top bit means a field number over 15, which neither message has.
            if tag & 0x87 != _LENGTH_DELIMITED or shift > 63:
                raise MalformedResponse(_NOT_A_LIST)
            if byte < 0x80:
                return tag >> 3, at + 1, at + 1 + length
            shift += 7
    except IndexError:
        return None


def _list_version(metadata: bytes) -> str:
    try:
        return str(parse("ListMeta", metadata).resource_version)
    except DecodeError:
        raise MalformedResponse(_NOT_A_LIST) from None


class WatchDecoder:
    """Splits a watch into its events, by their lengths."""

    def __init__(self, kind: Kind) -> None:
        self._kind = kind
        self._pending = bytearray()

    @property
    def mid_event(self) -> bool:
        return bool(self._pending)

    def feed(self, chunk: bytes) -> Iterator[Event | Status]:
        self._pending += chunk
        for frame in self._frames():
            try:
                event = parse("WatchEvent", frame)
                if event.type == "ERROR":
                    yield _status(event.object.raw)
                else:
                    yield Event(event.type, decode(self._kind, _unwrap(event.object.raw)))
            except DecodeError:
                raise MalformedResponse("a frame that is not a watch event") from None

    def _frames(self) -> Iterator[bytes]:
        pending = self._pending
        while len(pending) >= _LENGTH_SIZE:
            length = int.from_bytes(pending[:_LENGTH_SIZE])
            if length > MAX_EVENT:
                raise MalformedResponse(f"a watch event over {MAX_EVENT >> 20} MiB")
            if (end := _LENGTH_SIZE + length) > len(pending):
                return
            yield bytes(pending[_LENGTH_SIZE:end])
            del pending[:end]


def _unwrap(data: bytes) -> bytes:
    if not data.startswith(_MAGIC):
        raise DecodeError("not Kubernetes' protobuf")
    return bytes(parse("Unknown", data[len(_MAGIC) :]).raw)


def _status(body: bytes) -> Status:
    try:
        status = parse("Status", _unwrap(body))
    except DecodeError:
        return Status(message=body.decode(errors="replace"))
    causes = [StatusCause(cause.reason) for cause in status.details.causes]
    details = StatusDetails(status.details.retry_after_seconds, causes)
    return Status(status.code, status.message, details)


PROTOBUF = Format("application/vnd.kubernetes.protobuf", ListDecoder, WatchDecoder, _status)
