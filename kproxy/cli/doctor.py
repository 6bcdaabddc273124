"""`kproxy doctor`."""

import asyncio
from contextlib import suppress
from functools import partial

from kproxy.backends.modes import Choice
from kproxy.cli import report, terminal
from kproxy.cli.inputs import Inputs
from kproxy.diagnosis import cluster_checks, endpoint_health, targets
from kproxy.diagnosis.findings import Finding, Status
from kproxy.diagnosis.service_checks import check_service
from kproxy.diagnosis.view import View
from kproxy.errors import KproxyError

_NOT_TRIED = Finding("not tried", Status.NOTE, "no packet was sent, as conntrack is full")


def run(inputs: Inputs) -> int:
    target = inputs.target() if inputs.arguments else None
    findings = _examine(inputs, inputs.choice(), target)
    healthy = all(finding.status is not Status.FAIL for finding in findings)
    with suppress(BrokenPipeError):  # A closed pipe must not change the exit status.
        if inputs.wants_json:
            terminal.print_json({"healthy": healthy, "findings": findings})
        else:
            terminal.print_lines(report.show_findings(findings))
    return 0 if healthy else 1


def _examine(
    inputs: Inputs, choice: Choice, target: targets.ByName | targets.ByAddress | None
) -> list[Finding]:
    # Imported here because it needs Linux.
    from kproxy.diagnosis import conntrack_check, node_checks, path_checks

    settings, mode, running = inputs.settings, choice.mode, inputs.daemon is not None
    # A mistake in a file is the user's error, not a finding about the node.
    inputs.services_in_files()
    conntrack_findings = node_checks.check_conntrack()
    try:
        view = inputs.view(mode)
    except KproxyError as error:
        view = View.planned(inputs.config(mode), [])
        findings = node_checks.check_node(view, choice, settings, running=running)
        return [*findings, *conntrack_findings(), cluster_checks.unreadable(error)]
    if inputs.flags["hostnameOverride"] and view.config.node_name in view.nodes:
        inputs.require_node(view)
    # A target is checked against the rules that the daemon has applied, which can lag the cluster.
    in_force = inputs.in_force(target) if target and running else view
    match = targets.find(in_force, target, inputs.node_ips(view)) if target else None
    with terminal.progress("Checking the node"):
        followed = inputs.followed(mode, afresh=False) if inputs.flags["--filename"] else view
        if not running and (other_proxy := node_checks.only_kube_proxy()):
            findings = [other_proxy, *node_checks.check_host(view, choice, settings)]
        else:
            findings = node_checks.check_node(view, choice, settings, running=running)
            reread = partial(inputs.followed, mode, afresh=True)
            findings.append(node_checks.check_drift(followed, reread, choice, settings))
    # A full table drops test packets too, and each test would blame that on something else.
    connects = not conntrack_check.is_full()
    with terminal.progress("Following packets"):
        findings += cluster_checks.check_cluster(view, from_api=inputs.uses_api, queries=connects)
        findings += path_checks.check_paths(followed, match) if connects else [_NOT_TRIED]
    if inputs.daemon:
        services = [match.key] if match else view.services
        findings += endpoint_health.findings(inputs.daemon.health, view, services)
    if match:
        with terminal.progress(f"Connecting to {match.key}"):
            findings += asyncio.run(check_service(in_force, match, connects=connects))
    return findings + conntrack_findings()
