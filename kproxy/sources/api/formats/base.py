"""The types that the JSON and protobuf decoders share."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Protocol

from msgspec import Struct, field

from kproxy.core.objects import ApiObject, Kind

# etcd stores objects of up to 1.5 MiB, and JSON can spell a byte with six.
MAX_EVENT = 16 << 20


class MalformedResponse(Exception):
    """The bytes are not a list or a watch. The message says what they are."""


class Metadata(Struct, rename="camel"):
    """What names an object and its version."""

    name: str = ""
    namespace: str = ""
    resource_version: str = ""


class Undecodable(NamedTuple):
    """An object that does not have its kind's shape."""

    metadata: Metadata
    reason: str


class Event(NamedTuple):
    """A watch event of any type but ERROR."""

    type: str
    object: ApiObject | Undecodable


class StatusCause(Struct):
    reason: str = ""


class StatusDetails(Struct, rename="camel"):
    retry_after_seconds: int = 0
    causes: list[StatusCause] = []


class Status(Struct):
    """The API's description of a refusal: the body of an HTTP error, or an ERROR event."""

    code: int = 0
    message: str = ""
    details: StatusDetails = field(default_factory=StatusDetails)


class ListDecoder(Protocol):
    """Decodes a list piece by piece, because the server's cache sends it in one large response."""

    resource_version: str

    def feed(self, chunk: bytes) -> Sequence[ApiObject | Undecodable]: ...

    def finish(self) -> Sequence[ApiObject | Undecodable]:
        """Return the last objects, or raise `MalformedResponse` unless the list was whole."""


class WatchDecoder(Protocol):
    """Splits a watch into its events."""

    @property
    def mid_event(self) -> bool: ...

    def feed(self, chunk: bytes) -> Iterator[Event | Status]: ...


class Format(NamedTuple):
    """The decoders of one media type."""

    media_type: str
    list_decoder: Callable[[Kind], ListDecoder]
    watch_decoder: Callable[[Kind], WatchDecoder]
    status: Callable[[bytes], Status]
