"""Stage 2: short fixed work, in rounds. A round starts the baseline once, and each arm that is left once."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from kiln.gate.evidence import DONE, FINALISTS
from kiln.gate.gates import fixed_work
from kiln.gate.judge import figures
from kiln.gate.judge.ranking import BASELINE, Ranking
from kiln.gate.measure import bench
from kiln.gate.measure.bench import Load, Result
from kiln.gate.night import Night
from kiln.gate.plan.model import FixedWork
from kiln.gate.run import steps
from kiln.gate.run.servers import NotAsAsked, Servers
from kiln.gate.stages import kernels
from kiln.system.progress import say

NAME = "screening"


@dataclass(frozen=True)
class Screened:
    ranking: Ranking
    out: dict[str, tuple[str, str]]  # the stage at which an arm failed, and why
    waiting: dict[str, str]  # the starts that the next round lacks: each step, and its arm
    finalists: list[str]  # in the order in which they meet the gates


def loads(plan: FixedWork) -> dict[str, Load]:
    """The gate's own warm-up and headline, so that both measure one thing, with one spread."""
    return {name: fixed_work.loads(plan)[name] for name in (fixed_work.WARM_UP, figures.FULL_FILE)}


def _step(round_: int, arm: str) -> str:
    return f"{NAME}/{round_}-{f'arm-{arm}' if arm else 'baseline'}"


def collect(night: Night, servers: Servers, spare_s: Callable[[], float]) -> None:
    """`spare_s` is the time that is not needed for the gates, which rounds after the first may use."""
    sides = {BASELINE: servers.launcher.baseline} | {
        str(side.arm): side for side in servers.launcher.candidates
    }
    start_s = 0.0
    # Once a finalist has met the gates, the order and the shares of the error rate must stay as they are.
    while not night.has(FINALISTS) and (waiting := judge(night).waiting):
        if start_s and start_s * len(waiting) > spare_s():
            say("there is no time for another round of screening")
            return
        began = time.monotonic()
        for name, arm in waiting.items():
            task = steps.Task(name, sides[arm], _measure, timed=True, own_faults=(NotAsAsked,))
            steps.perform(task, night, servers)
        start_s = (time.monotonic() - began) / len(waiting)


def _measure(step: steps.Step) -> None:
    work = loads(step.plan.fixed_work).items()
    fixed_work.warm_up_and_time(step, {name: partial(bench.run, step, name, load) for name, load in work})


def judge(night: Night) -> Screened:
    out = {arm: (kernels.NAME, reason) for arm, reason in kernels.losers(night).items()}
    ranking = Ranking(night.plan.screening.spread, night.plan.fixed_work.margin, failed=out)
    arms = [arm for arm in night.arms if arm not in out]
    if len(arms) < 2:  # there is nothing to choose
        return Screened(ranking, out, {}, arms)
    waiting: dict[str, str] = {}
    while arms and not waiting:
        number = len(ranking.rounds) + 1
        # Every other round runs backwards, so that a steady drift favours no arm.
        in_order = [BASELINE, *(arm for arm in night.arms if arm in arms)][:: 1 if number % 2 else -1]
        names = {arm: _step(number, arm) for arm in in_order}
        done = {arm: name for arm, name in names.items() if (night / name).has(DONE)}
        waiting = {name: arm for arm, name in names.items() if arm not in done}
        for arm, name in done.items():
            if arm != BASELINE and (fault := _fault(night, name, done.get(BASELINE))):
                out[arm] = (NAME, fault)
        if BASELINE in done and (number == 1 or not waiting):
            sound = {arm: name for arm, name in done.items() if arm not in out}
            ranking.rounds.append({arm: _result(night, name).throughput for arm, name in sound.items()})
            arms = ranking.to_start_again()
    return Screened(ranking, out, waiting, ranking.contenders()[: night.plan.screening.finalists])


def _result(night: Night, name: str) -> Result:
    return Result.read(night / name, figures.FULL_FILE)


def _fault(night: Night, name: str, baseline: str | None) -> str | None:
    step, plan = night.step(name), night.plan
    for fault in filter(None, [step["failure"], *step.get("faults", [])]):
        return f"{fault[:300]}; see {name}/{steps.LOG}"
    results = {each: _result(night, each) for each in (baseline, name) if each}
    load = loads(plan.fixed_work)[figures.FULL_FILE]
    unequal = fixed_work.unequal_work(figures.FULL_FILE, load, results, plan.server.vllm)
    return next((f"the work was unequal: {problem}" for problem in unequal if name in problem), None)
