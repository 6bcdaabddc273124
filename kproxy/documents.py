"""Reads YAML and JSON files as Kubernetes does: each document becomes JSON.

A document also knows the line of each of its fields, for error messages.
"""

import json
import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple, TypeAlias

import msgspec
import yaml

from kproxy.errors import KproxyError

MAX_BYTES = 512 << 20
# YAML is some fifty times slower to read than JSON.
MAX_YAML_BYTES = 64 << 20
MAX_DEPTH = 100
TOO_DEEP = f"nested more than {MAX_DEPTH} levels deep"
# How many values aliases may repeat in one file. Long text counts as several.
MAX_ALIASED_VALUES = 1_000_000
_CHARACTERS_PER_VALUE = 100

FieldPath: TypeAlias = Sequence[str | int]

_JSON_GAP = re.compile(r"[\s,:]*")
# This decoder only finds where a value ends, so it keeps none of the objects.
_JSON_SCANNER = json.JSONDecoder(object_pairs_hook=len)

# Kubernetes knows YAML 1.1's words, but leaves `12:30` and dates as text.
_WORDS = {
    spelling: value
    for value, words in ((True, "y yes true on"), (False, "n no false off"), (None, "null ~"))
    for word in words.split()
    for spelling in (word, word.title(), word.upper())
} | {"": None}
_INTEGER = re.compile(r"[-+]?(?:0x[0-9a-f]+|0o[0-7]+|0b[01]+|(0[0-7]*)|[1-9][0-9]*)", re.I)
_FLOAT = re.compile(r"[-+]?(?:\.[0-9]+|[0-9]+(?:\.[0-9]*)?)(?:[eE][-+]?[0-9]+)?")
_MAX_NUMBER_LENGTH = 64


@dataclass(frozen=True)
class Document:
    """One YAML document or JSON value of a file."""

    origin: str
    json: str | bytes
    # The line of a field, or of the nearest field around it that exists.
    line: Callable[[FieldPath], int]

    @cached_property
    def value(self) -> Any:
        """The whole document as dicts, lists and scalars."""
        value = json.loads(self.json)
        if _too_deep(value):
            raise KproxyError(f"{self.origin}:{self.line(())}: {TOO_DEEP}")
        return value


def read_documents(
    data: bytes, origin: str, clean: Callable[[str], str] = str
) -> Iterator[Document]:
    """Yield each document that is not empty. `origin` names the file in errors.

    JSON values may follow one another, as jq prints them. Where they end, YAML begins.
    `clean` is given the text first, and may blank out lines that are no part of a document.
    """
    if len(data) > MAX_BYTES:
        raise KproxyError(f"{origin}: larger than {MAX_BYTES >> 20} MiB; split it into files")
    try:
        text = clean(data.decode(json.detect_encoding(data)))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        cause = f"not {error.encoding.upper()} text; save the file as UTF-8"
        raise KproxyError(f"{origin}:{line}: {cause}") from None
    end = 0
    while (start := _past_gap(text, end)) < len(text) and (stop := _json_end(text, start, origin)):
        yield Document(origin, text[start:stop], partial(_json_line, text, start))
        end = stop
    if not end:
        yield from _yaml_documents(text, origin)
    elif start < len(text):
        padding = "\n" * text.count("\n", 0, start)  # keeps the line numbers
        yield from _yaml_documents(f"--- {padding}{text[start:]}", origin)


def _line_at(text: str, offset: int) -> int:
    return text.count("\n", 0, offset) + 1


