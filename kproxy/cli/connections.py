"""`kproxy connections`."""

import gc
import sys
from collections.abc import Callable, Iterator, Sequence
from time import monotonic, sleep, strftime

from kproxy.cli import terminal
from kproxy.cli.inputs import Inputs
from kproxy.config.values import Values
from kproxy.diagnosis import connections, targets, words
from kproxy.diagnosis.connections import ClientCount, Report
from kproxy.diagnosis.view import View
from kproxy.errors import KproxyError
from kproxy.host.privileges import require_net_admin

_HEADINGS = ("SERVICE", "ENDPOINT", "NODE", "STATE", "LIVE", "UNANSWERED")
_MAX_ROWS = 16
_WATCH_SECONDS = 2.0
# Each round reads all of conntrack, so a watch sleeps at least four times as long as it worked.
_SLEEP_FACTOR = 4
_CLEAR_SCREEN = "\x1b[H\x1b[J"


def run(inputs: Inputs) -> int:
    target = inputs.target() if inputs.arguments else None
    if sys.platform != "linux":
        raise KproxyError("this reads a node's kernel; use --node or --all-nodes")
    require_net_admin()

    def count() -> Report:
        inputs.forget_cluster()
        inputs.require_node(view := inputs.in_force(target))
        return _count(inputs, view, target)

    return _print(count, inputs.flags, one_service=bool(target))


def run_on_nodes(flags: Values, arguments: Sequence[str]) -> int:
    from kproxy.cli import remote

    named = remote.targets_of(flags, arguments)

    def count() -> Report:
        return connections.merged(*remote.ask_all("connections", flags, named, Report))

    return _print(count, flags, one_service=bool(named))


def _print(count: Callable[[], Report], flags: Values, *, one_service: bool) -> int:
    while True:
        started, report = monotonic(), count()
        if flags["--output"] == "json":
            terminal.print_json(report)
        elif flags["--watch"]:
            heading = (_CLEAR_SCREEN if sys.stdout.isatty() else "") + strftime("%H:%M:%S")
            terminal.print_lines([heading, *_show(report, one_service=one_service), ""])
        else:
            terminal.print_lines(_show(report, one_service=one_service))
        if not flags["--watch"]:
            return 1 if report.unasked else 0
        gc.collect()
        sleep(max(_WATCH_SECONDS, _SLEEP_FACTOR * (monotonic() - started)))


def _count(inputs: Inputs, view: View, target: targets.ByName | targets.ByAddress | None) -> Report:
    if target:
        frontends = targets.find(view, target, inputs.node_ips(view)).frontends
    else:
        frontends = [each for key in sorted(view.services) for each in view.frontends(key)]
    try:
        with terminal.progress("Reading conntrack"):
            return connections.count(view, frontends, idle_too=bool(target))
    except OSError as error:
        raise KproxyError(f"cannot read conntrack: {error.strerror or error}") from None


def _show(report: Report, *, one_service: bool) -> Iterator[str]:
    rows = [
        (
            f"{e.service}:{e.port}/{e.protocol}",
            e.endpoint,
            e.node or "-",
            e.state,
            str(e.live),
            str(e.unanswered),
        )
        for e in report.endpoints[:_MAX_ROWS]
    ]
    yield from terminal.table([_HEADINGS, *rows] if rows else [])
    if more := len(report.endpoints) - len(rows):
        yield f"and {words.count(more, 'more endpoint')}; -o json lists them all"
    yield (
        f"{report.live} live, of which {report.unanswered} unanswered and "
        f"{report.to_left_endpoints} to endpoints that have left; {report.closed} closed"
    )
    if report.clients:
        yield f"busiest clients: {_sources(report.clients)}"
    if report.other_sources and not one_service:
        yield f"most other entries: {_sources(report.other_sources)}"
    where = f" on {words.count(len(report.nodes), 'node')}" if report.nodes else ""
    yield f"conntrack: {report.entries} of {report.limit or 'unlimited'} entries in use{where}"
    for node, cause in report.unasked.items():
        yield terminal.paint(f"not counted, as {node} could not be asked: {cause}")


def _sources(sources: list[ClientCount]) -> str:
    return ", ".join(f"{each.address} ({each.count})" for each in sources)
