"""`top`'s live screen. Import it only when it is shown, as textual is large."""

import asyncio
import time
from contextlib import AbstractAsyncContextManager
from typing import ClassVar

from rich.text import Text
from textual.app import App, ComposeResult
from textual.binding import BindingType
from textual.widgets import DataTable, Footer, Static

from kproxy.cli.top import tables
from kproxy.cli.top.source import Source
from kproxy.core.objects import Key
from kproxy.diagnosis import top
from kproxy.errors import KproxyError
from kproxy.logs import escape

# Each round starts a process on every node, so rounds are at least this far apart.
_REST_SECONDS = 5
_DRAW_SECONDS, _DRAW_REST_FACTOR = 0.5, 4


class Screen(App[None]):
    """The Services, or one Service's endpoints and clients."""

    ENABLE_COMMAND_PALETTE = False
    CSS = "DataTable { height: 1fr; } #heading { text-style: bold; } #notes { color: $warning; }"
    BINDINGS: ClassVar[list[BindingType]] = [
        ("escape", "back", "all Services"),
        *((order[0], f"sort('{order}')", order) for order in top.ORDERS),
        ("q", "quit", "quit"),
    ]

    def __init__(self, source: Source, service: Key | None, order: str) -> None:
        super().__init__()
        self._source, self._service, self._order = source, service, order
        self._error = ""
        self._tables = [DataTable[Text](cursor_type="row") for _ in range(2)]

    def compose(self) -> ComposeResult:
        yield Static(id="heading")
        yield from self._tables
        yield Static(id="notes")
        yield Footer()

    def on_mount(self) -> None:
        self._open(self._service)
        self.run_worker(self._keep_drawing())

    def on_data_table_row_selected(self, event: DataTable.RowSelected) -> None:
        if not self._service and event.row_key.value:
            self._open(Key(*event.row_key.value.split("/", 1)))

    async def action_back(self) -> None:
        if self._service:
            self._open(None)

    async def action_sort(self, order: str) -> None:
        self._order = order
        await self._draw()

    def _open(self, service: Key | None) -> None:
        self._service, self._source.answers = service, {}
        self._tables[1].display = bool(service)
        self._tables[0].clear().focus()
        self.run_worker(self._keep_asking(service), group="asking", exclusive=True)

    async def _keep_asking(self, service: Key | None) -> None:
        while True:
            try:
                await self._source.ask(service)
                self._error = ""
            except KproxyError as error:
                self._error = f"these figures are old: {error}"
            await asyncio.sleep(_REST_SECONDS)

    async def _keep_drawing(self) -> None:
        while True:
            started = time.monotonic()
            await self._draw()
            spent = time.monotonic() - started
            await asyncio.sleep(max(_DRAW_SECONDS, _DRAW_REST_FACTOR * spent))

    async def _draw(self) -> None:
        total = await self._source.total(self._order)
        nodes = f"{len(total.nodes)} of {self._source.node_count} nodes"
        subject = self._service or "Services (Enter opens one)"
        notes = filter(None, (self._error, *tables.notes(total)))
        self.query_one("#heading", Static).update(_text(f"{subject}, by {self._order}, on {nodes}"))
        self.query_one("#notes", Static).update(Text("\n".join(map(escape, notes))))
        for widget, table in zip(self._tables, tables.tables(total, self._service), strict=False):
            _fill(widget, table)


async def show(
    opening: AbstractAsyncContextManager[Source], service: Key | None, order: str
) -> int:
    async with opening as source:
        screen = Screen(source, service, order)
        await screen.run_async()
    return screen.return_code or 0


def _fill(widget: DataTable[Text], table: tables.Table) -> None:
    """Replace the rows, and keep the cursor on the one that it was on."""
    keys = [row.key for row in table.rows]
    chosen = widget.ordered_rows[widget.cursor_row].key.value if widget.row_count else None
    scrolled = widget.scroll_offset
    widget.clear(columns=True).add_columns(*table.headings)
    for row in table.rows:
        style = "bold red" if row.is_troubled else ""
        widget.add_row(*(_text(cell, style) for cell in row.cells), key=row.key)
    widget.move_cursor(row=keys.index(chosen) if chosen in keys else 0, scroll=False)
    widget.scroll_to(*scrolled, animate=False)


def _text(text: str, style: str = "") -> Text:
    """A plain string would be read as markup."""
    return Text(escape(text), style)
