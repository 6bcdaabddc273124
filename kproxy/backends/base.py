"""What every back end offers. One instance serves one IP family."""

import enum
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple, Protocol

from kproxy.core.applied import Applied
from kproxy.core.least_connections import CatchUp
from kproxy.core.net import Address
from kproxy.core.objects import Key
from kproxy.core.plan import Capabilities, Change, Frontend, NodePlan, ServicePlan

# The name of nftables mode's table.
TABLE = "kproxy"

_NOT_IN_NAMES = re.compile(r"[^A-Za-z0-9/.-]")


class CounterKind(enum.IntEnum):
    """What the kernel counts for each frontend. The numbers are part of the ruleset's layout."""

    CONNECTIONS = 0
    NO_ENDPOINTS = 1
    NO_LOCAL_ENDPOINT = 2
    SOURCE_RANGE = 3
    BYTES_TO_ENDPOINTS = 4
    BYTES_FROM_ENDPOINTS = 5


class Served(NamedTuple):
    """A frontend, as far as rules can tell of it."""

    # `namespace/name:port`, as `owner_label` writes it.
    owner: str
    endpoints: frozenset[Address]


class Listing(NamedTuple):
    """A ruleset without its runtime state, so that two can be compared.

    Counter values, affinity entries, turns and unused objects awaiting removal are left out.
    """

    frontends: Mapping[Frontend, Served]
    # Each line names its place and is unique. Lines that no one frontend owns are under None.
    lines: Mapping[Frontend | None, tuple[str, ...]]


def owner_label(service: Key, port: int) -> str:
    """Name a Service port in a rule's comment: at most 128 bytes, none of them syntax."""
    return f"{_NOT_IN_NAMES.sub('_', str(service)):.120}:{port}"


class Backend(Protocol):
    """Translates plans into one family's rules, and commits them. It keeps no plans.

    Calls block, and come from one thread at a time. A refused write raises `SyncError`.
    """

    def probe(self, node: NodePlan) -> Capabilities:
        """Find what the kernel can do, changing nothing; raise `KproxyError` if it cannot serve."""

    def prepare(self) -> None:
        """Make the checks that change the kernel, such as by loading a table. For the daemon."""

    def resync(self, node: NodePlan, plans: Mapping[Key, ServicePlan]) -> set[Frontend]:
        """Make the kernel match the plans, whatever it holds, with no gap in service.

        Returns the frontends that the kernel had and the plans do not.
        """

    def sync(self, changes: Sequence[Change]) -> None:
        """Write only what changed, for the node of the last `resync`."""

    def rehearse(self, node: NodePlan, plans: Sequence[ServicePlan]) -> None:
        """Raise `SyncError` if the kernel refuses these Services' rules. None in use is changed.

        With no plans it tries a plain rule, which shows whether the kernel accepts any.
        """

    def adopt_clients(self, plans: Collection[ServicePlan]) -> None:
        """Copy the ClientIP clients that other rules have pinned. A failure is only logged.

        The first `resync` does so by itself. A kube-proxy may go on pinning clients after that.
        """

    def has_yielded(self) -> bool:
        """Whether it leaves the Services to kube-proxy's rules. Any thread may ask."""

    def take_over(self) -> None:
        """Put the rules in force in place of those that a stopped kube-proxy has left."""

    def catch_up(self, lists: Sequence[CatchUp]) -> None:
        """Put these turns ahead of their pools' rotations. They are no part of the ruleset.

        A sync drops the turns of the Services that it changes, and a `resync` all of them.
        """

    def hold_health_lease(self, held: bool) -> None:
        """Avoid and eject endpoints for `endpoint_health.LEASE_SECONDS` from now, or no longer."""

    def remove_unused(self) -> None:
        """Remove what has been unused since the last call. Called about once a second."""

    def flushed(self) -> bool:
        """Whether the rules were wiped. Called twice a second, and after a failed `sync`."""

    def audit(self) -> Iterator[str | None]:
        """Compare the kernel with what was written, in short steps between which syncs may run.

        Each step yields a difference in words, or None.
        """

    def read(self) -> Listing:
        """What the kernel holds. Changes nothing, and needs no sync before it."""

    def counters(self, frontends: Iterable[Frontend]) -> dict[tuple[Frontend, CounterKind], int]:
        """The kernel's counts for these frontends. Any thread may call this at any time.

        nftables mode counts only refusals, and gives them by the packets' own destinations.
        """

    def remove(self) -> bool:
        """Delete all of this back end's rules; return whether there were any."""


class Renderer(Protocol):
    """The pure half of a back end. It needs no root, and no Linux."""

    def script(self, node: NodePlan, plans: Mapping[Key, ServicePlan]) -> Iterator[str]:
        """The lines of a file that the back end's own tool loads."""

    def listing(self, node: NodePlan, plans: Mapping[Key, ServicePlan]) -> Listing:
        """What `Backend.read` returns once these plans are synced."""


class SupportingRules:
    """Rules that stand beside the Services' own, and that the reconciler keeps in place too.

    Its methods run on the `Worker`. They log their own failures, which never fail a sync.
    """

    def prepare(self, node: NodePlan) -> None:
        """Called before the first sync."""

    def update(self, applied: Applied, *, thoroughly: bool) -> bool:
        """Called after each sync, and twice a second. Returns whether it repaired some damage."""
        return False

    def has_yielded(self) -> bool:
        """As for a `Backend`."""
        return False

    def taking_over(self, applied: Applied) -> AbstractContextManager[None]:
        """Encloses the step in which kube-proxy's rules stop serving."""
        return nullcontext()

    def close(self) -> None:
        """Called at exit, once the worker has stopped."""
