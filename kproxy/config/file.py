"""Reads a KubeProxyConfiguration file."""

import difflib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from kproxy.config.options import API_VERSION, KIND, OPTIONS, Option
from kproxy.config.settings import Mode
from kproxy.config.types import DURATION, quote
from kproxy.config.values import Given, Values
from kproxy.documents import Document, read_documents
from kproxy.errors import KproxyError

# A ConfigMap can hold no more than this.
MAX_SIZE = 1 << 20
_MAX_UNKNOWN_LISTED = 20

_FieldPath = tuple[str, ...]

_FIELDS: dict[_FieldPath, Option] = {
    tuple(option.field.format(mode=mode).split(".")): option
    for option in OPTIONS
    if option.field
    for mode in Mode
}
_SECTIONS = dict.fromkeys(path[:end] for path in _FIELDS for end in range(1, len(path)))
_HEADER = (("apiVersion",), ("kind",))


def read_config_file(file: Path) -> tuple[dict[str, Given], list[str]]:
    """Return the options that the file sets, by key, and warnings about the rest of it."""
    document, *others = _find_configurations(file)

    def origin(path: _FieldPath) -> str:
        return f"{file}:{document.line(path)}: {'.'.join(path)}"

    found: dict[_FieldPath, Given] = {}
    unknown = []
    for path, value in _walk(document.value):
        if option := _FIELDS.get(path):
            if not _means_default(option, value):
                found[path] = Given(value, origin(path))
        elif path not in _SECTIONS:
            unknown.append(path)
        elif value is not None:
            raise KproxyError(f"{origin(path)}: invalid value {quote(value)}: must be a mapping")

    given, warnings = _choose_section(found)
    if others:
        warnings.append(f"{file}:{others[0].line(())}: only the first {KIND} is read")
    for path in unknown[:_MAX_UNKNOWN_LISTED]:
        warnings.append(f"{origin(path)} is not a known field and is ignored{_advice(path)}")
    if unlisted := unknown[_MAX_UNKNOWN_LISTED:]:
        warnings.append(f"{file}: {len(unlisted)} more unknown fields are ignored")
    return given, warnings


def _choose_section(found: Mapping[_FieldPath, Given]) -> tuple[dict[str, Given], list[str]]:
    """Use the section of the mode in force, and warn where the other mode's section differs."""
    values = Values()
    values.given = {_FIELDS[p].key: given for p, given in found.items() if not _FIELDS[p].per_mode}
    values.given |= {_FIELDS[p].key: given for p, given in found.items() if p[0] == values.section}
    warnings = []
    for path, given in found.items():
        option = _FIELDS[path]
        if option.per_mode and path[0] != values.section and values.overrides(option, given):
            warnings.append(f"{given.origin} has no effect: the {values.section} section applies")
    return values.given, warnings


def _find_configurations(file: Path) -> list[Document]:
    try:
        with file.open("rb") as stream:
            data = stream.read(MAX_SIZE + 1)
    except OSError as error:
        raise KproxyError(f"cannot read the config file {file}: {error.strerror}") from None
    if len(data) > MAX_SIZE:
        raise KproxyError(f"{file}: a config file may be at most {MAX_SIZE >> 20} MiB")

    # kubeadm's files hold documents of other kinds too.
    documents = [
        document
        for document in read_documents(data, str(file))
        if isinstance(document.value, dict) and document.value.get("kind") == KIND
    ]
    if not documents:
        raise KproxyError(f"{file}: has no document with `kind: {KIND}`")
    if (version := documents[0].value.get("apiVersion")) != API_VERSION:
        raise KproxyError(
            f"{file}:{documents[0].line(('apiVersion',))}: apiVersion: "
            f"invalid value {quote(version)}: must be {API_VERSION}"
        )
    return documents


def _walk(section: Mapping[Any, Any], parent: _FieldPath = ()) -> Iterator[tuple[_FieldPath, Any]]:
    for name, value in section.items():
        path = (*parent, str(name))
        if path in _SECTIONS and isinstance(value, dict):
            yield from _walk(value, path)
        elif path not in _HEADER:
            yield path, value


def _means_default(option: Option, value: Any) -> bool:
    """Whether a value stands for the default. kubeadm writes Go's zero values for those."""
    if value is None:
        return True
    if option.keeps_zero:
        return False
    if option.type.placeholder == DURATION.placeholder and value:
        try:
            value = DURATION.parse(value)
        except ValueError:
            return False
    return not value


def _advice(path: _FieldPath) -> str:
    """Suggest a similar name in the same section or, for a slip in indentation, in any."""
    known = [*_FIELDS, *_SECTIONS]
    for candidates in ([p for p in known if p[:-1] == path[:-1]], known):
        names = {candidate[-1].lower(): candidate for candidate in candidates}
        if close := difflib.get_close_matches(path[-1].lower(), names, n=1, cutoff=0.8):
            return f"; did you mean {'.'.join(names[close[0]])}?"
    return ""
