"""Checks a manifest's field names and types against the structs in `core.objects`.

msgspec alone would skip a misspelt field, refuse a null, and say where only in prose.
"""

import difflib
import unicodedata
from collections.abc import Callable
from functools import lru_cache
from typing import Any, TypeAlias

from msgspec import inspect

from kproxy.sources.manifests.validation import FieldError

_Check: TypeAlias = Callable[[Any], None]

# A name this similar to a known one counts as a misspelling. Real fields that kproxy skips come
# close: appProtocol and protocol have 0.84.
_ALIKE = 0.85

_SCALARS = {inspect.StrType: str, inspect.IntType: int, inspect.BoolType: bool}
_TYPE_NAMES = {int: "a whole number", str: "text", list: "a list", dict: "a mapping"}
_TYPE_NAMES |= {bool: "true or false", float: "a fraction", type(None): "null"}


def checker(kind: type) -> _Check:
    """Build a function that checks a manifest and raises `FieldError` for a wrong field.

    The function also removes null fields, which to Go are absent.
    """
    return _check_for(inspect.type_info(kind))


@lru_cache(maxsize=1024)
def nearest(name: str, known: tuple[str, ...]) -> str:
    """The known lower-case name that `name` is probably a misspelling of, or empty text."""
    plain = unicodedata.normalize("NFKC", name).strip().lower()
    return "".join(difflib.get_close_matches(plain, known, n=1, cutoff=_ALIKE))


def _check_for(shape: inspect.Type) -> _Check:
    """Build the check for one type. It is built ahead, as a large dump has millions of fields."""
    shapes = shape.types if isinstance(shape, inspect.UnionType) else (shape,)
    match shapes[0]:
        case inspect.StructType(fields=fields):
            return _struct_check(fields)
        case inspect.VarTupleType(item_type=item):
            return _list_check(_check_for(item))
        case inspect.DictType():
            return _check_text_map
    allowed = [_SCALARS[type(s)] for s in shapes if not isinstance(s, inspect.NoneType)]

    def check(value: Any) -> None:
        if type(value) not in allowed:
            raise _wrong_type(value, *allowed)

    return check


def _struct_check(fields: tuple[inspect.Field, ...]) -> _Check:
    checks = {field.encode_name: _check_for(field.type) for field in fields}
    required = [field.encode_name for field in fields if field.required]
    spellings = {name.lower(): name for name in checks}
    known = tuple(spellings)

    def check(value: Any) -> None:
        if type(value) is not dict:
            raise _wrong_type(value, dict)
        for name, item in list(value.items()):
            if name not in checks:
                if meant := nearest(name[:100], known):
                    raise FieldError((name,), f"unknown field; write {spellings[meant]}")
            elif item is None:
                del value[name]
            else:
                try:
                    checks[name](item)
                except FieldError as error:
                    raise error.within(name) from None
        for name in required:
            if name not in value:
                raise FieldError((name,), "is required")

    return check


def _list_check(check_item: _Check) -> _Check:
    def check(value: Any) -> None:
        if type(value) is not list:
            raise _wrong_type(value, list)
        for index, item in enumerate(value):
            try:
                check_item(item)
            except FieldError as error:
                raise error.within(index) from None

    return check


def _check_text_map(value: Any) -> None:
    if type(value) is not dict:
        raise _wrong_type(value, dict)
    for key, item in value.items():
        if item is None:
            value[key] = ""
        elif type(item) is not str:
            raise _wrong_type(item, str).within(key)


def _wrong_type(value: Any, *allowed: type) -> FieldError:
    expected = " or ".join(_TYPE_NAMES[each] for each in allowed)
    unquoted = allowed == (str,) and isinstance(value, int | float)
    advice = "; put the value in quotes" if unquoted else ""
    return FieldError((), f"expected {expected}, got {_TYPE_NAMES[type(value)]}{advice}")
