"""What a subcommand works from: settings, a mode, and objects from a cluster, files or both."""

import asyncio
import os
import sys
from collections.abc import Container, Iterable, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from msgspec.structs import replace

from kproxy import logs
from kproxy.backends import modes
from kproxy.cli import cluster_settings, terminal
from kproxy.cli.daemon_settings import choice_beside, config_beside, settings_beside
from kproxy.config.options import OPTIONS
from kproxy.config.settings import Logging, Mode, Settings
from kproxy.config.values import Values
from kproxy.core.net import Family
from kproxy.core.objects import ApiObject, EndpointSlice, Key, Service
from kproxy.core.proxy_config import ProxyConfig
from kproxy.daemon.introspection import applied_snapshot, running_daemon
from kproxy.diagnosis import endpoint_health, gaps, targets, words
from kproxy.diagnosis.overlay import overlay, reselected
from kproxy.diagnosis.placeholders import Placeholders
from kproxy.diagnosis.view import View
from kproxy.errors import KproxyError
from kproxy.sources.manifests import mirroring
from kproxy.sources.manifests.files import STDIN, kustomizations
from kproxy.sources.manifests.source import Manifests, read_manifests, read_with_workloads
from kproxy.sources.manifests.workloads import Workloads

# With one of these, the user has said how the proxy is set up.
_DESCRIBE_THE_PROXY = {"--config", "clusterCIDR", "detectLocalMode"}
# With any of the daemon's options, a command answers for those and not for the running daemon.
_CHANGE_THE_PLAN = {o.key for o in OPTIONS if not o.key.startswith("logging.")} | {"--context"}
_ELSEWHERE = "use --node or --all-nodes"


