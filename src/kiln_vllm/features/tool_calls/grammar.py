"""Let vLLM's grammar for tool calls allow the tags that the scanner can tell from markup.

A grammar is xgrammar's structural tag, as JSON. Names, keys, enums and scalars stay bound, and so do all the
arguments of a strict tool.
"""

import json
from typing import Any

from kiln_vllm.features.tool_calls.markup import (
    CALL_END,
    KEY,
    KEY_END,
    TAGS,
    THINK,
    THINK_END,
    VALUE,
    VALUE_END,
)

Format = dict[str, Any]

_OTHER_KEYS = ("additionalProperties", "unevaluatedProperties")
_MORE_PROPERTIES = frozenset(
    ("$ref", "allOf", "anyOf", "oneOf", "if", "patternProperties", "dependentSchemas", "dependencies")
)


def _literal(text: str) -> Format:
    return {"type": "const_string", "value": text}


def _text(*excludes: str) -> Format:
    return {"type": "any_text", "excludes": list(excludes)}


def _sequence(*elements: Format) -> Format:
    return {"type": "sequence", "elements": list(elements)}


def _optional(*elements: Format) -> Format:
    return {"type": "optional", "content": _sequence(*elements)}


# A value runs until `</arg_value>` and a tag that may follow it, unless it has opened a value itself.
# It is no `any_text`, from which xgrammar would also bar the `</tool_call>` that ends the call.
_VALUE = {
    "type": "dispatch",
    "rules": [[VALUE, _optional(_text(VALUE_END), _literal(VALUE_END))]],
    "excludes": [VALUE_END + KEY, VALUE_END + CALL_END],
}
# With `</tool_call>` allowed in a value, a model that forgets `</arg_value>` must be able to stop.
# Otherwise all that it was made to write next would become part of the value.
_CLOSER = _optional(_literal(VALUE_END))
_ANY_ARGUMENTS = {
    "type": "star",
    "content": _sequence(_literal(KEY), _text(*sorted(TAGS)), _literal(KEY_END + VALUE), _VALUE, _CLOSER),
}


def names_every_key(parameters: dict[str, Any]) -> bool:
    """Whether a grammar may be made from the schema's `properties` alone."""
    return (
        isinstance(parameters.get("properties"), dict)
        and all(map(_is_well_formed, parameters["properties"].values()))
        and all(parameters.get(word) in (None, False) for word in _OTHER_KEYS)
        and not _MORE_PROPERTIES & parameters.keys()
    )


def _is_well_formed(schema: Any) -> bool:
    """Whether vLLM can make a value's grammar from it. A tool that lists things may have `enum: []`."""
    if not isinstance(schema, dict):
        return False
    types, values = schema.get("type", ""), schema.get("enum", [None])
    names = types if isinstance(types, list) else [types]
    return all(isinstance(name, str) for name in names) and isinstance(values, list) and bool(values)


def _without_empty_enum(part: Format) -> Format:
    """No value fits one, so a strict tool's grammar would not compile."""
    return {word: each for word, each in part.items() if (word, each) != ("enum", [])}


def loosen(grammar: str) -> str:
    tag = json.loads(grammar, object_hook=_without_empty_enum)
    calls = _choices(tag["format"])[0]
    if _is_prose_with_calls(calls):
        calls["excludes"] = [text for text in calls["excludes"] if text not in (THINK, THINK_END)]
    for call in calls.get("tags", ()):
        content = call["content"]
        if content.get("json_schema") is True:
            call["content"] = _ANY_ARGUMENTS
        elif content["type"] == "star":
            for pair in _choices(content["content"]):
                if pair["elements"][1]["type"] == "any_text":
                    pair["elements"][1:] = _VALUE, _CLOSER
    return json.dumps(tag)


def offers_json(grammar: str) -> bool:
    """Whether the answer is either calls or JSON, as when a request has both tools and a response format."""
    return _choices(_format(grammar))[-1].get("type") == "json_schema"


def is_best_effort(grammar: str) -> bool:
    """Whether the client was promised nothing: no call is required, and no tool is strict."""
    calls = _format(grammar)
    return _is_prose_with_calls(calls) and all(
        call["content"].get("type") != "json_schema" for call in calls["tags"]
    )


def _format(grammar: str) -> Format:
    """Empty for a client's own grammar in the older form, which vLLM accepts whatever else it holds."""
    tag = json.loads(grammar)
    return {} if "structures" in tag else dict(tag["format"])


def _choices(part: Format) -> list[Format]:
    return list(part["elements"]) if part.get("type") == "or" else [part]


def _is_prose_with_calls(part: Format) -> bool:
    return part.get("type") == "triggered_tags" and not part.get("at_least_one")
