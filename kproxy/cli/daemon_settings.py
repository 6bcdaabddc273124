"""A subcommand takes the running daemon's settings, so that in its pod it needs no flags."""

from pathlib import Path

from msgspec.structs import replace

from kproxy.backends import modes
from kproxy.config.flags import parse_flags
from kproxy.config.load import load
from kproxy.config.settings import Mode, Settings
from kproxy.config.values import Values
from kproxy.core.proxy_config import ProxyConfig
from kproxy.daemon.introspection import DaemonInfo
from kproxy.errors import KproxyError

_KUBECONFIG = "clientConnection.kubeconfig"
_SOURCES = {_KUBECONFIG, "--master", "--manifests"}


def settings_beside(daemon: DaemonInfo | None, flags: Values) -> tuple[Settings, list[str]]:
    """Lay the user's flags over a running daemon's; return the settings and any new warnings."""
    if daemon is None:
        settings, _, warnings = load(flags)
        return settings, warnings
    theirs = parse_flags(daemon.argv).flags
    for key in ("--config", "--manifests"):
        if theirs[key] and theirs.written(key) != "-":
            absolute = str(Path(daemon.directory, theirs[key]))
            theirs.given[key] = theirs.given[key]._replace(value=absolute)
    replaced = _SOURCES if _SOURCES & flags.given.keys() else ()
    merged = Values(flags.options.values())
    merged.given = {
        k: given for k, given in theirs.given.items() if k not in replaced
    } | flags.given
    settings, _, warnings = load(merged)

    connection = settings.connection
    inherited = not (flags["--config"] if merged["--config"] else flags[_KUBECONFIG])
    if connection.kubeconfig and inherited:
        connection = replace(connection, kubeconfig=Path(daemon.directory, connection.kubeconfig))
    known = load(theirs).warnings
    return replace(settings, connection=connection), [w for w in warnings if w not in known]


def choice_beside(daemon: DaemonInfo | None, settings: Settings) -> modes.Choice:
    """The mode and flavour that kproxy has on this node, or else would choose."""
    if daemon and settings.mode in (None, daemon.mode) and not settings.iptables_flavor:
        return modes.Choice(daemon.mode, daemon.flavor)
    try:
        return modes.choose(settings)
    except PermissionError:
        raise KproxyError(
            "not allowed to read this node's rules; run as root, or grant the capability NET_ADMIN"
        ) from None


def config_beside(
    daemon: DaemonInfo | None, settings: Settings, mode: Mode, probed: modes.Choice | None
) -> ProxyConfig:
    """The planner's configuration, with the best known capabilities.

    Those are the running daemon's, or else the kernel's if `probed` is given, or else the mode's
    usual ones.
    """
    if daemon and daemon.mode is mode and daemon.capabilities:
        capabilities = daemon.capabilities
    elif probed:
        capabilities = modes.capabilities(probed, settings)
    else:
        capabilities = modes.usual_capabilities(mode)
    config = replace(settings.proxy, capabilities=capabilities)
    if daemon and settings.endpoint_health.retries:
        return replace(config, health=daemon.health.services)
    return config
