"""Runs a subcommand."""

import gc
import importlib
import textwrap
from collections.abc import Sequence

from kproxy.cli.commands import COMMANDS
from kproxy.cli.usage import describe
from kproxy.config import options
from kproxy.config.flags import parse_flags
from kproxy.config.types import quote
from kproxy.errors import KproxyError

_INPUT = (
    "It changes nothing. It reads the cluster, the files given with -f, or both. Beside a running "
    "kproxy it takes that one's settings; it also takes every flag in `kproxy --help`."
)
_COMMON = ("kubeconfig", "config", "hostname-override", "proxy-mode", "cluster-cidr")


def run(name: str, argv: Sequence[str]) -> int:
    command = COMMANDS[name]
    flags, arguments = parse_flags(argv, command.options)
    if flags["--help"]:
        print(_usage(name))
        return 0
    if extra := arguments[1:] if command.arguments else arguments:
        raise KproxyError(f"unexpected argument {quote(extra[0])}; see kproxy {name} --help")
    if not arguments and command.arguments.isalpha():
        raise KproxyError(f"{name} needs a {command.arguments}. {command.details}")

    if name == "top":
        from kproxy.cli import top

        return top.run(flags, arguments)
    if "--all-nodes" in flags.options and (flags["--node"] or flags["--all-nodes"]):
        if name in ("connections", "trace"):
            module = importlib.import_module(f"kproxy.cli.{name}")
            return int(module.run_on_nodes(flags, arguments))
        from kproxy.cli import nodes

        return nodes.run(name, flags, arguments)

    from kproxy.cli import terminal
    from kproxy.cli.inputs import Inputs

    if node := flags.given.get("--node"):
        flags.given["hostnameOverride"] = node
    # render ignores the cluster's ConfigMap: programs read its output, which must follow its flags.
    inputs = Inputs(flags, arguments, config_map=name != "render")
    # preflight reports the warnings as findings.
    for warning in inputs.warnings if name != "preflight" else ():
        terminal.note(warning)
    # Nearly all that a command allocates lives until it exits, so collecting would only cost time.
    gc.disable()
    try:
        status: int = importlib.import_module(f"kproxy.cli.{name}").run(inputs)
    finally:
        gc.enable()
    return status


def _usage(name: str) -> str:
    command = COMMANDS[name]
    summary = f"{command.summary[0].upper()}{command.summary[1:]}. {command.details}"
    reads_objects = any(option.flag == "filename" for option in command.options)
    common = _COMMON if reads_objects else _COMMON[:1]
    sections = [
        " ".join(filter(None, ("Usage: kproxy", name, command.arguments, "[flags]"))),
        textwrap.fill(summary, 80, break_on_hyphens=False),
        *[textwrap.fill(_INPUT, 80)] * reads_objects,
        describe("Flags", command.options),
        describe("Common flags", (option for option in options.COMMON if option.flag in common)),
    ]
    return "\n\n".join(sections)
