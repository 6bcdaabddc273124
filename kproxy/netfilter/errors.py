"""Why rules cannot be written."""

from kproxy.core.objects import Key
from kproxy.errors import KproxyError


class UnsupportedError(KproxyError):
    """This kernel or this installation cannot run some kind of rules for an IP family."""


class SyncError(KproxyError):
    """The kernel refused a change. The rules from before still serve."""

    def __init__(self, message: str, service: Key | None = None) -> None:
        super().__init__(message)
        # The Service whose rules were refused, if one can be named. A partial sync that names one
        # has left the rules as they were, and may be followed by another.
        self.service = service
