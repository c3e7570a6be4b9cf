from collections.abc import Callable
from typing import Annotated, Any

from openai.types.responses import ResponseFunctionToolCall, ResponseOutputMessage, ResponseReasoningItem
from pydantic import WrapValidator

# vLLM has validated an item of these types already, as it made it.
_PARSED = (ResponseFunctionToolCall, ResponseOutputMessage, ResponseReasoningItem)
_RESULT = {"type", "call_id", "output"}


def with_shortcut(union: Any) -> Any:
    return Annotated[union, WrapValidator(_validated)]


def _validated(item: Any, validate: Callable[[Any], Any]) -> Any:
    return item if _stays_as_it_is(item) else validate(item)


def _stays_as_it_is(item: Any) -> bool:
    if isinstance(item, dict) and item.keys() == _RESULT:
        return item["type"] == "function_call_output" and all(isinstance(each, str) for each in item.values())
    return type(item) in _PARSED
