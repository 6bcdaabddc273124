"""Limits on the size of one Service. Past a limit, the part that fits is still served.

Anyone who can create a Service makes work for every node. That work is linear in each of these
counts, so the limits bound how long one Service can delay the others. All are well above real use.
"""

from kproxy.core.plan import WarningEvent

# This is the most ports that an EndpointSlice can list.
PORTS = 20_000
# Each port with affinity has a chain. Adding one to a map makes the kernel walk all the others.
PORTS_WITH_AFFINITY = 5_000
ADDRESSES = 1_000
FRONTENDS = 50_000
SOURCE_RANGES = 10_000
SLICES = 5_000
# The total number of ports in a Service's slices.
LISTED_PORTS = 400_000
ENDPOINTS = 100_000
# The number of source ranges, and of endpoints, in a Service's rules. Every copy counts.
GUARDS = 100_000
TARGETS = 500_000
# A list that frontends share is written once, but a sync still compares it for each frontend. This
# many comparisons of an entry count as one write towards the two limits above.
COMPARISONS_PER_WRITE = 20
# Port ranges that all Services together may claim at one address.
RANGE_CLAIMS = 256
# Warnings about one Service. Each becomes a line in the log, and an Event.
WARNINGS = 20

REASON = "LimitExceeded"


def exceeded(message: str) -> WarningEvent:
    """A warning that a limit keeps part of a Service from being served."""
    return WarningEvent(REASON, message)
