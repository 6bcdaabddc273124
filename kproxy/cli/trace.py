"""`kproxy trace`."""

import asyncio
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from msgspec.structs import asdict

from kproxy.cli import cluster_settings, terminal
from kproxy.cli.inputs import Inputs
from kproxy.cli.terminal import Color, paint
from kproxy.config.values import Values
from kproxy.core.net import Family, Protocol, format_ip
from kproxy.core.objects import Key
from kproxy.core.plan import Frontend
from kproxy.diagnosis import gaps, targets, words
from kproxy.diagnosis.tracing import pods
from kproxy.diagnosis.tracing.outcome import Outcome, Result, Step
from kproxy.diagnosis.tracing.tracer import Frontends, Tracer
from kproxy.diagnosis.view import PortView, View
from kproxy.errors import KproxyError
from kproxy.host.addresses import local_ips
from kproxy.host.privileges import require_net_admin

_PATIENCE_SECONDS = 2.0
_MAX_WAITING_NODES = 100


class _Report(Outcome, frozen=True):
    """A trace as JSON."""

    service: str = ""
    node: str = ""
    steps: tuple[Step, ...] = ()


def run(inputs: Inputs) -> int:
    try:
        return _run(inputs)
    except OSError as error:
        raise KproxyError(f"cannot trace: {error}") from None


def _run(inputs: Inputs) -> int:
    target = inputs.target()
    inputs.choice()
    view = inputs.in_force(target)
    inputs.require_node(view)
    require_net_admin()
    match = targets.find(view, target, inputs.node_ips(view))
    if not match.frontends:
        why = gaps.why_no_rules(view, match.key) or "it has no port that this node serves"
        raise KproxyError(f"{match.key} has no rules: {why}")
    source, frontends = _source(inputs, view, match.frontends)
    own = frozenset().union(*map(local_ips, Family))
    tracer, client = Tracer(own, _PATIENCE_SECONDS), format_ip(source) if source else ""
    is_node = source is None or source in own
    port, plan = frontends[0]
    if inputs.flags["--wait"] or not (is_node or (source and pods.is_local_pod(view, source))):
        seconds = inputs.flags["--timeout"]
        waiting = f"waiting up to {seconds:g} s for {client or 'any client'} to try {match.key}"
        trace = tracer.wait(frontends, source, seconds, lambda: terminal.note(waiting))
        title = f"{match.key} from {client or 'any client'}"
    elif plan.frontend.protocol is Protocol.SCTP:
        raise KproxyError("kproxy sends no SCTP; add --wait, and connect yourself")
    else:
        to = _destination(target, port, plan.frontend)
        trace = tracer.send(port, plan, to, None if is_node else source)
        title = f"{port} at {to} from {'this node' if is_node else f'the pod at {client}'}"
    where: dict[str, Any] = {"service": str(match.key), "node": view.config.node_name}
    report = _Report(**asdict(trace.outcome) | where, steps=tuple(trace.steps))
    with suppress(BrokenPipeError):  # A closed pipe must not change the exit status.
        if inputs.wants_json:
            terminal.print_json(report)
        else:
            terminal.print_lines([paint(f"{title}, on {report.node}"), *_show(report)])
    return 0 if report.result.is_good else 1


