"""`kproxy services`."""

from collections.abc import Iterator

from kproxy.cli import terminal
from kproxy.cli.inputs import Inputs
from kproxy.core.balancing import shares
from kproxy.core.objects import Key
from kproxy.core.plan import Forward, FrontendKind
from kproxy.diagnosis import gaps, words
from kproxy.diagnosis.explanation import explain
from kproxy.diagnosis.targets import Match
from kproxy.diagnosis.view import View

_HEADINGS = ("SERVICE", "TYPE", "FRONTEND", "POLICY", "ALGORITHM", "ENDPOINTS")


def run(inputs: Inputs) -> int:
    view = inputs.in_force()
    only = inputs.flags["--namespace"]
    keys = sorted(key for key in view.services if only in ("", key.namespace))
    notes = inputs.notes(view, ()) + inputs.health_notes(view, set(keys))
    if inputs.wants_json:
        services = [explain(view, Match(k, list(view.frontends(k))), None, ()) for k in keys]
        terminal.print_json({"services": services, "notes": notes})
        return 0
    rows = [row for key in keys for row in _rows(view, key)]
    terminal.print_lines(terminal.table([_HEADINGS, *rows]))
    for note in notes:
        terminal.note(note)
    for key in keys:
        for gap in gaps.frontend_gaps(view, key):
            terminal.note(gap.cause)
    return 0


def _rows(view: View, key: Key) -> Iterator[tuple[str, ...]]:
    if reason := gaps.why_no_rules(view, key):
        yield str(key), "-", "-", "-", "-", f"no rules: {reason}"
    spec = view.services[key].spec
    for port, plan in view.frontends(key):
        # Only outside clients are bound by the external policy.
        verdict, algorithm = plan.outside, port.plan.algorithm
        endpoints = words.destination(verdict, port.plan)
        if isinstance(verdict, Forward):
            used = shares(port.plan, verdict.pool)
            endpoints = f"{words.some(used, 3)} ({words.spread(used)})"
        internal = plan.kind is FrontendKind.CLUSTER_IP
        yield (
            str(port),
            str(plan.kind),
            str(plan.frontend),
            spec.internal_traffic_policy if internal else spec.external_traffic_policy,
            f"{algorithm}+ClientIP" if port.plan.affinity_seconds else algorithm,
            endpoints,
        )
