"""`kproxy diff`."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial

from kproxy.backends import modes
from kproxy.cli import markdown, terminal
from kproxy.cli.inputs import Inputs
from kproxy.cli.terminal import Color, paint
from kproxy.diagnosis.comparison import Difference, Planned, compare_plans
from kproxy.diagnosis.drift import drift, readings
from kproxy.diagnosis.losses import add_losses


def run(inputs: Inputs) -> int:
    flags = inputs.flags
    # With --context and -f the user means that cluster, and not this machine's kernel.
    planned = flags["--from"] or (flags["--context"] and flags["--filename"])
    differences, notes = _against_files(inputs) if planned else _against_kernel(inputs)
    with suppress(BrokenPipeError):  # A closed pipe must not change the exit status.
        if inputs.wants_json:
            terminal.print_json({"changes": differences, "notes": notes})
        elif flags["--output"] == "markdown":
            terminal.print_lines(markdown.show(differences, notes))
        else:
            for note in notes:
                terminal.note(note)
            terminal.print_lines(show(differences))
    return 1 if differences else 0


def show(differences: Iterable[Difference]) -> Iterator[str]:
    for index, difference in enumerate(differences):
        if index:
            yield ""
        yield from (paint(sentence, Color.BOLD) for sentence in difference.summary)
        yield from (paint(f"! {sentence}", Color.YELLOW) for sentence in difference.losses)
        yield from (paint(f"- {line}", Color.RED) for line in difference.removed)
        yield from (paint(f"+ {line}", Color.GREEN) for line in difference.added)


def _against_kernel(inputs: Inputs) -> tuple[list[Difference], list[str]]:
    choice = inputs.choice()
    view = inputs.view(choice.mode)
    with terminal.progress("Reading the kernel's rules"):
        if inputs.daemon and not inputs.flags["--filename"]:
            reread = partial(inputs.followed, choice.mode, afresh=True)
            *_, differences = readings(view, reread, choice, inputs.settings)
        else:
            differences = drift(view, choice, inputs.settings)
    if differences and inputs.daemon and inputs.flags["--filename"]:
        add_losses(differences, inputs.followed(choice.mode, afresh=False), view)
    return differences, inputs.notes(view, inputs.services_in_files())


def _against_files(inputs: Inputs) -> tuple[list[Difference], list[str]]:
    mode = inputs.mode()
    before, after, placeholders = inputs.views_from(mode)
    renderer, differences = modes.renderer(mode), []
    with terminal.progress("Comparing"):
        for family, new in after.families.items():
            sides = (Planned(each.node, each.plans) for each in (before.families[family], new))
            differences += compare_plans(renderer, *sides)
    add_losses(differences, before, after)
    notes = inputs.notes(after, inputs.services_in_files())
    notes += (
        f"{key} is deleted; it had no rules, but clients may look up its name"
        for key in sorted(before.services.keys() - after.services.keys())
        if not before.plans(key)
    )
    if any(" clients " in sentence for each in differences for sentence in each.summary):
        notes += inputs.assumptions(after)
    return placeholders.mark(differences), list(map(placeholders.name_in, notes))
