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
from kproxy.sources.manifests import legacy
from kproxy.sources.manifests.defaults import with_defaults
from kproxy.sources.manifests.legacy import Endpoints
from kproxy.sources.manifests.validation import Field, FieldError, validate

_Kind: TypeAlias = type[ApiObject | Endpoints]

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

_TYPE_WORDS = {"int": "a whole number", "str": "text", "array": "a list", "object": "a mapping"}
_TYPE_WORDS |= {"bool": "true or false", "float": "a fraction"}


class _Envelope(Struct, rename="camel", gc=False):
    kind: str = ""
    api_version: str = ""
    items: list[Raw] = []


def decode_objects(data: bytes, origin: str) -> list[ApiObject]:
    """The objects that kproxy reads, in order, with defaults applied. Other kinds are skipped."""
    if _LARGE < len(data) <= documents.MAX_BYTES:
        # After any trouble the slow way finds the line, or finds that nothing is wrong.
        with suppress(ValueError, msgspec.DecodeError, RecursionError, FieldError):
            return list(_from_json(data if data[:1] == b"{" else documents.decode(data, origin)))
    objects: list[ApiObject] = []
    for document in documents.read_documents(data, origin):
        try:
            objects.extend(_from_value(document.value, ()))
        except FieldError as error:
            field = "".join(f"[{s}]" if isinstance(s, int) else f".{s}" for s in error.field)
            parts = (f"{origin}:{document.line(error.field)}", field.lstrip("."), str(error))
            raise KproxyError(": ".join(filter(None, parts))) from None
    return objects


def _from_json(text: bytes | str | Raw, implied_kind: str = "") -> Iterator[ApiObject]:
    """Decode straight into structs, one object at a time."""
    envelope = msgspec.json.decode(text, type=_Envelope)
    name = envelope.kind or implied_kind
    if name.endswith("List"):
        for item in envelope.items:
            yield from _from_json(item, name.removesuffix("List"))
    elif kind := _kind(name, envelope.api_version):
        yield from _finish(msgspec.json.decode(text, type=kind))


def _from_value(value: Any, at: Field, implied_kind: str = "") -> Iterator[ApiObject]:
    if isinstance(value, list):
        for index, item in enumerate(value):
            yield from _from_value(item, (*at, index), implied_kind)
        return
    if not isinstance(value, dict):
        raise FieldError(at, f"expected a Kubernetes object, got {value!r:.40}")
    name = str(value.get("kind") or implied_kind)
    if name.endswith("List"):
        # The API server's own lists, such as a ServiceList, leave the kind off their items.
        yield from _from_value(value.get("items") or [], (*at, "items"), name.removesuffix("List"))
        return
    try:
        if kind := _kind(name, str(value.get("apiVersion") or "")):
            yield from _finish(_convert(value, kind))
    except FieldError as error:
        raise FieldError((*at, *error.field), str(error)) from None


def _kind(name: str, api_version: str) -> _Kind | None:
    if not name:
        raise FieldError(("kind",), "is required; is this a Kubernetes manifest?")
    kind, group = _nearest_kind(name[:100]), api_version.rpartition("/")[0]
    if kind is None or group not in ("", _GROUPS[kind]):
        return None
    if name != kind.kind:
        raise FieldError(("kind",), f"write {kind.kind}, not {name!r}")
    return kind


@lru_cache
def _nearest_kind(name: str) -> _Kind | None:
    """A misspelt kind must not pass for one that is skipped."""
    plain = unicodedata.normalize("NFKC", name).strip().lower()
    close = difflib.get_close_matches(plain, _KINDS, n=1, cutoff=0.85)
    return _KINDS[close[0]] if close else None


def _finish(obj: ApiObject | Endpoints) -> Iterator[ApiObject]:
    obj = with_defaults(obj)
    validate(obj)
    yield from legacy.mirror(obj) if isinstance(obj, Endpoints) else (obj,)


def _convert(value: dict[str, Any], kind: _Kind) -> ApiObject | Endpoints:
    try:
        return msgspec.convert(_tidy(value, _shape(kind), ()), kind)
    except msgspec.ValidationError as error:
        raise _field_error(str(error)) from None


@cache
def _shape(kind: _Kind) -> msgspec.inspect.Type:
    return msgspec.inspect.type_info(kind)


def _tidy(value: Any, shape: msgspec.inspect.Type, at: Field) -> Any:
    """Drop nulls, as Go does. Refuse a field in the wrong case, which would go unnoticed."""
    if isinstance(shape, msgspec.inspect.UnionType):
        shape = shape.types[0]
    if isinstance(shape, msgspec.inspect.VarTupleType) and isinstance(value, list):
        return [_tidy(item, shape.item_type, (*at, index)) for index, item in enumerate(value)]
    if not isinstance(value, dict):
        return value
    if not isinstance(shape, msgspec.inspect.StructType):
        return {key: "" if item is None else item for key, item in value.items()}
    fields, tidy = {field.encode_name.lower(): field for field in shape.fields}, {}
    for key, item in value.items():
        field = fields.get(key.lower())
        if field and key != field.encode_name:
            raise FieldError((*at, key), f"unknown field; write {field.encode_name}")
        if field and item is not None:
            tidy[key] = _tidy(item, field.type, (*at, key))
    return tidy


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
