"""Reads a command line by the rules of Go's pflag, which argparse cannot follow.

A boolean takes a value only after "=", any other flag takes the next word even if it starts with a
dash, names are never abbreviated, and "_" in a name is "-".
"""

import difflib
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from kproxy.config.options import HIDDEN, OPTIONS, Option
from kproxy.config.types import quote
from kproxy.config.values import Given, Values
from kproxy.errors import KproxyError


class CommandLine(NamedTuple):
    """The flags and the other words of a command line."""

    flags: Values
    arguments: list[str]


def parse_flags(argv: Sequence[str], extra: Sequence[Option] = ()) -> CommandLine:
    """Read kube-proxy's flags and a command's `extra` ones. It looks at nothing but `argv`."""
    flags = Values((*OPTIONS, *extra))
    names = {f"--{o.flag}": o for o in flags.options.values() if o.flag}
    names |= {f"-{o.short}": o for o in flags.options.values() if o.short}
    arguments: list[str] = []
    words = iter(argv)
    for word in words:
        if word == "--":
            arguments += words
        elif word.startswith("-") and word != "-":
            _set(flags, *_read_flag(word, words, names))
        else:
            arguments.append(word)
    return CommandLine(flags, arguments)


def _read_flag(word: str, rest: Iterator[str], names: Mapping[str, Option]) -> tuple[Option, str]:
    name, equals, text = word.partition("=")
    name = name.replace("_", "-")
    # "-v2" is "-v=2", but "-version" lacks a dash.
    if name not in names and word[:2] in names and f"-{name}" not in names:
        name, equals, text = word[:2], "=", word[2:]
    if name not in names:
        close = difflib.get_close_matches(name, names, n=1, cutoff=0.7)
        advice = f"did you mean {close[0]}?" if close else "see --help"
        raise KproxyError(f"unknown flag {quote(name)}; {advice}")
    option = names[name]
    value = text if equals else option.type.bare or next(rest, None)
    if value is None:
        raise KproxyError(f"{name} needs a value: {option.type.allowed}")
    return option, value


def _set(flags: Values, option: Option, text: str) -> None:
    name = f"--{option.flag}"
    try:
        value = option.type.from_flag(text)
        # An option that has a field is validated later, as the config file may override it.
        if not option.field and option not in HIDDEN:
            option.type.parse(value)
    except ValueError:
        raise KproxyError(option.type.refusal(name, text)) from None
    # Repeating a flag adds to a list or a map, and replaces anything else.
    if earlier := flags.given.get(option.key):
        if isinstance(value, list):
            value = earlier.value + value
        elif isinstance(value, dict):
            value = earlier.value | value
    flags.given[option.key] = Given(value, name)
