"""`kproxy explain`."""

from collections.abc import Iterator
from itertools import groupby

from kproxy.cli import terminal
from kproxy.cli.inputs import Inputs
from kproxy.cli.terminal import Color, paint
from kproxy.core.plan import Basis
from kproxy.diagnosis import targets, words
from kproxy.diagnosis.explanation import Explanation, FrontendExplanation, explain


def run(inputs: Inputs) -> int:
    target = inputs.target()
    view = inputs.in_force(target)
    node_ips = inputs.node_ips(view)
    match = targets.find(view, target, node_ips)
    explanation = explain(view, match, inputs.flags["--client"], node_ips)
    explanation.notes += inputs.health_notes(view, [match.key])
    explanation.notes += inputs.notes(view, ()) + inputs.assumptions(view)
    if inputs.wants_json:
        terminal.print_json(explanation)
    else:
        terminal.print_lines(_show(explanation))
    return 0


def _show(explanation: Explanation) -> Iterator[str]:
    for index, each in enumerate(explanation.frontends):
        if index:
            yield ""
        name = f"{explanation.service}:{each.port}"
        yield paint(f"{name} at {each.frontend} ({each.type}) on {explanation.node}", Color.BOLD)
        yield from _frontend(each)
    if explanation.frontends and explanation.notes:
        yield ""
    yield from (paint(note, Color.YELLOW) for note in explanation.notes)


def _frontend(frontend: FrontendExplanation) -> Iterator[str]:
    sticky = f"; a client keeps its endpoint for {frontend.affinity_seconds} s"
    yield f"  algorithm: {frontend.algorithm}{sticky if frontend.affinity_seconds else ''}"
    if frontend.source_ranges:
        yield f"  admits only {', '.join(frontend.source_ranges)}; other sources are dropped"
    for (used, left_out, basis), verdicts in groupby(
        frontend.verdicts, key=lambda verdict: (verdict.endpoints, verdict.left_out, verdict.basis)
    ):
        for verdict in verdicts:
            color = None if used else Color.RED
            yield paint(f"  from {', '.join(verdict.clients)}: {verdict.summary}", color)
        if basis == Basis.TERMINATING:
            yield "    none is ready, so those that still serve while terminating are used"
        elif basis in (Basis.NODE_HINTS, Basis.ZONE_HINTS):
            yield f"    chosen by {basis}"
        rows = [(words.percent(each.share), each.address, each.node, "") for each in used]
        rows += [("left out", each.address, each.node, each.reason) for each in left_out]
        yield from terminal.table(rows, indent="    ")
