"""Decodes a manifest file into objects."""

import re
from typing import Any, NamedTuple, TypeAlias

import msgspec
from msgspec import Raw, Struct

from kproxy import documents
from kproxy.core.objects import ApiObject, EndpointSlice, Node, Service, ServiceCIDR
from kproxy.errors import KproxyError
from kproxy.sources.manifests import workloads
from kproxy.sources.manifests.defaults import with_defaults
from kproxy.sources.manifests.mirroring import Endpoints
from kproxy.sources.manifests.schema import checker, nearest
from kproxy.sources.manifests.tool_output import manifests_only
from kproxy.sources.manifests.validation import Field, FieldError, validate
from kproxy.sources.manifests.workloads import Workload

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
_CHECKS = {kind: checker(kind) for kind in _GROUPS}
_EMPTY = (Raw(b"null"), Raw(b"{}"))
_EVENTS = ("ADDED", "MODIFIED", "DELETED")
_TABLE = re.compile("NAME(SPACE)?  ")


class _Header(Struct, rename="camel", gc=False):
    """The fields that identify a document. A list's items stay JSON, to be decoded one by one."""

    kind: Any = None
    api_version: Any = None
    items: Raw = Raw(b"null")
    # A document with no kind may be an event of `kubectl get --output-watch-events`, which has the
    # first two of these, or a Helm release, which has the third.
    type: Any = None
    object: Raw = Raw(b"null")
    manifest: Any = None


_OUTLINE = msgspec.json.Decoder(_Header | list[Raw] | str | float | bool | None)


class Contents(NamedTuple):
    """What a file holds, in order, with defaults applied. Other kinds are skipped."""

    objects: list[Manifest]
    workloads: list[Workload]


def decode(data: bytes, origin: str, namespace: str = "default") -> Contents:
    """Decode one file. Objects that name no namespace are put in `namespace`."""
    reader = _Reader(namespace)
    reader.read_file(data, origin)
    # Helm releases' manifests are read afterwards, so that one cannot nest another without end.
    for manifest in list(reader.releases):
        reader.read_file(manifest.encode(), f"{origin}: manifest")
    return reader.contents


class _Reader:
    def __init__(self, namespace: str) -> None:
        self._namespace = namespace
        self.contents = Contents([], [])
        # The text of each Helm release.
        self.releases: list[str] = []

    def read_file(self, data: bytes, origin: str) -> None:
        for document in documents.read_documents(data, origin, manifests_only):
            try:
                self._read(document.json, ())
            except FieldError as error:
                field = "".join(f"[{s}]" if isinstance(s, int) else f".{s}" for s in error.field)
                parts = (f"{origin}:{document.line(error.field)}", field.lstrip("."), str(error))
                raise KproxyError(": ".join(filter(None, parts))) from None
            except (msgspec.DecodeError, RecursionError) as error:
                raise KproxyError(f"{origin}:{document.line(())}: {error}") from None

    def _read(self, json: str | bytes | Raw, at: Field, implied_kind: str = "") -> None:
        if len(at) > documents.MAX_DEPTH:
            raise FieldError((), documents.TOO_DEEP)
        outline = _OUTLINE.decode(json)
        if isinstance(outline, list):
            for index, item in enumerate(outline):
                self._read(item, (*at, index), implied_kind)
        elif not isinstance(outline, _Header):
            advice = "; give kubectl -o yaml" if _TABLE.match(str(outline)) else ""
            raise FieldError(at, f"expected a Kubernetes object, got {outline!r:.40}{advice}")
        elif _is_list(name := str(outline.kind or implied_kind)):
            if outline.items not in _EMPTY:
                # The API server's own lists, such as a ServiceList, leave the kind off their items.
                self._read(outline.items, (*at, "items"), name.removesuffix("List"))
        elif outline.items not in _EMPTY and nearest(name[:100], ("list",)):
            raise FieldError((*at, "kind"), f"write List, not {name!r}")
        elif not name and outline.type in _EVENTS and outline.object not in _EMPTY:
            self._event(outline, (*at, "object"))
        elif not name and isinstance(outline.manifest, str):
            self.releases.append(outline.manifest)
        else:
            try:
                self._object(name, str(outline.api_version or ""), json)
            except FieldError as error:
                raise error.within(*at) from None

    def _event(self, event: _Header, at: Field) -> None:
        objects, count = self.contents.objects, len(self.contents.objects)
        self._read(event.object, at)
        if event.type == "DELETED":
            gone = {(type(obj), obj.key) for obj in objects[count:]}
            objects[:] = (obj for obj in objects if (type(obj), obj.key) not in gone)

    def _object(self, name: str, api_version: str, json: str | bytes | Raw) -> None:
        if name in workloads.KINDS:
            if workload := workloads.decode(name, msgspec.json.decode(json), self._namespace):
                self.contents.workloads.append(workload)
        elif kind := _kind(name, api_version):
            _CHECKS[kind](value := msgspec.json.decode(json))
            obj = with_defaults(msgspec.convert(value, kind), self._namespace)
            validate(obj)
            self.contents.objects.append(obj)


def _is_list(name: str) -> bool:
    """Whether a kind is a list of objects. A custom resource such as AllowList is not."""
    of = name.removesuffix("List")
    # kustomize's functions pass on a ResourceList.
    return of != name and (of.lower() in ("", "resource", *_KINDS) or of in workloads.KINDS)


def _kind(name: str, api_version: str) -> _Kind | None:
    if not name:
        raise FieldError(("kind",), "is required; is this a Kubernetes manifest?")
    kind, group = _KINDS.get(nearest(name[:100], tuple(_KINDS))), api_version.rpartition("/")[0]
    if kind is None:
        return None
    if group not in ("", _GROUPS[kind]):
        # Only a custom resource can share a built-in kind's name, and its group has a dot. Any
        # other group is a mistake.
        if name == kind.kind and ("." not in group or nearest(group[:100], (_GROUPS[kind],))):
            right = f"{_GROUPS[kind]}/v1".lstrip("/")
            raise FieldError(("apiVersion",), f"write {right}, not {api_version!r:.80}")
        return None
    if name != kind.kind:
        raise FieldError(("kind",), f"write {kind.kind}, not {name!r}")
    return kind
