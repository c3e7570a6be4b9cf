"""The figures of a run, from its raw data alone."""

from statistics import median
from typing import TypedDict

from kiln.gate.measure.agent_loop.driver import Run


class Summary(TypedDict):
    """With any error the work was not the workload's, and the figures compare with no other run's."""

    errors: list[str]
    output_tokens: int
    tokens_per_s: float
    median_first_token_ms: float | None
    longest_first_token_ms: float | None
    # A call's stall is its longest wait for the next tokens.
    median_stall_ms: float | None
    longest_stall_ms: float | None


def summary(run: Run) -> Summary:
    good = [call for call in run["calls"] if not call["error"]]
    firsts = [1000 * seconds for call in good if (seconds := call["first_token_s"]) is not None]
    stalls = [1000 * seconds for call in good if (seconds := call["longest_gap_s"]) is not None]
    tokens = sum(call["output_tokens"] or 0 for call in good)
    return {
        "errors": [f"agent {call['agent']}: {call['error']}" for call in run["calls"] if call["error"]],
        "output_tokens": tokens,
        "tokens_per_s": tokens / run["seconds"],
        "median_first_token_ms": median(firsts) if firsts else None,
        "longest_first_token_ms": max(firsts, default=None),
        "median_stall_ms": median(stalls) if stalls else None,
        "longest_stall_ms": max(stalls, default=None),
    }
