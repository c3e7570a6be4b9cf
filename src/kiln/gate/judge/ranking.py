"""The arithmetic of screening: which arms lead, which cannot be told apart, and which to start again.

These figures only choose the order in which arms meet the gates. An arm passes on new starts alone.
"""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from statistics import NormalDist, fmean

BASELINE = ""  # no arm has this name
CONFIDENCE = 0.95
_Z = NormalDist().inv_cdf((1 + CONFIDENCE) / 2)


@dataclass(frozen=True)
class Gain:
    """As a fraction of the other side's throughput."""

    change: float
    low: float
    high: float

    @property
    def is_clear(self) -> bool:
        return not self.low <= 0 <= self.high


@dataclass
class Ranking:
    least_spread: float
    margin: float
    # Each round has the throughput of one start of the baseline, and of some arms of the round before.
    rounds: list[dict[str, float]] = field(default_factory=list)
    failed: Collection[str] = ()
    later: Sequence[Sequence[float]] = ()  # each side's starts in the gates, which show the spread as well

    def spread(self) -> float:
        """From one start to the next, by every side that was started more than once."""
        names = self.rounds[0] if self.rounds else ()
        sides = [*([each[name] for each in self.rounds if name in each] for name in names), *self.later]
        logs = [[math.log(value) for value in side] for side in sides]
        squares = sum((value - fmean(side)) ** 2 for side in logs for value in side)
        return max(self.least_spread, math.sqrt(squares / (sum(len(side) - 1 for side in logs) or 1)))

    def starts(self, arm: str) -> int:
        return sum(arm in each for each in self.rounds)

    def gain(self, arm: str, over: str = BASELINE) -> Gain:
        """In the rounds that had both, so that a drift from round to round cancels."""
        ratios = [math.log(each[arm] / each[over]) for each in self.rounds if arm in each and over in each]
        mean, half = fmean(ratios), _Z * self.spread() * math.sqrt(2 / len(ratios))
        return Gain(*map(math.expm1, (mean, mean - half, mean + half)))

    def loses(self, arm: str) -> bool:
        """As the gate's "worse": surely slower than the baseline, and by the look of it past the margin."""
        gain = self.gain(arm)
        return gain.high < 0 and gain.change < -self.margin

    def order(self) -> list[str]:
        """Every measured arm, the best first. One that earned another start is ahead of one that did not."""
        arms = [
            name for each in self.rounds[:1] for name in each if name != BASELINE and name not in self.failed
        ]
        return sorted(arms, key=lambda arm: (self.loses(arm), -self.starts(arm), -self.gain(arm).change))

    def contenders(self) -> list[str]:
        return [arm for arm in self.order() if not self.loses(arm)]

    def to_start_again(self) -> list[str]:
        """While more than two arms cannot be told from the leader, the better half of them."""
        left = [arm for arm in self.contenders() if arm in self.rounds[-1]]
        close = [arm for arm in left if not self.gain(arm, left[0]).is_clear]
        return close[: max(2, len(close) // 2)] if len(close) > 2 else []


def shares(finalists: int) -> list[float]:
    """Each one's part of the gate's error rate. They add up to one, and each has half of the one before."""
    return [0.5**place / (1 - 0.5**finalists) for place in range(1, finalists + 1)]
