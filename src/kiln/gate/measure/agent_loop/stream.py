"""One streamed reply, and when its pieces came."""

import http.client
import time
from collections.abc import Callable
from contextlib import closing
from itertools import pairwise
from typing import Any, TypedDict
from urllib.parse import urlsplit

from kiln.gate.measure.api import cut_off, json_object

COMPLETIONS = "/v1/completions"
_TEXTS = ("text", "content", "reasoning", "reasoning_content")
_Note = Callable[[dict[str, Any]], None]


class Timing(TypedDict):
    """Counts are the server's own. A figure is None if the reply did not give it."""

    prompt_tokens: int | None
    cached_tokens: int | None
    output_tokens: int | None
    first_token_s: float | None
    longest_gap_s: float | None
    error: str | None


def complete(
    url: str,
    body: bytes,
    api_key: str,
    deadline: float,
    route: str = COMPLETIONS,
    said: list[tuple[str, str]] | None = None,
) -> Timing:
    """`deadline` is on the monotonic clock. `said` gets each piece of text, after the name of its field.

    It follows no proxy and no redirect.
    """
    times = [time.monotonic()]
    usage: dict[str, Any] = {}

    def note(choice: dict[str, Any]) -> None:
        delta = choice.get("delta")
        fields = delta if isinstance(delta, dict) else choice
        texts = [(name, text) for name in _TEXTS if (text := fields.get(name)) and isinstance(text, str)]
        # A chat may open with its role alone, before the model has written anything.
        if texts or fields is choice or fields.get("tool_calls"):
            times.append(time.monotonic())
        if said is not None:
            said.extend(texts)

    try:
        error = _read(url.rstrip("/") + route, body, api_key, deadline, note, usage)
    except TimeoutError:
        error = "no whole answer in the time allowed"
    except (OSError, http.client.HTTPException) as fault:
        error = f"no answer ({type(fault).__name__})"
    waits = [later - earlier for earlier, later in pairwise(times)]
    return {
        "prompt_tokens": usage.get("prompt_tokens"),
        "cached_tokens": usage.get("cached_tokens"),
        "output_tokens": usage.get("completion_tokens"),
        "first_token_s": waits[0] if waits else None,
        "longest_gap_s": max(waits[1:], default=None),
        "error": error,
    }


def _read(
    url: str, body: bytes, api_key: str, deadline: float, note: _Note, usage: dict[str, Any]
) -> str | None:
    if (left := deadline - time.monotonic()) <= 0:
        raise TimeoutError
    parts = urlsplit(url)
    kind = http.client.HTTPSConnection if parts.scheme == "https" else http.client.HTTPConnection
    headers = {"Content-Type": "application/json"}
    if api_key:
        headers["Authorization"] = f"Bearer {api_key}"
    with closing(kind(parts.netloc, timeout=left)) as connection:
        connection.connect()
        with cut_off(connection.sock, deadline):
            connection.request("POST", parts.path, body, headers)
            with connection.getresponse() as response:
                return _events(response, note, usage)


def _events(response: http.client.HTTPResponse, note: _Note, usage: dict[str, Any]) -> str | None:
    if response.status != 200:
        return f"HTTP {response.status}: {response.read(300).decode(errors='replace')}"
    for line in response:
        data = line.decode(errors="replace").removeprefix("data:").strip()
        if data == "[DONE]":
            return None
        event = json_object(data)
        if "error" in event:
            return f"the reply broke off: {data[:300]}"
        match event.get("choices"):
            case [dict(choice), *_]:
                note(choice)
        for counts in (event.get("usage"), _details(event.get("usage"))):
            if isinstance(counts, dict):
                usage.update({name: count for name, count in counts.items() if type(count) is int})
    return "the reply broke off"


def _details(usage: object) -> object:
    return usage.get("prompt_tokens_details") if isinstance(usage, dict) else None
