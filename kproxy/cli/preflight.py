"""`kproxy preflight`."""

from contextlib import suppress
from functools import partial

from kproxy.cli import report, terminal
from kproxy.cli.inputs import Inputs
from kproxy.cli.terminal import Color, paint
from kproxy.diagnosis import cluster_checks
from kproxy.diagnosis.findings import Status


def run(inputs: Inputs) -> int:
    choice = inputs.choice()
    # Imported here because it needs Linux.
    from kproxy.diagnosis.preflight import check_node

    view = inputs.view(choice.mode)
    reread = partial(inputs.followed, choice.mode, afresh=True)
    warnings = inputs.warnings + inputs.config_map_warnings
    with terminal.progress("Comparing with kube-proxy's rules"):
        findings, changes = check_node(
            view, reread, choice, inputs.settings, warnings, running=inputs.daemon is not None
        )
    about_cluster = cluster_checks.check_cluster(view, from_api=inputs.uses_api)
    findings[:0] = (f for f in about_cluster if f.check == "api" and f.status is Status.FAIL)
    safe = all(finding.status in (Status.OK, Status.NOTE) for finding in findings)
    for note in inputs.settings_notes:
        terminal.note(note)
    with suppress(BrokenPipeError):  # The exit status must not depend on the reader.
        if inputs.wants_json:
            terminal.print_json({"safe": safe, "findings": findings, "changes": changes})
        else:
            node = view.config.node_name
            verdict = f"go: {node} is ready" if safe else f"look before you swap {node}"
            lines = [*report.show_findings(findings), *report.show_changes(changes)]
            terminal.print_lines([*lines, paint(verdict, Color.BOLD)])
    return 0 if safe else 1
