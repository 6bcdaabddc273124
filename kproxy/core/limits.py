"""How large one Service may be. Past a limit, the part that fits is still served.

Whoever may create a Service gives work to every node. That work is linear in each of these counts,
so they bound how long one Service can hold up the others. Each is well above real use.
"""

from kproxy.core.plan import WarningEvent

# What an EndpointSlice can list.
PORTS = 20_000
# Each has a chain, and the kernel walks the other chains of a map to add one.
PORTS_WITH_AFFINITY = 5_000
ADDRESSES = 1_000
FRONTENDS = 50_000
SOURCE_RANGES = 10_000
SLICES = 5_000
# The ports that all its slices list.
LISTED_PORTS = 400_000
ENDPOINTS = 100_000
# Source ranges and endpoints, each counted as often as the rules hold it.
GUARDS = 100_000
TARGETS = 500_000
# A list that frontends share is written once, but a sync still compares it for each of them,
# several times over. An entry that this many frontends share counts as one that is written.
COMPARISONS_PER_WRITE = 20
# Port ranges that all Services together may claim at one address.
RANGE_CLAIMS = 256
# Warnings about one Service. Each becomes a line in the log, and an Event.
WARNINGS = 20

REASON = "LimitExceeded"


def exceeded(message: str) -> WarningEvent:
    """The warning that says what a limit has cost a Service."""
    return WarningEvent(REASON, message)
