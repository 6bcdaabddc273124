"""One file's bytes to the objects in it."""

import difflib
import re
import unicodedata
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, lru_cache
from typing import Any, TypeAlias

import msgspec
from msgspec import Raw, Struct

from kproxy import documents
from kproxy.core.objects import ApiObject, EndpointSlice, Node, Service, ServiceCIDR
from kproxy.errors import KproxyError
from kproxy.sources.manifests.defaults import with_defaults
from kproxy.sources.manifests.legacy import Endpoints
from kproxy.sources.manifests.validation import Field, FieldError, validate

Manifest: TypeAlias = ApiObject | Endpoints
_Kind: TypeAlias = type[Manifest]

# Other groups reuse these names: a Knative Service is not a Service.
_GROUPS: dict[_Kind, str] = {
    Service: "",
    Endpoints: "",
    Node: "",
    EndpointSlice: "discovery.k8s.io",
    ServiceCIDR: "networking.k8s.io",
}
_KINDS = {kind.kind.lower(): kind for kind in _GROUPS}

# Nobody types a file this long, so it can do without the search for misspelt fields.
_LARGE = 1 << 20

# How alike a misspelling is. Real fields that kproxy skips come close: appProtocol has 0.84.
_ALIKE = 0.85

_TYPE_WORDS = {"int": "a whole number", "str": "text", "array": "a list", "object": "a mapping"}
_TYPE_WORDS |= {"bool": "true or false", "float": "a fraction"}


class _Envelope(Struct, rename="camel", gc=False):
    kind: str = ""
    api_version: str = ""
    items: list[Raw] = []


def decode_objects(data: bytes, origin: str) -> list[Manifest]:
    """The objects that kproxy reads, in order, with defaults applied. Other kinds are skipped."""
    if _LARGE < len(data) <= documents.MAX_BYTES:
        # After any trouble the slow way finds the line, or finds that nothing is wrong.
        with suppress(ValueError, msgspec.DecodeError, RecursionError, FieldError):
            return list(_from_json(data if data[:1] == b"{" else documents.decode(data, origin)))
    objects: list[Manifest] = []
    for document in documents.read_documents(data, origin):
        try:
            objects.extend(_from_value(document.value, ()))
        except FieldError as error:
            field = "".join(f"[{s}]" if isinstance(s, int) else f".{s}" for s in error.field)
            parts = (f"{origin}:{document.line(error.field)}", field.lstrip("."), str(error))
            raise KproxyError(": ".join(filter(None, parts))) from None
    return objects


def _from_json(text: bytes | str | Raw, implied_kind: str = "") -> Iterator[Manifest]:
    """Decode straight into structs, one object at a time."""
    envelope = msgspec.json.decode(text, type=_Envelope)
    name = envelope.kind or implied_kind
    if _is_list(name):
        for item in envelope.items:
            yield from _from_json(item, name.removesuffix("List"))
    elif kind := _kind(name, envelope.api_version):
        yield _finish(msgspec.json.decode(text, type=kind))


def _from_value(value: Any, at: Field, implied_kind: str = "") -> Iterator[Manifest]:
    if isinstance(value, list):
        for index, item in enumerate(value):
            yield from _from_value(item, (*at, index), implied_kind)
        return
    if not isinstance(value, dict):
        raise FieldError(at, f"expected a Kubernetes object, got {value!r:.40}")
    name = str(value.get("kind") or implied_kind)
    if _is_list(name):
        # The API server's own lists, such as a ServiceList, leave the kind off their items.
        yield from _from_value(value.get("items") or [], (*at, "items"), name.removesuffix("List"))
        return
    try:
        if kind := _kind(name, str(value.get("apiVersion") or "")):
            yield _finish(_convert(value, kind))
    except FieldError as error:
        raise FieldError((*at, *error.field), str(error)) from None


