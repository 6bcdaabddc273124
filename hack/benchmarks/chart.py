"""The README's chart: a row of bar charts for each size, on a card that suits any page."""

from collections.abc import Iterator, Mapping
from html import escape

from hack.benchmarks.results import PEERS, TITLES, Figure, Results, heading, label

_COLUMNS = ("update", "cold", "peak_memory")
_MARGIN, _LABELS, _COLUMN, _BAR, _ROW = 20, 185, 220, 120, 19
_WIDTH = 2 * _MARGIN + _LABELS + len(_COLUMNS) * _COLUMN
_INK, _FAINT, _OURS, _THEIRS = "#1f2328", "#59636e", "#0969da", "#9aa4af"


def svg(results: Results) -> str:
    shapes: list[str] = []
    y = _MARGIN + 12
    for scenario, measured in results.figures.items():
        peers = {peer: measured[peer] for peer in PEERS if peer in measured}
        if peers and " " not in scenario:  # the others are about kproxy alone
            shapes += _panel(scenario, peers, y)
            y += (len(peers) + 2) * _ROW
    note = (
        f"Shorter is better; each group has its own linear scale. kube-proxy "
        f"{results.run['kube-proxy']}; {results.run['Hardware']}."
    )
    height = y + _MARGIN - 4
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{height}"'
            f' viewBox="0 0 {_WIDTH} {height}" role="img" font-size="12"'
            ' font-family="Helvetica, Arial, sans-serif">',
            "<title>Update time, cold start and peak memory of kproxy and kube-proxy</title>",
            f'<rect x="0.5" y="0.5" width="{_WIDTH - 1}" height="{height - 1}" rx="8"'
            ' fill="#f6f8fa" stroke="#d1d9e0"/>',
            *shapes,
            _text(_MARGIN, y, note, _FAINT),
            "</svg>\n",
        ]
    )


def _panel(scenario: str, peers: Mapping[str, Mapping[str, Figure]], top: int) -> Iterator[str]:
    rows = {peer: top + _ROW * number for number, peer in enumerate(peers, 1)}
    yield _text(_MARGIN, top, heading(scenario).replace(" ×", " Services ×"), bold=True)
    for peer, y in rows.items():
        yield _text(_MARGIN, y, label(peer), _OURS if _is_ours(peer) else _FAINT)
    for column, name in enumerate(_COLUMNS):
        x = _MARGIN + _LABELS + column * _COLUMN
        yield _text(x, top, TITLES[name], bold=True)
        longest = max((each[name].value for each in peers.values() if name in each), default=0)
        for peer, y in rows.items():
            if not (figure := peers[peer].get(name)):
                yield _text(x, y, "not measured", _FAINT)
                continue
            width = max(1.5, _BAR * figure.value / longest)
            colour = _OURS if _is_ours(peer) else _THEIRS
            yield f'<rect x="{x}" y="{y - 11}" width="{width:.1f}" height="13" fill="{colour}"/>'
            yield _text(x + width + 6, y, figure.text(name))


def _is_ours(peer: str) -> bool:
    return peer.startswith("kproxy/")


def _text(x: float, y: float, words: str, colour: str = _INK, *, bold: bool = False) -> str:
    weight = ' font-weight="bold"' if bold else ""
    return f'<text x="{x:.0f}" y="{y}" fill="{colour}"{weight}>{escape(words)}</text>'
