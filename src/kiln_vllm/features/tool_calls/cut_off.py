"""Keep vLLM's APIs from reporting a call as whole when a stop string has cut it off."""

import json
from typing import Any


def _is_cut_off(parser: object) -> bool:
    return getattr(parser, "tool_call_cut_off", None) is True


def item_reason(parser: object, finish_reason: str | None) -> str | None:
    """The finish reason that gives a response's last item its status. Only "length" means incomplete."""
    return "length" if _is_cut_off(parser) else finish_reason


def mark_if_cut_off(response: Any, parser: object) -> None:
    """The Responses API has no reason that means a stop string, so `incomplete_details` stays empty."""
    if response.status == "completed" and _is_cut_off(parser):
        response.status = "incomplete"


def ends_in_call(message: Any) -> bool:
    """Whether a chat message has calls, and the last is whole. For where the parser is no longer at hand."""
    if not message.tool_calls:
        return False
    try:
        json.loads(message.tool_calls[-1].function.arguments)
    except ValueError:
        return False
    return True
