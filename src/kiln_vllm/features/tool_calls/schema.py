"""What a tool's JSON schema says about each key, before any value is known."""

import functools
from collections.abc import Iterator
from typing import Any

from kiln_vllm.features.tool_calls.validation import TYPES, Validator, declared_types, matches, type_of

ANY_STRING = "any string"
"""Stands beside "string" among a value's types when no string is ruled out."""
_ANY = TYPES | {ANY_STRING}
_OF_STRINGS = frozenset(("pattern", "format", "minLength", "maxLength"))
# A string that only `minLength` rules out is no better without its white space.
_STRING_LIMITS = _OF_STRINGS - {"minLength"} | {"not", "if"}


class ToolSchema:
    """The schema is the client's: any part of it may be malformed, or refer to itself."""

    def __init__(self, parameters: Any) -> None:
        self._root = parameters if isinstance(parameters, dict) else {}

    @functools.cached_property
    def validator(self) -> Validator:
        return Validator(self._root)

    @functools.cached_property
    def _parts(self) -> list[dict[str, Any]]:
        """Every schema that may apply to the arguments as a whole."""
        parts: dict[int, dict[str, Any]] = {}
        pending = [self._root]
        while pending:
            if id(part := pending.pop()) not in parts:
                parts[id(part)] = part
                pending += (each for group in self._groups(part) for each in group if isinstance(each, dict))
        return list(parts.values())

    @functools.cached_property
    def keys(self) -> frozenset[str]:
        """The keys that the schema names."""
        return frozenset(key for part in self._parts for key in _object(part.get("properties")))

    @property
    def is_flat(self) -> bool:
        """Whether no argument can bear on another's type."""
        return len(self._parts) == 1

    def _groups(self, schema: dict[str, Any]) -> Iterator[list[Any]]:
        """The schemas that apply beside this one. One of each group holds."""
        if isinstance(reference := schema.get("$ref"), str):
            yield [self.validator.resolve(reference)]
        yield from ([each] for each in _array(schema.get("allOf")))
        yield from (group for word in ("anyOf", "oneOf") if (group := _array(schema.get(word))))
        if "if" in schema:
            yield [schema.get("then", True), schema.get("else", True)]
        for word in ("dependentSchemas", "dependencies"):
            yield from ([each, True] for each in _object(schema.get(word)).values())

    def of_key(self, key: str) -> Any:
        """The schema of one key's value, whatever the other keys hold. None if the key is not provided for.

        A model that writes a key means a branch that has it, so the other branches do not count.
        """
        known: dict[int, Any] = {}

        def project(schema: Any) -> Any:
            if not isinstance(schema, dict):
                return None
            if id(schema) not in known:
                known[id(schema)] = None
                found = _own_schemas(schema, key)
                for group in self._groups(schema):
                    if branches := [each for each in map(project, group) if each is not None]:
                        found.append({"anyOf": branches})
                if not found and isinstance(rest := schema.get("unevaluatedProperties"), dict):
                    found.append(rest)
                known[id(schema)] = {"allOf": found} if found else None
            return known[id(schema)]

        try:
            return project(self._root)
        except RecursionError:
            return None

    def types(self, schema: Any) -> frozenset[str]:
        """The JSON types that a value's schema leaves possible."""
        known: dict[int, frozenset[str]] = {}

        def walk(schema: Any) -> frozenset[str]:
            if not isinstance(schema, dict):
                return frozenset() if schema is False else _ANY
            if id(schema) not in known:
                known[id(schema)] = _ANY
                found = _own_types(schema)
                for group in self._groups(schema):
                    found &= frozenset().union(*map(walk, group))
                known[id(schema)] = found | {"null"} if schema.get("nullable") is True else found
            return known[id(schema)]

        try:
            return walk(schema)
        except RecursionError:
            return _ANY


def _own_schemas(schema: dict[str, Any], key: str) -> list[Any]:
    patterns = _object(schema.get("patternProperties"))
    found = [each for pattern, each in patterns.items() if matches(pattern, key)]
    if key in (properties := _object(schema.get("properties"))):
        found.append(properties[key])
    if not found and ((rest := schema.get("additionalProperties")) is True or isinstance(rest, dict)):
        found.append(rest)
    return found


def _own_types(schema: dict[str, Any]) -> frozenset[str]:
    types = declared_types(schema.get("type"))
    if types == TYPES and _OF_STRINGS & schema.keys():
        types = frozenset({"string"})
    if "string" in types and not _STRING_LIMITS & schema.keys():
        types |= {ANY_STRING}
    for values in ([schema["const"]] if "const" in schema else [], _array(schema.get("enum"))):
        if values:
            types &= declared_types([type_of(value) for value in values])
    return types


def _object(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _array(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []
