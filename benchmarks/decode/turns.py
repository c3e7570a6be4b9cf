"""The figures of one pass through the traces, and the report that compares arms by them."""

import math
from statistics import fmean

from . import report
from .server import BenchmarkError

# Columns, and whether more is better.
SPEEDS = {
    "turns a minute": True,
    "tokens a second": True,
    "first token, median": False,
    "first token, p99": False,
    "longest stall, median": False,
    "longest stall, p99": False,
}
TIMES = ("paused", "first token", "in the queue", "prompt", "front end", "decoding")
WORK = ("turns", "prompt tokens", "computed", "loaded from the host", "preemptions", "tokens a step")


def require_whole(run):
    for call in run["calls"]:
        if call["error"]:
            raise BenchmarkError(f"agent {call['agent']}: {call['error']}")
        if call["output_tokens"] != call["asked_tokens"]:
            raise BenchmarkError(
                f"a reply of {call['asked_tokens']} tokens ended after {call['output_tokens']}; "
                "write the model with tests.support.small_glm"
            )


def figures(run, gain):
    """Times are in ms. `gain` is of vLLM's metrics, and a figure that needs a missing one is None."""
    require_whole(run)
    if not (calls := run["calls"]):
        raise BenchmarkError("no turn began within --limit")

    def total(key):
        return sum(call[key] or 0 for call in calls)

    def per_turn(phase):
        seconds = gain.of(f"request_{phase}_time_seconds_sum")
        return None if seconds is None else 1000 * seconds / len(calls)

    found = {
        "turns a minute": 60 * len(calls) / run["seconds"],
        "tokens a second": total("output_tokens") / run["seconds"],
    }
    for name, key in (("first token", "first_token_s"), ("longest stall", "longest_gap_s")):
        times = sorted(1000 * (call[key] or 0) for call in calls)
        for label, share in (("median", 0.5), ("p99", 0.99)):
            found[f"{name}, {label}"] = times[math.ceil(share * len(times)) - 1]

    first, queue, prompt = 1000 * total("first_token_s") / len(calls), per_turn("queue"), per_turn("prefill")
    drafts = gain.of("spec_decode_num_drafts_total")
    return found | {
        "paused": 1000 * total("paused_s") / len(calls),
        "first token": first,
        "in the queue": queue,
        "prompt": prompt,
        "front end": None if None in (queue, prompt) else first - queue - prompt,
        "decoding": 1000 * fmean(call["seconds"] for call in calls) - first,
        "turns": len(calls),
        "prompt tokens": total("prompt_tokens"),
        "computed": total("prompt_tokens") - total("cached_tokens"),
        "loaded from the host": gain.of("external_prefix_cache_hits_total"),
        "preemptions": gain.preemptions,
        "tokens a step": 1 + gain.of("spec_decode_num_accepted_tokens_total") / drafts if drafts else None,
    }


def _number(value):
    return "unknown" if value is None else f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _speeds(ours, theirs):
    for name, more_is_better in SPEEDS.items():
        above, below = (ours[name], theirs[name]) if more_is_better else (theirs[name], ours[name])
        yield _number(ours[name]) + (f" ({above / below:.2f}x)" if below and ours is not theirs else "")


def markdown(runs, turns):
    """`runs` has each pass by cache, then by pass, then by arm. A whole pass has so many `turns`."""
    tables, rows, costs = [], {}, {}
    for cache, passes in runs.items():
        for name, arms in passes.items():
            baseline, title = next(iter(arms)), f"{cache}, {name}"
            speeds = {
                arm + ", cut off at --limit" * (ours["turns"] < turns): list(_speeds(ours, arms[baseline]))
                for arm, ours in arms.items()
            }
            tables.append(report.table(f"{title}: times in ms, and speed over {baseline}", SPEEDS, speeds))
            rows |= {f"{title}, {arm}": ours for arm, ours in arms.items()}
            for arm, ours in passes.get(name.replace("tokens", "chat"), {}).items():
                if name.startswith("tokens") and arm in arms:
                    costs[f"{title}, {arm}"] = [f"{ours['turns a minute'] / arms[arm]['turns a minute']:.3f}"]
    if costs:
        tables.append(report.table("The chat API over token numbers", ["turns a minute"], costs, "pass"))
    for title, columns in (
        ("Where a mean turn's time went, in ms. The first token is the sum of the next three", TIMES),
        ("The work", WORK),
    ):
        cells = {name: [_number(ours[column]) for column in columns] for name, ours in rows.items()}
        tables.append(report.table(title, columns, cells, "pass"))
    return "\n".join(tables)
