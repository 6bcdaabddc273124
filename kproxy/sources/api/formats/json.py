"""Decodes lists and watches in JSON."""

from collections.abc import Iterator, Sequence
from typing import Any, Generic, TypeVar

import msgspec
from msgspec import DecodeError, Raw, Struct
from msgspec.json import Decoder

from kproxy.core.objects import ApiObject, Kind
from kproxy.sources.api.formats.base import (
    MAX_EVENT,
    Event,
    Format,
    MalformedResponse,
    Metadata,
    Status,
    Undecodable,
)

# What msgspec raises for bytes that are not the JSON it was asked for.
DECODE_ERRORS = (DecodeError, UnicodeDecodeError, RecursionError)
MAX_UNDECODED = 64 << 20

T = TypeVar("T")


class _Line(Struct):
    """One line of a watch, with its object still JSON."""

    type: str
    object: Raw


class _Named(Struct):
    metadata: Metadata


class _List(Struct, Generic[T]):
    items: list[T] | None
    metadata: Metadata | None = None


_LINE = Decoder(_Line)
_STATUS = Decoder(Status)
_NAMED = Decoder(_Named)
_RAW_LIST = Decoder(_List[Raw])


def _status(body: bytes) -> Status:
    try:
        return _STATUS.decode(body)
    except DECODE_ERRORS:  # a load balancer's error page, say
        return Status(message=body.decode(errors="replace"))


def decode(kind: Kind, raw: Raw) -> ApiObject | Undecodable:
    """Decode one object. An `Undecodable` has its name and version, if those can be read."""
    try:
        return msgspec.json.decode(raw, type=kind)
    except DECODE_ERRORS as error:
        try:
            return Undecodable(_NAMED.decode(raw).metadata, str(error))
        except DECODE_ERRORS:
            return Undecodable(Metadata(), str(error))


class ListDecoder:
    """Decodes a list piece by piece.

    Scanning for the end of each item in Python would cost more than decoding it. So guess: cut
    where the server's encoder seems to begin an item, and close the brackets. The piece is valid
    JSON only if the guess was right. After a wrong guess, or none, the bytes wait for more.
    """

    _BETWEEN_ITEMS = b'},{"metadata":'

    def __init__(self, kind: Kind) -> None:
        self.resource_version = ""
        self._typed: Decoder[_List[Any]] = Decoder(_List[kind])  # type: ignore[valid-type]
        self._kind = kind
        self._pending = bytearray()
        self._next_try = 0

    def feed(self, chunk: bytes) -> Sequence[ApiObject | Undecodable]:
        self._pending += chunk
        if len(self._pending) < self._next_try:
            return ()
        cut = self._pending.rfind(self._BETWEEN_ITEMS) + 1
        if cut and (items := self._decode(self._pending[:cut] + b"]}")):
            self._pending[: cut + 1] = b'{"items":['
            self._next_try = 0
            return items
        if len(self._pending) >= MAX_UNDECODED:
            raise MalformedResponse(f"a list with no end to an item in {MAX_UNDECODED >> 20} MiB")
        self._next_try = min(2 * len(self._pending), MAX_UNDECODED)  # keeps the work linear
        return ()

    def finish(self) -> Sequence[ApiObject | Undecodable]:
        items = self._decode(self._pending)
        if items is None or not self.resource_version:
            raise MalformedResponse("an answer that is not a whole list")
        return items

    def _decode(self, piece: bytearray) -> Sequence[ApiObject | Undecodable] | None:
        try:
            decoded = self._typed.decode(piece)
            items = decoded.items or []
        except DECODE_ERRORS:
            try:
                decoded = _RAW_LIST.decode(piece)
            except DECODE_ERRORS:
                return None
            items = [decode(self._kind, raw) for raw in decoded.items or ()]
        if decoded.metadata:
            self.resource_version = decoded.metadata.resource_version
        return items


class WatchDecoder:
    """Splits a watch into its events, one for each line."""

    def __init__(self, kind: Kind) -> None:
        self._kind = kind
        self._pending = bytearray()

    @property
    def mid_event(self) -> bool:
        return bool(self._pending)

    def feed(self, chunk: bytes) -> Iterator[Event | Status]:
        *lines, rest = chunk.split(b"\n")
        if lines and self._pending:
            lines[0] = bytes(self._pending) + lines[0]
            self._pending.clear()
        self._pending += rest
        for line in lines:
            if line and not line.isspace():
                yield self._event(line)
        if len(self._pending) > MAX_EVENT:
            raise MalformedResponse(f"a watch event over {MAX_EVENT >> 20} MiB")

    def _event(self, line: bytes) -> Event | Status:
        try:
            event = _LINE.decode(line)
        except DECODE_ERRORS:
            raise MalformedResponse("a line that is not a watch event") from None
        if event.type == "ERROR":
            return _status(bytes(event.object))
        return Event(event.type, decode(self._kind, event.object))


JSON = Format("application/json", ListDecoder, WatchDecoder, _status)
