"""Finds the iptables-legacy rule that a packet met, by the rules' counters.

iptables-legacy traces only to the kernel's log, which a pod cannot read. Sending its trace
elsewhere would change a sysctl, and that change would outlast the command.
"""

import re
import subprocess
from collections import Counter
from collections.abc import Iterator

from kproxy.core.net import Cidr, Family, Protocol
from kproxy.diagnosis.tracing.rules import Rule, unquoted
from kproxy.errors import KproxyError
from kproxy.netfilter.iptables import kernel
from kproxy.netfilter.iptables.saved import target
from kproxy.netfilter.nftrace import Packet

_POLICY = re.compile(r":(\S+) (DROP) \[(\d+):\d+\]")
_RULE = re.compile(r"\[(\d+):\d+\] -A (\S+) ?(.*)")
_MATCH = re.compile(r"(?:^| )(! )?(-s|-d|-p|--dport) (\S+)")
_PROTOCOLS = {str(protocol): protocol for protocol in Protocol}
_TIME_LIMIT_SECONDS = 60


class Counters:
    """The counters of one family's tables as last read. A reading copies every table."""

    def __init__(self, family: Family) -> None:
        self._family = family
        self._counts = dict(_read(family))

    def advance(self) -> list[Rule]:
        """Read them again; return the rules and dropping policies that have counted a packet."""
        before, self._counts = self._counts, dict(_read(self._family))
        return [rule for rule, count in self._counts.items() if count > before.get(rule, 0)]


def candidates(counted: list[Rule], hook: str, packet: Packet, *statements: str) -> list[Rule]:
    """The rules with one of these words that the packet can have met in this hook.

    Other traffic moves counters too, so there may be several.
    """
    fitting = [rule for rule in counted if _fits(rule, packet)]
    reached = [(table, hook.upper()) for table in dict.fromkeys(rule.table for rule in fitting)]
    for place in reached:
        jumps = {(r.table, target(r.text)) for r in fitting if (r.table, r.chain) == place}
        reached += jumps.difference(reached)
    return [r for r in fitting if (r.table, r.chain) in reached and r.has(*statements)]


def _fits(rule: Rule, packet: Packet) -> bool:
    """False if the rule's addresses, protocol or port rule the packet out."""
    for negated, option, value in _MATCH.findall(unquoted(rule.text)):
        if option == "-p" and value in _PROTOCOLS:
            matches = packet.protocol == _PROTOCOLS[value]
        elif option == "--dport" and value.isdigit():
            matches = packet.destination.port == int(value)
        elif option in ("-s", "-d") and value.partition("/")[2].isdigit():
            address = packet.source if option == "-s" else packet.destination
            matches = address.ip in Cidr.parse(value)
        else:
            continue
        if matches == bool(negated):
            return False
    return True


def _read(family: Family) -> Iterator[tuple[Rule, int]]:
    """Each rule and dropping policy that has ever counted a packet, with its count."""
    table, numbers = "", Counter[str]()
    for line in _save(family):
        if line.startswith("*"):
            table, numbers = line[1:], Counter()
        elif policy := _POLICY.fullmatch(line):
            yield Rule("iptables-legacy", table, policy[1], None, "policy DROP"), int(policy[3])
        elif rule := _RULE.fullmatch(line):
            numbers[rule[2]] += 1
            if packets := int(rule[1]):
                yield Rule("iptables-legacy", table, rule[2], numbers[rule[2]], rule[3]), packets


def _save(family: Family) -> list[str]:
    if not kernel.legacy_tables(family):
        return []
    program = f"{'iptables' if family is Family.IPV4 else 'ip6tables'}-legacy-save"
    try:
        return subprocess.run(
            [program, "--counters"],
            capture_output=True,
            errors="replace",
            timeout=_TIME_LIMIT_SECONDS,
            check=True,
        ).stdout.splitlines()
    except (OSError, subprocess.SubprocessError) as error:
        raise KproxyError(f"cannot read the iptables-legacy rules: {error}") from None
