"""Writes the traffic series in Prometheus's text format.

prometheus_client checks, sorts and escapes the labels of every sample, which doubles the time of a
scrape. Here a port's labels are formatted once.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple

from kproxy.core.objects import Key
from kproxy.core.plan import Refusal
from kproxy.core.traffic import (
    BYTES,
    FAILURES,
    HANDSHAKE_MILLISECONDS,
    HANDSHAKES,
    Locality,
    Measure,
    PortTotals,
)

_ESCAPES = str.maketrans({"\\": r"\\", '"': r"\"", "\n": r"\n"})

# Name, help, and the label that tells each measure from the others.
_COUNTERS: tuple[tuple[str, str, Mapping[Measure, str]], ...] = (
    ("connections_total", "Connections sent to an endpoint.", {Measure.CONNECTIONS: ""}),
    (
        "failed_connections_total",
        "Connections that the client saw fail.",
        {each: f',reason="{each}"' for each in FAILURES},
    ),
    (
        "saved_connections_total",
        "Connections that an endpoint failed and a retry then opened.",
        {Measure.SAVED: ""},
    ),
    (
        "refused_packets_total",
        "Packets rejected or dropped instead of opening a connection.",
        {Measure[refusal.name]: f',reason="{refusal.value}"' for refusal in Refusal},
    ),
    (
        "bytes_total",
        "Bytes of connections sent to an endpoint, IP headers included.",
        {each: f',direction="{each.removeprefix("bytes_")}"' for each in BYTES},
    ),
)
_LOCALITY = ("locality_bytes_total", "Bytes in both directions, by where the endpoint is.")
_HANDSHAKES = ("handshake_seconds", "Time from a SYN to its SYN-ACK, for a sample of connections.")
_ACTIVE = ("active_connections", "Established connections and tracked UDP flows.")
_ENDPOINTS = ("endpoints", "Endpoints to which this node sends new connections.")
_BOUNDS = (*(str(each / 1000) for each in HANDSHAKE_MILLISECONDS.values()), "+Inf")


class Row(NamedTuple):
    """One Service port's values."""

    labels: str
    totals: PortTotals
    active: int
    endpoints: int


def labels(service: Key, port: str) -> str:
    values = {"namespace": service.namespace, "service": service.name, "port": port}
    return ",".join(f'{name}="{value.translate(_ESCAPES)}"' for name, value in values.items())


def render(rows: Sequence[Row]) -> bytes:
    return "".join(_lines(rows)).encode()


def _lines(rows: Sequence[Row]) -> Iterator[str]:
    for name, text, more in _COUNTERS:
        values = ((r.labels + more[m], r.totals.counts[m]) for r in rows for m in more)
        yield from _metric(name, text, "counter", values)
    sizes = ((f'{r.labels},locality="{p}"', r.totals.sizes[p]) for r in rows for p in Locality)
    yield from _metric(*_LOCALITY, "counter", sizes)
    yield from _metric(*_HANDSHAKES, "histogram", ())
    yield from (line for row in rows for line in _buckets(row))
    yield from _metric(*_ACTIVE, "gauge", ((row.labels, row.active) for row in rows))
    yield from _metric(*_ENDPOINTS, "gauge", ((row.labels, row.endpoints) for row in rows))


def _buckets(row: Row) -> Iterator[str]:
    """The kernel measures no time, so there is no sum."""
    name = f"kproxy_service_{_HANDSHAKES[0]}"
    counts = list(accumulate(row.totals.counts[each] for each in HANDSHAKES))
    for bound, count in zip(_BOUNDS, counts, strict=True):
        yield f'{name}_bucket{{{row.labels},le="{bound}"}} {count}\n'
    yield f"{name}_count{{{row.labels}}} {counts[-1]}\n"


def _metric(suffix: str, text: str, kind: str, values: Iterable[tuple[str, int]]) -> Iterator[str]:
    name = f"kproxy_service_{suffix}"
    yield f"# HELP {name} {text}\n# TYPE {name} {kind}\n"
    for series, value in values:
        yield f"{name}{{{series}}} {value}\n"
