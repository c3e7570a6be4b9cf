"""Choosing among arms: reading them, ranking them, and how often a night is wrong."""

import tarfile
from datetime import datetime, timedelta, timezone
from pathlib import Path
from statistics import fmean

import pytest

from kiln.errors import KilnError
from kiln.formats.launch import Launch
from kiln.gate.judge import standings
from kiln.gate.judge.compare import BETTER
from kiln.gate.judge.ranking import BASELINE, Ranking, shares
from kiln.gate.night import Night
from kiln.gate.plan import arms, plan_file
from kiln.gate.report import night_page
from kiln.system import times
from tests.support.commands import attempt, kiln, refused, report
from tests.unit.gate.gate_simulation import simulate_nights

SAMPLES = Path(__file__).parents[2] / "samples"
SEEN_SPREAD = 0.01


def test_ten_equal_arms_are_seldom_called_better():
    nights = simulate_nights(200, [0] * 10, spread=SEEN_SPREAD, steps=[])
    assert fmean(night.verdict == BETTER for night in nights) <= 0.05


def test_an_arm_that_is_three_percent_better_wins_among_nine_equal_ones():
    nights = simulate_nights(200, [0.03] + [0] * 9, spread=SEEN_SPREAD, steps=[])
    assert fmean(night.winner == 0 for night in nights) >= 0.9


def test_the_finalists_together_spend_one_runs_error_rate():
    assert (shares(1), shares(3)) == ([1], pytest.approx([4 / 7, 2 / 7, 1 / 7]))


def test_only_a_crowd_at_the_top_is_started_again():
    first = {BASELINE: 100, "a": 110, "b": 109.5, "c": 109, "d": 108.5, "behind": 103, "loser": 95}
    ranking = Ranking(0.01, 0.02, [first])
    assert (ranking.to_start_again(), ranking.contenders()) == (["a", "b"], ["a", "b", "c", "d", "behind"])
    ranking.rounds.append({BASELINE: 100, "a": 107, "b": 109})
    assert (ranking.to_start_again(), ranking.order()[:3]) == ([], ["b", "a", "c"])


def test_repeated_starts_that_disagree_widen_the_intervals():
    rounds = [{BASELINE: 100, "a": 104}]
    assert Ranking(0.01, 0.02, rounds).gain("a").is_clear
    assert not Ranking(0.01, 0.02, rounds, later=[[95, 100, 105]]).gain("a").is_clear


def read(tmp_path, text):
    (tmp_path / "plan.toml").write_text(text)
    return plan_file.load(tmp_path / "plan.toml").arms


@pytest.mark.parametrize(
    "keys",
    ["env = { A = 1 }\nserve_args = \"--seed '1'\"", 'env = ["A=1"]\nserve-args = ["--seed", "1"]'],
)
def test_an_arm_may_follow_the_printed_plan_in_either_spelling(tmp_path, keys):
    [arm] = read(tmp_path, f'{plan_file.default_text()}\n[[arms]]\nname = "control"\n{keys}')
    assert (arm.name, arm.launch) == ("control", Launch(args=("--seed", "1"), env={"A": "1"}))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('[arms]\nname = "a"', r"headed \[\[arms\]\]"),
        ("[[arms]]\nenv = {}", "arm 1: .*name is missing"),
        ('[[arms]]\nname = "../a"', "a name is up to 63"),
        ('[[arms]]\nname = "a"\n[[arms]]\nname = "A"', "two arms are named A"),
        ('[[arms]]\nname = "a"\nserve_arg = ""', "did you mean serve_args"),
        ('[[arms]]\nname = "a"\nenv = { A = true }', "env.A must be text or a whole number"),
        ('[[arms]]\nname = "a"\nenv = { HF_TOKEN = "x" }', "HF_TOKEN is a secret"),
        ('[[arms]]\nname = "a"\nserve_args = "--max-num-seqs"', "needs a value"),
        ('[[arms]]\nname = "a"\nenv = { "A=1" = "" }', 'a name in env holds "="'),
        ('[[arms]]\nname = "a"\nweights = "\\u0000"', "weights holds a NUL"),
    ],
)
def test_a_bad_arm_is_named(tmp_path, text, message):
    with pytest.raises(KilnError, match=f"plan.toml: .*{message}"):
        read(tmp_path, text)


