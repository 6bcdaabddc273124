"""The back end of an IP family that this node cannot serve."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

from kproxy.backends.base import CounterKind, Listing, SyncError
from kproxy.core.least_connections import CatchUp
from kproxy.core.net import Family
from kproxy.core.objects import Key
from kproxy.core.plan import Capabilities, Change, Frontend, NodePlan, ServicePlan


class UnavailableBackend:
    """A `Backend` whose syncs succeed until a Service uses the family, and then give the cause."""

    def __init__(self, family: Family, cause: str) -> None:
        self._family, self._cause = family, cause

    def probe(self, node: NodePlan) -> Capabilities:
        return Capabilities()

    def prepare(self) -> None:
        pass

    def resync(self, node: NodePlan, plans: Mapping[Key, ServicePlan]) -> set[Frontend]:
        self._refuse(plans.values())
        return set()

    def sync(self, changes: Sequence[Change]) -> None:
        self._refuse(after for _, after in changes if after)

    def rehearse(self, node: NodePlan, plans: Sequence[ServicePlan]) -> None:
        pass

    def catch_up(self, lists: Sequence[CatchUp]) -> None:
        pass

    def renew_ejections(self) -> None:
        pass

    def remove_unused(self) -> None:
        pass

    def flushed(self) -> bool:
        return False

    def audit(self) -> Iterator[str | None]:
        return iter(())

    def read(self) -> Listing:
        return Listing({}, {})

    def counters(self, frontends: Collection[Frontend]) -> dict[tuple[Frontend, CounterKind], int]:
        return {}

    def remove(self) -> bool:
        return False

    def _refuse(self, plans: Iterable[ServicePlan]) -> None:
        for plan in plans:
            raise SyncError(f"Service {plan.key} needs {self._family}, but {self._cause}")
