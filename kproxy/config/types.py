"""The types of value that options take.

A value is kept as the config file would hold it. A flag's text is first brought to that form, so
one function validates both.
"""

import json
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

from kproxy.config.durations import SECOND, format_duration, parse_duration
from kproxy.core.net import Address, Cidr, is_port, parse_ip

# The words in nodePortAddresses.
PRIMARY = "primary"
_RANGE_WORDS = {"localhost": ("127.0.0.0/8", "::1/128"), "all": ("0.0.0.0/0", "::/0")}

_INT32_MAX = 2**31 - 1
_TRUE = ("1", "t", "T", "true", "True", "TRUE")
_FALSE = ("0", "f", "F", "false", "False", "FALSE")


def _unchanged(value: Any) -> Any:
    return value


class ValueType(NamedTuple):
    """How to read and validate one type of value. Each function raises ValueError for others."""

    placeholder: str
    # Completes "must be ...".
    allowed: str
    # From the file's form to what kproxy works with.
    parse: Callable[[Any], Any]
    # From a flag's text to the file's form.
    from_flag: Callable[[str], Any] = _unchanged
    # From the file's form to the one spelling that kube-proxy writes.
    normalize: Callable[[Any], Any] = _unchanged
    # What the flag means with no value. If set, a value can follow only after "=".
    bare: str | None = None

    def problem(self, name: str, value: object) -> str | None:
        """Why the value is refused, if it is."""
        try:
            self.parse(value)
        except ValueError:
            return self.refusal(name, value)
        return None

    def refusal(self, name: str, value: object) -> str:
        advice = ", without quotes" if self._only_quoted(value) else ""
        return f"{name}: invalid value {quote(value)}: must be {self.allowed}{advice}"

    def _only_quoted(self, value: object) -> bool:
        """Whether the value is a valid number or boolean that was written in quotes."""
        try:
            unquoted = self.from_flag(_text(value))
            self.parse(unquoted)
        except ValueError:
            return False
        return isinstance(unquoted, int | float)


def quote(value: object) -> str:
    """A user's value for a message: on one line, and short."""
    text = json.dumps(value, default=str, skipkeys=True)
    return text if len(text) <= 80 else text[:77] + "..."


def _require(condition: object) -> None:
    if not condition:
        raise ValueError


def _of_type(value: Any, *types: type) -> Any:
    _require(type(value) in types)  # isinstance would take True for an integer
    return value


def _text(value: Any) -> str:
    _require(type(value) is str and "\0" not in value)
    return str(value)


def _texts(value: Any) -> list[str]:
    return [_text(item) for item in _of_type(value, list)]


def _split(text: str) -> list[str]:
    return [item.strip() for item in text.split(",") if item.strip()]


def _pairs(text: str) -> Iterable[tuple[str, str]]:
    for item in _split(text):
        name, value = item.split("=")
        yield name.strip(), value.strip()


def _go_bool(text: str) -> bool:
    _require(text in _TRUE + _FALSE)
    return text in _TRUE


def _go_int(text: str) -> int:
    _require(text.isascii())
    return int(text, 8 if re.fullmatch("[-+]?0[0-9_]+", text) else 0)


def integer(low: int = 0, high: int = _INT32_MAX) -> ValueType:
    def parse(value: Any) -> int:
        _require(low <= _of_type(value, int, float) <= high and value == int(value))
        return int(value)

    return ValueType("N", f"a whole number from {low} to {high}", parse, _go_int, parse)


def choice(names: Iterable[str]) -> ValueType:
    """One of the names. An empty value gives None."""
    known = {str(name): name for name in names}

    def parse(value: Any) -> str | None:
        _require(_text(value) in ("", *known))
        return known.get(value)

    return ValueType("|".join(known), f"one of {', '.join(known)}", parse)


def interface_name(max_length: int) -> ValueType:
    def parse(value: Any) -> str:
        _require(re.fullmatch("[A-Za-z0-9_.-]*", _text(value)) and len(value) <= max_length)
        return str(value)

    return ValueType("NAME", f'at most {max_length} letters, digits, "_", "." or "-"', parse)


def _duration(allowed: str, shortest: int, *, bare_numbers: bool = False) -> ValueType:
    def nanoseconds(value: Any) -> int:
        is_number = type(value) is int and (bare_numbers or value == 0)
        count: int = value if is_number else parse_duration(_text(value))
        _require(shortest <= count < 2**63)
        return count

    return ValueType(
        "DURATION",
        f"a duration {allowed}, with a unit, such as 30s or 1m30s",
        parse=lambda value: nanoseconds(value) / SECOND,
        normalize=lambda value: format_duration(nanoseconds(value)),
    )


