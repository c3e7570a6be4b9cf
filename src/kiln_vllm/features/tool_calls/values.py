"""Work out which value a text stands for.

GLM's template writes a string as it is, and anything else as JSON. Only the schema tells `3` from `"3"`.
"""

import contextlib
import json
import math
import re
from typing import Any

from kiln_vllm.features.tool_calls.schema import ANY_STRING, ToolSchema
from kiln_vllm.features.tool_calls.validation import PADDING, type_of

HEAD = 6
"""How much of a text `is_text` needs."""
_STARTS = {
    "null": re.compile(r"null\Z"),
    "boolean": re.compile(r"(true|false)\Z"),
    "integer": re.compile(r"[-\d][-+.\deE]*\Z"),
    "array": re.compile(r"\["),
    "object": re.compile(r"\{"),
}
_WORDS = {"null": None, "none": None, "true": True, "false": False}
_BITS = {"1": True, "0": False}


def dump(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, allow_nan=False)


class ValueSchema:
    def __init__(self, tool: ToolSchema, key: str) -> None:
        self._tool = tool
        self._schema = tool.of_key(key)
        self._types = tool.types(self._schema)

    @property
    def is_only_text(self) -> bool:
        """Whether the value is its text, whatever that is, which can then be sent as it comes."""
        return self._types == {"string", ANY_STRING}

    def is_text(self, head: str) -> bool:
        """Whether that is so for a value that starts like this."""
        may_be_json = any(start.match(head) for name, start in _STARTS.items() if name in self._types)
        # Another argument may yet choose a branch with no string, where white space around JSON is padding.
        undecided = not self._tool.is_flat and (not head or head[0] in PADDING)
        return ANY_STRING in self._types and not may_be_json and not undecided

    def readings(self, text: str) -> list[Any]:
        """The values that the text may stand for, likeliest first. There is always one."""
        bare = text.strip(PADDING)
        decoded = _decoded(bare)
        typed = [value for value in decoded if type_of(value) in self._types - {"string"}]
        if "string" not in self._types:
            return typed or _misspelled(bare, self._types) or decoded or [text]
        strings = [text] if bare == text or ANY_STRING in self._types else [text, bare]
        readings = typed + strings if typed and _is_exact(text, typed[0]) else strings + typed
        if len(readings) == 1 or self._schema is None:
            return readings
        return list(self._tool.validator.fitting(readings, self._schema)) or readings


def _decoded(text: str) -> list[Any]:
    """The text as JSON, if it is JSON that can be sent on."""
    try:
        value = json.loads(text)
        dump(value).encode()  # a JSON escape can spell half of a surrogate pair
    except (ValueError, RecursionError):
        return []
    return [value]


def _is_exact(text: str, value: Any) -> bool:
    """Whether nothing is lost in taking the text for this value, as the 0 of version 1.10 would be."""
    return text == (text.strip(PADDING) if isinstance(value, list | dict) else dump(value))


def _misspelled(text: str, types: frozenset[str]) -> list[Any]:
    """What a text such as `True` or `007` means where no string is allowed."""
    values: list[Any] = [_WORDS[text.lower()]] if text.lower() in _WORDS else []
    with contextlib.suppress(ValueError):
        values.append(int(text))
    with contextlib.suppress(ValueError):
        values += filter(math.isfinite, [float(text)])
    values += [_BITS[text]] if text in _BITS else []
    return [value for value in values if type_of(value) in types][:1]
