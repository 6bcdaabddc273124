"""What `doctor` reports."""

import enum

from msgspec import Struct


class Status(enum.StrEnum):
    OK = "ok"
    # Worth knowing, and as intended.
    NOTE = "note"
    WARN = "warn"
    FAIL = "fail"


class Finding(Struct, frozen=True, rename="camel"):
    check: str
    status: Status
    cause: str
    next_step: str = ""
