"""Write one call's arguments as a JSON object, each part as soon as it is certain."""

import itertools
from typing import Any, NamedTuple

from kiln_vllm.features.tool_calls.events import Event
from kiln_vllm.features.tool_calls.markup import is_name
from kiln_vllm.features.tool_calls.schema import ToolSchema
from kiln_vllm.features.tool_calls.values import ValueSchema, dump

_COMBINATIONS = 256


class _Undecided(NamedTuple):
    key: str


class Arguments:
    """In a union, whether `3` is a number can depend on a later argument. All from such a value on waits."""

    def __init__(self, tool: ToolSchema, events: list[Event]) -> None:
        self._tool, self._events = tool, events
        self._key = ""
        self._string: list[str] = []
        self._readings: dict[str, list[Any]] = {}
        # JSON text, and in between the keys of the values that are undecided.
        self._held: list[str | _Undecided] = []
        self._write("{")

    def wants(self, key: str) -> bool:
        """Whether the tool takes this key, and the call has not used it."""
        tool = self._tool
        takes = key in tool.keys or (is_name(key) and (not tool.keys or tool.of_key(key) is not None))
        return takes and key not in self._readings

    def begin(self, key: str) -> ValueSchema:
        self._write(f"{', ' if self._readings else ''}{dump(key)}: ")
        self._readings[key] = [None]
        self._key = key
        return ValueSchema(self._tool, key)

    def begin_string(self) -> None:
        self._string = []
        self._write('"')

    def characters(self, text: str) -> None:
        if text:
            self._string.append(text)
            self._write(dump(text)[1:-1])

    def end_string(self) -> None:
        self._readings[self._key] = ["".join(self._string)]
        self._write('"')

    def value(self, readings: list[Any]) -> None:
        if len(readings) == 1 or self._tool.is_flat:
            self._write(dump(readings[0]))
        else:
            self._held.append(_Undecided(self._key))
        self._readings[self._key] = readings

    def end(self, closed: bool) -> None:
        if self._held:
            values = self._choose()
            text = "".join(part if isinstance(part, str) else dump(values[part.key]) for part in self._held)
            self._held = []
            self._write(text)
        if closed:
            self._write("}")

    def _write(self, text: str) -> None:
        if self._held:
            self._held.append(text)
        else:
            self._events.append(("arguments", text))

    def _choose(self) -> dict[str, Any]:
        """One reading of each value, such that together they fit the schema; or else the likeliest."""
        combinations = itertools.islice(itertools.product(*self._readings.values()), _COMBINATIONS)
        objects = (dict(zip(self._readings, values, strict=True)) for values in combinations)
        likeliest = {key: readings[0] for key, readings in self._readings.items()}
        return next(self._tool.validator.fitting(objects, self._tool.validator.root), likeliest)
