"""Welch's confidence interval. SciPy would do it, but is 100 MB to carry to a site for one quantile."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from statistics import fmean


@dataclass(frozen=True)
class Difference:
    """The mean of one sample less that of another, neither assumed to be the steadier."""

    mean: float
    error: float
    freedom: int

    @classmethod
    def between(cls, ours: Sequence[float], theirs: Sequence[float]) -> "Difference":
        mean, first, second = fmean(ours) - fmean(theirs), _squared_error(ours), _squared_error(theirs)
        if min(len(ours), len(theirs)) == 2:
            # Two values say next to nothing of their own spread, so both samples' speaks for them too.
            freedom = len(ours) + len(theirs) - 2
            pooled = sum(len(each) * (len(each) - 1) * _squared_error(each) for each in (ours, theirs))
            pooled *= (1 / len(ours) + 1 / len(theirs)) / freedom
            return cls(mean, math.sqrt(max(first + second, pooled)), freedom)
        spread = first**2 / (len(ours) - 1) + second**2 / (len(theirs) - 1)
        # Rounding down errs on the wide side, and whole degrees of freedom have a closed form.
        freedom = int((first + second) ** 2 / spread + 1e-9) if spread else 1
        return cls(mean, math.sqrt(first + second), freedom)

    def interval(self, tail: float) -> tuple[float, float]:
        """The interval that misses on each side with probability `tail`."""
        half = t_quantile(tail, self.freedom) * self.error
        return self.mean - half, self.mean + half


def _squared_error(sample: Sequence[float]) -> float:
    mean = fmean(sample)
    return math.fsum((value - mean) ** 2 for value in sample) / (len(sample) - 1) / len(sample)


@cache
def t_quantile(tail: float, freedom: int) -> float:
    """The value that Student's t exceeds with probability `tail`."""
    low, high = 0.0, math.pi / 2
    for _ in range(60):
        middle = (low + high) / 2
        low, high = (middle, high) if _central_mass(middle, freedom) < 1 - 2 * tail else (low, middle)
    return math.sqrt(freedom) * math.tan(low)


def _central_mass(angle: float, freedom: int) -> float:
    """P(|T| < sqrt(freedom) * tan(angle)), as a finite series in the angle's cosine."""
    odd = freedom % 2
    series, term = 0.0, math.cos(angle) ** odd
    for power in range(odd, freedom - 1, 2):
        series += term
        term *= math.cos(angle) ** 2 * (power + 1) / (power + 2)
    series *= math.sin(angle)
    return 2 / math.pi * (angle + series) if odd else series
