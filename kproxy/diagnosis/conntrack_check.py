"""`doctor`'s check of conntrack, which drops new connections without a word from any rule."""

from collections import Counter
from collections.abc import Iterator

from kproxy.core.net import Family
from kproxy.diagnosis import words
from kproxy.diagnosis.findings import Finding, Status
from kproxy.host.sysctls import conntrack_usage
from kproxy.netfilter import conntrack

_CHECK = "conntrack"
_WARN, _FAIL = 0.75, 0.95
# Masquerading gives each connection to one endpoint its own source port, from 1024 up.
_SOURCE_PORTS = 65536 - 1024


def is_full() -> bool:
    used, limit = conntrack_usage() or (0, 0)
    return 0 < _FAIL * limit <= used


def findings(before: conntrack.Statistics) -> list[Finding]:
    """`before` was read when `doctor` started. Raises `OSError`."""
    if not (usage := conntrack_usage()):
        cause = "connection tracking is not loaded"
        return [Finding(_CHECK, Status.FAIL, cause, "modprobe nf_conntrack")]
    used, limit = usage
    found = list(_source_ports()) if used >= _WARN * _SOURCE_PORTS else []
    in_use = f"{used} of {limit or 'unlimited'} entries in use"
    if limit and used >= _WARN * limit:
        cause = f"{in_use}; a full table drops new connections"
        next_step = "Raise --conntrack-max-per-core, or see who opens them: `kproxy connections`"
        found.append(Finding(_CHECK, _status(used / limit), cause, next_step))
    if found:
        return found
    if dropped := conntrack.statistics().drop - before.drop:
        cause = f"{in_use}, yet it dropped {words.count(dropped, 'packet')} while doctor ran"
        next_step = "Look for NAT to a narrow range of ports. `conntrack -S` shows the counts."
        return [Finding(_CHECK, Status.WARN, cause, next_step)]
    return [Finding(_CHECK, Status.OK, f"{in_use}, and it dropped nothing while doctor ran")]


def _source_ports() -> Iterator[Finding]:
    flows = (flow for family in Family for flow in conntrack.translated_flows(family))
    masqueraded = filter(conntrack.is_masqueraded, flows)
    counts = Counter((flow.target, flow.destination.protocol) for flow in masqueraded)
    for (endpoint, protocol), count in counts.most_common(3):
        if count >= _WARN * _SOURCE_PORTS:
            yield Finding(
                "source ports",
                _status(count / _SOURCE_PORTS),
                f"{count} masqueraded flows to {endpoint}/{protocol} use up the {_SOURCE_PORTS} "
                "source ports; with none left, new clients are dropped",
                words.MORE_SOURCE_PORTS,
            )


def _status(share: float) -> Status:
    return Status.FAIL if share >= _FAIL else Status.WARN
