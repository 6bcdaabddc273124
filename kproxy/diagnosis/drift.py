"""Compares the rules in this node's kernel with the plan."""

from collections.abc import Callable, Iterator

from kproxy.backends import modes
from kproxy.config.settings import Settings
from kproxy.core.net import Family
from kproxy.diagnosis.comparison import Difference, Planned, Side, compare
from kproxy.diagnosis.view import View
from kproxy.netfilter.errors import UnsupportedError

_REREADS = 3


def drift(view: View, choice: modes.Choice, settings: Settings) -> list[Difference]:
    """What a sync would change. Nothing is written."""
    differences = []
    for family, backend in modes.open_backends(choice).items():
        node, plans, _ = view.families[family]
        try:
            modes.probe(backend, family, settings)
        except UnsupportedError:
            # The daemon does without a family that the kernel lacks.
            if plans or family is Family.IPV4:
                raise
            continue
        wanted = Planned(node, plans).side(modes.renderer(choice.mode))
        differences += compare(family, Side(backend.read()), wanted)
    return differences


def readings(
    view: View, reread: Callable[[], View], choice: modes.Choice, settings: Settings
) -> Iterator[list[Difference]]:
    """The drift, read again until there is none or it is the same twice.

    The daemon can change the rules while they are read, as for endpoint health. That is no drift.
    """
    differences = drift(view, choice, settings)
    yield differences
    for _ in range(_REREADS):
        if not (earlier := differences):
            return
        if (differences := drift(reread(), choice, settings)) == earlier:
            return
        yield differences
