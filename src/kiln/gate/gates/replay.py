"""Gate 4: the user's recorded calls with no error and no preemption, or real agents' traces with no error.

The evidence holds each call's line number, status and token counts. Error bodies stay out, as they
quote the request.
"""

import re
import threading
import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kiln.errors import KilnError
from kiln.formats.server_log import Check
from kiln.gate.evidence import Evidence
from kiln.gate.gates import preemption
from kiln.gate.judge.outcome import Outcome
from kiln.gate.measure.api import CHAT, COMPLETIONS, Reply, in_streams, json_object
from kiln.gate.measure.metrics import Gain
from kiln.gate.measure.traces.lengths import Agent
from kiln.gate.measure.traces.player import Player
from kiln.gate.plan.json_lines import read_json_lines
from kiln.gate.run.steps import Run, Step, Task

NAME = "replay"
_STEP = f"{NAME}/candidate"
# Each route, by the key that its requests must have.
_ROUTES = {"messages": CHAT, "prompt": COMPLETIONS, "input": "/v1/responses"}
_MESSAGES = "/v1/messages"  # Anthropic's, whose requests have the same key as a chat's


@dataclass(frozen=True)
class Call:
    line: int
    route: str
    body: dict[str, Any]


def read_calls(path: Path) -> list[Call]:
    return [_call(entry, line, f"{path}, line {line}") for line, entry in read_json_lines(path)]


def _call(entry: dict[str, Any], line: int, place: str) -> Call:
    """A bare request, or a line of an OpenAI batch file. Recorded hosts and headers are never used."""
    body = entry.get("body", entry)
    key = next((key for key in _ROUTES if isinstance(body, dict) and body.get(key)), None)
    if key is None:
        raise KilnError(f'{place}: a call needs "messages", "prompt" or "input" (or a "body")')
    if key == "messages" and not isinstance(body[key], list):
        raise KilnError(f'{place}: "messages" must be a list')
    url = entry.get("url") if body is not entry else None
    path = None if url is None else str(url).partition("?")[0].rstrip("/")
    route = _ROUTES[key]
    if route == CHAT and (_is_anthropics(body) if path is None else path.endswith("/messages")):
        route = _MESSAGES
    if path is not None and not path.endswith(route.removeprefix("/v1")):
        raise KilnError(f'{place}: a call with "{key}" is replayed to {route}, which is not its "url"')
    return Call(line, route, body)


def _is_anthropics(body: dict[str, Any]) -> bool:
    """As a chat, it would lose its system prompt, or be refused for its tools."""
    tools = body["tools"] if isinstance(body.get("tools"), list) else []
    return "system" in body or any(isinstance(tool, dict) and "input_schema" in tool for tool in tools)


def steps(evidence: Evidence) -> list[str]:
    return [_STEP]


def collect(run: Run) -> None:
    if run.plan.replay.traces:
        run.do(Task(_STEP, run.candidate, lambda step: _play_traces(step, run.inputs[NAME])))
    else:
        run.do(Task(_STEP, run.candidate, lambda step: _replay(step, run.inputs[NAME]), private=True))


def _play_traces(step: Step, agents: Sequence[Agent]) -> None:
    """With no pauses, since production is down meanwhile."""
    player = Player(step.api, step.model["id"], agents)
    with step.metered(NAME):
        calls = player.fill()["calls"]
        if not any(call["error"] for call in calls):
            calls += player.play(NAME)["calls"]
        step.folder.write_json("calls.json", calls)


def _replay(step: Step, calls: Sequence[Call]) -> None:
    model, silent = step.model["id"], threading.Event()
    run = uuid.uuid4()

    def send(call: Call) -> dict[str, Any]:
        if silent.is_set():  # or a hung server would cost one time-out for each call that is left
            return {"line": call.line, "error": "not sent"}
        body = {**call.body, "model": model}
        if step.plan.server.vllm:  # whose store may hold these calls from before this start
            body["cache_salt"] = uuid.uuid5(run, ascii(body.get("cache_salt"))).hex
        reply = step.api.call(call.route, body)
        if not reply.status:
            silent.set()
        return {"line": call.line, "seconds": round(reply.seconds, 3), **summarise(reply)}

    with step.metered(NAME):
        step.folder.write_json("calls.json", in_streams(send, calls, step.plan.replay.streams))


def summarise(reply: Reply) -> dict[str, Any]:
    """What may be kept of a reply: its fault in kiln's own words, and numbers."""
    if reply.status != 200:
        return {"error": f"HTTP {reply.status}" if reply.status else f"no answer ({reply.text})"}
    streamed = [line[5:].strip() for line in reply.text.split("\n") if line.startswith("data:")]
    parts = [json_object(text) for text in streamed or [reply.text]]
    parts = [part["response"] if isinstance(part.get("response"), dict) else part for part in parts]
    endings = [part.get("status") for part in parts if part.get("object") == "response"]
    choices = [each for part in parts if isinstance(part.get("choices"), list) for each in part["choices"]]
    endings += [choice.get("finish_reason") for choice in choices if isinstance(choice, dict)]
    messages = [part.get("delta", part) for part in parts if part.get("type") in ("message", "message_delta")]
    endings += [message.get("stop_reason") for message in messages if isinstance(message, dict)]
    usage: dict[str, Any] = next(
        (part["usage"] for part in reversed(parts) if isinstance(part.get("usage"), dict)), {}
    )
    error = None
    if any(part.get("error") or part.get("type") == "error" for part in parts):
        error = "an error in the reply"
    elif any(ending in ("error", "abort", "failed", "cancelled") for ending in endings):
        error = "the server gave up on it"
    elif all(not isinstance(ending, str) or ending in ("queued", "in_progress") for ending in endings):
        error = "the reply never finished"
    return {
        "error": error,
        **{
            key: n for key, n in usage.items() if re.fullmatch(r"[a-z_]{1,30}_tokens", key) and type(n) is int
        },
    }


def judge(evidence: Evidence) -> Outcome:
    folder = evidence / _STEP
    calls, traces = folder.json("calls.json"), evidence.plan.replay.traces
    place = "agent" if traces else "line"
    failed = [f"{place} {call[place]}, {call['error']}" for call in calls if call["error"]]
    detail = f"{len(failed)} in {len(calls)} calls" + (f" ({'; '.join(failed[:5])})" if failed else "")
    gain = Gain.read(folder, NAME)
    preempted = preemption.check(gain, evidence.plan.server.vllm)
    if traces and gain.preemptions and not gain.restarted:
        preempted = Check("preemptions", None, f"{preempted.detail}; these histories may overflow the cache")
    checks = [Check("errors", not failed, detail), preempted]
    return Outcome.of(NAME, checks, f"{len(calls)} calls with no error")
