"""Plays a workload against one server."""

import json
import time
from collections.abc import Mapping
from typing import Any, TypedDict, cast

from kiln.gate.measure.agent_loop.stream import Timing, complete
from kiln.gate.measure.agent_loop.workload import Workload
from kiln.gate.measure.api import in_streams

SCHEMA = 1


class Call(Timing):
    agent: int


class Run(TypedDict):
    """An agent stops at its first error, which is then in its last call."""

    schema: int
    seconds: float
    calls: list[Call]


# A prompt, and how many tokens to write after it.
Request = tuple[list[int], int]


def fill(url: str, model: str, workload: Workload, **options: Any) -> Run:
    """Put the histories in the prefix cache. The options are those of `play`."""
    return play(url, model, workload, [[(agent.history, 1)] for agent in workload.script()], **options)


def run(url: str, model: str, workload: Workload, **options: Any) -> Run:
    """Take every turn. A reply stays out of the next prompt, which would otherwise differ between servers."""
    agents = []
    for agent in workload.script():
        prompt, requests = agent.history, []
        for turn in agent.turns:
            prompt = prompt + turn.result
            requests.append((prompt, turn.output_tokens))
        agents.append(requests)
    return play(url, model, workload, agents, **options)


def play(
    url: str,
    model: str,
    workload: Workload,
    agents: list[list[Request]],
    *,
    timeout_s: float,
    api_key: str = "",
    cache_salt: str = "",
    extra_body: Mapping[str, Any] | None = None,
) -> Run:
    """The agents at once, and each one's requests in order. `timeout_s` is for all of them together."""
    settings = {
        "model": model,
        "temperature": workload.temperature,
        "top_p": workload.top_p,
        "ignore_eos": True,
        **({"cache_salt": cache_salt} if cache_salt else {}),
        **(extra_body or {}),
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    # Before the clock starts: encoding a long prompt would hold up the other agents' threads.
    bodies = [
        [
            json.dumps({**settings, "prompt": prompt, "max_tokens": count}).encode()
            for prompt, count in requests
        ]
        for requests in agents
    ]

    def converse(agent: int) -> list[Call]:
        calls: list[Call] = []
        for body, (_, count) in zip(bodies[agent], agents[agent], strict=True):
            call = cast(Call, {"agent": agent, **complete(url, body, api_key, began + timeout_s)})
            if not call["error"] and call["output_tokens"] != count:
                call["error"] = f"asked for {count} tokens, and the server counted {call['output_tokens']}"
            calls.append(call)
            if call["error"]:
                break
        return calls

    began = time.monotonic()
    by_agent = in_streams(converse, range(len(agents)), len(agents))
    seconds = time.monotonic() - began
    return {"schema": SCHEMA, "seconds": seconds, "calls": [call for calls in by_agent for call in calls]}
