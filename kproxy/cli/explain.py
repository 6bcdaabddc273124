"""`kproxy explain`."""

from collections.abc import Iterator
from itertools import groupby

from kproxy.cli import terminal
from kproxy.cli.inputs import Inputs
from kproxy.cli.terminal import Color, paint
from kproxy.core.plan import Basis
from kproxy.diagnosis import targets, words
from kproxy.diagnosis.explanation import Explanation, FrontendStory, explain


def run(inputs: Inputs) -> int:
    target = targets.parse_target(inputs.arguments[0])
    view = inputs.view(inputs.mode())
    node_ips = inputs.node_ips(view)
    match = targets.find(view, target, node_ips)
    explanation = explain(view, match, inputs.flags["--client"], node_ips)
    explanation.notes += inputs.notes(view, ())
    if inputs.wants_json:
        terminal.print_json(explanation)
    else:
        terminal.print_lines(_show(explanation))
    return 0


def _show(explanation: Explanation) -> Iterator[str]:
    for index, story in enumerate(explanation.frontends):
        if index:
            yield ""
        name = f"{explanation.service}:{story.port}"
        yield paint(f"{name} at {story.frontend} ({story.type}) on {explanation.node}", Color.BOLD)
        yield from _frontend(story)
    if explanation.frontends and explanation.notes:
        yield ""
    yield from (paint(note, Color.YELLOW) for note in explanation.notes)


def _frontend(story: FrontendStory) -> Iterator[str]:
    sticky = f"; a client keeps its endpoint for {story.affinity_seconds} s"
    yield f"  algorithm: {story.algorithm}{sticky if story.affinity_seconds else ''}"
    if story.source_ranges:
        yield f"  admits only {', '.join(story.source_ranges)}; other sources are dropped"
    for (used, left_out, basis), routes in groupby(
        story.routes, key=lambda route: (route.endpoints, route.left_out, route.basis)
    ):
        for route in routes:
            color = None if used else Color.RED
            yield paint(f"  from {', '.join(route.clients)}: {route.summary}", color)
        if basis == Basis.TERMINATING:
            yield "    none is ready, so those that still serve while terminating are used"
        elif basis in (Basis.NODE_HINTS, Basis.ZONE_HINTS):
            yield f"    chosen by {basis}"
        rows = [(words.percent(each.share), each.address, each.node, "") for each in used]
        rows += [("left out", each.address, each.node, each.reason) for each in left_out]
        yield from terminal.table(rows, indent="    ")
