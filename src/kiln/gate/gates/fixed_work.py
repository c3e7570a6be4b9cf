"""Gate 2: both sides do the same work in turn: first tokens, full load, stepping down, and the agent loop."""

from collections.abc import Callable, Iterator
from functools import partial
from statistics import fmean

from kiln.formats.server_log import Check
from kiln.gate.evidence import DONE, Evidence
from kiln.gate.judge import figures, schedule
from kiln.gate.judge.compare import BETTER, NO_WORSE, TOO_NOISY, WORSE, Row, compare
from kiln.gate.judge.outcome import Outcome
from kiln.gate.judge.schedule import Look
from kiln.gate.measure import agent_loop, bench, kernel_time
from kiln.gate.measure.bench import Load, Result
from kiln.gate.plan.model import FixedWork
from kiln.gate.run.steps import Run, Step, Task
from kiln.gate.side import BASELINE, CANDIDATE
from kiln.system.progress import say

NAME = "fixed-work"
WARM_UP = "warm-up"
_COMPILED = "JIT compilation during inference"  # in vLLM's log


def starts(plan: FixedWork, count: int) -> dict[str, str]:
    """The role of each start, by the name of its step."""
    return {f"{NAME}/{number:02}-{role}": role for number, role in enumerate(schedule.roles(plan, count), 1)}


def steps(evidence: Evidence) -> list[str]:
    plan = evidence.plan.fixed_work
    return list(starts(plan, schedule.planned_starts(plan)))


def loads(plan: FixedWork) -> dict[str, Load]:
    def load(streams: int, each: int, seed: int) -> Load:
        return Load(streams, streams * each, plan.input_tokens, plan.output_tokens, plan.seed + seed)

    # A second wave mixes prefill with decode, which runs kernels that the first never compiles.
    waves = min(2, plan.requests_per_stream)
    alone = Load(1, plan.first_token_requests, plan.input_tokens, 2, plan.seed)
    return {
        WARM_UP: load(plan.streams, waves, 0),
        **({figures.ALONE_FILE: alone} if alone.requests else {}),
        figures.FULL_FILE: load(plan.streams, plan.requests_per_stream, 1),
        **{figures.step_file(n): load(n, plan.step_requests_per_stream, 1 + n) for n in plan.steps},
    }


def collect(run: Run) -> None:
    plan, launcher = run.plan.fixed_work, run.servers.launcher
    sides = {BASELINE: run.baseline, CANDIDATE: run.candidate}
    for look in schedule.looks(plan):
        wanted = starts(plan, look.starts)
        if look.starts > schedule.planned_starts(plan) and not _worth_more(run, list(wanted)):
            break
        last = {role: name for name, role in wanted.items()}
        for name, role in wanted.items():
            run.do(Task(name, sides[role], _measure, timed=True))
            run.run_an_errand()
            # A profiler may leave the server slower, so it comes after all that is timed there.
            if (
                launcher.profiles
                and launcher.starts_servers
                and name == last[role]
                and run.servers.up == sides[role]
            ):
                run.do(kernel_time.task(sides[role]))
    for side in sides.values() if launcher.profiles and not launcher.starts_servers else ():
        run.do(kernel_time.task(side))


def _worth_more(run: Run, wanted: list[str]) -> bool:
    """Whether to go on to the look that needs these starts. Only the clock and other gates may say no."""
    evidence, plan = run.evidence, run.plan.fixed_work
    waiting = [name for name in wanted if not (evidence / name).has(DONE)]
    if not waiting:
        return True
    if TOO_NOISY not in [check.name for check in judge(evidence).checks] or run.hopeless():
        return False
    done = [evidence.step(name) for name in evidence.steps_of(NAME)]
    seconds = [(step.get("load_s") or 0) + step.get("work_s", 0) for step in done]
    spent, needed = sum(seconds[schedule.planned_starts(plan) :]), len(waiting) * fmean(seconds[1:])
    if spent + needed > plan.extra_time_s:
        return False
    say(f"too noisy to say: {len(waiting)} more starts, for about {needed / 60:.0f} min")
    return True


def _measure(step: Step) -> None:
    work: dict[str, Callable[[], None]] = {
        name: partial(bench.run, step, name, load) for name, load in loads(step.plan.fixed_work).items()
    }
    if step.plan.agent_loop.turns:
        work[figures.AGENTS_FILE] = partial(agent_loop.run, step, figures.AGENTS_FILE)
    warm_up_and_time(step, work)


def warm_up_and_time(step: Step, work: dict[str, Callable[[], None]]) -> None:
    work.pop(WARM_UP)()
    compiled = _compilations(step)
    for name, measure in work.items():
        measure()
        # vLLM compiles some kernels on first use, which can take as long as the work itself.
        if _compilations(step) > compiled:
            say(f"  {name} compiled a kernel, so it is run once more")
            measure()
            compiled = _compilations(step)


