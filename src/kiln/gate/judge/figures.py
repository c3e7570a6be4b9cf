"""The figures that fixed work compares, and what is demanded of each."""

import operator
from collections.abc import Callable, Iterator
from functools import partial, reduce
from statistics import fmean

from kiln.gate.judge.compare import Series
from kiln.gate.measure.bench import Result
from kiln.gate.plan.model import FixedWork
from kiln.gate.side import BASELINE, CANDIDATE

# Each workload, as reports and as files name it.
FULL, STEPPING, ALONE, AGENTS = "full load", "stepping down", "one at a time", "agent loop"
FULL_FILE, ALONE_FILE, AGENTS_FILE = "full", "first-token", "agent-loop"
_ACCEPTANCE_MARGIN = 2.0  # percentage points
_PREEMPTION_MARGIN = 0.5  # for each run

Runs = dict[str, list[Result]]  # one workload: each role's starts


def step_file(streams: int) -> str:
    return f"step-{streams}"


def step_label(streams: int) -> str:
    return f"{streams} stream{'s' * (streams > 1)}"


def series(workloads: dict[str, Runs], plan: FixedWork) -> list[Series]:
    """What is compared. The first, throughput at full load, is the headline."""
    found = list(_under_load(FULL, workloads[FULL_FILE], plan))
    steps = {streams: workloads[step_file(streams)] for streams in plan.steps}
    if steps:
        whole = {
            role: [
                reduce(operator.add, each)
                for each in zip(*(runs[role] for runs in steps.values()), strict=True)
            ]
            for role in (BASELINE, CANDIDATE)
        }
        found += _under_load(STEPPING, whole, plan)
    if runs := workloads.get(AGENTS_FILE):
        found += _under_load(AGENTS, runs, plan)
    if runs := workloads.get(ALONE_FILE):
        found += _figure(
            ALONE, runs, "TTFT", "ms", lambda r: r.median_ttft_ms, plan.ttft_margin, required=True
        )
    for streams, runs in steps.items():
        found += _figure(
            step_label(streams), runs, "throughput", "tok/s", lambda r: r.throughput, plan.margin, higher=True
        )
    return found


def _under_load(workload: str, runs: Runs, plan: FixedWork) -> Iterator[Series]:
    figure = partial(_figure, workload, runs)
    yield from figure("throughput", "tok/s", lambda r: r.throughput, plan.margin, higher=True, required=True)
    yield from figure("TPOT", "ms", lambda r: r.tpot_ms or None, plan.margin, required=True)
    # Under load a first token takes one step or several, by the luck of who else has just arrived.
    demanded = not plan.first_token_requests
    watched = not demanded and workload != STEPPING
    yield from figure("TTFT", "ms", lambda r: r.ttft_ms, plan.ttft_margin, required=demanded, watched=watched)
    yield from figure("stall", "ms", lambda r: r.stall_ms or None, plan.ttft_margin)
    # The server's own figures can be zero, so they are compared as differences.
    queue_margin = plan.ttft_margin * fmean(result.ttft_ms for result in runs[BASELINE])
    own = partial(figure, relative=False)
    yield from own("queue time", "ms", lambda r: r.gain.queue_ms, queue_margin)
    yield from own(
        "MTP acceptance", "%", lambda r: r.gain.acceptance_percent, _ACCEPTANCE_MARGIN, higher=True
    )
    yield from own("preemptions", "a run", lambda r: r.gain.preemptions, _PREEMPTION_MARGIN)


def _figure(
    workload: str,
    runs: Runs,
    metric: str,
    unit: str,
    read: Callable[[Result], float | None],
    margin: float,
    higher: bool = False,
    **demands: bool,
) -> Iterator[Series]:
    """Nothing, unless every start has the figure. `demands` are the last fields of Series."""
    baseline, candidate = (
        [value for result in runs[role] if (value := read(result)) is not None]
        for role in (BASELINE, CANDIDATE)
    )
    if len(baseline) + len(candidate) == sum(map(len, runs.values())):
        yield Series(workload, metric, unit, baseline, candidate, higher, margin, **demands)
