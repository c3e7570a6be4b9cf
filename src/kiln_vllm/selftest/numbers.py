"""Collect a server's log-probabilities, and measure how far they lie from another source's."""

import math
import random
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from kiln_vllm.selftest.server import Server

NEW_TOKENS = 12
_RIVALS = 10
_WORDS = range(256, 15_000)  # of any small GLM's vocabulary: neither lone bytes nor tags

# For each position, some tokens and their log-probabilities of coming next.
Rows = dict[int, dict[int, float]]


@dataclass(frozen=True)
class Sample:
    tokens: list[int]  # the prompt, then the reply
    prefill: Rows
    decode: Rows


def prompts(lengths: Sequence[int], seed: int) -> list[list[int]]:
    draw = random.Random(seed)
    return [draw.choices(_WORDS, k=length) for length in lengths]


def sample(server: Server, batch: list[list[int]], new_tokens: int = NEW_TOKENS) -> list[Sample]:
    """Greedy replies to prompts that are sent together."""
    reply = server.post(
        "/v1/completions",
        prompt=batch,
        max_tokens=new_tokens,
        temperature=0,
        ignore_eos=True,
        logprobs=_RIVALS,
        prompt_logprobs=1,
        return_token_ids=True,
        return_tokens_as_token_ids=True,
    )
    samples = []
    for prompt, choice in zip(batch, sorted(reply["choices"], key=lambda each: each["index"]), strict=True):
        given = [
            {int(token): about["logprob"] for token, about in row.items()}
            for row in choice["prompt_logprobs"][1:]
        ]
        made = [
            {int(token.removeprefix("token_id:")): value for token, value in row.items()}
            for row in choice["logprobs"]["top_logprobs"]
        ]
        # The reply's first token comes from the prefill.
        prefill, decode = dict(enumerate(given + made[:1])), dict(enumerate(made[1:], len(prompt)))
        samples.append(Sample(prompt + choice["token_ids"], prefill, decode))
    return samples


def rms(errors: Sequence[float]) -> float:
    """NaN if there is nothing to compare, since a zero would read as agreement."""
    return math.sqrt(sum(error * error for error in errors) / len(errors)) if errors else math.nan


def usual_rms(errors: Sequence[float]) -> float:
    """The RMS of normal errors with the same median size. A few swapped experts do not move it."""
    if math.isnan(rms(errors)):
        return math.nan
    return statistics.median(map(abs, errors)) / statistics.NormalDist().inv_cdf(0.75)
