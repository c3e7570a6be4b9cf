"""Checks of what the server answers."""

import json
from collections.abc import Callable, Sequence

from kiln_vllm.doctor.finding import Finding
from kiln_vllm.selftest import numbers
from kiln_vllm.selftest.numbers import Sample
from kiln_vllm.selftest.reference import Reference
from kiln_vllm.selftest.server import Server
from kiln_vllm.small_glm.design import Design
from kiln_vllm.small_glm.tokenizer import build_tokenizer
from kiln_vllm.small_glm.weights import LOGIT_SPREAD

CHAT = "/v1/chat/completions"
QUESTION = [{"role": "user", "content": "what is the weather"}]
# Only closed choices: a model of random weights would never end a free string.
CHOICES = {"city": ["oslo", "lima", "cairo"], "unit": ["celsius", "kelvin"]}
WEATHER = {
    "type": "function",
    "function": {
        "name": "weather",
        "strict": True,
        "parameters": {
            "type": "object",
            "properties": {name: {"type": "string", "enum": values} for name, values in CHOICES.items()},
            "required": list(CHOICES),
            "additionalProperties": False,
        },
    },
}
# Ten requests are the production step, and eleven are padded to a graph of twelve. On several ranks the
# longer prompts take the two-shot all-reduce and then sequence parallelism. The last is past the indexer's
# choice, so it takes ShardQ too.
_BATCHES = ([24] * 10, [24] * 11, [600], [1500], [3000])
_BUDGET = 9
# The RMS error of log-probability that is allowed, by the type of the activations. The logits' spread is 4.
BF16_ERROR, QUANTIZED_ERROR = 0.15, 0.4
SEND_LOG = "Keep the server's log, and run the GPU tests to find the kernel (docs/develop/testing.md)."


def samples(
    server: Server, prompts: Callable[[Sequence[int], int], list[list[int]]] = numbers.prompts
) -> list[Sample]:
    batches = [prompts(lengths, seed) for seed, lengths in enumerate(_BATCHES)]
    return [sample for batch in batches for sample in numbers.sample(server, batch)]


def check_numbers(
    served: Sequence[Sample],
    reference: Reference,
    allowed: float,
    measure: Callable[[Sequence[float]], float] = numbers.rms,
) -> Finding:
    """The whole model, by its log-probabilities. Only this sees the kernels that run in CUDA graphs."""
    tables = reference.log_probabilities([sample.tokens for sample in served])
    spread = (tables[-1][-64:].quantile(0.84, 1) - tables[-1][-64:].quantile(0.16, 1)).median().item() / 2
    allowed *= max(1, spread / LOGIT_SPREAD)
    worst = {"prefill": 0.0, "decode": 0.0}
    for sample, table in zip(served, tables, strict=True):
        # The tokens at the edge of an indexer's choice change with any rounding.
        limit = allowed * (1.5 if len(sample.tokens) > reference.config["index_topk"] else 1)
        for phase, rows in (("prefill", sample.prefill), ("decode", sample.decode)):
            places, tokens, values = zip(*((n, *each) for n in rows for each in rows[n].items()), strict=True)
            exact = table[list(places), list(tokens)].tolist()
            error = measure([value - right for value, right in zip(values, exact, strict=True)])
            if not error <= limit:
                detail = f"the {phase} of {len(sample.tokens)} tokens is {error:.3f} RMS from float32"
                return Finding("fail", f"{detail}, where {limit:.2f} is allowed", SEND_LOG)
            worst[phase] = max(worst[phase], error)
    errors = " and ".join(f"{error:.3f} in {phase}" for phase, error in worst.items())
    return Finding("ok", f"the worst of {len(served)} requests lies from float32 by {errors}, RMS")


def check_drafts(server: Server) -> Finding:
    """By chance one draft in many thousands is right, so a fault in either model brings this to nothing."""
    prompts = numbers.prompts([32] * 10, seed=len(_BATCHES))
    server.post("/v1/completions", prompt=prompts, max_tokens=64, temperature=0, ignore_eos=True)
    accepted, drafted = (server.counter(f"spec_decode_num_{kind}_tokens") for kind in ("accepted", "draft"))
    detail = f"{accepted:.0f} of {drafted:.0f} draft tokens were accepted"
    return Finding("ok", detail) if accepted > 0.005 * drafted else Finding("fail", detail, SEND_LOG)


def check_thinking(server: Server, design: Design) -> Finding:
    options = {"max_tokens": 3 * _BUDGET, "thinking_token_budget": _BUDGET, "return_token_ids": True}
    [choice] = server.post(CHAT, messages=QUESTION, seed=0, **options)["choices"]
    end = build_tokenizer(design.vocabulary).token_to_id("</think>")
    if choice["token_ids"][_BUDGET : _BUDGET + 1] == [end] and choice["message"]["content"]:
        return Finding("ok", f"thinking ended at its budget of {_BUDGET} tokens, and an answer followed")
    return Finding("fail", f"a budget of {_BUDGET} tokens gave {choice['message']!r:.300}", SEND_LOG)


def fits_schema(name: str, arguments: str) -> bool:
    try:
        values = json.loads(arguments)
    except ValueError:
        return False
    same_keys = isinstance(values, dict) and values.keys() == CHOICES.keys()
    return name == "weather" and same_keys and all(values[key] in CHOICES[key] for key in CHOICES)


def check_tool_call(server: Server) -> Finding:
    options = {"tools": [WEATHER], "tool_choice": "required", "thinking_token_budget": _BUDGET}
    [choice] = server.post(CHAT, messages=QUESTION, max_tokens=300, temperature=0, **options)["choices"]
    calls = [call["function"] for call in choice["message"].get("tool_calls") or []]
    if calls and choice["finish_reason"] == "tool_calls" and all(fits_schema(**call) for call in calls):
        return Finding("ok", f"weather({calls[0]['arguments']})")
    return Finding("fail", f"a required call of weather gave {choice['message']!r:.300}", SEND_LOG)
