"""Is a stored document JSON, of a version that this kiln reads, and of the shape that its type states?"""

import difflib
import json
import math
from collections.abc import Iterable
from functools import cache
from types import NoneType, UnionType
from typing import Any, Literal, TypeVar, Union, cast, get_args, get_origin, get_type_hints, is_typeddict

from kiln.errors import KilnError

Json = dict[str, Any]
_T = TypeVar("_T")

# An empty object takes 3 bytes of JSON and some 70 of memory, so a bound on bytes is not enough.
MOST_VALUES = 1_000_000
_KINDS = {
    str: "text",
    int: "a whole number",
    float: "a number",
    bool: "true or false",
    list: "a list",
    dict: "an object",
    NoneType: "null",
}


def decode(data: bytes, what: str) -> Json:
    """A JSON object, read in bounded memory."""
    if sum(map(data.count, (b",", b"[", b"{"))) > MOST_VALUES:
        raise KilnError(f"{what} holds over {MOST_VALUES:,} values, which is more than kiln reads")
    try:
        document = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise KilnError(f"{what} is not valid JSON: {error}") from error
    if not isinstance(document, dict):
        raise KilnError(f"{what} is not a JSON object")
    return document


def check_version(found: object, newest: int, what: str, word: str = "schema") -> int:
    if type(found) is not int or found < 1:
        raise KilnError(f"{what} has no {word} number" + ("" if found is None else f", but {_quoted(found)}"))
    if found > newest:
        raise KilnError(f"{what} has {word} {found}, and this kiln reads up to {newest}; upgrade kiln")
    return found


def versioned(data: bytes, what: str, newest: int, key: str = "schema") -> Json:
    document = decode(data, what)
    check_version(document.get(key), newest, what, key)
    return document


def typed(value: object, hint: type[_T], what: str, *, closed: bool = False) -> _T:
    """`value` as a `hint`, or an error that names the part which is not. See `problem`."""
    if found := problem(value, hint, closed=closed):
        raise KilnError(f"{what} is malformed: {found}")
    return cast(_T, value)


def problem(value: object, hint: Any, path: str = "", *, closed: bool = False) -> str | None:
    """The first way in which `value`, found at `path`, is not a `hint`.

    A hint is a TypedDict, list[X], dict[str, X], a union, a Literal, a JSON scalar's type, or Any.
    `closed` refuses keys that a TypedDict lacks: in a file that people edit, those are misspellings.
    """
    choices = get_args(hint) if get_origin(hint) in (Union, UnionType) else (hint,)
    fitting = [choice for choice in choices if _is_kind(value, choice)]
    if not fitting:
        return f"{path or 'it'} must be {' or '.join(map(_kind, choices))}, not {_quoted(value)}"
    found = [_inner_problem(value, choice, path, closed) for choice in fitting]
    return found[0] if all(found) else None


def suggestion(word: str, known: Iterable[str]) -> str:
    """`did you mean X?`, or nothing if no known word is close."""
    close = difflib.get_close_matches(word.lower(), list(known), n=1, cutoff=0.75)
    return f"did you mean {close[0]}?" if close else ""


def _inner_problem(value: Any, hint: Any, path: str, closed: bool) -> str | None:
    prefix, inner = f"{path}." if path else "", get_args(hint)
    parts: Iterable[tuple[object, Any, str]] = ()
    if is_typeddict(hint):
        fields = _fields(hint)
        for key in value if closed else ():
            if key not in fields:
                mend = suggestion(key, fields) or f"the keys are {', '.join(fields)}"
                return f"unknown key {prefix + key!r}; {mend}"
        for key in fields:
            if key in hint.__required_keys__ and key not in value:
                return f"{prefix}{key} is missing"
        parts = ((value[key], field, prefix + key) for key, field in fields.items() if key in value)
    elif get_origin(hint) is list:
        parts = ((item, inner[0], f"{path}[{n}]") for n, item in enumerate(value))
    elif get_origin(hint) is dict:
        parts = ((item, inner[1], f"{prefix}{key}") for key, item in value.items())
    return next(filter(None, (problem(*part, closed=closed) for part in parts)), None)


@cache
def _fields(hint: Any) -> dict[str, Any]:
    return get_type_hints(hint)


def _container(hint: Any) -> Any:
    return dict if is_typeddict(hint) else get_origin(hint) or hint or NoneType


def _is_kind(value: object, hint: Any) -> bool:
    if get_origin(hint) is Literal:
        return any(type(value) is type(choice) and value == choice for choice in get_args(hint))
    if hint is float:
        return type(value) is int or (type(value) is float and math.isfinite(value))
    return hint in (Any, object) or type(value) is _container(hint)


def _kind(hint: Any) -> str:
    return " or ".join(map(repr, get_args(hint))) if get_origin(hint) is Literal else _KINDS[_container(hint)]


def _quoted(value: object) -> str:
    text = _KINDS[type(value)] if type(value) in (list, dict, NoneType) else repr(value)
    return text if len(text) <= 60 else f"{text[:57]}..."
