"""Requests that reach every kernel which a server picks by a batch's shape or a request's settings.

Triton compiles a kernel apart for a whole number that is 1, a multiple of 16 or neither, and for an address
that is not aligned. So lengths and counts come in each kind, alone and beside requests that decode.
"""

import random
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate
from typing import Any

from kiln.formats.flags import Flags
from kiln_vllm.selftest import answers, numbers
from kiln_vllm.selftest.server import Server

_COUNTS = (1, 2, 3, 4, 5, 10, 16, 17, 32, 64)
# Each of these, since the experts' tiles change every few rows.
_TINY = range(1, 65)
_SHORT = (1, 2, 5, 16, 17, 34, 64, 99, 130, 256, 301, 512, 777)
_LONG = (1024, 1099, 2048, 2049, 3967, 4096)
_CHUNKED = (8192, 9001, 20001, 200_000)
_SETTINGS: tuple[dict[str, Any], ...] = (
    {"temperature": 0},
    {"temperature": 1, "top_p": 1},
    {"temperature": 0.7, "top_p": 0.9},
    {"top_k": 20, "top_p": 1},
    {"top_k": 20, "top_p": 0.9},
    {"seed": 1},
    {"seed": 1, "top_k": 20},
    {"presence_penalty": 0.5, "frequency_penalty": 0.5, "repetition_penalty": 1.1},
    {"min_tokens": 2},
    # The sampled token's comes too, so 15 are the multiple of 16.
    *({"temperature": 0, "logprobs": count} for count in (0, 1, 2, 5, 10, 15, 20)),
    {"temperature": 0, "logprobs": 10, "prompt_logprobs": 1},
)
_HISTORIES, _TURNS = range(2500, 100_000, 9999), 4


def send(server: Server, asked: Flags) -> None:
    longest = int(server.get("/v1/models")["data"][0]["max_model_len"]) - 64
    draw = random.Random(0)

    def prompt(length: int) -> list[int]:
        return numbers.prompts([min(length, longest)], draw.getrandbits(32))[0]

    def complete(prompts: list[list[int]], tokens: int = 3, **settings: Any) -> None:
        server.post("/v1/completions", prompt=prompts, max_tokens=tokens, ignore_eos=True, **settings)

    for length in _SHORT + _LONG + _CHUNKED:
        complete([first := prompt(length)])
        complete([(first + prompt(length % 50 + 1))[:longest]])  # most of it is cached
    for length in _TINY:
        complete([prompt(length)], 1)
    for count in _COUNTS:
        complete([prompt(draw.choice((16, 23))) for _ in range(count)])
    for settings in _SETTINGS:
        for count in (1, 3, 16):
            complete([prompt(23) for _ in range(count)], **settings)

    def converse(turns: list[list[int]]) -> None:
        for history in accumulate(turns):
            complete([history[:longest]], 4 + len(history) % 9)

    lengths = [[history, *draw.choices(_SHORT + _LONG, k=_TURNS)] for history in _HISTORIES]
    with ThreadPoolExecutor(len(lengths)) as pool:
        list(pool.map(converse, [list(map(prompt, agent)) for agent in lengths]))

    chat: dict[str, Any] = {"messages": answers.QUESTION, "max_tokens": 4}
    for count in (1, 3):
        if asked.get("reasoning-parser"):
            server.post(answers.CHAT, n=count, thinking_token_budget=9, **chat)
            # `min_tokens` has a kernel of its own under a grammar.
            server.post(answers.CHAT, n=count, min_tokens=2, response_format={"type": "json_object"}, **chat)
        if asked.get("tool-call-parser"):
            server.post(answers.CHAT, n=count, tools=[answers.WEATHER], tool_choice="required", **chat)
