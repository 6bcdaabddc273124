"""Chooses a back end, and clears away the others. Each is imported only when it is needed."""

import logging
from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from kproxy.backends.base import Backend, Renderer
from kproxy.config.settings import IptablesFlavor, Mode, Settings
from kproxy.core.net import Family
from kproxy.core.node import NodeInfo, plan_node
from kproxy.core.plan import Capabilities
from kproxy.errors import KproxyError
from kproxy.netfilter.errors import UnsupportedError

if TYPE_CHECKING:
    from prometheus_client import CollectorRegistry

log = logging.getLogger(__name__)


class Choice(NamedTuple):
    """Which back end to use, and why."""

    mode: Mode
    # None in nftables mode.
    flavor: IptablesFlavor | None
    reason: str = ""

    def __str__(self) -> str:
        return f"{self.mode} ({self.flavor})" if self.flavor else self.mode


_EVERY = (Choice(Mode.NFTABLES, None), *(Choice(Mode.IPTABLES, each) for each in IptablesFlavor))


def renderer(mode: Mode) -> Renderer:
    if mode is Mode.NFTABLES:
        from kproxy.backends.nftables import render as nftables

        return nftables
    from kproxy.backends.iptables import render as iptables

    return iptables


def choose(settings: Settings) -> Choice:
    """The mode and flavour that the settings name, or else the best for this host."""
    if settings.mode is Mode.NFTABLES:
        return Choice(Mode.NFTABLES, None, "as configured")
    why = "as configured"
    if settings.mode is None:
        backends = open_backends(Choice(Mode.NFTABLES, None))
        try:
            for family in sorted({c.family for c in settings.proxy.cluster_cidrs} or {Family.IPV4}):
                _require_gate(probe(backends[family], family, settings), family, settings)
        except UnsupportedError as error:
            why = str(error)
        else:
            return Choice(Mode.NFTABLES, None, "the kernel supports it")
    flavor, how = iptables_flavor(settings)
    return Choice(Mode.IPTABLES, flavor, f"{why}; flavour: {how}")


def _require_gate(capabilities: Capabilities, family: Family, settings: Settings) -> None:
    """Where iptables works, nftables mode needs labels to take kube-proxy's place in it."""
    from kproxy.netfilter.iptables import kernel

    flavor, _ = iptables_flavor(settings)
    if capabilities.labels and kernel.has_extension(family, flavor, "connlabel"):
        return
    try:
        probe(open_backends(Choice(Mode.IPTABLES, flavor))[family], family, settings)
    except UnsupportedError:
        return
    raise UnsupportedError("this kernel lacks xt_connlabel")


def iptables_flavor(settings: Settings) -> tuple[IptablesFlavor, str]:
    """The flavour that this node uses, and how that is known."""
    from kproxy.netfilter.iptables import host

    if settings.iptables_flavor:
        return settings.iptables_flavor, "as configured"
    return host.detect_flavor()


def load_modules(settings: Settings) -> None:
    """Load what the kernel would not load for a daemon that has only NET_ADMIN."""
    from kproxy.netfilter.iptables import kernel

    if settings.mode is not Mode.NFTABLES and iptables_flavor(settings)[0] is IptablesFlavor.LEGACY:
        for family in Family:
            kernel.load_legacy(family)


def open_backends(
    choice: Choice, registry: "CollectorRegistry | None" = None
) -> dict[Family, Backend]:
    """A back end for each family. Opening one does not touch the kernel."""
    if choice.flavor is None:
        from kproxy.backends.nftables.backend import NftablesBackend, Session

        session = Session()
        return {family: NftablesBackend(family, session) for family in Family}
    from kproxy.backends.iptables.backend import IptablesBackend

    return {family: IptablesBackend(family, choice.flavor, registry) for family in Family}


def probe(backend: Backend, family: Family, settings: Settings) -> Capabilities:
    """What the back end can do here. Raises `UnsupportedError` if its rules cannot load."""
    if family is Family.IPV6 and not Path("/proc/thread-self/net/if_inet6").exists():
        raise UnsupportedError("this kernel has no IPv6")
    return backend.probe(plan_node(family, settings.proxy, NodeInfo(), ()))


def usual_capabilities(mode: Mode) -> dict[Family, Capabilities]:
    """What a mode can do on a kernel that has every module."""
    if mode is Mode.NFTABLES:
        return dict.fromkeys(Family, Capabilities(labels=True))
    from kproxy.backends.iptables.layout import LIST_LIMITS

    return dict.fromkeys(Family, Capabilities(hashing=False, lists=LIST_LIMITS, labels=True))


def capabilities(choice: Choice, settings: Settings) -> dict[Family, Capabilities]:
    """What a mode can do on this kernel, as far as that can be found out."""
    found = usual_capabilities(choice.mode)
    for family, backend in open_backends(choice).items():
        with suppress(KproxyError):
            found[family] = probe(backend, family, settings)
    return found


def remove_all_but(
    kept: Choice | None, families: Collection[Family] = tuple(Family)
) -> Iterator[str]:
    """Delete kproxy's rules of every other mode and flavour, naming those that were there."""
    for choice in _EVERY:
        if kept and choice.flavor is kept.flavor:
            continue
        backends = open_backends(choice)
        for family in families:
            # What the kernel cannot run holds no rules.
            with suppress(UnsupportedError):
                if backends[family].remove():
                    yield f"{family} {choice}"
    if not (kept and kept.mode is Mode.NFTABLES):
        from kproxy.backends.iptables.companion import Companion

        for family, flavor in product(families, IptablesFlavor):
            if Companion(family, flavor, is_nodes=False).remove():
                yield f"{family} companion ({flavor})"
