"""Writes the traffic series in Prometheus's text format.

prometheus_client checks, sorts and escapes the labels of every sample, which doubles the time of a
scrape at 5,000 Services. Here a port's labels are formatted once.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from kproxy.backends.base import CounterKind
from kproxy.core.objects import Key
from kproxy.core.plan import Refusal

_ESCAPES = str.maketrans({"\\": r"\\", '"': r"\"", "\n": r"\n"})

# Name, help, and the label that tells each kind from the others.
_COUNTERS = (
    ("connections_total", "Connections sent to an endpoint.", {CounterKind.CONNECTIONS: ""}),
    (
        "refused_packets_total",
        "Packets rejected or dropped instead of opening a connection.",
        {CounterKind[refusal.name]: f',reason="{refusal.value}"' for refusal in Refusal},
    ),
    (
        "bytes_total",
        "Bytes of connections sent to an endpoint, IP headers included.",
        {
            CounterKind.BYTES_TO_ENDPOINTS: ',direction="to_endpoints"',
            CounterKind.BYTES_FROM_ENDPOINTS: ',direction="from_endpoints"',
        },
    ),
)
_ACTIVE = ("active_connections", "Established connections and tracked UDP flows.")
_ENDPOINTS = ("endpoints", "Endpoints to which this node sends new connections.")


class Row(NamedTuple):
    """One Service port's values."""

    labels: str
    totals: Sequence[int]  # by `CounterKind`
    active: int
    endpoints: int


def labels(service: Key, port: str) -> str:
    values = {"namespace": service.namespace, "service": service.name, "port": port}
    return ",".join(f'{name}="{value.translate(_ESCAPES)}"' for name, value in values.items())


def render(rows: Sequence[Row]) -> bytes:
    return "".join(_lines(rows)).encode()


def _lines(rows: Sequence[Row]) -> Iterator[str]:
    for name, text, counters in _COUNTERS:
        values = ((r.labels + more, r.totals[t]) for r in rows for t, more in counters.items())
        yield from _metric(name, text, "counter", values)
    yield from _metric(*_ACTIVE, "gauge", ((row.labels, row.active) for row in rows))
    yield from _metric(*_ENDPOINTS, "gauge", ((row.labels, row.endpoints) for row in rows))


def _metric(suffix: str, text: str, kind: str, values: Iterator[tuple[str, int]]) -> Iterator[str]:
    name = f"kproxy_service_{suffix}"
    yield f"# HELP {name} {text}\n# TYPE {name} {kind}\n"
    for series, value in values:
        yield f"{name}{{{series}}} {value}\n"