def _json_end(text: str, start: int, origin: str) -> int | None:
    """Where the JSON object or array at `start` ends, or None if there is none."""
    if text[start] not in "{[":
        return None
    try:
        end = _JSON_SCANNER.raw_decode(text, start)[1]
        # The final newline is included, so that slicing a file of one value makes no copy.
        return end + text.startswith("\n", end)
    except json.JSONDecodeError as error:
        # Text that is not JSON may be YAML's flow style, provided that a closing bracket follows.
        if max(text.rfind("}"), text.rfind("]")) >= error.pos and len(text) <= MAX_YAML_BYTES:
            return None
        line, cause = error.lineno, f"invalid JSON: {error.msg} (column {error.colno})"
    except ValueError:
        line, cause = _line_at(text, start), "a number is too long"
    except RecursionError:
        line, cause = _line_at(text, start), TOO_DEEP
    raise KproxyError(f"{origin}:{line}: {cause}")


def _too_deep(value: Any) -> bool:
    level = [value] if isinstance(value, dict | list) else []
    for _ in range(MAX_DEPTH):
        children = (c for v in level for c in (v.values() if isinstance(v, dict) else v))
        level = [child for child in children if isinstance(child, dict | list)]
    return bool(level)


def _past_gap(text: str, offset: int) -> int:
    gap = _JSON_GAP.match(text, offset)
    return gap.end() if gap else offset


def _json_line(text: str, offset: int, path: FieldPath) -> int:
    for step in path:
        found = next((at for name, at in _json_members(text, offset) if name == step), None)
        if found is None:
            break
        offset = found
    return _line_at(text, offset)


def _json_members(text: str, offset: int) -> Iterator[tuple[str | int, int]]:
    """The key or index, and the offset, of each member of the valid JSON value at `offset`."""
    opener, index = text[offset], 0
    offset += 1
    while opener in "[{" and text[offset := _past_gap(text, offset)] not in "]}":
        name: str | int = index
        if opener == "{":
            name, offset = _JSON_SCANNER.raw_decode(text, offset)
            offset = _past_gap(text, offset)
        yield name, offset
        offset, index = _JSON_SCANNER.raw_decode(text, offset)[1], index + 1


def _yaml_documents(text: str, origin: str) -> Iterator[Document]:
    if len(text) > MAX_YAML_BYTES:
        raise KproxyError(f"{origin}: more than {MAX_YAML_BYTES >> 20} MiB of YAML; use JSON")
    # Joining files with `cat` leaves their byte order marks at the start of lines.
    text = text.replace("\n\ufeff", "\n")
    try:
        yield from _YamlReader(text, origin).documents()
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        cause = f"{error.problem} {error.context or ''}".strip()
        if error.context_mark and error.context_mark.line + 1 != line:
            cause += f" that starts on line {error.context_mark.line + 1}"
        if re.match(r" *\t", "".join(text.split("\n", line)[line - 1 : line])):
            cause = "indented with a tab; use spaces"
        elif "\N{NO-BREAK SPACE}" in text:
            cause += "; the file has no-break spaces, as text copied from a web page does"
        raise KproxyError(f"{origin}:{line}: invalid YAML: {cause}") from None
    except yaml.reader.ReaderError as error:
        line = text.encode().count(b"\n", 0, error.position) + 1
        raise KproxyError(f"{origin}:{line}: invalid YAML: {error.reason}") from None


class _Node(NamedTuple):
    """A YAML value, and where it and its members are."""

    value: Any
    line: int
    # The number of values in it and its levels of nesting, both with aliases expanded.
    size: int = 1
    depth: int = 0
    members: "dict[str | int, _Node] | None" = None

    def find(self, path: FieldPath) -> int:
        member = self.members.get(path[0]) if path and self.members else None
        return member.find(path[1:]) if member else self.line


