"""A steady stream of new connections beside flows that stay open, with every failure counted."""

import itertools
import time
from collections import deque
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import NamedTuple, Self

from hack.testbed import wait
from hack.testbed.background import Background
from hack.testbed.network import Network
from hack.testbed.probe import Flow, Target, ask_all

_PER_ROUND = 10
# Under TCP's first retransmission, so that one dropped SYN is a lost connection.
_PATIENCE = 0.9
# Apart from the probes' ports, which come round again while these are still bound, and from the
# kernel's. Apart from node ports too, as IPVS would take a reply to one for a new connection.
_held_ports = itertools.cycle(range(61000, 65536))


class Route(NamedTuple):
    client: str
    target: Target
    hosts: Collection[str]  # an answer from any other is a failure


class Failure(NamedTuple):
    at: float  # Unix time, as in the proxy's log
    client: str
    target: Target
    outcome: str
    held: bool


class Stream:
    """Each round opens a few of `routes` and asks again on one flow of `held`, all in turn.

    A held flow also fails by moving to another host.
    """

    def __init__(
        self, network: Network, routes: Sequence[Route], held: Sequence[Route], rate: float
    ) -> None:
        self._network = network
        self.targets = {route.target for route in routes}
        # The addresses of others who connect to those targets.
        self.other_clients: set[str] = set()
        self._routes = itertools.cycle(routes)
        self._rounds_per_lap = max(len(routes) // _PER_ROUND + 1, len(held))
        self._held = deque((route, self._hold(route)) for route in held)
        self._first_answers: dict[Flow, str] = {}
        self._rounds = 0
        self.lost: list[Failure] = []
        self.excused: list[Failure] = []
        self._failures = self.lost
        # How often `excusing` has begun or ended, so it is odd during one.
        self.excuse_marks = 0
        self._background = Background(self._round, rate / _PER_ROUND)

    def __enter__(self) -> Self:
        self._background.__enter__()
        self.lap()
        return self

    def __exit__(self, *_: object) -> None:
        self._background.__exit__()
        for _route, flow in self._held:
            flow.close()

    @property
    def made(self) -> int:
        """New connections, whatever became of them."""
        return self._rounds * _PER_ROUND

    def lap(self) -> None:
        """Wait until every route has been tried from now on, or until one more has failed."""
        goal, lost = self._rounds + 1 + self._rounds_per_lap, len(self.lost)

        def done() -> bool:
            self._background.check()
            return self._rounds >= goal or len(self.lost) > lost

        wait.until(done, "the stream to try every route")

    def recover(self) -> None:
        """Wait for a whole lap without a failure."""

        def clean_lap() -> bool:
            before = len(self._failures)
            self.lap()
            return len(self._failures) == before

        wait.until(clean_lap, "every route to answer")

    @contextmanager
    def excusing(self) -> Iterator[None]:
        """Count failures apart, from now until the stream has recovered after the block."""
        self._failures = self.excused
        self.excuse_marks += 1
        try:
            yield
            self.recover()
        finally:
            self._failures = self.lost
            self.excuse_marks += 1

    def _round(self) -> None:
        routes = list(itertools.islice(self._routes, _PER_ROUND))
        self._held.rotate()
        held_route, held = self._held[0]
        with ExitStack() as stack:
            flows = [stack.enter_context(self._open(route)) for route in routes]
            *outcomes, again = (answer.outcome for answer in ask_all([*flows, held], _PATIENCE))
        for route, outcome in zip(routes, outcomes, strict=True):
            if outcome not in route.hosts:
                self._fail(route, outcome, held=False)
        if again not in held_route.hosts or again != self._first_answers.setdefault(held, again):
            self._fail(held_route, again, held=True)
            held.close()
            self._held[0] = held_route, self._hold(held_route)
        self._rounds += 1

    def _fail(self, route: Route, outcome: str, *, held: bool) -> None:
        self._failures.append(Failure(time.time(), route.client, route.target, outcome, held))

    def _hold(self, route: Route) -> Flow:
        return self._open(route, next(_held_ports))

    def _open(self, route: Route, source_port: int = 0) -> Flow:
        client = self._network[route.client]
        return Flow(self._network.echo, client, route.target, source_port=source_port)
