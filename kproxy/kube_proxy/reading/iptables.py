"""kube-proxy's iptables mode."""

import re
from collections.abc import Iterator

from kproxy.config.settings import IptablesFlavor
from kproxy.core.net import Address, Cidr, Family, Protocol, parse_ip, ranges_of
from kproxy.core.plan import Frontend
from kproxy.kube_proxy.reading import ruleset
from kproxy.kube_proxy.reading.ruleset import Handling, Rule, Ruleset
from kproxy.netfilter.iptables import kernel, saved
from kproxy.netfilter.iptables.programs import Programs

_COMMENT = re.compile(r'--comment (?:"(?:[^"\\]|\\.)*"|\S+)')
_OPTION = re.compile(r"(! )?(--?[a-z-]+) ([^-!\s]\S*)")
_REFUSALS = {"REJECT": ruleset.REJECTED, "DROP": ruleset.DROPPED}

# A rule's options by name. A negated one has "!" in front.
_Options = dict[str, str]


def read(family: Family, flavor: IptablesFlavor) -> Ruleset:
    if not kernel.has_chain(family, flavor, "nat", "KUBE-SERVICES"):
        return Ruleset({})
    programs = Programs(family, flavor)
    nat, filters = programs.read("nat"), programs.read("filter")

    refusals = {
        frontend: _REFUSALS[rule["-j"]]
        for frontend, rule in _entries(filters, "KUBE-SERVICES", "KUBE-EXTERNAL-SERVICES")
        if rule["-j"] in _REFUSALS
    }
    chains, pod_ranges = {"KUBE-MARK-MASQ": [Rule(marks=True)]}, set()
    for name, texts in nat.items():
        if name.startswith("KUBE-SEP-"):
            # Its other rule is for an endpoint that is its own client.
            chains[name] = [_rule(each) for each in map(_options, texts) if "-s" not in each]
        elif name.startswith(("KUBE-SVC-", "KUBE-SVL-", "KUBE-EXT-")):
            rules = list(map(_options, texts))
            chains[name] = list(map(_rule, rules))
            pod_ranges |= {each[key] for each in rules for key in ("-s", "!-s") if key in each}

    targets: dict[Frontend, str] = {}
    for frontend, rule in _entries(nat, "KUBE-SERVICES", "KUBE-NODEPORTS"):
        targets.setdefault(frontend, rule["-j"])
    frontends = {}
    for frontend in targets.keys() | refusals.keys():
        target, ranges = targets.get(frontend, ""), []
        if target.startswith("KUBE-FW-"):
            admitted = [each for each in map(_options, nat[target]) if "-j" in each]
            ranges = [each.get("-s") for each in admitted]
            target = admitted[0]["-j"] if admitted else ""
        otherwise = refusals.get(frontend, ruleset.UNSERVED)
        frontends[frontend] = Handling(
            ruleset.follow(chains, chains.get(target, ()), frontend, otherwise),
            # iptables prints no source for a range that holds every address.
            () if None in ranges else ranges_of(family, map(Cidr.parse, filter(None, ranges))),
        )
    return Ruleset(frontends, frozenset(map(Cidr.parse, pod_ranges)))


def _options(rule: str) -> _Options:
    found = _OPTION.findall(_COMMENT.sub("", rule))
    return {negated.strip() + name: value for negated, name, value in found}


def _entries(table: saved.Chains, *names: str) -> Iterator[tuple[Frontend, _Options]]:
    """The rules of these chains that each match one frontend."""
    for rule in (_options(text) for name in names for text in table.get(name, ())):
        protocol = Protocol.__members__.get(rule.get("-p", "").upper())
        if not (protocol and rule.get("--dport", "").isdecimal() and "-j" in rule):
            continue
        destination = Cidr.parse(rule["-d"]) if "-d" in rule else None
        # A rule for a whole range only counts the node port's connections on localhost.
        if destination is None or destination == Cidr.host(destination.ip):
            ip = destination.ip if destination else b""
            yield Frontend(ip, protocol, int(rule["--dport"])), rule


def _rule(options: _Options) -> Rule:
    clients = ruleset.EVERYONE
    if options.get("--src-type") == "LOCAL":
        clients = ruleset.NODE
    elif options.keys() & {"-s", "-i"}:
        clients = ruleset.PODS
    elif options.keys() & {"!-s", "!-i"}:
        clients -= ruleset.PODS
    ip, _, port = options.get("--to-destination", "").rpartition(":")
    return Rule(
        clients,
        destinations={Cidr.parse(options["-d"]).ip} if "-d" in options else None,
        sometimes=bool(options.keys() & {"--probability", "--seconds"}),
        chains=(options.get("-j", ""),),
        endpoints=(Address(parse_ip(ip.strip("[]")), int(port)),) if ip else (),
    )