class _YamlReader:
    """Builds values from PyYAML's parser events, with Kubernetes' types and within the limits.

    PyYAML's own composer would take twice the memory for a large list.
    """

    def __init__(self, text: str, origin: str) -> None:
        self._origin = origin
        self._events = yaml.parse(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader))
        self._anchors: dict[str, _Node] = {}
        self._aliased = 0

    def documents(self) -> Iterator[Document]:
        for event in self._events:
            if isinstance(event, yaml.DocumentStartEvent):
                self._anchors = {}
                root = self._node(next(self._events), 0)
                if root.value is not None:
                    yield Document(self._origin, msgspec.json.encode(root.value), root.find)

    def _node(self, event: Any, depth: int) -> _Node:
        line = event.start_mark.line + 1
        if isinstance(event, yaml.ScalarEvent):
            typed = event.tag != "tag:yaml.org,2002:str" if event.tag else not event.style
            size = 1 + len(event.value) // _CHARACTERS_PER_VALUE
            node = _Node(_resolve(event.value) if typed else event.value, line, size)
        elif isinstance(event, yaml.AliasEvent):
            return self._alias(event.anchor or "", line, depth)
        elif depth == MAX_DEPTH:
            raise self._error(line, TOO_DEEP)
        elif isinstance(event, yaml.MappingStartEvent):
            members = self._mapping(depth + 1)
            node = _collection({k: m.value for k, m in members.items()}, line, members)
        else:
            members = dict(enumerate(self._members(depth + 1)))
            node = _collection([m.value for m in members.values()], line, members)
        if event.anchor:
            self._anchors[event.anchor] = node
        return node

    def _members(self, depth: int) -> Iterator[_Node]:
        while not isinstance(event := next(self._events), yaml.CollectionEndEvent):
            yield self._node(event, depth)

    def _mapping(self, depth: int) -> dict[str | int, _Node]:
        """Read a mapping's members. Of equal keys the last wins, even if it comes from a merge."""
        members: dict[str | int, _Node] = {}
        nodes = self._members(depth)
        for key, node in zip(nodes, nodes, strict=True):
            if key.members is not None:
                raise self._error(key.line, "a key must be text; is this an unrendered template?")
            if key.value == "<<":
                members.update(self._merged(node))
                continue
            name = key.value if isinstance(key.value, str) else json.dumps(key.value)
            if name == "kind" and depth == 1 and name in members:
                raise self._error(key.line, "a second kind; put a line of --- between objects")
            members[name] = node if node.line == key.line else node._replace(line=key.line)
        return members

    def _merged(self, node: _Node) -> Iterator[tuple[str | int, _Node]]:
        sources = node.members.values() if node.members and isinstance(node.value, list) else [node]
        for source in reversed(list(sources)):
            if source.members is None or not isinstance(source.value, dict):
                raise self._error(node.line, "<< takes a mapping or a list of mappings")
            yield from source.members.items()

    def _alias(self, anchor: str, line: int, depth: int) -> _Node:
        node = self._anchors.get(anchor)
        if node is None:
            raise self._error(line, f"*{anchor} names no anchor that ends before it")
        self._aliased += node.size
        if self._aliased > MAX_ALIASED_VALUES:
            raise self._error(line, f"aliases repeat more than {MAX_ALIASED_VALUES:,} values")
        if depth + node.depth > MAX_DEPTH:
            raise self._error(line, TOO_DEEP)
        return node._replace(line=line)

    def _error(self, line: int, cause: str) -> KproxyError:
        return KproxyError(f"{self._origin}:{line}: {cause}")


def _collection(value: Any, line: int, members: dict[str | int, _Node]) -> _Node:
    keys = sum(len(key) for key in members if isinstance(key, str)) // _CHARACTERS_PER_VALUE
    size = 1 + keys + sum(member.size for member in members.values())
    depth = 1 + max((member.depth for member in members.values()), default=0)
    return _Node(value, line, size, depth, members)


def _resolve(text: str) -> str | int | float | bool | None:
    """The value of an unquoted scalar."""
    if text in _WORDS:
        return _WORDS[text]
    if text[0] not in "0123456789+-." or len(text) > _MAX_NUMBER_LENGTH:
        return text
    digits = text.replace("_", "")
    if integer := _INTEGER.fullmatch(digits):
        return int(digits, 8 if integer[1] else 0)
    if _FLOAT.fullmatch(digits) and math.isfinite(number := float(digits)):
        return int(number) if number.is_integer() else number
    return text
