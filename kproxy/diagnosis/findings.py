"""What `doctor` and `preflight` report."""

import enum

from msgspec import Struct

from kproxy.core.net import Family
from kproxy.core.plan import Client


class Status(enum.StrEnum):
    """How a check came out."""

    OK = "ok"
    # Something that works as intended, but is worth knowing.
    NOTE = "note"
    WARN = "warn"
    FAIL = "fail"


class Finding(Struct, frozen=True, rename="camel"):
    """The result of one check, and what to do about it."""

    check: str
    status: Status
    cause: str
    next_step: str = ""


class Disagreement(Struct, frozen=True, rename="camel"):
    """What would change at one frontend, for some kinds of client, if kproxy took over."""

    # kube-proxy's mode.
    mode: str
    family: Family
    # None where kproxy would serve nothing.
    service: str | None
    frontend: str
    clients: tuple[Client, ...]
    kube_proxy: str
    kproxy: str

    def __str__(self) -> str:
        place = f"{self.service} at {self.frontend}" if self.service else self.frontend
        whom = f" from {', '.join(self.clients)}" if len(self.clients) < len(Client) else ""
        return f"{place}{whom}: now {self.kube_proxy}; then {self.kproxy}"