def test_the_sample_of_a_plan_with_arms_still_reads():
    plan = plan_file.load(SAMPLES / "plan-2.toml")
    assert (plan.secrets, plan.screening.finalists, plan.arms[0].name) == (["AGENTS_LOGIN"], 2, "new-kernels")
    assert plan.arms[1].launch == Launch(
        args=("--max-num-seqs", "32"), env={"VLLM_GLM52_SM90_PREFILL_MOE": "0"}
    )


@pytest.fixture
def stored_night(tmp_path):
    """It holds a finalist's evidence of version 3."""
    with tarfile.open(SAMPLES / "night-1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    return Night(tmp_path / "prod-arms-1")


def test_a_stored_night_still_gives_its_ranking(stored_night):
    again, stored = report("gate", "--recompute", stored_night.path), stored_night.json("ranking.json")
    for ours, theirs in zip(again["arms"], stored["arms"], strict=True):
        assert {key: ours[key] for key in ("name", "status", "stage", "low", "high")} == pytest.approx(
            {key: theirs[key] for key in ("name", "status", "stage", "low", "high")}
        )
    assert report("gate", "--recompute", stored_night.finalist("fast").path)["passed"]
    assert "1  fast     won " in kiln("gate", "--recompute", stored_night.path).out


def test_what_a_crashed_server_said_stays_text_on_the_nights_page(stored_night):
    step = stored_night / "screening/1-arm-crashes"
    step.write_json("step.json", step.json("step.json") | {"failure": "<script>alert(1)</script>"})
    assert "has been edited" in refused("gate", "--recompute", stored_night.path)
    page = night_page.page(stored_night, standings.of(stored_night))
    assert ("&lt;script&gt;alert(1)" in page, "<script" in page) == (True, False)


def test_a_damaged_night_whose_checksums_were_made_again_gives_no_traceback(stored_night):
    stored_night.write_json(Night.HEADER, stored_night.json(Night.HEADER) | {"differences": []})
    stored_night.seal(lambda digest: None)
    assert "is damaged" in attempt("gate", "--recompute", stored_night.path, "--json").err


def test_an_arm_replaces_only_the_settings_that_it_names():
    shared = Launch(
        "m", "r", ("-tp", "4", "--max-num-seqs=16", "--no-async-scheduling"), {"A": "1", "B": "1"}
    )
    own = Launch(args=("--max-num-seqs", "32", "--async-scheduling"), env={"B": "2"})
    assert arms.over(own, shared) == Launch("m", "r", ("-tp", "4", *own.args), {"A": "1", "B": "2"})
    assert arms.over(Launch(), shared) == shared
    assert arms.over(Launch("other"), shared).revision is None


def test_an_arms_whole_flag_replaces_the_dotted_ones_and_its_dotted_one_changes_one_key():
    shared = Launch(args=("-sc.method=mtp", "-sc.num_speculative_tokens=3"))
    for own, meant in (
        ('--speculative-config={"num_speculative_tokens": 1}', {}),
        ("-sc.num_speculative_tokens=1", {"method": "mtp"}),
    ):
        flags = arms.over(Launch(args=(own,)), shared).serve_flags()
        assert flags.get("speculative-config") == meant | {"num_speculative_tokens": 1}


def test_a_time_of_day_is_the_next_one_for_a_deadline_and_the_last_one_for_history():
    now = datetime.now(timezone.utc)
    ahead, past = (times.parse("7:00Z", "--at", ahead=way) for way in (True, False))
    assert (past <= now < ahead, ahead - past, ahead.hour) == (True, timedelta(days=1), 7)
    assert times.utc(times.parse("2026-01-02 07:00+01:00", "--at", ahead=True)) == "2026-01-02T06:00:00Z"
    with pytest.raises(KilnError, match="--at takes a time such as"):
        times.parse("dawn", "--at", ahead=True)