def _rate(value: Any) -> float:
    _require(abs(_of_type(value, int, float)) < 2**128)  # Go's float32, and never NaN
    return float(value)


def _node_name(value: Any) -> str:
    name = _text(value).strip().lower()
    _require(not value or re.fullmatch("[a-z0-9_.-]{1,253}", name))
    return name


def _address(value: Any) -> Address | None:
    """Parse IP:PORT. A bare IP gets port 0, and empty text gives None."""
    if not _text(value):
        return None
    if match := re.fullmatch(r"(?:\[(.+)\]|([^:]+)):([0-9]{1,5})", value):
        _require(is_port(int(match[3])))
        return Address(parse_ip(match[1] or match[2]), int(match[3]))
    return Address(parse_ip(value), 0)


def _cidr_pair(value: Any) -> tuple[Cidr, ...]:
    cidrs = tuple(Cidr.parse(item) for item in _split(_text(value)))
    _require(len({cidr.family for cidr in cidrs}) == len(cidrs))
    return cidrs


def _node_port_addresses(value: Any) -> list[Cidr | str]:
    items = (item for word in _texts(value) for item in _RANGE_WORDS.get(word, (word,)))
    return [item if item == PRIMARY else Cidr.parse(item) for item in items]


def _gates(value: Any) -> dict[str, bool]:
    return {_text(name): _of_type(on, bool) for name, on in _of_type(value, dict).items()}


def _vmodule(value: Any) -> list[tuple[str, int]]:
    items = [_of_type(item, dict) for item in _of_type(value, list)]
    return [(_text(i.get("filePattern")), COUNT.parse(i.get("verbosity", 0))) for i in items]


def _quantity(value: Any) -> str:
    text = str(_of_type(value, str, int))
    _require(re.fullmatch(r"[0-9]+(\.[0-9]*)?([KMGTPE]i|[mkMGTPE]|[eE][-+]?[0-9]+)?", text))
    return text


BOOL = ValueType("", "true or false", lambda value: _of_type(value, bool), _go_bool, bare="true")
COUNT = integer()
PORT = integer(0, 65535)
RATE = ValueType("N", "a number", _rate, float)
TEXT = ValueType("TEXT", "a string", _text)
PATH = ValueType("PATH", "a path", lambda value: Path(value) if _text(value) else None)
DURATION = _duration("of 0 or more", 0)
PERIOD = _duration("above 0", 1)
DURATION_OR_NANOSECONDS = _duration("of 0 or more", 0, bare_numbers=True)
QUANTITY = ValueType("SIZE", "a size such as 512 or 2Ki", _quantity, normalize=_quantity)
NODE_NAME = ValueType("NAME", "a Node's name, such as node-1", _node_name, normalize=_node_name)
IP = ValueType("IP", "an IP address", lambda value: parse_ip(_text(value)))
ADDRESS = ValueType(
    "IP:PORT", "an IP address and port, such as 0.0.0.0:10256 or [::]:10256", _address
)
CIDR_PAIR = ValueType(
    "CIDR[,CIDR]",
    "a CIDR such as 10.244.0.0/16, or an IPv4 and an IPv6 one with a comma between",
    _cidr_pair,
)
CIDRS = ValueType(
    "CIDR,...",
    "a list of CIDRs such as 10.0.0.0/8",
    lambda value: tuple(map(Cidr.parse, _texts(value))),
    _split,
)
NODE_PORT_ADDRESSES = ValueType(
    "CIDR,...",
    'a list of CIDRs such as 10.0.0.0/8, or the words "primary", "localhost" and "all"',
    _node_port_addresses,
    _split,
)
GATES = ValueType(
    "NAME=BOOL,...",
    "feature names, each set to true or false",
    _gates,
    lambda text: {name: _go_bool(on) for name, on in _pairs(text)},
)
VMODULE = ValueType(
    "PATTERN=N,...",
    "a list of file patterns, each with a verbosity",
    _vmodule,
    lambda text: [{"filePattern": name, "verbosity": int(level)} for name, level in _pairs(text)],
)
VERSION = TEXT._replace(placeholder="", bare="true")