def _compilations(step: Step) -> int:
    return step.servers.raw_log(step.side).count(_COMPILED) if step.plan.server.vllm else 0


def judge(evidence: Evidence) -> Outcome:
    """By the first look that decides, or else the last that the run reached."""
    plan = evidence.plan.fixed_work
    first, *later = schedule.looks(plan, evidence.share)
    outcome = _judge_at(evidence, first)
    for look in later:
        reached = all((evidence / name).has(DONE) for name in starts(plan, look.starts))
        if reached and TOO_NOISY in [check.name for check in outcome.checks]:
            outcome = _judge_at(evidence, look)
    return outcome


def _judge_at(evidence: Evidence, look: Look) -> Outcome:
    plan, loop = evidence.plan.fixed_work, evidence.plan.agent_loop
    roles = starts(plan, look.starts)
    timed = {name: load for name, load in loads(plan).items() if name != WARM_UP}
    results = {name: {step: Result.read(evidence / step, name) for step in roles} for name in timed}
    if loop.turns:
        name = figures.AGENTS_FILE
        results[name] = {step: agent_loop.read(evidence / step, name) for step in roles}
    for name, each in results.items():
        for problem in unequal_work(name, timed.get(name), each, evidence.plan.server.vllm):
            return Outcome.of(NAME, [Check("not compared, as the runs did unequal work", False, problem)], "")
    workloads = {
        name: {
            side: [each[step] for step, role in roles.items() if role == side]
            for side in (BASELINE, CANDIDATE)
        }
        for name, each in results.items()
    }
    verdict, rows = compare(figures.series(workloads, plan), look.tail, look.claim_tail)
    first = rows[0].series
    counts = f"{len(first.candidate)} starts of the candidate and {len(first.baseline)} of the baseline"
    checks = [Check("equal work", True, f"{counts}, with the same token counts")]
    if evidence.plan.server.runtime == "running":
        checks.append(
            Check("starts", None, "each side stayed up, so the intervals leave out start-to-start noise")
        )
    if not loop.turns and evidence.version > 1:
        checks.append(Check("agent loop", None, "not run"))
    reason = _reason(verdict, rows, look.starts)
    checks.append(Check(verdict, verdict in (BETTER, NO_WORSE), reason))
    return Outcome.of(NAME, checks, f"{verdict}: {reason}", rows)


def _reason(verdict: str, rows: list[Row], count: int) -> str:
    row = next(
        (row for row in rows if (row.verdict == WORSE if verdict == WORSE else row.unsettled)), rows[0]
    )
    series = row.series
    reason = f"{series.metric}, {series.workload}, {row.describe()}"
    if verdict == TOO_NOISY:
        reason += (
            f"; {count} starts cannot rule out a loss of {series.margin:.0%}. "
            "Quieten the machine, or raise fixed-work.starts or extra_time_s"
        )
    return reason


def unequal_work(name: str, load: Load | None, results: dict[str, Result], is_vllm: bool) -> Iterator[str]:
    """`load` is None for the agent loop, whose driver has counted each reply's tokens."""
    first_step, first = next(iter(results.items()))
    for step, result in results.items():
        place, gain = f"{step}/{name}", result.gain
        if load and result.output_lens != [load.output_tokens] * load.requests:
            yield f"{place} made {sum(result.output_lens)} tokens, not {load.requests} x {load.output_tokens}"
        if not load and result.output_lens != first.output_lens:
            yield f"{place} had other reply lengths than {first_step}"
        if sorted(result.input_lens) != sorted(first.input_lens):
            yield f"{place} had other prompt lengths than {first_step}"
        timings = (
            (result.ttft_ms, result.tpot_ms) if load and name != figures.ALONE_FILE else (result.ttft_ms,)
        )
        if min(result.seconds, *timings) <= 0:
            yield f"{place} took no time, so its replies were not streamed"
        if gain.restarted:
            yield f"the server restarted during {place}"
        if gain.requests is None and is_vllm:
            yield f"during {place}, /metrics did not count requests; is vLLM run with --disable-log-stats?"
        if gain.requests not in (None, result.requests):
            yield f"the server finished {gain.requests:g} requests in {place}, which sent {result.requests}"
        # What the agents' histories keep in the cache is the server's merit, and part of their speed.
        cached = abs((gain.cached_tokens or 0) - (first.gain.cached_tokens or 0))
        if load and cached > 0.01 * sum(first.input_lens):
            yield f"{place} and {first_step} took different amounts from the prefix cache"
