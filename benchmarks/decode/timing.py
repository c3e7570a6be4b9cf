"""The time of one decode step: verify the drafts, sample, and draft again."""

import time
from contextlib import contextmanager

from .server import BenchmarkError

LONGEST_REPLY = 4096


@contextmanager
def decoding(server, prompts):
    """Keep these prompts decoding. Yields the metrics once all have begun."""
    sampling = {"max_tokens": LONGEST_REPLY, "ignore_eos": True, "temperature": 1, "top_p": 0.95}
    idle = server.wait_until(lambda now: now["num_requests_running"] == 0, "earlier requests to end")
    first_tokens = idle["time_to_first_token_seconds_count"] + len(prompts)
    with server.sending("/v1/completions", {"prompt": prompts, **sampling}):
        server.wait_until(
            lambda now: now["time_to_first_token_seconds_count"] >= first_tokens,
            f"{len(prompts)} requests to start; is there room for {LONGEST_REPLY} tokens after the prompt?",
        )
        # vLLM goes on counting while it writes the metrics out, so those may still show no request.
        yield server.metrics()
    # The next arm must have the GPU to itself.
    server.wait_until(lambda now: now["num_requests_running"] == 0, "its requests to end")


def step_milliseconds(server, prompts, window_s):
    """Time a window in which exactly these prompts are decoding, by the engine's own clock.

    vLLM records one inter-token latency for each request in each step, however many drafts it accepted.
    So neither prefill, acceptance nor HTTP enters the figure.
    """
    with decoding(server, prompts) as start:
        time.sleep(window_s)
        end = server.metrics()

    if not start["num_requests_running"] == end["num_requests_running"] == len(prompts):
        raise BenchmarkError(
            f"{server.name} did not hold {len(prompts)} requests throughout the window: "
            "raise --max-num-seqs, shorten --window, or stop its other clients"
        )
    change = end - start
    if not change["inter_token_latency_seconds_count"]:
        raise BenchmarkError(f"{server.name} finished no step in {window_s} s: lengthen --window")
    return 1000 * change["inter_token_latency_seconds_sum"] / change["inter_token_latency_seconds_count"]


def interleaved(servers, prompts, rounds, window_s):
    """Step times by arm. Every other round runs backwards, so that a drift in the GPU's speed cancels."""
    times = {server.name: [] for server in servers}
    for number in range(rounds):
        for server in reversed(servers) if number % 2 else servers:
            times[server.name].append(step_milliseconds(server, prompts, window_s))
    return times
