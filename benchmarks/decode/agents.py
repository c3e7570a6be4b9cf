"""One round of the agent loop on one server, and the two prompts that are timed apart from it."""

import dataclasses
import random
from statistics import median

from kiln.gate.measure import agent_loop
from kiln.gate.measure.agent_loop import driver
from kiln.gate.measure.agent_loop.workload import TOKEN_IDS

from . import timing
from .server import BenchmarkError

TIMEOUT_S = 1800
SHORT_PROMPT, SHORT_PROMPTS = 256, 7
LONG_PROMPT, LONG_PROMPTS = 8192, 3


def checked(server, run):
    figures = agent_loop.summary(run)
    if errors := figures.pop("errors"):
        raise BenchmarkError(f"{server.name}: {errors[0]}")
    return figures


def first_token_ms(server, workload, draw, tokens, count):
    """The median over so many new prompts, sent one by one."""
    requests = [(draw.choices(TOKEN_IDS, k=tokens), 1) for _ in range(count)]
    run = driver.play(server.address.geturl(), server.model(), workload, [requests], timeout_s=TIMEOUT_S)
    return checked(server, run)["median_first_token_ms"]


def prepare(server, workload):
    """Fill the cache, and compile whatever prompts of many sizes and sampling need."""
    where = server.address.geturl(), server.model()
    checked(server, agent_loop.fill(*where, workload, timeout_s=TIMEOUT_S))
    brief = dataclasses.replace(workload, turns=1, output_tokens=16)
    checked(server, agent_loop.run(*where, brief, timeout_s=TIMEOUT_S))


def measure(server, workload):
    before = server.metrics()
    run = agent_loop.run(server.address.geturl(), server.model(), workload, timeout_s=TIMEOUT_S)
    figures = checked(server, run)
    gain = server.metrics() - before
    drafts = gain["spec_decode_num_drafts_total"]
    asked = sum(call["prompt_tokens"] for call in run["calls"])
    figures |= {
        "tokens_per_step": 1 + gain["spec_decode_num_accepted_tokens_total"] / drafts if drafts else 1,
        "computed_prompt_tokens": asked
        - gain["prefix_cache_hits_total"]
        - gain["external_prefix_cache_hits_total"],
        "loaded_prompt_tokens": gain["external_prefix_cache_hits_total"],
        "preemptions": gain["num_preemptions_total"],
    }

    draw = random.Random(f"prompts {workload.seed}")
    with timing.decoding(server, [draw.choices(TOKEN_IDS, k=2048) for _ in range(9)]):
        figures["short_prompt_ms"] = first_token_ms(server, workload, draw, SHORT_PROMPT, SHORT_PROMPTS)
        if server.metrics()["num_requests_running"] < 9:
            raise BenchmarkError(f"{server.name} did not keep nine requests decoding: raise --max-num-seqs")
    figures["long_prompt_ms"] = first_token_ms(server, workload, draw, LONG_PROMPT, LONG_PROMPTS)
    return figures


def middle(rounds, name):
    values = [figures[name] for figures in rounds]
    return None if None in values else median(values)
