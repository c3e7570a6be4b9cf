import random
from dataclasses import replace

import pytest

from kiln.gate.judge import schedule
from kiln.gate.judge.compare import BETTER, NO_WORSE, TAIL, TOO_NOISY, WORSE, Series, compare
from kiln.gate.judge.stats import Difference, t_quantile
from kiln.gate.plan import plan_file
from tests.unit.gate.gate_simulation import NOISES, simulate


@pytest.mark.parametrize(
    ("tail", "freedom", "tabled"),
    [
        (0.025, 1, 12.706),
        (0.025, 2, 4.303),
        (0.025, 3, 3.182),
        (0.025, 4, 2.776),
        (0.005, 5, 4.032),
        (0.0005, 6, 5.959),
        (0.01, 30, 2.457),
        (0.025, 120, 1.980),
    ],
)
def test_quantiles_are_those_of_the_t_table(tail, freedom, tabled):
    assert t_quantile(tail, freedom) == pytest.approx(tabled, abs=0.0005)


def test_welchs_interval_by_hand():
    # The squared errors are 4/3 and 1/3, so there are 2.94 degrees of freedom, rounded down.
    low, high = Difference.between([10, 12, 14], [1, 2, 3]).interval(0.025)
    assert (low, high) == pytest.approx((10 - 5.555, 10 + 5.555), abs=0.001)


def test_two_starts_that_happen_to_agree_borrow_the_other_sides_spread():
    # The pooled variance is 8/3, and 1/3 + 1/2 of that is the squared error.
    difference = Difference.between([10, 12, 14], [5, 5])
    assert (difference.error**2, difference.freedom) == (pytest.approx(20 / 9), 3)


def fixed_work(**keys):
    return plan_file.from_table({"fixed-work": keys}, "plan").fixed_work


@pytest.mark.parametrize(("keys", "order"), [({}, "CBCBC"), ({"repetitions": 4}, "CBBCCBBC")])
def test_a_steady_drift_weighs_on_both_sides_alike(keys, order):
    plan = fixed_work(**keys)
    roles = schedule.roles(plan, schedule.planned_starts(plan))
    assert "".join("C" if role == "candidate" else "B" for role in roles) == order


STEADY = [100, 100.2, 99.8]


def throughput(candidate):
    return Series("full", "throughput", "tok/s", STEADY, candidate, True, 0.02, required=True)


def other(candidate, required):
    return Series("full", "TTFT", "ms", STEADY, candidate, False, 0.10, required=required)


@pytest.mark.parametrize(
    ("headline", "second", "verdict"),
    [
        ([103, 103.2, 102.8], other(STEADY, True), BETTER),
        (STEADY, other(STEADY, True), NO_WORSE),
        ([99, 99.2, 98.8], other(STEADY, True), NO_WORSE),  # surely slower, but inside the margin
        ([97, 97.2, 96.8], other(STEADY, True), WORSE),
        ([90, 100, 110], other(STEADY, True), TOO_NOISY),
        (STEADY, other([50, 50.1, 49.9], True), NO_WORSE),  # only the headline can make it better
        ([110, 110.2, 109.8], other([130, 130.2, 129.8], True), WORSE),
        ([110, 110.2, 109.8], other([130, 130.2, 129.8], False), WORSE),
        ([110, 110.2, 109.8], other([70, 100, 130], True), TOO_NOISY),
        ([110, 110.2, 109.8], other([70, 100, 130], False), BETTER),
    ],
)
def test_verdicts(headline, second, verdict):
    assert compare([throughput(headline), second])[0] == verdict


@pytest.mark.parametrize(("ttft", "verdict"), [([75, 105, 135], BETTER), ([90, 120, 150], TOO_NOISY)])
def test_a_noisy_ttft_under_load_holds_a_gain_back_only_if_it_looks_past_its_margin(ttft, verdict):
    assert compare([throughput([121, 121.2, 120.8]), replace(other(ttft, False), watched=True)])[0] == verdict


@pytest.mark.parametrize(("preemptions", "verdict"), [([0, 0, 0], NO_WORSE), ([1, 1, 1], WORSE)])
def test_counts_that_never_vary_are_compared(preemptions, verdict):
    series = Series("full", "preemptions", "a run", [0, 0, 0], preemptions, False, 0.5, relative=False)
    assert compare([throughput(STEADY), series])[0] == verdict


@pytest.mark.parametrize("noise", NOISES)
def test_error_rates_with_every_extra_look_taken(noise):
    """No margin is the worst case for equal sides: a margin turns a false "worse" into "no worse"."""
    noisy = {"spread": 0.02, "noise": noise, "steps": [1]}
    assert simulate(300, margin=0, ttft_margin=0, **noisy).different < 0.05
    assert simulate(150, gain=-0.05, **noisy).passed < 0.05


def test_all_the_looks_together_pass_a_figure_at_its_margin_no_more_often_than_one_look_may():
    rng, plan, passes, trials = random.Random(0), fixed_work(), 0, 6000
    for _ in range(trials):
        drawn = [rng.gauss(0, 1) for _ in range(13)]
        passes += any(
            Difference.between(drawn[: look.starts : 2], drawn[1 : look.starts : 2]).interval(look.tail)[0]
            > 0
            for look in schedule.looks(plan)
        )
    assert TAIL / 2 < passes / trials <= TAIL


def test_a_clear_gain_passes_with_five_starts_and_a_small_one_with_more():
    assert simulate(50, spread=0.01, gain=0.2, steps=[1]).share(BETTER, within=5) > 0.9
    small = simulate(100, spread=0.01, gain=0.02, steps=[1])
    assert small.share(BETTER, NO_WORSE, within=5) < 0.5 < small.passed
