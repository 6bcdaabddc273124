"""Says which endpoints the running daemon has found silent, since when, and why."""

from collections.abc import Iterator
from datetime import UTC, datetime

from kproxy.core.ejection import EndpointHealth
from kproxy.core.net import format_ip
from kproxy.diagnosis import words
from kproxy.diagnosis.findings import Finding, Status
from kproxy.diagnosis.view import View


def notes(health: EndpointHealth, view: View) -> Iterator[str]:
    """One sentence for each group of addresses that fell silent together."""
    if not health.silent:
        return
    plans = (plan for family in view.families.values() for plan in family.plans.values())
    ejected = {ip for plan in plans for ip in plan.ejected_ips()}
    groups: dict[tuple[int, str, bool], list[bytes]] = {}
    for ip, silence in sorted(health.silent.items()):
        groups.setdefault((silence.since, silence.cause, ip in ejected), []).append(ip)
    for (since, cause, is_out), ips in sorted(groups.items()):
        state = "ejected" if is_out else "silent but still in use"
        time = datetime.fromtimestamp(since, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
        yield f"{words.some(map(format_ip, ips))}: {state} since {time}, as {cause}"


def findings(health: EndpointHealth, view: View) -> list[Finding]:
    next_step = "Check those pods, their node, and the pod network on the way there."
    return [
        Finding("endpoint health", Status.WARN, note, next_step) for note in notes(health, view)
    ]
