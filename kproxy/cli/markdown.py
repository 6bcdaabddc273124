"""A diff as a comment for a code review."""

import re
from collections.abc import Iterable, Iterator, Sequence

from kproxy.diagnosis import words
from kproxy.diagnosis.comparison import Difference
from kproxy.logs import escape

# Each section is cut to this, so that a usual comment fits GitHub's limit of 65,536 characters.
_MAX_LINES = 100
_MARKUP = re.compile(r"[\\`*_<>\[\]|~&#$]")


def show(differences: Sequence[Difference], notes: Sequence[str]) -> Iterator[str]:
    services = {each.service for each in differences if each.service}
    changes = f"changes to {words.count(len(services), 'Service')}" if differences else "no change"
    yield f"### Service traffic: {changes}"
    yield from _list("Loses traffic", [line for each in differences for line in each.losses])
    yield from _list("Changes", [line for each in differences for line in each.summary])
    yield from _list("Notes", notes)
    rules = [
        f"{sign} {escape(line)}"
        for each in differences
        for sign, lines in (("-", each.removed), ("+", each.added))
        for line in lines
    ]
    if rules:
        yield from ("", "<details><summary>Rules</summary>", "", "```diff")
        yield from _capped(rules, "")
        yield from ("```", "", "</details>")


def _list(title: str, sentences: Sequence[str]) -> Iterator[str]:
    if sentences:
        yield from ("", f"**{title}**", "")
        yield from _capped([_MARKUP.sub(r"\\\g<0>", escape(each)) for each in sentences], "- ")


def _capped(lines: Sequence[str], bullet: str) -> Iterable[str]:
    more = [f"and {len(lines) - _MAX_LINES} more"] if len(lines) > _MAX_LINES else []
    return (bullet + line for line in [*lines[:_MAX_LINES], *more])
