"""`kproxy top`."""

import asyncio
import sys
from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager

from kproxy.cli import cluster_settings, terminal
from kproxy.cli.top import tables
from kproxy.cli.top.source import Source, this_node
from kproxy.config.values import Values
from kproxy.core.objects import Key
from kproxy.daemon.introspection import running_daemon
from kproxy.diagnosis import targets
from kproxy.errors import KproxyError

_ELSEWHERE = ("--node", "--all-nodes", "--context", "--master", cluster_settings.KUBECONFIG)


def run(flags: Values, arguments: Sequence[str]) -> int:
    names_others = any(flags[each] for each in _ELSEWHERE)
    source: AbstractAsyncContextManager[Source]
    if sys.platform == "linux" and not names_others and running_daemon():
        source, namespace = this_node(), cluster_settings.namespace(flags, None)
    else:
        # The API client takes half a second to import, which each node would pay in each round.
        from kproxy.cli import remote
        from kproxy.cli.top.cluster import whole_cluster

        connection = remote.connection(flags)
        source = whole_cluster(connection, flags)
        namespace = cluster_settings.namespace(flags, connection)
    service = _service(arguments[0], namespace) if arguments else None
    if flags["--once"] or flags["--output"] == "json" or not terminal.is_interactive():
        return asyncio.run(_print_once(source, service, flags))
    from kproxy.cli.top.screen import show

    return asyncio.run(show(source, service, flags["--sort-by"]))


def _service(text: str, namespace: str) -> Key:
    target = targets.parse_target(text, namespace)
    if not isinstance(target, targets.ByName) or target.port:
        raise KproxyError("top takes a Service's name, with no port")
    return target.key


async def _print_once(
    opening: AbstractAsyncContextManager[Source], service: Key | None, flags: Values
) -> int:
    async with opening as source:
        await source.ask(service)
        top = await source.total(flags["--sort-by"])
    if not top.nodes:
        raise KproxyError("{}: {}".format(*min(top.unasked.items())))
    if flags["--output"] == "json":
        terminal.print_json(top)
    else:
        terminal.print_lines(tables.as_text(top, service))
    return 1 if top.unasked else 0
