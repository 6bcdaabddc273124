"""Says which endpoints the running daemon has seen fail, and what it has done about that."""

from collections.abc import Container, Iterator
from datetime import UTC, datetime

from kproxy.core.endpoint_health import Failure, HealthReport, Intervention, Severity
from kproxy.core.objects import Key
from kproxy.core.plan import ServicePlan
from kproxy.diagnosis.findings import Finding, Status
from kproxy.diagnosis.view import View

_CHECK = "endpoint health"
_NEXT_STEP = "Check that pod, its node, the pod network on the way there, and any NetworkPolicy."


def findings(report: HealthReport, view: View, services: Container[Key]) -> Iterator[Finding]:
    """One for each of these Services' endpoints that fails, and each kind of intervention."""
    for health in (each for each in report.services if each.key in services):
        family = view.families.get(health.family)
        plan = family.plans.get(health.key) if family else None
        for failure in health.failures:
            text = f"{health.key}: {_failure(failure, plan)}"
            status = Status.WARN if failure.severity >= Severity.DOWN else Status.NOTE
            yield Finding(_CHECK, status, text, _NEXT_STEP)
    for each in (each for each in report.interventions if each.key in services):
        yield Finding(_CHECK, Status.NOTE, f"{each.key}: {_intervention(each)}")


def _failure(failure: Failure, plan: ServicePlan | None) -> str:
    ports = [port for port in plan.ports if port.protocol is failure.protocol] if plan else []
    pools = [pool for port in ports for pool in port.pools().values()]
    if any(failure.endpoint in pool.ejected for pool in pools):
        state = "it is ejected"
    elif any(failure.endpoint in pool.avoided for pool in pools):
        state = "clients that have met a failure avoid it"
    else:
        state = "it is still in use"
    how = "now and then " * (failure.severity is Severity.INTERMITTENT)
    return f"{failure.endpoint} {failure.cause.words} {how}since {_time(failure.since)}; {state}"


def _intervention(each: Intervention) -> str:
    count = f"{each.count} connection{'s' * (each.count != 1)} to {each.endpoint}"
    if each.cause:
        return f"retried {count}, which {each.cause.words}; the last at {_time(each.last)}"
    return f"reset {count}, which has stopped serving and answering; the last at {_time(each.last)}"


def _time(unix_time: int) -> str:
    return datetime.fromtimestamp(unix_time, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
