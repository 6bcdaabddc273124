"""`doctor` and `preflight` with --node or --all-nodes: ask each node, and group the answers."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Annotated

import msgspec

from kproxy.cli import remote, report, terminal
from kproxy.cli.terminal import Color, paint
from kproxy.config.values import Values
from kproxy.diagnosis import words
from kproxy.diagnosis.findings import Disagreement, Finding, Status

# The check that a node fails if the command could not be run there.
_ACCESS = "access"
# The checks that name the mode. They count even when they pass, as nodes may differ in mode.
_MODE_CHECKS = ("kproxy", "mode")
# For each command: the JSON key of its verdict, and the statuses that make that false.
_VERDICTS = {
    "doctor": ("healthy", {Status.FAIL}),
    "preflight": ("safe", {Status.FAIL, Status.WARN}),
}


class Answer(msgspec.Struct, omit_defaults=True):
    """One node's report."""

    findings: Annotated[list[Finding], msgspec.Meta(min_length=1)]
    changes: list[Disagreement] = []


def run(command: str, flags: Values, arguments: Sequence[str]) -> int:
    answers, unasked = remote.ask_all(command, flags, remote.targets_of(flags, arguments), Answer)
    for node, cause in unasked.items():
        answers[node] = Answer([Finding(_ACCESS, Status.FAIL, cause)])

    key, bad = _VERDICTS[command]
    good = {node: not any(f.status in bad for f in a.findings) for node, a in answers.items()}
    groups = group(answers)
    with suppress(BrokenPipeError):  # The exit status must not depend on the reader.
        if flags["--output"] == "json":
            nodes = {n: {key: good[n], **msgspec.to_builtins(a)} for n, a in answers.items()}
            terminal.print_json({key: all(good.values()), "groups": groups, "nodes": nodes})
        else:
            terminal.print_lines(show(groups, answers))
    return 0 if all(good.values()) else 1


def group(answers: dict[str, Answer]) -> list[list[str]]:
    """The nodes that say the same apart from their names and numbers; the largest group first."""
    groups: dict[object, list[str]] = {}
    for node, answer in sorted(answers.items()):
        own = re.compile(rf"(?<![\w-]){re.escape(node)}(?![\w-])|kproxy-preflight-\w+|\b\d+\b")
        said = {(f.check, f.status, own.sub("", f.cause)) for f in _notable(answer)}
        changed = {change.frontend for change in answer.changes}
        groups.setdefault((frozenset(said), frozenset(changed)), []).append(node)
    return sorted(
        groups.values(), key=lambda nodes: (-len(nodes), _problem_count(answers[nodes[0]]))
    )


def show(groups: list[list[str]], answers: dict[str, Answer]) -> Iterator[str]:
    for index, nodes in enumerate(groups):
        answer, heading = answers[nodes[0]], words.some(nodes)
        if len(nodes) > 1:
            heading = f"{len(nodes)} nodes agree: {heading}"
        elif index and len(groups[0]) > 1:
            heading += " is the odd one out" if len(groups) == 2 else " differs"
        findings = answer.findings if len(answers) == 1 else _notable(answer)
        if passed := len(answer.findings) - len(findings):
            findings = [*findings, Finding("", Status.OK, words.count(passed, "other check"))]
        if index:
            yield ""
        yield paint(heading, Color.BOLD)
        yield from report.show_findings(findings)
        yield from report.show_changes(answer.changes)


def _notable(answer: Answer) -> list[Finding]:
    """The findings by which nodes are compared: the mode, and every check that did not pass."""
    return [f for f in answer.findings if f.status is not Status.OK or f.check in _MODE_CHECKS]


def _problem_count(answer: Answer) -> int:
    return sum(finding.status in (Status.WARN, Status.FAIL) for finding in answer.findings)