def run_on_nodes(flags: Values, arguments: Sequence[str]) -> int:
    from kproxy.cli import remote

    line, node, source = remote.targets_of(flags, arguments), "", flags["--from"]
    sources = source if isinstance(source, list) else []
    if isinstance(source, Key):
        # The caller may read pods, which kproxy may not. Only the pod's own node can send for it.
        way = remote.connection(flags)
        pod = Key(source.namespace or cluster_settings.namespace(flags, way), source.name)
        sources, node = asyncio.run(pods.look_up(way, pod))
        if flags["--node"] not in ("", node):
            raise KproxyError(f"pod {pod} is on {node}, whose rules it meets")
    line += [f"--timeout={flags['--timeout']:g}s", *["--wait"] * flags["--wait"]]
    line += [f"--from={','.join(map(format_ip, sources))}"] if sources else []
    if flags["--wait"]:
        terminal.note(f"waiting up to {flags['--timeout']:g} s, once each node has been reached")
    # A client's attempt can come to any node, so all must be waiting for it.
    at_once = _MAX_WAITING_NODES if flags["--wait"] or source else remote.AT_ONCE
    reports, unasked = remote.ask_all("trace", flags, line, _Report, only=node, at_once=at_once)
    seen = [each for each in reports.values() if each.result is not Result.UNSEEN]
    is_good = bool(seen) and not unasked and all(each.result.is_good for each in seen)
    with suppress(BrokenPipeError):
        if flags["--output"] == "json":
            terminal.print_json({"good": is_good, "nodes": reports, "unasked": unasked})
        else:
            terminal.print_lines(_show_nodes(reports, unasked))
    return 0 if is_good else 1


def _show_nodes(reports: dict[str, _Report], unasked: dict[str, str]) -> Iterator[str]:
    """One trace for each result, with the nodes that had it."""
    groups: dict[object, list[str]] = {}
    for node, report in reports.items():
        groups.setdefault((report.result, *(r.chain for r in report.rules)), []).append(node)
    for first, *others in sorted(groups.values(), key=len, reverse=True):
        alike = f", and likewise on {words.some(others)}" if others else ""
        yield paint(f"{reports[first].service}, on {first}{alike}", Color.BOLD)
        yield from _show(reports[first])
    yield from (paint(f"could not ask {node}: {cause}") for node, cause in unasked.items())


def _destination(
    target: targets.ByName | targets.ByAddress, port: PortView, frontend: Frontend
) -> Frontend:
    """The one address and port to send to, as a node port or a range stands for many."""
    if isinstance(target, targets.ByAddress):
        return Frontend(target.address.ip, target.protocol, target.address.port)
    if not (ip := frontend.ip or port.node.primary_ip):
        raise KproxyError("this node's address is not known; name the node port as IP:PORT")
    in_range = frontend.is_range and target.port.isdecimal()
    return Frontend(ip, frontend.protocol, int(target.port) if in_range else frontend.port)


def _source(inputs: Inputs, view: View, frontends: Frontends) -> tuple[bytes | None, Frontends]:
    """The address that --from means, and the frontends of its family."""
    given: Key | list[bytes] | None = inputs.flags["--from"]
    if given is None:
        return None, frontends
    if isinstance(given, list):
        ips = given
    elif not inputs.uses_api:
        raise KproxyError("with no API server a pod has no name; give --from its address")
    else:
        given = Key(given.namespace or inputs.namespace, given.name)
        ips, node = asyncio.run(pods.look_up(inputs.settings.connection, given))
        if node and node != view.config.node_name:
            raise KproxyError(f"pod {given} is on {node}, whose rules it meets; add --node={node}")
    for ip in ips:
        if usable := [each for each in frontends if each[0].node.family is Family.of(ip)]:
            return ip, usable
    raise KproxyError(f"{frontends[0][0].service.key} has no {Family.of(ips[0])} address")


def _show(outcome: _Report) -> Iterator[str]:
    rows: list[tuple[str, ...]] = []
    earlier = None
    for step in outcome.steps:
        links = (("in", step.in_interface), ("out", step.out_interface))
        rows.append(
            (
                step.packet if step.packet != earlier else "",
                step.hook,
                f"{step.source} > {step.destination}",
                " ".join(f"{way} {name}" for way, name in links if name),
            )
        )
        rows += [("", "", f"  {rule}") for rule in step.rules]
        earlier = step.packet
    yield from terminal.table(rows, "  ")
    label = paint("ok  ", Color.GREEN) if outcome.result.is_good else paint("FAIL", Color.RED)
    yield f"{label}  {paint(outcome.cause)}"
    if outcome.next_step:
        yield paint(f"      next: {outcome.next_step}")
