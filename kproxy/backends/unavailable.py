"""The back end of an IP family that this node cannot serve."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

from kproxy.backends.base import CounterKind, Listing
from kproxy.core.least_connections import CatchUp
from kproxy.core.objects import Key
from kproxy.core.plan import Capabilities, Change, Frontend, NodePlan, ServicePlan


class UnavailableBackend:
    """A `Backend` that writes nothing. Its capabilities leave the plans with no frontends."""

    def __init__(self, cause: str) -> None:
        self.capabilities = Capabilities(unavailable=cause)

    def probe(self, node: NodePlan) -> Capabilities:
        return self.capabilities

    def prepare(self) -> None:
        pass

    def resync(self, node: NodePlan, plans: Mapping[Key, ServicePlan]) -> set[Frontend]:
        return set()

    def sync(self, changes: Sequence[Change]) -> None:
        pass

    def rehearse(self, node: NodePlan, plans: Sequence[ServicePlan]) -> None:
        pass

    def adopt_clients(self, plans: Collection[ServicePlan]) -> None:
        pass

    def has_yielded(self) -> bool:
        return False

    def take_over(self) -> None:
        pass

    def catch_up(self, lists: Sequence[CatchUp]) -> None:
        pass

    def hold_health_lease(self, held: bool) -> None:
        pass

    def remove_unused(self) -> None:
        pass

    def flushed(self) -> bool:
        return False

    def audit(self) -> Iterator[str | None]:
        return iter(())

    def read(self) -> Listing:
        return Listing({}, {})

    def counters(self, frontends: Iterable[Frontend]) -> dict[tuple[Frontend, CounterKind], int]:
        return {}

    def remove(self) -> bool:
        return False
