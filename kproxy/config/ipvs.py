"""Maps kube-proxy's `ipvs` section to kproxy's algorithms and sync periods."""

from collections.abc import Iterator

from kproxy.config.types import quote
from kproxy.config.values import Values
from kproxy.core.plan import Algorithm

PERIODS = ("syncPeriod", "minSyncPeriod")

_SAME = {
    **dict.fromkeys(("", "rr", "wrr"), Algorithm.ROUND_ROBIN),
    **dict.fromkeys(("sh", "mh"), Algorithm.CONSISTENT_HASH),
    **dict.fromkeys(("lc", "wlc", "sed", "nq"), Algorithm.LEAST_CONNECTIONS),
}
_NEAREST = {
    # These keep a client on one endpoint.
    **dict.fromkeys(("dh", "fo"), Algorithm.CONSISTENT_HASH),
    # These look at the endpoints' load.
    **dict.fromkeys(("lblc", "lblcr", "ovf", "twos"), Algorithm.LEAST_CONNECTIONS),
}


def default_algorithm(values: Values) -> Algorithm:
    """--default-algorithm, or else what `ipvs.scheduler` stands for if the mode is ipvs."""
    named: Algorithm | None = values["--default-algorithm"]
    if named or not values.is_ipvs:
        return named or Algorithm.RANDOM
    return (_SAME | _NEAREST).get(values["ipvs.scheduler"], Algorithm.ROUND_ROBIN)


def apply(values: Values) -> Iterator[str]:
    """Apply the section's sync periods, and yield a warning for each setting not followed."""
    for name in PERIODS:
        key = f"{{mode}}.{name}"
        other = values.given.pop(key, None)
        if values[f"ipvs.{name}"]:
            values.given[key] = values.given[f"ipvs.{name}"]
        if other and values.overrides(values.options[key], other):
            yield f"{other.origin} has no effect: ipvs.{name} applies"
    if scheduler := values["ipvs.scheduler"]:
        origin = values.given["ipvs.scheduler"].origin
        if values["--default-algorithm"]:
            yield f"{origin} has no effect: --default-algorithm applies"
        elif scheduler not in _SAME:
            yield (
                f"{origin}: kproxy has no scheduler {quote(scheduler)}; "
                f"using the nearest algorithm, {default_algorithm(values)}"
            )
