"""`top`'s figures as rows of text, for the screen and for printing once."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from kproxy.cli import terminal
from kproxy.core.objects import Key
from kproxy.core.traffic import HANDSHAKE_MILLISECONDS
from kproxy.diagnosis import top, words
from kproxy.diagnosis.top import Load, Peer, Top

MAX_ROWS = 200
_PODS_PER_WORKLOAD = 5
_LIVE = ("LIVE", "UNANSWERED")
_RATES = ("CONN/S", "FAILED/S", "SAVED/S", "P90", "BYTES/S")
_BOUNDS = list(HANDSHAKE_MILLISECONDS.values())
_BUCKETS = (*(f"<{each}ms" for each in _BOUNDS), f">{_BOUNDS[-1]}ms")


class Row(NamedTuple):
    """`key` tells it from the other rows of its table."""

    key: str
    cells: tuple[str, ...]
    is_troubled: bool = False


class Table(NamedTuple):
    headings: tuple[str, ...]
    rows: list[Row]


def tables(total: Top, service: Key | None) -> list[Table]:
    """The Services, or else one Service's endpoints and its clients."""
    has_rates = len(total.without_service_metrics) < len(total.nodes)
    columns = _LIVE + _RATES * has_rates
    if not service:
        rows = [
            Row(s.service, (s.service, *_figures(s)[: len(columns)]), bool(s.failures_per_second))
            for s in total.services[:MAX_ROWS]
        ]
        return [Table(("SERVICE", *columns), rows)]
    endpoints = [peer for each in total.services for peer in each.endpoints]
    clients = [peer for each in total.services for peer in each.clients]
    endpoints.sort(key=lambda peer: not peer.odd)
    rows = [_row(peer, (peer.workload or "-", _pod(peer)), len(columns)) for peer in endpoints]
    return [
        Table(("ENDPOINTS OF", "POD", "ADDRESS", "NODE", *columns, ""), rows[:MAX_ROWS]),
        Table(("CLIENTS OF", "POD", "ADDRESS", "NODE", *_LIVE, ""), _clients(clients)[:MAX_ROWS]),
    ]


def notes(total: Top) -> Iterator[str]:
    by_cause: dict[str, list[str]] = {}
    for node, cause in total.unasked.items():
        by_cause.setdefault(cause, []).append(node)
    for cause, nodes in list(by_cause.items())[:3]:
        yield f"could not ask {words.some(nodes)}: {cause}"
    if others := [node for nodes in list(by_cause.values())[3:] for node in nodes]:
        yield f"could not ask {words.some(others)} either; -o json says why"
    if nodes := total.without_service_metrics:
        yield f"rates and failures need --service-metrics, which is off on {words.some(nodes)}"
    if total.sampled:
        yield f"live connections are estimated from a sample on {words.some(total.sampled)}"
    if (more := len(total.services) - MAX_ROWS) > 0:
        yield f"{words.count(more, 'more Service')} have traffic; -o json lists them all"
    yield from total.notes


def as_text(total: Top, service: Key | None) -> Iterator[str]:
    yield terminal.paint(
        f"{service or 'Services with traffic'} on {words.count(len(total.nodes), 'node')}"
    )
    for table in tables(total, service):
        yield ""
        yield from terminal.table([table.headings, *(row.cells for row in table.rows)])
    yield from (terminal.paint(f"note: {each}") for each in notes(total))


def _clients(clients: Sequence[Peer]) -> list[Row]:
    """A row for each workload, and under it one for each of its odd or busiest pods."""
    by_workload: dict[str, list[Peer]] = {}
    for peer in sorted(clients, key=lambda peer: not peer.odd):
        by_workload.setdefault(peer.workload or "(others)", []).append(peer)
    totals = []
    for workload, peers in by_workload.items():
        totals.append(whole := Peer(address="", workload=workload))
        for peer in peers:
            whole.add(peer)
    rows = []
    for whole in top.in_order(totals, "connections"):
        first, *rest = peers = by_workload[whole.workload]
        if not rest:
            rows.append(_row(first, (whole.workload, _pod(first)), len(_LIVE)))
            continue
        rows.append(_row(whole, (whole.workload, words.count(len(peers), "client")), len(_LIVE)))
        rows += (_row(peer, ("", _pod(peer)), len(_LIVE)) for peer in peers[:_PODS_PER_WORKLOAD])
    return rows


def _pod(peer: Peer) -> str:
    return peer.pod or "-"


def _row(peer: Peer, names: tuple[str, str], columns: int) -> Row:
    figures, mark = _figures(peer)[:columns], f"<- {peer.odd}" if peer.odd else ""
    cells = (*names, peer.address, peer.node, *figures, mark)
    return Row(peer.address or peer.workload, cells, bool(peer.odd))


def _figures(load: Load) -> tuple[str, ...]:
    rates = load.connections_per_second, load.failures_per_second, load.saved_per_second
    bucket = load.slowest_bucket(0.9)
    latency = "-" if bucket is None else _BUCKETS[bucket]
    counts = str(load.live), str(load.unanswered)
    return *counts, *map(_number, rates), latency, _number(load.bytes_per_second)


def _number(value: float) -> str:
    for prefix in ("", "k", "M", "G"):
        if value < 999.5:
            return f"{value:.3g}{prefix}" if value >= 1 else f"{value:.2g}"
        value /= 1000
    return f"{value:.0f}T"
