"""Made-up starts of servers, judged by the real fixed-work comparison at each of its looks."""

import itertools
import math
import random
from collections import Counter
from dataclasses import dataclass, replace

from kiln.gate.gates import fixed_work
from kiln.gate.judge import figures, ranking, schedule
from kiln.gate.judge.compare import BETTER, NO_WORSE, TOO_NOISY, WORSE, compare
from kiln.gate.measure.bench import Load, Result
from kiln.gate.measure.metrics import Gain
from kiln.gate.plan import plan_file
from kiln.gate.side import BASELINE, CANDIDATE

NOISES = ("normal", "drifting", "sticky", "outliers", "noisy candidate", "noisy baseline")
# A run's noise is its start's and half as much again of its own.
START_SHARE = 1 / math.hypot(1, 0.5)


def start_noise(rng, kind, spread, roles):
    """The log of how much slower than usual each start is, in the order that they run."""
    last = rng.gauss(0, 1)
    for index, role in enumerate(roles):
        draw = rng.gauss(0, 1)
        if kind == "drifting":  # the machine warms up
            draw += index / 2
        elif kind == "sticky":  # a neighbour comes and goes
            draw = last = 0.7 * last + math.sqrt(1 - 0.7**2) * draw
        elif kind == "outliers" and rng.random() < 0.1:
            draw += rng.expovariate(1 / 6)
        elif (kind, role) in (("noisy candidate", CANDIDATE), ("noisy baseline", BASELINE)):
            draw *= 3
        yield spread * draw


def result(rng, load, slowness, spread, preempting):
    """Each run adds half a start's noise of its own, and TTFT under load three times a start's."""
    slow = math.exp(slowness + rng.gauss(0, spread / 2))
    gained = {
        "vllm:request_queue_time_seconds_sum": load.requests * rng.lognormvariate(0, 3 * spread),
        "vllm:request_queue_time_seconds_count": load.requests,
        "vllm:spec_decode_num_draft_tokens_total": 10_000,
        "vllm:spec_decode_num_accepted_tokens_total": rng.gauss(6000, 6000 * spread),
        "vllm:num_preemptions_total": int(rng.expovariate(1)) if preempting else 0,
    }
    ttft, tpot = (
        2000 * slow * rng.lognormvariate(0, 3 * spread),
        30 * slow * rng.lognormvariate(0, spread / 4),
    )
    gain = Gain(dict.fromkeys(gained, 0), gained)
    return Result(33 * slow, [1], [load.requests * 1024], ttft, tpot, gain, median_ttft_ms=1000 * slow)


@dataclass
class Trials:
    verdicts: list[str]
    starts: list[int]

    def share(self, *wanted, within=math.inf):
        """Of trials that end in one of these verdicts, within so many starts."""
        hits = Counter(
            each for each, count in zip(self.verdicts, self.starts, strict=True) if count <= within
        )
        return sum(hits[each] for each in wanted) / len(self.verdicts)

    @property
    def passed(self):
        return self.share(BETTER, NO_WORSE)

    @property
    def different(self):
        return self.share(BETTER, WORSE)


def play_gate(rng, plan, spread, gain, noise, share=1):
    """The verdict of fixed work on a candidate that is truly `gain` faster, and its number of starts."""
    looks = schedule.looks(plan, share)
    loads = fixed_work.loads(plan) | {figures.AGENTS_FILE: Load(10, 40, 0, 0, 0)}
    roles = schedule.roles(plan, looks[-1].starts)
    workloads = {name: {BASELINE: [], CANDIDATE: []} for name in loads}
    luck, done = list(start_noise(rng, noise, spread, roles)), 0
    for look in looks:
        for role, slowness in zip(roles[done : look.starts], luck[done:], strict=False):
            slowness -= math.log1p(gain) if role == CANDIDATE else 0
            for name, load in loads.items():
                made = result(rng, load, slowness, spread, name == figures.FULL_FILE)
                workloads[name][role].append(
                    replace(made, tpot_ms=0) if name == figures.AGENTS_FILE else made
                )
        verdict, done = compare(figures.series(workloads, plan), look.tail, look.claim_tail)[0], look.starts
        if verdict != TOO_NOISY:
            break
    return verdict, done


def simulate(trials, *, spread, gain=0.0, noise="normal", seed=0, **keys):
    """A candidate that is truly `gain` faster, with time for every look. `keys` are of [fixed-work].

    `spread` is the standard deviation of one side's throughput from start to start.
    """
    rng, plan = random.Random(seed), plan_file.from_table({"fixed-work": keys}, "the simulation").fixed_work
    played = [play_gate(rng, plan, spread * START_SHARE, gain, noise) for _ in range(trials)]
    return Trials(*map(list, zip(*played, strict=True)))


@dataclass
class NightResult:
    winner: int | None  # its place in `gains`
    verdict: str | None
    loads: int  # with the one that brings production back


def play_night(rng, plan, spread, gains, noise):
    """The real ranking chooses, and the real comparison confirms."""
    truth = {ranking.BASELINE: 0} | {str(place): gain for place, gain in enumerate(gains)}
    ranked = ranking.Ranking(plan.screening.spread, plan.fixed_work.margin)
    luck = start_noise(rng, noise, spread, itertools.repeat(None))
    arms, loads = rng.sample(list(truth)[1:], len(gains)), 1
    listed, load = [ranking.BASELINE, *arms], Load(10, 30, 0, 0, 0)
    while arms:
        names = [name for name in listed if name in (ranking.BASELINE, *arms)][
            :: -1 if len(ranked.rounds) % 2 else 1
        ]
        starts = {
            name: result(rng, load, next(luck) - math.log1p(truth[name]), spread, False) for name in names
        }
        ranked.rounds.append({name: start.throughput for name, start in starts.items()})
        arms, loads = ranked.to_start_again(), loads + len(names)
    finalists = ranked.contenders()[: plan.screening.finalists]
    for arm, share in zip(finalists, ranking.shares(len(finalists)), strict=True):
        verdict, starts = play_gate(rng, plan.fixed_work, spread, truth[arm], noise, share)
        loads += starts
        if verdict in (BETTER, NO_WORSE):
            return NightResult(int(arm), verdict, loads)
    return NightResult(None, None, loads)


def simulate_nights(nights, gains, *, spread, noise="normal", seed=0, **keys):
    """Arms that are truly `gains` faster, in a random order, under the production plan."""
    rng, plan = random.Random(seed), plan_file.from_table({"fixed-work": keys}, "the simulation")
    return [play_night(rng, plan, spread * START_SHARE, gains, noise) for _ in range(nights)]
