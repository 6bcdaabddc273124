"""Reads rules as `iptables-save` and `iptables -S` print them."""

import re
from collections.abc import Iterable, Iterator
from itertools import groupby
from operator import itemgetter
from typing import TypeAlias

# A rule is its text after `-A CHAIN `.
Rules: TypeAlias = tuple[str, ...]
# The chains of one table, by name.
Chains: TypeAlias = dict[str, Rules]

BUILT_IN = ("PREROUTING", "INPUT", "FORWARD", "OUTPUT", "POSTROUTING")

_QUOTED = re.compile(r'"(?:[^"\\]|\\.)*"')
_TARGET = re.compile(r"(?:^| )-[jg] (\S+)")


def parse(lines: Iterable[str]) -> Chains:
    chains: Chains = {}
    for name, rules in each_chain(lines):
        chains[name] = chains.get(name, ()) + rules
    return chains


def each_chain(lines: Iterable[str]) -> Iterator[tuple[str, Rules]]:
    """Each run of lines about one chain. A chain's declaration may come apart from its rules."""
    for name, run in groupby(_each_line(lines), itemgetter(0)):
        yield name, tuple(rule for _, rule in run if rule is not None)


def _each_line(lines: Iterable[str]) -> Iterator[tuple[str, str | None]]:
    for line in lines:
        if line.startswith("-A "):
            name, _, rule = line[3:].rstrip().partition(" ")
            # The nfacct match prints a space too many.
            yield name, rule.replace("--nfacct-name  ", "--nfacct-name ")
        elif line.startswith(("-N ", "-P ")):
            yield line[3:].rstrip().partition(" ")[0], None
        elif line.startswith(":"):
            yield line[1:].rstrip().partition(" ")[0], None


def target(rule: str) -> str:
    """The chain or target that a rule leads to, if any. A comment cannot pose as one."""
    found = _TARGET.search(_QUOTED.sub('""', rule))
    return found[1] if found else ""
