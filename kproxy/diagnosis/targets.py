"""Parses a command's TARGET, and finds the Service and frontends that it names."""

import difflib
import re
from collections.abc import Container
from typing import NamedTuple

from kproxy.core.net import LOOPBACK, Address, Family, Protocol, format_ip, is_port, parse_ip
from kproxy.core.objects import Key
from kproxy.core.plan import Frontend, FrontendPlan, PortPlan
from kproxy.diagnosis import words
from kproxy.diagnosis.view import PortView, View
from kproxy.errors import KproxyError

_ADDRESS = re.compile(r"(?:\[(?P<v6>[^]]+)\]|(?P<v4>[0-9.]+)):(?P<port>[0-9]{1,5})(?:/(\w+))?")
_NAME = re.compile(r"(?:([\w.-]+)/)?([a-zA-Z][\w.-]*|[0-9][\w-]*)(?::([\w-]+)(?:/(\w+))?)?")
_DNS_NAME = re.compile(r"([\w-]+)\.([\w-]+)(?:\.svc(?:\..*)?)?")


class ByName(NamedTuple):
    """A target given as a Service's name."""

    key: Key
    # A number or a name; empty for every port.
    port: str
    protocol: Protocol | None

    def __str__(self) -> str:
        port = f"{self.port}/{self.protocol}" if self.protocol else self.port
        return f"{self.key}:{port}" if port else str(self.key)


class ByAddress(NamedTuple):
    """A target given as an address and a port."""

    address: Address
    protocol: Protocol

    def __str__(self) -> str:
        return f"{self.address}/{self.protocol}"


class Match(NamedTuple):
    """The Service and the frontends that a target means."""

    key: Key
    frontends: list[tuple[PortView, FrontendPlan]]


def parse_target(text: str, namespace: str = "default") -> ByName | ByAddress:
    try:
        if address := _ADDRESS.fullmatch(text):
            ip, port = parse_ip(address["v6"] or address["v4"]), int(address["port"])
            if is_port(port):
                return ByAddress(Address(ip, port), Protocol[(address[4] or "tcp").upper()])
        elif name := _NAME.fullmatch(text):
            in_dns = None if name[1] else _DNS_NAME.fullmatch(name[2])
            key = Key(in_dns[2], in_dns[1]) if in_dns else Key(name[1] or namespace, name[2])
            return ByName(key, name[3] or "", Protocol[name[4].upper()] if name[4] else None)
    except (ValueError, KeyError):
        pass
    raise KproxyError(
        f"{text!r:.80} is not a target; write namespace/name[:port], ip:port[/udp] or [ipv6]:port"
    )


def find(view: View, target: ByName | ByAddress, node_ips: Container[bytes]) -> Match:
    """Look a target up. If nothing matches, raise a `KproxyError` that names the nearest thing."""
    if isinstance(target, ByName):
        return _by_name(view, target)
    return _by_address(view, target, node_ips)


def _by_name(view: View, target: ByName) -> Match:
    key = target.key
    if key not in view.services:
        names = sorted(map(str, view.services))
        nearest = [name for name in names if name.endswith(f"/{key.name}")]
        nearest = nearest or _nearest(key, view)
        advice = f"did you mean {words.some(nearest)}?" if nearest else "see `kproxy services`"
        raise KproxyError(f"there is no Service {key}; {advice}")
    frontends = list(view.frontends(key))
    if target.port and frontends:
        named = [(port, plan) for port, plan in frontends if _is_named(port.plan, target)]
        declared = {port.plan.protocol for port, _ in named if not port.plan.is_range}
        # A declared port wins over a range.
        frontends = [
            (port, plan)
            for port, plan in named
            if not (port.plan.is_range and port.plan.protocol in declared)
        ]
        if not frontends:
            asked = f"{target.port}/{target.protocol}" if target.protocol else target.port
            raise KproxyError(f"{key} has no port {asked}; it has {_ports(view, key)}")
    return Match(key, frontends)


def _is_named(port: PortPlan, target: ByName) -> bool:
    number = int(target.port) if re.fullmatch("[0-9]{1,5}", target.port) else 0
    matches = port.covers(number) or target.port == port.name
    return matches and target.protocol in (None, port.protocol)


def _nearest(key: Key, view: View) -> list[str]:
    """The Service with the most similar name.

    Namespaces only break ties, as a shared one would make every Service look similar.
    """
    names = difflib.get_close_matches(key.name, {other.name for other in view.services}, n=1)
    with_that_name = [str(other) for other in view.services if other.name in names]
    return difflib.get_close_matches(str(key), with_that_name, n=1, cutoff=0)


def _by_address(view: View, target: ByAddress, node_ips: Container[bytes]) -> Match:
    ip, family = target.address.ip, Family.of(target.address.ip)
    node, plans, _ = view.families[family]
    index, asked = view.index(family), Frontend(ip, target.protocol, target.address.port)
    node_port, found = index.get(asked.as_node_port()), index.find(asked, node, node_ips)
    relayed = view.config.relay_ipv6_localhost and target.protocol is Protocol.TCP
    if relayed and ip in LOOPBACK[Family.IPV6]:
        found = found or node_port
    if found:
        return Match(found[0].service.key, [found])
    if node_port:
        is_local = node.is_local(ip, node_ips)
        why = "--nodeport-addresses leaves out" if is_local else f"{node.name} does not have"
        raise KproxyError(
            f"no rule matches {target}: that is a node port of {node_port[0].service.key}, "
            f"but {why} the address {format_ip(ip)}"
        )
    for key, plan in plans.items():
        if any(frontend.frontend.ip == ip for _, frontend in plan.frontends()):
            raise KproxyError(
                f"no Service is at {target}: that is an address of {key}, "
                f"which has {_ports(view, key)}"
            )
    raise KproxyError(f"no Service is at {target}; see `kproxy services`")


def _ports(view: View, key: Key) -> str:
    declared = (
        f"{port.port}/{port.protocol.lower()}" + (f" ({port.name})" if port.name else "")
        for port in view.services[key].spec.ports
    )
    ranges = dict.fromkeys(port.plan.name for port in view.ports(key) if port.plan.is_range)
    return words.some((*declared, *ranges))
