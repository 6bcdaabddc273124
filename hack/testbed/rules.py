"""Looks at a proxy's rules, and damages them as other programs do."""

import re
import subprocess
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from hack.testbed import wait
from hack.testbed.network import Family
from hack.testbed.probe import Target
from hack.testbed.proxy import Proxy, Setup
from hack.testbed.stream import Stream

_TABLES = ("nat", "filter", "mangle")


def kproxy(proxy: Proxy, *arguments: str) -> subprocess.CompletedProcess[str]:
    """Run the command on the proxy's node."""
    command = [proxy.command()[0], *arguments]
    with proxy.node.entered():
        return subprocess.run(command, env=proxy.env, capture_output=True, text=True, check=False)


def differences(proxy: Proxy) -> str:
    """How the kernel differs from a fresh render of the running kproxy's objects, if it does."""
    done = kproxy(proxy, "diff")
    return f"{done.stdout}{done.stderr}exit status {done.returncode}" if done.returncode else ""


def installed(proxy: Proxy) -> set[tuple[str, Setup]]:
    """Which programs have rules on the node, and in which set-ups."""
    chains = proxy.run("nft", "list", "chains")
    # kproxy's gate is a table `kube-proxy` too, but one without the chain `services`.
    tables = {"kproxy": r" kproxy(?!-health)", "kube-proxy": r"\tchain services "}
    found = {(name, Setup.NFTABLES) for name, sign in tables.items() if re.search(sign, chains)}
    for setup in (Setup.IPTABLES_NFT, Setup.IPTABLES_LEGACY):
        saved = _saved(proxy, setup)
        for name, chains in (
            ("kproxy", "KPROXY-(?!NFT-)"),
            ("kube-proxy", "KUBE-(EXTERNAL-SERVICES|SVC|SEP|PROXY-CANARY|NODE-PORT )"),
        ):
            if re.search(chains, saved):
                found.add((name, setup))
    return found


def in_force(proxy: Proxy) -> bool:
    """Whether a rule in one of kube-proxy's chains leads to kproxy's."""
    saved = _saved(proxy, Setup.IPTABLES_NFT) + _saved(proxy, Setup.IPTABLES_LEGACY)
    listed = proxy.run("nft", "--terse", "list", "ruleset")
    return bool(re.search(r"^-A KUBE-.* -j KPROXY-|comment \"kproxy\"$", saved + listed, re.M))


@contextmanager
def damaged(proxy: Proxy, stream: Stream) -> Iterator[None]:
    """Count the stream's failures apart, until the proxy has got over what the block does."""
    with stream.excusing():
        yield
        stream.recover()
        # A connection that happens on the ports of one that failed would meet the same fate.
        wait.eventually(lambda: _unanswered(proxy, stream), [])


def flush(proxy: Proxy) -> None:
    """What a firewall's reload does."""
    if proxy.setup is Setup.IPTABLES_LEGACY:
        empty = "".join(f"*{table}\nCOMMIT\n" for table in _TABLES)
        for program in ("iptables-restore", "ip6tables-restore"):
            proxy.run(program, "--wait", input=empty)
    else:
        proxy.run("nft", "flush", "ruleset")


def commit_elsewhere(proxy: Proxy) -> None:
    """Another program adds rules of its own, and removes them."""
    if proxy.setup is Setup.NFTABLES:
        proxy.run("nft", "add table ip other; add chain ip other input")
        proxy.run("nft", "delete table ip other")
    else:
        for verb in ("-A", "-D"):
            proxy.run(
                "iptables", "-w", "-t", "nat", verb, "OUTPUT", "-d", "192.0.2.1", "-j", "RETURN"
            )


def remove_frontend(proxy: Proxy, target: Target) -> None:
    """Delete the element, or the rules, that lead to one IPv4 ClusterIP."""
    assert Family.of(target.address) is Family.IPV4
    if proxy.setup is Setup.NFTABLES:
        key = f"{target.address} . {target.protocol.lower()} . {target.port}"
        proxy.run("nft", f"delete element ip kproxy services {{ {key} }}")
    else:
        _restore_nat(
            proxy, [f"-D{rule[2:]}" for rule in _nat_rules(proxy, f"-d {target.address}/")]
        )


def replace_rule(proxy: Proxy, target: Target) -> None:
    """Overwrite a rule on the way to one IPv4 ClusterIP, leaving as many rules as before."""
    if proxy.setup is Setup.NFTABLES:
        services = proxy.run("nft", "list map ip kproxy services")
        [chain] = re.findall(rf"\b{re.escape(target.address)} [^,]* jump ([\w-]+)", services)
        handle = re.findall(
            r"handle (\d+)", proxy.run("nft", "-a", f"list chain ip kproxy {chain}")
        )
        proxy.run("nft", f"replace rule ip kproxy {chain} handle {handle[-1]} reject")
    else:
        rule = _nat_rules(proxy, f"-d {target.address}/")[-1]
        _restore_nat(proxy, [f"-D{rule[2:]}", rule.replace(target.address, "192.0.2.1")])


def add_chain(proxy: Proxy, target: Target) -> None:
    """Put a chain among the proxy's that takes the packets to one IPv4 ClusterIP."""
    if proxy.setup is Setup.NFTABLES:
        hook = "type filter hook prerouting priority -200"
        rule = f"ip daddr {target.address} reject"
        proxy.run("nft", f"add chain ip kproxy intruder {{ {hook}; {rule}; }}")
    else:
        rules = [
            "-A KPROXY-INTRUDER -j ACCEPT",
            f"-I KPROXY-SERVICES -d {target.address} -j KPROXY-INTRUDER",
        ]
        _restore_nat(proxy, [":KPROXY-INTRUDER - [0:0]", *rules])


EDITS: tuple[Callable[[Proxy, Target], None], ...] = (remove_frontend, replace_rule, add_chain)


def _saved(proxy: Proxy, setup: Setup) -> str:
    return "".join(proxy.run(f"{ip}{setup.removeprefix('ip')}-save") for ip in ("ip", "ip6"))


def _unanswered(proxy: Proxy, stream: Stream) -> list[str]:
    """The conntrack entries of the stream's TCP connections that nobody has answered."""
    listed = "".join(
        proxy.run("conntrack", "-L", "-f", family.lower(), "-p", "tcp", "--state", "SYN_SENT")
        for family in Family
    )
    entries = re.finditer(r"^.*? src=(\S+) dst=(\S+) sport=\d+ dport=(\d+).*", listed, re.MULTILINE)
    own = (entry for entry in entries if entry[1] not in stream.other_clients)
    return [each[0] for each in own if Target(each[2], int(each[3]), "TCP") in stream.targets]


def _nat_rules(proxy: Proxy, containing: str) -> list[str]:
    saved = proxy.run("iptables", "-w", "-t", "nat", "-S")
    rules = [line for line in saved.splitlines() if containing in line]
    assert rules, f"no nat rule has {containing}"
    return rules


def _restore_nat(proxy: Proxy, lines: list[str]) -> None:
    script = "\n".join(["*nat", *lines, "COMMIT\n"])
    proxy.run("iptables-restore", "--wait", "--noflush", input=script)
