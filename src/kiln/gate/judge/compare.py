"""From each side's starts to one verdict: better, no worse, worse, or too noisy to say.

Two equal sides may be called different 5% of the time. That is spent as 2% on a false "better" and 2% on
a false "worse" of the headline, the first series, and 1% shared by a false "worse" of all the others.
A run that may look at its figures several times gives each look a smaller tail.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean, geometric_mean

from kiln.gate.judge.stats import Difference

BETTER, NO_WORSE, WORSE, TOO_NOISY = "better", "no worse", "worse", "too noisy to say"
TAIL = 0.02


@dataclass(frozen=True)
class Series:
    """One figure of one workload, with a value for each start."""

    workload: str
    metric: str
    unit: str
    baseline: list[float]
    candidate: list[float]
    higher_is_better: bool
    margin: float  # the loss that still counts as no worse
    relative: bool = True  # compared as a ratio, with a margin that is a fraction; else as a difference
    required: bool = False  # must be shown to be no worse; any other need only not be shown to be worse
    watched: bool = False  # not required, but its estimate must be within the margin


@dataclass(frozen=True)
class Row:
    series: Series
    baseline: float
    candidate: float
    change: float  # a fraction of the baseline if the series is relative, else in its unit
    low: float
    high: float
    verdict: str
    tail: float  # how often the interval misses, on each side

    @property
    def unsettled(self) -> bool:
        """Whether its noise keeps the candidate from passing."""
        series = self.series
        lost = -self.change if series.higher_is_better else self.change
        return self.verdict == TOO_NOISY and (series.required or (series.watched and lost > series.margin))

    def amount(self, value: float) -> str:
        return f"{value:+.1%}" if self.series.relative else f"{value:+.2f}"

    def describe(self) -> str:
        series = self.series
        return (
            f"{self.baseline:.1f} to {self.candidate:.1f} {series.unit}, {self.amount(self.change)} "
            f"({self.amount(self.low)} to {self.amount(self.high)})"
        )


def compare(series: Sequence[Series], tail: float = TAIL, claim_tail: float = TAIL) -> tuple[str, list[Row]]:
    """`tail` is for passing a figure, and `claim_tail` for calling the headline better or worse."""
    headline, *others = series
    rows = [
        _row(headline, tail, claim_tail, claim_tail),
        *(_row(other, tail, claim_tail, claim_tail / 2 / len(others)) for other in others),
    ]
    if any(row.verdict == WORSE for row in rows):
        return WORSE, rows
    if any(row.unsettled for row in rows):
        return TOO_NOISY, rows
    return rows[0].verdict, rows


def _row(series: Series, tail: float, better_tail: float, worse_tail: float) -> Row:
    sign = 1 if series.higher_is_better else -1
    scale, back, centre = (math.log, _expm1, geometric_mean) if series.relative else (float, float, fmean)
    difference = Difference.between([*map(scale, series.candidate)], [*map(scale, series.baseline)])
    change, (low, high) = back(difference.mean), map(back, difference.interval(tail))
    least_gain = min(sign * low, sign * high)
    # The side with two starts may be much the noisier, and have hidden it by chance.
    wary = (
        replace(difference, freedom=2)
        if min(len(series.baseline), len(series.candidate)) == 2
        else difference
    )
    surely_lost = all(sign * end < 0 for end in wary.interval(worse_tail))
    if all(sign * end > 0 for end in wary.interval(better_tail)):
        verdict = BETTER
    elif least_gain >= -series.margin:
        verdict = NO_WORSE
    elif surely_lost and sign * change < -series.margin:
        verdict = WORSE
    else:
        verdict = TOO_NOISY
    return Row(series, centre(series.baseline), centre(series.candidate), change, low, high, verdict, tail)


def _expm1(value: float) -> float:
    return math.expm1(min(value, 700))  # the end of a hopelessly wide interval must not overflow
