"""Writing for a person at a terminal, or plainly for a pipe."""

import enum
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TextIO

import msgspec

from kproxy.errors import KproxyError
from kproxy.logs import escape


class Color(enum.IntEnum):
    """ANSI's codes for styles of text."""

    BOLD = 1
    RED = 31
    GREEN = 32
    YELLOW = 33
    CYAN = 36


def paint(text: str, color: Color | None = None) -> str:
    """Escape control characters, so that text cannot drive the terminal, and add colour."""
    text = escape(text)
    if color and not os.environ.get("NO_COLOR") and _is_terminal(sys.stdout):
        return f"\x1b[{color}m{text}\x1b[0m"
    return text


def print_lines(lines: Iterable[str]) -> None:
    try:
        sys.stdout.writelines(f"{line}\n" for line in lines)
        sys.stdout.flush()
    except OSError as error:
        # Python flushes again on exit, and must not fail there.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if isinstance(error, BrokenPipeError):
            raise
        raise KproxyError(f"cannot write the output: {error.strerror}") from None


def print_json(value: object) -> None:
    print_lines([msgspec.json.format(msgspec.json.encode(value)).decode()])


def note(text: str) -> None:
    print(f"note: {escape(text)}", file=sys.stderr)


def table(rows: Sequence[Sequence[str]], indent: str = "") -> Iterator[str]:
    """Align the columns. The last cell of a row may be of any length."""
    widths: dict[int, int] = {}
    for row in rows:
        for column, cell in enumerate(row[:-1]):
            widths[column] = max(widths.get(column, 0), len(cell))
    for row in rows:
        padded = (cell.ljust(widths[column]) for column, cell in enumerate(row[:-1]))
        yield paint(indent + "  ".join((*padded, row[-1])).rstrip())


@contextmanager
def progress(step: str) -> Iterator[None]:
    """Show what is being done, for as long as it takes."""
    shown = _is_terminal(sys.stderr)
    if shown:
        # The cursor returns to the start of the line, so that a log message overwrites this one.
        print(f"{step}...", end="\r", file=sys.stderr, flush=True)
    try:
        yield
    finally:
        if shown:
            print("\x1b[K", end="", file=sys.stderr, flush=True)


def is_interactive() -> bool:
    return _is_terminal(sys.stdin) and _is_terminal(sys.stdout)


def _is_terminal(stream: TextIO) -> bool:
    return stream.isatty() and os.environ.get("TERM") != "dumb"
