"""`kproxy render`."""

from kproxy.backends import modes
from kproxy.cli import terminal
from kproxy.cli.inputs import Inputs
from kproxy.config.settings import Mode
from kproxy.core.net import Family


def run(inputs: Inputs) -> int:
    mode = inputs.mode()
    view = inputs.view(mode)
    notes = inputs.notes(view, view.services)
    families = [inputs.flags["--family"]] if inputs.flags["--family"] else list(Family)
    if mode is Mode.IPTABLES and len(families) > 1:
        # Each family has an iptables-restore of its own.
        families = [Family.IPV4]
        if view.families[Family.IPV6].plans:
            notes.append("these are the IPv4 rules; --family=IPv6 prints the rest")
    with terminal.progress("Rendering"):
        script, chosen = modes.renderer(mode).script, (view.families[f] for f in families)
        lines = [line for node, plans, _ in chosen for line in script(node, plans)]
    for note in notes:
        terminal.note(note)
    terminal.print_lines(lines)
    return 0