def _is_list(name: str) -> bool:
    """A custom resource such as an AllowList is none."""
    return name.endswith("List") and name.removesuffix("List").lower() in ("", *_KINDS)


def _kind(name: str, api_version: str) -> _Kind | None:
    if not name:
        raise FieldError(("kind",), "is required; is this a Kubernetes manifest?")
    kind, group = _KINDS.get(_nearest(name[:100], tuple(_KINDS))), api_version.rpartition("/")[0]
    if kind is None:
        return None
    if group not in ("", _GROUPS[kind]):
        # Only a custom resource can be a namesake, and its group is a domain.
        if name == kind.kind and ("." not in group or _nearest(group[:100], (_GROUPS[kind],))):
            right = f"{_GROUPS[kind]}/v1".lstrip("/")
            raise FieldError(("apiVersion",), f"write {right}, not {api_version!r:.80}")
        return None
    if name != kind.kind:
        raise FieldError(("kind",), f"write {kind.kind}, not {name!r}")
    return kind


@lru_cache(maxsize=1024)
def _nearest(name: str, known: tuple[str, ...]) -> str:
    """The lower-case name that was meant, if any. A typo must not pass for what is skipped."""
    plain = unicodedata.normalize("NFKC", name).strip().lower()
    return "".join(difflib.get_close_matches(plain, known, n=1, cutoff=_ALIKE))


def _finish(obj: Manifest) -> Manifest:
    obj = with_defaults(obj)
    validate(obj)
    return obj


def _convert(value: dict[str, Any], kind: _Kind) -> Manifest:
    try:
        return msgspec.convert(_tidy(value, _shape(kind), ()), kind)
    except msgspec.ValidationError as error:
        raise _field_error(str(error)) from None


@cache
def _shape(kind: _Kind) -> msgspec.inspect.Type:
    return msgspec.inspect.type_info(kind)


def _tidy(value: Any, shape: msgspec.inspect.Type, at: Field) -> Any:
    """Drop nulls, as Go does. Refuse a misspelt field, which would go unnoticed."""
    if isinstance(shape, msgspec.inspect.UnionType):
        shape = shape.types[0]
    if isinstance(shape, msgspec.inspect.VarTupleType) and isinstance(value, list):
        return [_tidy(item, shape.item_type, (*at, index)) for index, item in enumerate(value)]
    if not isinstance(value, dict):
        return value
    if not isinstance(shape, msgspec.inspect.StructType):
        return {key: _text(item, (*at, key)) for key, item in value.items()}
    fields, tidy = {field.encode_name.lower(): field for field in shape.fields}, {}
    for key, item in value.items():
        field = fields.get(_nearest(key[:100], tuple(fields)))
        if field and key != field.encode_name:
            raise FieldError((*at, key), f"unknown field; write {field.encode_name}")
        if field and item is not None:
            tidy[key] = _tidy(item, field.type, (*at, key))
    return tidy


def _text(value: Any, at: Field) -> str:
    """A map's value. msgspec's own error would not name the key."""
    try:
        return "" if value is None else msgspec.convert(value, str)
    except msgspec.ValidationError as error:
        raise FieldError(at, str(_field_error(str(error)))) from None


def _field_error(message: str) -> FieldError:
    """Reword msgspec's "Expected `int`, got `str` - at `$.spec.ports[0].port`"."""
    cause, _, place = message.partition(" - at ")
    field = tuple(int(step) if step.isdigit() else step for step in re.findall(r"\w+", place))
    if missing := re.fullmatch("Object missing required field `(.*)`", cause):
        return FieldError((*field, missing[1]), "is required")
    cause = cause.replace(" | null", "").replace("`", "").replace("|", "or").lower()
    cause = re.sub(r"\w+", lambda word: _TYPE_WORDS.get(word[0], word[0]), cause)
    if re.fullmatch("expected text, got (?!a list|a mapping).*", cause):
        cause += "; put the value in quotes"
    return FieldError(field, cause)
