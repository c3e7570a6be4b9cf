"""Check a value against a client's JSON schema, at a cost that the server's event loop can bear."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import regex
from jsonschema import Draft202012Validator, ValidationError, validators
from referencing import Registry
from referencing.jsonschema import DRAFT202012

TYPES = frozenset(("null", "boolean", "integer", "number", "string", "array", "object"))
PADDING = " \n\r\t"
"""The strict grammar lets the model put these around a constrained value."""

# Names that schemas made from a language's own types use, and that vLLM accepts.
_ALIASES = {
    alias: name
    for name, aliases in {
        "string": "str text char varchar enum",
        "integer": "int int32 int64 uint uint32 uint64 short long unsigned",
        "number": "float float32 float64 double",
        "boolean": "bool",
        "array": "arr list sequence",
        "object": "dict",
    }.items()
    for alias in (name, *aliases.split())
} | {"null": "null"}
# JSON Schema's formats, bar `regex`. Any other, such as `markdown`, is a remark that rules no text out.
_BARE_FORMAT = regex.compile(
    r"date|time|date-time|duration|(idn-)?(email|hostname)|ipv[46]|uuid|[ui]ri(-reference)?|uri-template"
    r"|(relative-)?json-pointer"
)
_PATTERN_SECONDS = 0.05
_KEYWORDS = 20_000
"""How many keywords one decision may evaluate. References can make a small schema take for ever."""

_Errors = Iterator[Any]


def type_of(value: Any) -> str:
    if isinstance(value, float):
        return "integer" if value.is_integer() else "number"
    return {bool: "boolean", int: "integer", str: "string", list: "array", dict: "object"}.get(
        type(value), "null"
    )


def declared_types(declared: Any) -> frozenset[str]:
    """What a `type` keyword allows. One that names no known type allows all."""
    names = declared if isinstance(declared, list) else [declared]
    types = {_ALIASES.get(name.strip().lower(), "") for name in names if isinstance(name, str)} & TYPES
    return frozenset(types | {"integer"} if "number" in types else types) or TYPES


def matches(pattern: Any, text: str) -> bool | None:
    """None if the pattern is malformed or too slow."""
    try:
        # To Python, but not to JSON Schema, "$" also matches before a last "\n".
        strict = regex.sub(r"(?<!\\)\$$", r"\\Z", pattern)
        return regex.search(strict, text, timeout=_PATTERN_SECONDS) is not None
    except (TypeError, TimeoutError, regex.error):
        return None


def _must_match(pattern: Any, text: str) -> bool:
    """Ends the whole check at the first slow pattern, so that the time limit is not spent many times."""
    if (found := matches(pattern, text)) is None:
        raise TimeoutError
    return found


def _type(_: Any, declared: Any, value: Any, schema: dict[str, Any]) -> _Errors:
    if type_of(value) not in declared_types(declared) and not (value is None and schema.get("nullable")):
        yield ValidationError("type")


def _pattern(_: Any, pattern: Any, value: Any, schema: Any) -> _Errors:
    if isinstance(value, str) and not _must_match(pattern, value):
        yield ValidationError("pattern")


def _format(_: Any, name: Any, value: Any, schema: Any) -> _Errors:
    if isinstance(value, str) and _BARE_FORMAT.fullmatch(str(name)) and value != value.strip(PADDING):
        yield ValidationError("format")


def _pattern_properties(validator: Any, patterns: Any, value: Any, schema: Any) -> _Errors:
    for key in value if isinstance(value, dict) else ():
        for pattern, each in patterns.items():
            if _must_match(pattern, key):
                yield from validator.descend(value[key], each)


def _additional_properties(validator: Any, rest: Any, value: Any, schema: dict[str, Any]) -> _Errors:
    for key in value if isinstance(value, dict) else ():
        patterns = schema.get("patternProperties", ())
        if key not in schema.get("properties", ()) and not any(_must_match(each, key) for each in patterns):
            yield from validator.descend(value[key], rest)


def _dependencies(validator: Any, dependencies: Any, value: Any, schema: Any) -> _Errors:
    for key, each in dependencies.items() if isinstance(value, dict) else ():
        if key in value and isinstance(each, dict):
            yield from validator.descend(value, each)


# The library's own patterns have no time limit, and its 2020 draft lacks draft 7's `dependencies`.
_OWN_KEYWORDS = {
    "type": _type,
    "pattern": _pattern,
    "format": _format,
    "patternProperties": _pattern_properties,
    "additionalProperties": _additional_properties,
    "dependencies": _dependencies,
}
_budget = threading.local()


def _counted(check: Callable[..., Any], *arguments: Any) -> Any:
    _budget.left -= 1
    if _budget.left < 0:
        raise TimeoutError
    return check(*arguments)


_Library = validators.extend(
    Draft202012Validator,
    {
        word: functools.partial(_counted, check)
        for word, check in {**Draft202012Validator.VALIDATORS, **_OWN_KEYWORDS}.items()
    },
)


class Validator:
    def __init__(self, root: dict[str, Any]) -> None:
        # A `$schema` would make the library change to its own validator for that draft.
        self.root = {word: value for word, value in root.items() if word != "$schema"}

    def resolve(self, reference: str) -> Any:
        """The schema that a `$ref` names. The empty registry never fetches one from elsewhere."""
        try:
            resolver = Registry().resolver_with_root(DRAFT202012.create_resource(self.root))
            return resolver.lookup(reference).contents
        except Exception:  # the library raises whatever a malformed schema makes it run into
            return True

    def fitting(self, values: Iterable[Any], schema: Any) -> Iterator[Any]:
        """The values that fit a part of the schema, as far as that can be told."""
        _budget.left = _KEYWORDS
        # A schema that cannot be checked rules nothing in.
        with contextlib.suppress(Exception):
            validator = _Library(self.root, registry=Registry()).evolve(schema=schema)
            yield from filter(validator.is_valid, values)
