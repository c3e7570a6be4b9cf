"""Agents that talk to a server at once, and when the pieces of each streamed reply came."""

import http.client
import time
from collections.abc import Callable, Iterable, Iterator
from itertools import pairwise
from typing import Any, TypedDict

from kiln.gate.measure.api import Api, in_streams, json_object

STREAMED = {"stream": True, "stream_options": {"include_usage": True}}
_TEXTS = ("text", "content", "reasoning", "reasoning_content")


class Call(TypedDict):
    """Counts are the server's own. A figure is None if the reply did not give it."""

    agent: int
    prompt_tokens: int | None
    cached_tokens: int | None
    output_tokens: int | None
    first_token_s: float | None
    longest_gap_s: float | None
    error: str | None


class Played(TypedDict):
    seconds: float
    calls: list[Call]


def play(converse: Callable[[int], Iterable[Call]], agents: int) -> Played:
    """Each agent's conversation. An agent stops at its first error, which is then in its last call."""

    def until_an_error(agent: int) -> list[Call]:
        calls = []
        for call in converse(agent):
            calls.append(call)
            if call["error"]:
                break
        return calls

    began = time.monotonic()
    by_agent = in_streams(until_an_error, range(agents), agents)
    return {"seconds": time.monotonic() - began, "calls": [call for calls in by_agent for call in calls]}


def complete(api: Api, route: str, body: bytes, agent: int) -> tuple[Call, list[tuple[str, str]]]:
    """The call, and each piece of its text after the name of that piece's field."""
    times, error = [time.monotonic()], None
    usage: dict[str, Any] = {}
    said: list[tuple[str, str]] = []
    try:
        with api.response(route, body) as response:
            for event in _events(response):
                usage |= _counts(event.get("usage"))
                match event.get("choices"):
                    case [dict(choice), *_]:
                        delta = choice.get("delta")
                        fields = delta if isinstance(delta, dict) else choice
                        texts = [(name, text) for name in _TEXTS if (text := fields.get(name))]
                        # A chat may open with its role alone, before the model has written anything.
                        if texts or fields is choice or fields.get("tool_calls"):
                            times.append(time.monotonic())
                        said += [(name, text) for name, text in texts if isinstance(text, str)]
    except _BadReply as fault:
        error = str(fault)
    except TimeoutError:
        error = "no whole answer in the time allowed"
    except (OSError, http.client.HTTPException) as fault:
        error = f"no answer ({type(fault).__name__})"
    waits = [later - earlier for earlier, later in pairwise(times)]
    call = Call(
        agent=agent,
        prompt_tokens=usage.get("prompt_tokens"),
        cached_tokens=usage.get("cached_tokens"),
        output_tokens=usage.get("completion_tokens"),
        first_token_s=waits[0] if waits else None,
        longest_gap_s=max(waits[1:], default=None),
        error=error,
    )
    return call, said


class _BadReply(Exception):
    """The server refused the request, or did not finish its reply."""


def _events(response: http.client.HTTPResponse) -> Iterator[dict[str, Any]]:
    if response.status != 200:
        raise _BadReply(f"HTTP {response.status}: {response.read(300).decode(errors='replace')}")
    for line in response:
        data = line.decode(errors="replace").removeprefix("data:").strip()
        if data == "[DONE]":
            return
        if "error" in (event := json_object(data)):
            raise _BadReply(f"the reply broke off: {data[:300]}")
        yield event
    raise _BadReply("the reply broke off")


def _counts(usage: object) -> dict[str, int]:
    if not isinstance(usage, dict):
        return {}
    counts = {name: count for name, count in usage.items() if type(count) is int}
    return counts | _counts(usage.get("prompt_tokens_details"))
