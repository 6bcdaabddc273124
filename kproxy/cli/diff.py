"""`kproxy diff`."""

from collections.abc import Iterable, Iterator
from contextlib import suppress

from kproxy.backends import modes
from kproxy.cli import terminal
from kproxy.cli.inputs import Inputs
from kproxy.cli.terminal import Color, paint
from kproxy.diagnosis.comparison import Difference, Planned, compare_plans
from kproxy.diagnosis.drift import drift


def run(inputs: Inputs) -> int:
    differences, notes = (
        _against_files(inputs) if inputs.flags["--from"] else _against_kernel(inputs)
    )
    with suppress(BrokenPipeError):  # the status still counts
        if inputs.wants_json:
            terminal.print_json({"changes": differences, "notes": notes})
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
        yield from (paint(f"- {line}", Color.RED) for line in difference.removed)
        yield from (paint(f"+ {line}", Color.GREEN) for line in difference.added)


def _against_kernel(inputs: Inputs) -> tuple[list[Difference], list[str]]:
    choice = inputs.choice()
    view = inputs.view(choice.mode)
    with terminal.progress("Reading the kernel's rules"):
        return drift(view, choice, inputs.settings), inputs.notes(view, inputs.applied_services())


def _against_files(inputs: Inputs) -> tuple[list[Difference], list[str]]:
    mode = inputs.mode()
    before, after = inputs.views_from(mode)
    renderer, differences = modes.renderer(mode), []
    with terminal.progress("Comparing"):
        for family, new in after.families.items():
            sides = (Planned(each.node, each.plans) for each in (before.families[family], new))
            differences += compare_plans(renderer, *sides)
    unseen = [
        f"{key} changes, but has no rules to compare; add --kubeconfig to use the cluster's IPs"
        for key, service in sorted(after.services.items())
        if key in before.services and not service.spec.cluster_ip and not after.plans(key)
        if service.spec != before.services[key].spec and service.spec.type != "ExternalName"
    ]
    return differences, inputs.notes(after, inputs.applied_services()) + unseen
