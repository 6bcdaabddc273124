"""`kproxy` with no subcommand: the daemon, or one of kube-proxy's one-off actions."""

import logging
import sys
from contextlib import suppress
from pathlib import Path

import yaml

from kproxy import logs
from kproxy.config import export
from kproxy.config.load import load
from kproxy.config.settings import Settings
from kproxy.config.values import Values
from kproxy.core.net import Family
from kproxy.core.node import NodeInfo, plan_node
from kproxy.errors import KproxyError
from kproxy.host import sysctls

log = logging.getLogger(__name__)


def run(flags: Values) -> None:
    settings, values, warnings = load(flags)
    logs.configure(settings.logging)
    for warning in warnings:
        log.warning("%s", warning)

    if flags["--after-kube-proxy"] and not flags["--cleanup"]:
        raise KproxyError("--after-kube-proxy needs --cleanup")
    if path := flags["--write-config-to"]:
        _write_config(values, path)
    elif folder := flags["--discover-to"]:
        from kproxy.cli import discovery

        discovery.run(values, folder)
    elif sys.platform != "linux":
        raise KproxyError("the proxy programs the Linux kernel, so it runs only on Linux")
    elif flags["--dry-run"]:
        if flags["--cleanup"] or flags["--init-only"]:
            raise KproxyError("--dry-run cannot be combined with --cleanup or --init-only")
        from kproxy.cli import dry_run

        dry_run.run(flags)
    elif flags["--cleanup"]:
        from kproxy.cli import cleanup

        cleanup.run(settings, after_kube_proxy=flags["--after-kube-proxy"])
    elif flags["--init-only"]:
        _prepare_host(settings)
    else:
        from kproxy.daemon import memory

        memory.expect_growth()
        from kproxy.daemon import run as daemon

        daemon.run(settings)


def _write_config(values: Values, path: Path) -> None:
    try:
        path.write_text(yaml.safe_dump(export.config_file(values)))
    except OSError as error:
        raise KproxyError(f"cannot write {path}: {error.strerror}") from None


def _prepare_host(settings: Settings) -> None:
    from kproxy.backends import modes

    # If a module cannot be loaded here, the daemon reports it by name.
    with suppress(OSError):
        modes.load_modules(settings)
    sysctls.tune_conntrack(settings.conntrack)
    if settings.ipvs.strict_arp:
        sysctls.enable_strict_arp()
    if plan_node(Family.IPV4, settings.proxy, NodeInfo(), ()).localhost_node_ports:
        _enable_route_localnet(settings)


def _enable_route_localnet(settings: Settings) -> None:
    """Set route_localnet, once a rule blocks other hosts' packets to 127.0.0.0/8.

    The daemon writes that rule with its first sync, which may never happen.
    """
    from kproxy.backends import modes
    from kproxy.netfilter import localnet

    try:
        localnet.ensure_guard(modes.iptables_flavor(settings)[0])
    except (KproxyError, OSError) as error:
        log.warning("not setting route_localnet, as no rule guards it: %s", error)
    else:
        sysctls.enable_route_localnet()
