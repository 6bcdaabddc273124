"""Runs kproxy or the real kube-proxy on one node."""

import os
import shutil
import sys
from enum import StrEnum
from functools import partial
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from hack.testbed import SetupError, binaries, web
from hack.testbed.network import CLUSTER_CIDRS, Node
from hack.testbed.process import Process

HEALTH_PORT = 10256
METRICS_PORT = 10249


class Implementation(StrEnum):
    KPROXY = "kproxy"
    KUBE_PROXY = "kube-proxy"


class Setup(StrEnum):
    """An explicit mode, with its flavour of iptables. It also names the rules that it writes."""

    NFTABLES = "nftables"
    IPTABLES_NFT = "iptables-nft"
    IPTABLES_LEGACY = "iptables-legacy"

    @property
    def mode(self) -> str:
        return self.partition("-")[0]


class Unset(StrEnum):
    """The set-up that gives no mode, as kproxy is shipped. The node's iptables is nft-backed."""

    UNSET = "unset"


UNSET = Unset.UNSET
AnySetup = Setup | Unset
SETUPS: tuple[AnySetup, ...] = (UNSET, *Setup)


def setup_named(name: str) -> AnySetup:
    return UNSET if name == UNSET else Setup(name)


def rules_of(implementation: Implementation, setup: AnySetup) -> Setup:
    """The rules that a proxy writes in a set-up. To kube-proxy an unset mode is iptables."""
    if isinstance(setup, Setup):
        return setup
    return Setup.NFTABLES if implementation is Implementation.KPROXY else Setup.IPTABLES_NFT


class Proxy:
    """kproxy or kube-proxy, with the flags that the test bed's nodes need.

    `source` is the flag that says where objects come from: --kubeconfig or --manifests.
    The attribute `setup` names the rules that the proxy writes, so it is never UNSET.
    `configured_mode` is the value of --proxy-mode, and is empty for UNSET.
    """

    process: Process

    def __init__(
        self, node: Node, implementation: Implementation, setup: AnySetup, folder: Path, source: str
    ) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.node = node
        self.implementation = implementation
        self.setup = rules_of(implementation, setup)
        self.configured_mode = "" if setup is UNSET else self.setup.mode
        self.source = source
        self.flags: tuple[str, ...] = ()
        self.log = folder / f"{implementation}-{node.name}.log"
        self.env = os.environ | {
            "PATH": f"{_link_iptables(self.setup, folder)}{os.pathsep}{os.environ['PATH']}",
            "XTABLES_LOCKFILE": str(folder / f"{node.name}.lock"),
        }

    def command(self, *flags: str) -> list[str]:
        """A flag given here replaces the default of the same name; a bare `--flag=` drops it."""
        defaults = [
            self.source,
            f"--hostname-override={self.node.name}",
            f"--proxy-mode={self.configured_mode}",
            f"--cluster-cidr={','.join(CLUSTER_CIDRS.values())}",
            "--conntrack-max-per-core=0",  # the limit is the host's, not the namespace's
        ]
        if self.implementation is Implementation.KPROXY:
            program = [str(Path(sys.executable).with_name("kproxy"))]
        else:
            program = [str(binaries.find("kube-proxy"))]
            defaults.append("--iptables-min-sync-period=0s")
        given = {flag.partition("=")[0] for flag in flags}
        kept = [flag for flag in defaults if flag.partition("=")[0] not in given]
        return [*program, *(flag for flag in (*kept, *flags) if not flag.endswith("="))]

    def start(self, *flags: str) -> None:
        """Start it without waiting for anything."""
        self.flags = flags
        self.process = Process(self.node, self.command(*flags), self.log, self.env)

    def wait_ready(self, timeout: float = 90) -> None:
        self.process.until(self.is_ready, f"{self.implementation}'s first sync", timeout)

    def wait_for_restore(self) -> None:
        """Wait for an iptables-restore that runs now, if any, to commit its last table."""
        running = partial(self.process.descendants, "-restore")
        if begun := running():
            self.process.until(lambda: begun.isdisjoint(running()), "iptables-restore to end")

    def restart(self, *flags: str) -> None:
        self.process.stop()
        self.start(*flags)
        self.wait_ready()

    def is_ready(self) -> bool:
        if self.implementation is Implementation.KPROXY:
            return self.health("/readyz").status == 200
        synced = self.samples("kubeproxy_sync_proxy_rules_last_timestamp_seconds")
        return len(synced) == len(CLUSTER_CIDRS) and all(synced)

    def health(self, path: str = "/healthz") -> web.Response:
        return web.get(self.node, "127.0.0.1", HEALTH_PORT, path)

    def metrics(self, path: str = "/metrics") -> web.Response:
        return web.get(self.node, "127.0.0.1", METRICS_PORT, path)

    def samples(self, name: str, **labels: str) -> list[float]:
        """The values of the series that have this name and at least these labels."""
        lines = [line for line in self.metrics().text.splitlines() if line.startswith(name)]
        return [
            sample.value
            for family in text_string_to_metric_families("\n".join(lines))
            for sample in family.samples
            if sample.name == name and labels.items() <= sample.labels.items()
        ]

    def metric(self, name: str, **labels: str) -> float:
        return sum(self.samples(name, **labels))

    def run(self, *command: str, input: str | None = None) -> str:
        """Run a command on the node, where `iptables` is the flavour that the proxy sees."""
        settings = [f"{name}={self.env[name]}" for name in ("PATH", "XTABLES_LOCKFILE")]
        return self.node.run("env", *settings, *command, input=input)


def _link_iptables(setup: Setup, folder: Path) -> Path:
    """Return a folder in which `iptables` and its kin are the set-up's flavour."""
    flavour = "legacy" if setup is Setup.IPTABLES_LEGACY else "nft"
    program = shutil.which(f"xtables-{flavour}-multi")
    if not program:
        raise SetupError(f"xtables-{flavour}-multi is missing; install iptables: `make setup`")
    links = folder / f"iptables-{flavour}"
    if not links.exists():
        links.mkdir()
        for name in ("iptables", "ip6tables"):
            for suffix in ("", "-save", "-restore"):
                (links / f"{name}{suffix}").symlink_to(program)
    return links
