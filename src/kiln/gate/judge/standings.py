"""How a night ended for each arm, worked out from the raw files of the screening and of the gates."""

from dataclasses import dataclass, replace

from kiln.gate.evidence import FINALISTS, RUN, SEAL
from kiln.gate.judge import ranking, verdict
from kiln.gate.judge.compare import BETTER, Row
from kiln.gate.judge.ranking import Gain, Ranking
from kiln.gate.night import Night
from kiln.gate.stages import screening

# An arm that is UNCONFIRMED has not failed: another won first, or the run was cut short.
WON, UNCONFIRMED, LOST, FAILED = "won", "not confirmed", "lost", "failed"
GATES = "gates"


@dataclass(frozen=True)
class Standing:
    name: str
    status: str
    stage: str  # the last that it reached: a cheap stage, the gate that it failed, or GATES
    reason: str
    gain: Gain | None = None  # of throughput at full load, over the baseline's
    measured_in: str | None = None  # screening, or GATES
    confidence: float | None = None
    starts: int = 0  # behind that figure
    tied_with: tuple[str, ...] = ()  # the arms that screening could not tell from this one


@dataclass(frozen=True)
class Standings:
    arms: list[Standing]  # the best first
    ranking: Ranking
    is_finished: bool
    better: bool  # whether the gates showed the winner to be faster than the baseline

    @property
    def winner(self) -> Standing | None:
        return next((arm for arm in self.arms if arm.status == WON), None)

    @property
    def reason(self) -> str:
        if not (winner := self.winner):
            cut_short = "the run was cut short before any arm had passed the gates; the same command goes on"
            return "no arm passed the gates" if self.is_finished else cut_short
        rivals = [arm.name for arm in self.arms if arm.status == UNCONFIRMED and arm.name in winner.tied_with]
        merit = (
            "is better than the baseline"
            if self.better
            else "is no worse than the baseline, but not shown to be better"
        )
        measured = f", and {merit}" if winner.measured_in == GATES else ""
        tie = (
            f". It cannot be told apart from the arm{'s' * (len(rivals) > 1)} {', '.join(rivals)}"
            if rivals
            else ""
        )
        return f"{winner.name} passed every gate{measured}{tie}"


def of(night: Night) -> Standings:
    with night.reading():
        screened = screening.judge(night)
        judged = {
            arm: verdict.judge(night.finalist(arm)) for arm in night.arms if night.finalist(arm).has(SEAL)
        }
        headlines = {arm: row for arm, result in judged.items() if (row := result.headline)}
        later = [side for row in headlines.values() for side in (row.series.baseline, row.series.candidate)]
        # The gates' starts may show more noise than screening knew of. That widens intervals, and no more.
        shown = replace(screened.ranking, later=later)
        winner = next((arm for arm, result in judged.items() if result.passed), None)
        is_screened = night.has(FINALISTS) or not screened.waiting
        is_finished = bool(winner) or (is_screened and all(arm in judged for arm in screened.finalists))
        passed_over = (
            f"{winner} was ahead, and passed the gates"
            if winner
            else "it is not among the finalists (screening.finalists)"
            if is_finished
            else "the run was cut short"
        )
        arms = []
        for arm in dict.fromkeys([*screened.ranking.order(), *night.arms]):
            standing = _ending(night, arm, screened, judged.get(arm), passed_over)
            arms.append(_with_figures(standing, shown, headlines.get(arm)))
        arms.sort(key=lambda arm: (WON, UNCONFIRMED, LOST, FAILED).index(arm.status))
        return Standings(
            arms, shown, is_finished, winner in headlines and headlines[winner].verdict == BETTER
        )


def _ending(
    night: Night, arm: str, screened: screening.Screened, result: verdict.Verdict | None, passed_over: str
) -> Standing:
    if arm in screened.out:
        return Standing(arm, FAILED, *screened.out[arm])
    if result and result.deciding:
        return Standing(arm, FAILED, result.deciding.gate, result.deciding.summary)
    if result:
        return Standing(arm, WON, GATES, result.reason)
    if screened.ranking.starts(arm) and screened.ranking.loses(arm):
        return Standing(arm, LOST, screening.NAME, "it is clearly slower than the baseline")
    return Standing(arm, UNCONFIRMED, GATES if night.finalist(arm).has(RUN) else screening.NAME, passed_over)


def _with_figures(standing: Standing, shown: Ranking, row: Row | None) -> Standing:
    """The gates' figure where there is one, since screening flatters the arm that it chose."""
    arm = standing.name
    if arm in (measured := shown.order()):
        tied = tuple(other for other in measured if other != arm and not shown.gain(arm, other).is_clear)
        standing = replace(
            standing,
            gain=shown.gain(arm),
            measured_in=screening.NAME,
            confidence=ranking.CONFIDENCE,
            starts=shown.starts(arm),
            tied_with=tied,
        )
    if row is None:
        return standing
    gain, starts = Gain(row.change, row.low, row.high), len(row.series.candidate)
    return replace(standing, gain=gain, measured_in=GATES, confidence=1 - 2 * row.tail, starts=starts)
