"""`kproxy trace`."""

import asyncio
from collections.abc import Iterator
from contextlib import suppress

from msgspec import to_builtins

from kproxy.cli import terminal
from kproxy.cli.inputs import Inputs
from kproxy.cli.terminal import Color, paint
from kproxy.core.net import Family, Protocol, format_ip
from kproxy.core.objects import Key
from kproxy.core.plan import Frontend
from kproxy.diagnosis import gaps, targets
from kproxy.diagnosis.tracing import pods
from kproxy.diagnosis.tracing.tracer import Frontends, Trace, Tracer
from kproxy.diagnosis.view import PortView, View
from kproxy.errors import KproxyError
from kproxy.host.addresses import local_ips
from kproxy.host.privileges import require_net_admin

_PATIENCE_SECONDS = 2.0


def run(inputs: Inputs) -> int:
    try:
        return _run(inputs)
    except OSError as error:
        raise KproxyError(f"cannot trace: {error}") from None


def _run(inputs: Inputs) -> int:
    target = inputs.target()
    inputs.choice()
    view = inputs.in_force(target)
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
    with suppress(BrokenPipeError):  # A closed pipe must not change the exit status.
        if inputs.wants_json:
            report = {"service": str(match.key), "node": view.config.node_name}
            outcome = to_builtins(trace.outcome)
            terminal.print_json(report | outcome | {"steps": list(trace.steps)})
        else:
            terminal.print_lines([paint(f"{title}, on {view.config.node_name}"), *_show(trace)])
    return 0 if trace.outcome.result.is_good else 1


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
    given: Key | bytes | None = inputs.flags["--from"]
    if given is None:
        return None, frontends
    if isinstance(given, bytes):
        ips = [given]
    elif not inputs.uses_api:
        raise KproxyError("with no API server a pod has no name; give --from its address")
    else:
        given = Key(given.namespace or inputs.namespace, given.name)
        ips, node = asyncio.run(pods.look_up(inputs.settings.connection, given))
        if node and node != view.config.node_name:
            raise KproxyError(f"pod {given} is on {node}, whose rules it meets; run trace there")
    for ip in ips:
        if usable := [each for each in frontends if each[0].node.family is Family.of(ip)]:
            return ip, usable
    raise KproxyError(f"{frontends[0][0].service.key} has no {Family.of(ips[0])} address")


def _show(trace: Trace) -> Iterator[str]:
    rows: list[tuple[str, ...]] = []
    earlier = None
    for step in trace.steps:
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
    outcome = trace.outcome
    label = paint("ok  ", Color.GREEN) if outcome.result.is_good else paint("FAIL", Color.RED)
    yield f"{label}  {paint(outcome.cause)}"
    if outcome.next_step:
        yield paint(f"      next: {outcome.next_step}")
