"""Seeded requests from the server's OpenAPI schema: a valid one, with a few fields drawn from their schemas.

Numbers, lengths and strings lie at the edges where faults have been found. No string is an address.
"""

import random
import re

from apis import CHAT, COMPLETIONS, CONVERSING, MESSAGES, RESPONSES, after_a_call, asking, tool

_INTEGERS = [0, 1, 1, 2, 2, 3, 5, 15, 16, 20, 21, -1, -2, 129, 1024, 2**31, 2**63 - 1, 2**63, -(2**63), 2**64]
_FLOATS = [0, 0.1, 0.5, 0.5, 0.9, 1, 1, 1.5, 2, -1, -2, 1e-300, 1e300, float("nan"), float("inf")]
_STRINGS = ["", " ", "a", "a", "read", "read", "glm", "5", "-1", "{}", '{"a": 1}', "[", "a+", "\0", "é\n"]
_STRINGS += ["cut \ud83d", "<|user|>", "</think>", "<tool_call>", "{{ a }}", "data:,", "word " * 40]
_KEYS = ["a", "", "5", "1000", "-1", "type", "properties", "enum", "$ref", "anyOf", "items", "required"]
_KEYS += [
    "thinking",
    "enable_thinking",
    "reasoning_effort",
    "tools",
    "kv_transfer_params",
    "do_remote_prefill",
]
_TYPES = ["string", "integer", "number", "boolean", "null", "array", "object"]
_LENGTHS = [0, 1, 1, 1, 2, 2, 3]
_LONG = [16, 127, 128, 257, 1024, 1025]
_OUTPUT = [
    "</think>",
    "<tool_call>read",
    "<arg_key>a</arg_key>",
    "<arg_value>",
    "</arg_value>",
    "</tool_call>",
]
_OUTPUT += ["a", "{", "é", "<|observation|>", "<think>"]
_MOST_TOKENS = 4


class Generator:
    def __init__(self, openapi, script):
        self._schemas, self._script = openapi["components"]["schemas"], script
        self.routes = {
            (method.upper(), path): self._body_schema(operation)
            for path, operations in openapi["paths"].items()
            for method, operation in operations.items()
        }
        self.routes["POST", "/invocations"] = self.routes["POST", CHAT]  # which declares none

    def _body_schema(self, operation):
        return operation.get("requestBody", {}).get("content", {}).get("application/json", {}).get("schema")

    def request(self, seed):
        """The method, the path and the body. The same seed always gives the same."""
        draw = random.Random(seed)
        weights = [
            12 if path in (*CONVERSING, COMPLETIONS) else 3 if body else 1
            for (_, path), body in self.routes.items()
        ]
        [((method, path), schema)] = draw.choices(list(self.routes.items()), weights)
        path = re.sub(r"\{.*?\}", "resp_1", path)
        if method != "POST":
            return method, path, None
        if not schema:
            return method, path, {"new_data_parallel_size": self._value(draw, {}, 0)}
        schema = self._resolved(draw, schema)
        fields = schema.get("properties", {})
        body = {name: self._value(draw, fields[name], 0) for name in schema.get("required", ())}
        body |= {name: value for name, value in self._valid(draw, path).items() if name in fields}
        for name in draw.sample(sorted(fields), min(len(fields), draw.choice([1, 1, 2, 2, 3, 5]))):
            body[name] = self._value(draw, fields[name], 0)
        for name in {"max_tokens", "max_completion_tokens", "max_output_tokens"} & fields.keys():
            if _is_long(body.get(name)):
                body[name] = draw.randint(1, _MOST_TOKENS)
        return method, path, body

    def _valid(self, draw, path):
        api = next((each for each in (MESSAGES, RESPONSES, COMPLETIONS) if path.startswith(each)), CHAT)
        body = {"model": "glm", "prompt": "hi"} if api != RESPONSES else {"model": "glm"}
        body |= {"stream": draw.random() < 0.4} | asking(api)
        if api != COMPLETIONS and draw.random() < 0.3:
            schema = self._tool_schema(draw, 0) | {"type": "object"}
            body |= after_a_call(api, draw.choice(_STRINGS))
            body["tools"] = [tool(api, schema, strict=draw.random() < 0.3)]
        if draw.random() < 0.3:
            body |= self._script("".join(draw.choices(_OUTPUT, k=4)))
        if path.endswith("/batch"):
            body["messages"] = [body["messages"]]
        return body

    def _tool_schema(self, draw, depth):
        schema = {"type": draw.choice(_TYPES)}
        if depth < 2:
            schema["properties"] = {key: self._tool_schema(draw, depth + 1) for key in draw.sample("abc", 2)}
        if draw.random() < 0.1:
            schema[draw.choice(_KEYS)] = self._value(draw, {}, 2)
        return schema

    def _resolved(self, draw, schema):
        while choices := schema.get("anyOf") or schema.get("oneOf") or "$ref" in schema:
            schema = (
                self._schemas[schema["$ref"].rpartition("/")[2]] if choices is True else draw.choice(choices)
            )
        return schema

    def _value(self, draw, schema, depth):
        schema = self._resolved(draw, schema) if isinstance(schema, dict) and draw.random() > 0.02 else {}
        if "const" in schema or schema.get("enum"):
            return draw.choice(schema.get("enum") or [schema["const"]])
        kind = schema.get("type") or draw.choice(_TYPES if depth < 5 else _TYPES[:5])
        if kind == "array":
            items = schema.get("items", {})
            if isinstance(items, dict) and items.get("type") == "integer" and draw.random() < 0.3:
                return list(range(draw.choice(_LONG)))
            return [self._value(draw, items, depth + 1) for _ in range(draw.choice(_LENGTHS) * (depth < 8))]
        if kind == "object":
            return self._object(draw, schema, depth + 1)
        scalars = {"string": _STRINGS, "integer": _INTEGERS, "number": _FLOATS, "boolean": [True, False]}
        return draw.choice(scalars.get(kind, [None]))

    def _object(self, draw, schema, depth):
        if fields := schema.get("properties"):
            wanted = {*schema.get("required", ()), "type"}
            names = [name for name in fields if name in wanted or draw.random() < 0.3 * (depth < 6)]
            return {name: self._value(draw, fields[name], depth) for name in names}
        values = schema.get("additionalProperties", {})
        if isinstance(values, dict) and values.get("type") == "number" and draw.random() < 0.3:
            return dict.fromkeys(map(str, range(draw.choice(_LONG))), 1)
        return {key: self._value(draw, values, depth) for key in draw.sample(_KEYS, draw.choice(_LENGTHS))}


def _is_long(tokens):
    """Whether the server would take this limit, and write for long. It reads "5" and 1e3 as numbers."""
    try:
        return tokens is None or float(tokens) > _MOST_TOKENS
    except (TypeError, ValueError):
        return False
