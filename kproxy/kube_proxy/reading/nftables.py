"""kube-proxy's nftables mode, as `nft --json` lists it.

Up to 1.34 at least, each endpoint has a chain. By 1.37 a Service's own chain translates, and one
rule in `services` marks the connections to every ClusterIP.
"""

import ipaddress
import json
import subprocess
from collections.abc import Iterator, Mapping
from typing import Any

from kproxy import kube_proxy
from kproxy.core.net import Address, Cidr, Family, Protocol, parse_ip, ranges_of
from kproxy.core.plan import Frontend
from kproxy.errors import KproxyError
from kproxy.kube_proxy.reading import ruleset
from kproxy.kube_proxy.reading.ruleset import Handling, Rule, Ruleset
from kproxy.netfilter.nft.objects import IP

_TIME_LIMIT_SECONDS = 600
_SOURCE, _DESTINATION = "saddr", "daddr"


def read(family: Family) -> Ruleset:
    if not kube_proxy.has_nft_table(family):
        return Ruleset({})
    try:
        return _Table(family, json.loads(_list(family))["nftables"]).ruleset()
    except (LookupError, TypeError, ValueError) as error:
        raise KproxyError(f"its table has a layout that kproxy does not know ({error!r})") from None


def _list(family: Family) -> bytes:
    # In a process of its own, because an older nft can crash on a newer one's sets.
    command = ["nft", "--json", "list", "table", IP[family], kube_proxy.NFT_TABLE]
    try:
        done = subprocess.run(command, capture_output=True, timeout=_TIME_LIMIT_SECONDS, check=True)
    except (OSError, subprocess.SubprocessError) as error:
        raise KproxyError(f"cannot run nft: {error}") from None
    return done.stdout


class _Table:
    def __init__(self, family: Family, entries: list[Mapping[str, Any]]) -> None:
        self._family = family
        self._sets: dict[str, list[Any]] = {}
        self._rules: dict[str, list[list[Any]]] = {}
        self._pod_ranges: set[Cidr] = set()
        for entry in entries:
            if found := entry.get("set") or entry.get("map"):
                self._sets[found["name"]] = found.get("elem", [])
            elif rule := entry.get("rule"):
                self._rules.setdefault(rule["chain"], []).append(rule["expr"])

    def ruleset(self) -> Ruleset:
        chains = {name: self._chain(name) for name in self._rules if _is_nat(name)}
        marking = [rule for rule in chains.get("services", ()) if rule.marks]
        targets = dict(self._verdicts("service-ips", "service-nodeports"))
        refusals = dict(self._verdicts("no-endpoint-services", "no-endpoint-nodeports"))
        firewalls = dict(self._verdicts("firewall-ips"))
        frontends = {}
        for frontend in targets.keys() | refusals.keys():
            otherwise = ruleset.UNSERVED
            if frontend in refusals:
                otherwise = ruleset.REJECTED if refusals[frontend] else ruleset.DROPPED
            first = [*marking, *(chains[targets[frontend]] if frontend in targets else ())]
            frontends[frontend] = Handling(
                ruleset.follow(chains, first, frontend, otherwise),
                self._source_ranges(firewalls.get(frontend, "")),
            )
        return Ruleset(frontends, frozenset(self._pod_ranges))

    def _verdicts(self, *maps: str) -> Iterator[tuple[Frontend, str]]:
        """Each element's frontend, and the chain that it leads to, if any."""
        for key, verdict in (element for name in maps for element in self._sets[name]):
            *ip, protocol, port = _value(key)["concat"]
            # Without /etc/protocols, nft may print a protocol's number.
            number = Protocol[protocol.upper()] if isinstance(protocol, str) else Protocol(protocol)
            yield Frontend(parse_ip(ip[0]) if ip else b"", number, port), _target(verdict)

    def _source_ranges(self, chain: str) -> tuple[Cidr, ...]:
        tests = (rule[0]["match"]["right"] for rule in self._rules.get(chain, ()))
        ranges = ranges_of(self._family, (cidr for test in tests for cidr in _ranges(test)))
        return tuple(cidr for cidr in ranges if cidr.length)

    def _chain(self, name: str) -> list[Rule]:
        rules = self._rules[name]
        if name.startswith("endpoint-"):
            # Its other rules are for affinity, and for an endpoint that is its own client.
            rules = [rule for rule in rules if "dnat" in rule[-1]]
        elif name == "services":
            rules = [rule for rule in rules if "vmap" not in rule[-1]]
        return list(map(self._rule, rules))

    def _rule(self, statements: list[Any]) -> Rule:
        rule = Rule()
        for statement in statements:
            if test := statement.get("match"):
                rule = self._narrowed(rule, test["left"], test["op"], test["right"])
            elif "mangle" in statement:
                rule = rule._replace(marks=True)
            elif vmap := statement.get("vmap"):
                rule = rule._replace(chains=tuple(_target(v) for _, v in vmap["data"]["set"]))
            elif dnat := statement.get("dnat"):
                rule = rule._replace(endpoints=_endpoints(dnat))
            elif target := _target(statement):
                rule = rule._replace(chains=(target,))
        return rule

    def _narrowed(self, rule: Rule, left: Any, operator: str, right: Any) -> Rule:
        field = left.get("payload", {}).get("field")
        is_set = isinstance(right, str) and right.startswith("@")
        if field == _DESTINATION:
            ips = map(_value, self._sets[right[1:]]) if is_set else [right]
            return rule._replace(destinations=set(map(parse_ip, ips)))
        if field == _SOURCE and is_set:
            return rule._replace(sometimes=True)
        if field == _SOURCE:
            self._pod_ranges.update(_ranges(right))
        if field == _SOURCE or left.get("meta", {}).get("key") == "iifname":
            pods = ruleset.PODS
            return rule._replace(clients=pods if operator == "==" else ruleset.EVERYONE - pods)
        return rule._replace(clients=ruleset.NODE) if "fib" in left else rule


def _is_nat(chain: str) -> bool:
    return chain in ("services", "mark-for-masquerade") or (
        chain.startswith(("service-", "external-", "local-", "endpoint-"))
        and chain != "service-endpoints-check"
    )


def _value(element: Any) -> Any:
    """An element with a comment has its value one level down."""
    return element["elem"]["val"] if "elem" in element else element


def _target(verdict: Mapping[str, Any]) -> str:
    jump = verdict.get("goto") or verdict.get("jump")
    return str(jump["target"]) if jump else ""


def _endpoints(dnat: Mapping[str, Any]) -> tuple[Address, ...]:
    if isinstance(dnat["addr"], str):
        return (Address(parse_ip(dnat["addr"]), dnat["port"]),)
    pairs = (value["concat"] for _, value in dnat["addr"]["map"]["data"]["set"])
    return tuple(Address(parse_ip(ip), port) for ip, port in pairs)


def _ranges(value: Any) -> list[Cidr]:
    if isinstance(value, str):
        return [Cidr.host(parse_ip(value))]
    if prefix := value.get("prefix"):
        return [Cidr(parse_ip(prefix["addr"]), prefix["len"])]
    if ends := value.get("range"):  # nft merges neighbouring prefixes
        networks = ipaddress.summarize_address_range(*map(ipaddress.ip_address, ends))
        return [Cidr.parse(str(network)) for network in networks]
    return [cidr for member in value["set"] for cidr in _ranges(member)]
