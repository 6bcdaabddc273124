"""What a source of objects and its listener expect of each other."""

from typing import Protocol

from kproxy.core.objects import ApiObject, Key, Kind


class Sink(Protocol):
    """Receives events on the event loop. No method blocks."""

    def update(self, obj: ApiObject) -> None:
        """An object was added or modified. Repeating one is harmless."""

    def delete(self, kind: Kind, key: Key) -> None: ...

    def listed(self, kind: Kind) -> None:
        """Every object of this kind has been delivered once, or the source has no such kind."""


class Source(Protocol):
    """An API server or a set of manifest files."""

    async def follow(self, sink: Sink) -> None:
        """Deliver all objects, then their changes, until cancelled.

        Faults are logged and retried. Only one that needs the user raises `KproxyError`.
        """
