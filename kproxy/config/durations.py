"""Durations as Go writes them (`1m30s`), held as whole nanoseconds."""

import re
from fractions import Fraction

MICROSECOND = 1000
MILLISECOND = 1000 * MICROSECOND
SECOND = 1000 * MILLISECOND
MINUTE = 60 * SECOND
HOUR = 60 * MINUTE

_UNITS = {
    "ns": 1,
    "us": MICROSECOND,
    "\N{MICRO SIGN}s": MICROSECOND,
    "\N{GREEK SMALL LETTER MU}s": MICROSECOND,
    "ms": MILLISECOND,
    "s": SECOND,
    "m": MINUTE,
    "h": HOUR,
}
_TERM = rf"([0-9]+(?:\.[0-9]*)?|\.[0-9]+)({'|'.join(_UNITS)})"
_DURATION = re.compile(rf"[-+]?(?:0|(?:{_TERM})+)")
_MAX_LENGTH = 100


def parse_duration(text: str) -> int:
    if len(text) <= _MAX_LENGTH and _DURATION.fullmatch(text):
        size = sum(int(Fraction(number) * _UNITS[unit]) for number, unit in re.findall(_TERM, text))
        nanoseconds = -size if text.startswith("-") else size
        if -(2**63) <= nanoseconds < 2**63:
            return nanoseconds
    raise ValueError(f"{text!r} is not a duration")


def format_duration(nanoseconds: int) -> str:
    if nanoseconds < 0:
        return "-" + format_duration(-nanoseconds)
    if 0 < nanoseconds < SECOND:
        unit = next(u for u in ("ms", "\N{MICRO SIGN}s", "ns") if nanoseconds >= _UNITS[u])
        return _decimal(nanoseconds, _UNITS[unit]) + unit
    hours, rest = divmod(nanoseconds, HOUR)
    minutes, rest = divmod(rest, MINUTE)
    start = f"{hours}h{minutes}m" if hours else f"{minutes}m" if minutes else ""
    return f"{start}{_decimal(rest, SECOND)}s"


def _decimal(nanoseconds: int, unit: int) -> str:
    whole, rest = divmod(nanoseconds, unit)
    return f"{whole}.{rest * SECOND // unit:09}".rstrip("0").rstrip(".")