class Inputs:
    """A command's settings and objects, each read on first use."""

    def __init__(self, flags: Values, arguments: Sequence[str], *, config_map: bool = True) -> None:
        """With `config_map`, settings that nothing else gives are read from the cluster."""
        self.flags, self.arguments = flags, arguments
        on_a_node = sys.platform == "linux" and not flags["--local"]
        self.daemon = running_daemon() if on_a_node else None
        settings, warnings = settings_beside(self.daemon, flags)
        logs.configure(Logging(verbosity=flags["logging.verbosity"]))
        # To a command, --kubeconfig counts even beside a config file, whose path is a pod's.
        self.warnings = [
            each for each in warnings if not each.startswith("--kubeconfig is ignored")
        ]
        self._choice: modes.Choice | None = None
        self._files: list[Path] = flags["--filename"]
        connection = settings.connection
        # Files stand alone unless a cluster is named; $KUBECONFIG is set on too many machines.
        named = connection.kubeconfig or connection.master or self.daemon
        named = named or flags["--context"] or flags[cluster_settings.KUBECONFIG]
        self.uses_api = not settings.manifests and bool(named or not self._files)
        self.settings = replace(settings, connection=cluster_settings.connection(flags, connection))
        # Where the settings came from, if that is not plain.
        self.settings_notes: list[str] = []
        self.config_map_warnings: list[str] = []
        self._described = bool(self.daemon or flags.given.keys() & _DESCRIBE_THE_PROXY)
        if config_map and self.uses_api and not self._described:
            self._take_clusters_settings()

    def target(self) -> targets.ByName | targets.ByAddress:
        return targets.parse_target(self.arguments[0], self.namespace)

    @cached_property
    def namespace(self) -> str:
        """For a name that has none."""
        named = self.flags["--context"] or self.flags[cluster_settings.KUBECONFIG]
        own_context = self.uses_api and (named or not self.daemon)
        return cluster_settings.namespace(
            self.flags, self.settings.connection if own_context else None
        )

    @property
    def wants_json(self) -> bool:
        return bool(self.flags["--output"] == "json")

    def mode(self) -> Mode:
        """The mode, without asking the kernel."""
        return self.settings.mode or (self.daemon.mode if self.daemon else Mode.NFTABLES)

    def choice(self) -> modes.Choice:
        if sys.platform != "linux":
            raise KproxyError("this reads a node's kernel, so it runs only on Linux")
        self._choice = choice_beside(self.daemon, self.settings)
        return self._choice

    def config(self, mode: Mode) -> ProxyConfig:
        """What the planner takes. The kernel is asked only by a command that reads it anyway."""
        return config_beside(self.daemon, self.settings, mode, self._choice)

    def view(self, mode: Mode) -> View:
        return self._plan(mode, overlay(self._cluster, self._in_files.objects))

    def in_force(self, target: targets.ByName | targets.ByAddress | None = None) -> View:
        """What the running daemon has applied, if the command asks about just that; else `view`."""
        what_if = self._files or self.flags.given.keys() & _CHANGE_THE_PLAN
        if what_if or not (self.daemon and self.daemon.has_snapshot and os.geteuid() == 0):
            return self.view(self.mode())
        view = View.applied(self.config(self.mode()), applied_snapshot())
        # The daemon follows no headless Service, and none of another proxy.
        is_unknown = isinstance(target, targets.ByName) and target.key not in view.services
        return self.view(self.mode()) if is_unknown else view

    def followed(self, mode: Mode, *, afresh: bool) -> View:
        """What the kernel should hold now: a daemon knows nothing of the files."""
        if afresh:
            self.forget_cluster()
        if not self.daemon:
            return self.view(mode)
        objects = self._cluster
        # The rules also follow the failing endpoints, which can change from second to second.
        self.daemon = running_daemon() or self.daemon
        return self._plan(mode, objects)

    def forget_cluster(self) -> None:
        """Have the next view read the objects again."""
        self.__dict__.pop("_cluster", None)

    def views_from(self, mode: Mode) -> tuple[View, View, Placeholders]:
        """Before and after, for --from."""
        if STDIN in self._files and STDIN in self.flags["--from"]:
            raise KproxyError("only one of -f and --from can read standard input")
        earlier = self._read(self.flags["--from"])
        before, after = earlier.objects, self._cluster
        if self._files:
            dropped = _names(before) - _names(self._in_files.objects)
            kept = [obj for obj in self._cluster if (type(obj), obj.key) not in dropped]
            before, after = overlay(self._cluster, before), overlay(kept, self._in_files.objects)
        sides = Manifests(before, earlier.workloads), Manifests(after, self._in_files.workloads)
        filled = Placeholders(*sides, self.settings.proxy.node_name)
        return self._plan(mode, filled.before), self._plan(mode, filled.after), filled

    def services_in_files(self) -> list[Key]:
        return [obj.key for obj in self._in_files.objects if isinstance(obj, Service)]

    def node_ips(self, view: View) -> Container[bytes]:
        ips = {*view.node.ips, *filter(None, [view.config.bind_address])}
        if self.daemon and not self.flags["hostnameOverride"]:
            from kproxy.host.addresses import local_ips

            ips.update(*map(local_ips, Family))
        return ips

    def require_node(self, view: View) -> None:
        """Raise if the kernel that a command is about to read is not that of the view's node."""
        name = view.config.node_name
        if not self.uses_api or (self.daemon and not self.flags["hostnameOverride"]):
            return
        if name not in view.nodes:
            raise KproxyError(f"this machine is no node, as there is no Node {name}; {_ELSEWHERE}")
        from kproxy.host.addresses import local_ips

        if view.node.ips and frozenset().union(*map(local_ips, Family)).isdisjoint(view.node.ips):
            raise KproxyError(f"this machine is not {name}, whose address it lacks; {_ELSEWHERE}")

    def notes(self, view: View, services: Iterable[Key]) -> list[str]:
        """What the input lacks, and what these Services do."""
        notes, name = list(self.settings_notes), view.config.node_name
        if name not in view.nodes and (view.nodes or self.uses_api):
            known = f" ({words.some(sorted(view.nodes))})" if view.nodes else ""
            notes.append(f"there is no Node {name}; name one{known} with --hostname-override")
        elif not (view.nodes or self.daemon or self.flags["hostnameOverride"]):
            nodes = view.endpoint_nodes()
            if nodes and name not in nodes:
                notes.append(
                    f"this is for node {name}, which has no endpoint; "
                    f"name another ({words.some(sorted(nodes))}) with --hostname-override"
                )
        if strays := [
            obj.key
            for obj in self._in_files.objects
            if isinstance(obj, EndpointSlice) and mirroring.owner(obj) not in view.services
        ]:
            # An Endpoints object has become slices, whose names the user never wrote.
            names = words.some(dict.fromkeys(map(mirroring.original_name, strays)))
            notes.append(f"the endpoints in {names} belong to no Service in the input")
        if self._files and not self._in_files.objects:
            notes.append("the files have no Service, EndpointSlice, Endpoints or Node")
        notes += (
            f"{service.key} changes its selector or ports; the endpoints shown are today's"
            for service in (
                reselected(self._cluster, self._in_files.objects) if self._files else ()
            )
        )
        if self.daemon and self.daemon.has_yielded:
            notes.append("kube-proxy's rules serve on this node; these wait until it stops")
        if folders := [folder for path in self._files for folder in kustomizations(path)]:
            notes.append(
                f"the kustomization in {words.some(folders, 3)} is not applied; "
                "give the output of `kubectl kustomize` instead"
            )
        for obj in self._in_files.objects:
            if isinstance(obj, Service):
                notes += gaps.workload_gaps(obj, self._in_files.workloads)
        return notes + [note for key in sorted(services) for note in gaps.notes(view, key)]

    def health_notes(self, view: View, services: Container[Key]) -> list[str]:
        """Which of these Services' endpoints the running daemon has seen fail."""
        found = endpoint_health.findings(self.daemon.health, view, services) if self.daemon else ()
        return [each.cause for each in found]

    def assumptions(self, view: View) -> list[str]:
        """What an account of masquerading rests on, if nothing says how the proxy is set up."""
        if self._described or not any(family.plans for family in view.families.values()):
            return []
        return [
            "assumed kproxy's defaults, with no pod network, so pods count as outside clients and "
            "masquerading may differ; give the proxy's --config or --cluster-cidr"
        ]

    def _take_clusters_settings(self) -> None:
        connection, config = self.settings.connection, None
        # Reading the objects fails in the same way, and that is reported.
        with suppress(KproxyError), terminal.progress("Reading the proxy's settings"):
            config = asyncio.run(cluster_settings.read_cluster_config(connection))
        if not config:
            return
        try:
            settings, self.config_map_warnings = cluster_settings.settings_from(config, self.flags)
        except KproxyError as error:
            self.settings_notes.append(f"cannot use the cluster's settings: {error}")
        else:
            self.settings, self._described = replace(settings, connection=connection), True
            self.settings_notes.append(f"using the settings in ConfigMap kube-system/{config.name}")

    def _plan(self, mode: Mode, objects: Sequence[ApiObject]) -> View:
        with terminal.progress(f"Planning {len(objects)} objects"):
            return View.planned(self.config(mode), objects)

    def _read(self, paths: Sequence[Path]) -> Manifests:
        if not paths:
            return Manifests([], Workloads())
        with terminal.progress("Reading files"):
            return read_with_workloads(paths, self.namespace)

    @cached_property
    def _in_files(self) -> Manifests:
        return self._read(self._files)

    @cached_property
    def _cluster(self) -> list[ApiObject]:
        """What the daemon would follow."""
        if path := self.settings.manifests:
            if path == STDIN:
                raise KproxyError("--manifests=- can be read only once; use --local and -f")
            with terminal.progress("Reading files"):
                return read_manifests([path])
        if not self.uses_api:
            return []
        with terminal.progress("Reading the cluster"):
            return asyncio.run(_load_cluster(self.settings))


def _names(objects: Iterable[ApiObject]) -> set[object]:
    return {(type(obj), obj.key) for obj in objects}


async def _load_cluster(settings: Settings) -> list[ApiObject]:
    # These imports take longer than most files do to read.
    from kproxy.sources.api.client import connect
    from kproxy.sources.api.source import ApiSource

    async with connect(settings.connection) as client:
        return await ApiSource(client, settings.proxy.node_name, everything=True).load()
