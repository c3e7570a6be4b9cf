"""How long a run will keep the pinned release down, said before it is stopped."""

import contextlib
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median

from kiln.errors import KilnError
from kiln.gate import evidence as evidences
from kiln.gate.evidence import Evidence
from kiln.gate.gates import accuracy, command, fixed_work, long_context, replay, startup
from kiln.gate.job import Job
from kiln.gate.judge import schedule
from kiln.gate.measure import kernel_time
from kiln.gate.measure.bench import Load
from kiln.gate.plan.model import Plan
from kiln.gate.side import BASELINE, CANDIDATE
from kiln.gate.stages import kernels, screening

_REPLY_TOKENS = 320  # of a question or a recorded call
_NEW_PROMPT_TOKENS = 2000  # of a recorded call, beyond its cached history
_CLIENT_START_S = 20


@dataclass(frozen=True)
class Estimate:
    down: bool  # whether the pinned release is stopped at all
    loads: int  # of the model, with the one that brings the pinned release back
    load_s: float
    seconds: float
    extra_s: float  # at most, if the figures are too noisy
    measured: bool  # the time of a load is from an earlier run, and not from the plan's [estimate]
    unbounded: bool  # the user's command comes on top
    arms: int  # how many are screened before the gates
    screening_s: float  # their part of `seconds`

    def describe(self) -> str:
        subject = "production will be down for" if self.down else "production is not touched; the run takes"
        basis = "timed in earlier runs" if self.measured else "as the plan's [estimate] assumes"
        loads = (
            f", with {self.loads} loads of the model at {span(self.load_s)} ({basis})" if self.loads else ""
        )
        extra = f"; at most {span(self.extra_s)} more if the figures are too noisy" if self.extra_s else ""
        own = "; and as long as command.run takes" if self.unbounded else ""
        arms = "; longer if many arms are close, or the leader fails a gate" if self.arms else ""
        return f"{subject} about {span(self.seconds)}{loads}{extra}{own}{arms}"


def span(seconds: float) -> str:
    hours, minutes = divmod(round(seconds / 60), 60)
    return (
        f"{seconds:.0f} s" if seconds < 90 else f"{hours} h {minutes:02} min" if hours else f"{minutes} min"
    )


def estimate(job: Job) -> Estimate:
    """For one round of screening and one finalist. It looks at what runs, but changes nothing."""
    plan, launcher, counts = job.trials[0].plan, job.launcher, job.inputs.counts
    launcher.look()
    gates = [gate for gate in job.gates if gate != accuracy.NAME or gate in counts]
    arms = len(job.trials) if len(job.trials) > 1 else 0
    screened = arms and arms + 1  # the baseline is started too
    starts = screened + _starts(plan, gates) if launcher.starts_servers else 0
    benchmarks = bool(job.plan.arms) and any(kernels.wanted(launcher.sides))
    down = launcher.stops_production and (starts > 0 or benchmarks)
    load_times, step_times = _history(job, plan)
    loads, load_s = starts + down, median(load_times) if load_times else plan.estimate.load_s
    repeated = {fixed_work.NAME: schedule.planned_starts(plan.fixed_work), accuracy.NAME: 3}
    steps = {gate: repeated.get(gate, 1) for gate in gates} | {screening.NAME: screened}
    if fixed_work.NAME in gates and launcher.profiles:
        steps[kernel_time.NAME] = 2
    work = sum(
        count * (median(step_times[part]) if step_times.get(part) else _guess(part, plan, counts))
        for part, count in steps.items()
    )
    return Estimate(
        down=down,
        loads=loads,
        load_s=load_s,
        seconds=round(loads * load_s + work),
        extra_s=plan.fixed_work.extra_time_s if fixed_work.NAME in gates else 0,
        measured=bool(load_times),
        unbounded=command.NAME in gates and not (step_times.get(command.NAME) or plan.command.timeout_s),
        arms=arms,
        screening_s=round(screened * (load_s + _guess(screening.NAME, plan, counts))),
    )


def _starts(plan: Plan, gates: Sequence[str]) -> int:
    """Fixed work has its own, and all else uses whichever side is up if it can."""
    if fixed_work.NAME in gates:
        roles = schedule.roles(plan.fixed_work, schedule.planned_starts(plan.fixed_work))
        later = set(gates) - {startup.NAME, fixed_work.NAME, accuracy.NAME}
        return len(roles) + (1 if later and roles[-1] != CANDIDATE else 0)
    wanted = ((CANDIDATE,) if gate != accuracy.NAME else (BASELINE, CANDIDATE) for gate in gates)
    return len(list(itertools.groupby(itertools.chain(*wanted))))


def _history(job: Job, plan: Plan) -> tuple[list[float], dict[str, list[float]]]:
    """The seconds of earlier loads, and of each gate's steps where they did the same work."""
    loads: list[float] = []
    steps: dict[str, list[float]] = {}
    for earlier in evidences.all_under(job.root):
        with contextlib.suppress(KilnError, OSError), earlier.reading():
            if earlier.run["channel"] != job.channel or earlier.plan.server.runtime != plan.server.runtime:
                continue
            for part in (*earlier.run["gates"], kernel_time.NAME):
                done = [step for step in map(earlier.step, earlier.steps_of(part)) if not step["failure"]]
                loads += [seconds for step in done if (seconds := step.get("load_s"))]
                if _same_work(part, earlier, plan, job.inputs.counts):
                    steps.setdefault(part, []).extend(step["work_s"] for step in done if "work_s" in step)
    return loads, steps


def _same_work(part: str, earlier: Evidence, plan: Plan, counts: dict[str, int]) -> bool:
    def work(plan: Plan) -> object:
        if part == fixed_work.NAME:
            return fixed_work.loads(plan.fixed_work), plan.agent_loop
        return getattr(plan, part.replace("-", "_"), None)

    return work(earlier.plan) == work(plan) and earlier.run.get("counts", {}).get(part) == counts.get(part)


def _guess(part: str, plan: Plan, counts: dict[str, int]) -> float:
    """The seconds of one step, from its tokens."""
    rates, count, loop = plan.estimate, counts.get(part, 0), plan.agent_loop

    def seconds(streams: int, requests: int, prompt: float, reply: int) -> float:
        return (
            requests * prompt / rates.prompt_tokens_per_s
            + -(-requests // streams) * reply / rates.tokens_per_s
        )

    def bench(*loads: Load) -> float:
        return sum(
            _CLIENT_START_S + seconds(each.streams, each.requests, each.input_tokens, each.output_tokens)
            for each in loads
        )

    agents = seconds(loop.agents, loop.agents, sum(loop.history_tokens) / 2, 0) + seconds(
        loop.agents, loop.agents * loop.turns, sum(loop.result_tokens) / 2, loop.output_tokens
    )
    return {
        startup.NAME: seconds(1, 1, 0, _REPLY_TOKENS),
        fixed_work.NAME: bench(*fixed_work.loads(plan.fixed_work).values()) + (agents if loop.turns else 0),
        screening.NAME: bench(*screening.loads(plan.fixed_work).values()),
        kernel_time.NAME: 2 * bench(*kernel_time.loads(plan.fixed_work).values()),
        accuracy.NAME: seconds(plan.accuracy.streams, count, 0, min(_REPLY_TOKENS, plan.accuracy.max_tokens)),
        replay.NAME: seconds(plan.replay.streams, count, _NEW_PROMPT_TOKENS, _REPLY_TOKENS),
        long_context.NAME: bench(long_context.load(plan)),
        command.NAME: plan.command.timeout_s,
    }.get(part, 0)
