"""How often the fixed-work gate and a night of arms are fooled, and their starts, in seeded simulation.

Run it as `PYTHONPATH=src:. python benchmarks/gate_power.py`.
"""

import argparse
from statistics import fmean

from kiln.gate.judge.compare import BETTER, NO_WORSE, WORSE
from kiln.system.text import table
from tests.unit.gate.gate_simulation import NOISES, simulate, simulate_nights

NO_MARGIN = {"margin": 0, "ttft_margin": 0}


def nights(count: int) -> None:
    print("Nights of ten arms (mean loads)")
    rows = [("spread", "noise", "equal, called better", "all 2% slower, one passed", "one 3% faster wins")]
    steady = ((spread, "normal") for spread in (0.005, 0.01, 0.02))
    for spread, noise in (*steady, *((0.01, noise) for noise in NOISES[1:4])):
        equal, slower, one = (
            simulate_nights(count, gains, spread=spread, noise=noise, steps=[1])
            for gains in ([0] * 10, [-0.02] * 10, [0.03] + [0] * 9)
        )
        hits = (
            ([night.verdict == BETTER for night in equal], equal),
            ([night.winner is not None for night in slower], slower),
            ([night.winner == 0 for night in one], one),
        )
        cells = (f"{fmean(hit):.1%} ({fmean(night.loads for night in played):.0f})" for hit, played in hits)
        rows.append((f"{spread:.1%}", noise, *cells))
    table(rows)


def one_candidate(trials: int) -> None:
    print("Errors at a spread of 2%, with every extra look taken")
    rows = [("noise", "equal called different", "the same, no margin", "2% loss passed", "5% loss passed")]
    for noise in NOISES:
        equal, bare, *losses = (
            simulate(trials, spread=0.02, noise=noise, **case)
            for case in ({}, NO_MARGIN, {"gain": -0.02}, {"gain": -0.05})
        )
        shares = (equal.different, bare.different, *(loss.passed for loss in losses))
        rows.append((noise, *(f"{share:.1%}" for share in shares)))
    table(rows)

    print("The right verdict: with five starts / in the end (mean starts)")
    cases = {0.2: (BETTER, NO_WORSE), 0.05: (BETTER, NO_WORSE), 0.0: (BETTER, NO_WORSE), -0.1: (WORSE,)}
    rows = [("spread", *(f"{gain:+.0%}" for gain in cases))]
    for spread in (0.0025, 0.005, 0.01, 0.02):
        runs = ((simulate(trials // 4, spread=spread, gain=gain), right) for gain, right in cases.items())
        cells = (
            f"{run.share(*right, within=5):.0%} / {run.share(*right):.0%} ({fmean(run.starts):.1f})"
            for run, right in runs
        )
        rows.append((f"{spread:.2%}", *cells))
    table(rows)


def main() -> None:
    parts = {"one-candidate": one_candidate, "nights": nights}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=600)
    parser.add_argument("--only", choices=parts)
    args = parser.parse_args()
    for name in [args.only] if args.only else parts:
        parts[name](args.trials)


if __name__ == "__main__":
    main()
