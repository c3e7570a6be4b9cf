"""Which side is started when, and after how many starts the fixed work is judged."""

from dataclasses import dataclass

from kiln.gate.judge.compare import TAIL
from kiln.gate.plan.model import FixedWork
from kiln.gate.side import BASELINE, CANDIDATE

# Starts beyond the planned ones, and how often that look may wrongly pass a figure. Every look holds the
# starts of those before, so they err together: in simulation, less often than one look at TAIL would.
_LOOKS = ((0, 0.008), (2, 0.006), (4, 0.006), (8, 0.006))


@dataclass(frozen=True)
class Look:
    starts: int
    tail: float  # of passing a figure
    claim_tail: float  # of calling one better or worse


def planned_starts(plan: FixedWork) -> int:
    return 2 * plan.repetitions or plan.starts


def looks(plan: FixedWork, share: float = 1) -> list[Look]:
    """Fixed before the first measurement. Time may cut the list short, but nothing can add to it.

    `share` is the part of the error rate that this run may spend.
    """
    planned = planned_starts(plan)
    if not plan.extra_time_s:
        return [Look(planned, share * TAIL, share * TAIL)]
    return [Look(planned + more, share * tail, share * tail / 2) for more, tail in _LOOKS]


def roles(plan: FixedWork, starts: int) -> list[str]:
    """CBCBC for an odd plan and CBBC CBBC for an even one, so that a steady drift weighs on both alike.

    The candidate leads because the first gate leaves it running. An odd plan also ends on it, for the rest.
    """
    odd = planned_starts(plan) % 2
    return [(CANDIDATE, BASELINE)[(run if odd else (run + 1) // 2) % 2] for run in range(starts)]
