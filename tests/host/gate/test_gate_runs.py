"""Whole runs of `kiln gate` against a replay of a real vLLM: what is started when, and what cannot pass."""

import json
import time
from datetime import datetime
from pathlib import Path

import pytest

from kiln.system import times
from tests.host.gate.gate_site import digest, wait_for
from tests.host.gate.gate_site.fixtures import *  # noqa: F403
from tests.support.commands import attempt, kiln, refused, report

EVERY_GATE = "startup,fixed-work,accuracy,replay,long-context"
FASTER = "--speeds=[1.2,1.21,1.19]"


def statuses(result):
    return {gate["gate"]: gate["status"] for gate in result["gates"]}


def starts(site, new):
    """Since the deployment: N for the candidate, and o for the pinned release."""
    return "".join("N" if start == digest(new) else "o" for start in site.starts()[1:])


def pair(site, gates, flags="", **recorded):
    old, new = site.release("old"), site.release("own" if recorded else "new", flags, **recorded)
    site.pin(old, gates)
    return old, new


def test_a_better_image_passes_every_gate_with_six_loads_as_announced(vllm_site):
    site = vllm_site
    old, new = pair(site, EVERY_GATE, FASTER)
    site.plan["server"]["traces"] = 'mv traces "$KILN_FOLDER"'
    site.plan["replay"] = {"calls": "calls.jsonl"}
    site.plan["fixed-work"]["first_token_requests"] = 4
    _, estimate, _ = site.gate(new, "--estimate")
    assert (estimate["down"], estimate["loads"], estimate["measured"], starts(site, new)) == (
        True,
        6,
        False,
        "",
    )

    status, result, messages = site.gate(new)

    assert status == 0, (result, messages)
    assert starts(site, new) == "NoNoNo"
    assert site.serving() == digest(old)
    assert messages.index("production will be down for about") < messages.index("starting the candidate")
    assert result["reason"].startswith("every gate passed; fixed work is better: throughput, full load")
    for role in ("control", "candidate"):
        ranks = result["kernel_ms"][role]["decode"]
        assert [(each["experts"], each["other GEMMs"]) for each in ranks.values()] == [(1, 2), (1.001, 2.001)]
    assert report("gate", "--recompute", result["folder"]) == result
    later = site.gate(new, "--estimate")[1]
    assert later["measured"]
    assert later["seconds"] < estimate["seconds"]
    kiln("promote", "prod", new, "--ledger", site.ledger)


def test_an_estimate_says_whether_the_run_would_end_in_time(vllm_site):
    site = vllm_site
    _, new = pair(site, "command")
    site.plan |= {"command": {"run": "true", "timeout_s": 3600}, "estimate": {"load_s": 1200}}
    needed = 1200 + 3600 + 1.5 * 1200 + 5  # one load, the command, and what is kept for the pinned release
    assert site.gate(new, "--estimate")[1]["in_time"] is None
    for spare_s, words in ((1800, "it would end by"), (-1800, "it would NOT end by")):
        moment = times.utc(datetime.fromtimestamp(time.time() + needed + spare_s))
        status, estimate, _ = site.gate(new, "--estimate", "--back-by", moment)
        assert (status, estimate["back_by"], estimate["in_time"]) == (0, moment, spare_s > 0)
        assert estimate["spare_s"] == pytest.approx(spare_s, abs=200)
        options = ("--plan", site.folder / "plan.toml", "--ledger", site.ledger, "--back-by", moment)
        assert f"{words} {moment}" in kiln("gate", "prod", new, "--estimate", *options).out
    assert starts(site, new) == ""


def test_a_run_that_needs_no_server_leaves_production_alone(vllm_site):
    site = vllm_site
    site.pin(old := site.release("old"), "accuracy")
    site.plan["accuracy"]["neutral_patches"] = ["misspelt"]
    status, result, messages = site.gate(old)
    assert (status, statuses(result), starts(site, old)) == (0, {"accuracy": "not needed"}, "")
    assert "production is not touched" in messages
    assert "neutral_patches names misspelt, which is a patch of neither side" in messages


def test_the_calls_that_are_replayed_are_those_that_the_evidence_has_the_hash_of(vllm_site):
    site = vllm_site
    _, new = pair(site, "startup,replay")
    site.plan["replay"] = {"calls": "calls.jsonl"}
    site.plan["server"]["start"] = "echo half a line > calls.jsonl; sh server.sh start"
    status, result, messages = site.gate(new)
    assert status == 0, messages
    assert result["gates"][1]["summary"] == "2 calls with no error"


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        ("--speeds=[0.9,0.901,0.899]", "fixed-work: worse: throughput, full load"),
        # It is too noisy as well, but more starts could not save it.
        ("--wrong --speeds=[1,1.3,0.8]", "accuracy: score: 0.0% of 2 against the baseline's 100.0%"),
    ],
)
def test_a_slow_image_and_a_wrong_one_each_fail_for_that_reason(vllm_site, flags, reason):
    _, new = pair(vllm_site, "fixed-work,accuracy", flags)
    status, result, _ = vllm_site.gate(new)
    assert (status, starts(vllm_site, new)) == (1, "NoNoNo")
    assert result["reason"].startswith(reason)
    assert reason.partition(": ")[2] in refused("promote", "prod", new, "--ledger", vllm_site.ledger)


@pytest.mark.parametrize(
    ("extra_time_s", "order", "verdict"),
    [(7200, "NoNoNoNoNo", "no worse"), (0.001, "NoNoNo", "too noisy to say")],
)
def test_noisy_figures_get_more_starts_while_there_is_time(vllm_site, extra_time_s, order, verdict):
    _, new = pair(vllm_site, "fixed-work", "--speeds=[1.01,1.07,1.04,1.04,1.04]")
    vllm_site.plan["fixed-work"] |= {"extra_time_s": extra_time_s}
    _, result, _ = vllm_site.gate(new)
    assert starts(vllm_site, new) == order
    assert result["gates"][0]["summary"].startswith(verdict)


def test_work_that_compiled_a_kernel_is_timed_again(vllm_site):
    _, new = pair(vllm_site, "fixed-work", f"{FASTER} --compiles-at=10")  # after the warm-up
    status, result, messages = vllm_site.gate(new)
    assert (status, messages.count("full compiled a kernel")) == (0, 3)
    assert Path(result["folder"], "commands.jsonl").read_text().count("--seed=2") == 5 + 3


def test_a_profiler_that_gives_nothing_decides_nothing(vllm_site):
    _, new = pair(vllm_site, "fixed-work", FASTER)
    vllm_site.plan["server"]["traces"] = "echo no such pod; exit 1"
    status, result, _ = vllm_site.gate(new)
    assert (status, result["kernel_ms"], starts(vllm_site, new)) == (0, {}, "NoNoNo")
    assert (
        "Not recorded: server.traces exited with status 1: no such pod" in Path(result["report"]).read_text()
    )


def test_what_the_log_must_show_comes_from_the_candidates_target(vllm_site):
    target = {"name": "mine", "model": "m", "gpu": "g", "capability": 90, "memory": None}
    _, new = pair(vllm_site, "startup", target=target | {"log": {"": "SM90 decode GEMM in use"}})
    assert "no line of the log matches SM90 decode GEMM in use" in vllm_site.gate(new)[1]["reason"]
    (vllm_site.folder / "releases" / digest(new)).write_text("FLAGS=--log=default\n")
    assert vllm_site.gate(new)[0] == 0


@pytest.mark.parametrize(
    ("line", "kept"),
    [
        ("RuntimeError: CUDA error: an illegal memory access was encountered zebra", "CUDA error"),
        ("(Worker pid=9) INFO 12-25 04:05:27 [a.py:1] zebra: falling back to Marlin", "falling back"),
        (
            "(Worker pid=9) WARNING 12-25 04:05:27 [a.py:1] zebra is too hot",
            "matches 'too hot' of startup.forbid",
        ),
    ],
)
def test_the_log_of_a_replay_is_judged_before_it_is_withheld(vllm_site, line, kept):
    _, new = pair(vllm_site, "replay")
    vllm_site.plan |= {"replay": {"calls": "calls.jsonl"}, "startup": {"forbid": ["too hot"]}}
    (vllm_site.folder / "says").write_text(line)
    status, result, _ = vllm_site.gate(new)
    assert status == 1
    assert result["reason"].endswith(f"[withheld] {kept}")
    assert "zebra" not in "".join(path.read_text() for path in Path(result["folder"]).rglob("*.*"))
    assert json.loads(attempt("gate", "--recompute", result["folder"], "--json").out) == result


def test_a_reply_that_drips_for_ever_ends_at_the_time_out(vllm_site):
    old, new = pair(vllm_site, "replay", "--drips")
    vllm_site.plan["replay"] = {"calls": "calls.jsonl"}
    vllm_site.plan["server"]["work_timeout_s"] = 2
    status, result, _ = vllm_site.gate(new)
    assert (status, vllm_site.serving()) == (1, digest(old))
    assert "no answer (TimeoutError)" in result["reason"]


LAUNCH = ("--env", "LMCACHE_CACHE_KEY=two words", "--model-revision", "r2", "--serve-args=--seed=7")
PASSES_ALL_ON = 'EXTRA="--revision=$KILN_MODEL_REVISION $KILN_SERVE_ARGS" sh server.sh start'


@pytest.mark.parametrize(
    ("start", "unseen"),
    [
        (
            PASSES_ALL_ON.replace("sh server", "env -u LMCACHE_CACHE_KEY sh server"),
            "the variable LMCACHE_CACHE_KEY",
        ),
        (PASSES_ALL_ON.replace("$KILN_MODEL_REVISION", "r22"), "the revision r2"),
        (PASSES_ALL_ON.replace("$KILN_SERVE_ARGS", ""), "the argument --seed=7"),
    ],
    ids=range(3),  # the test's name is among the server's variables
)
def test_a_setting_that_the_server_does_not_show_gives_no_verdict(vllm_site, start, unseen):
    old, new = pair(vllm_site, "startup")
    vllm_site.plan["server"]["start"] = start
    status, result, messages = vllm_site.gate(new, *LAUNCH)
    assert (status, result, vllm_site.serving()) == (1, None, digest(old))
    assert f"the candidate does not show {unseen}" in messages
    assert "has not been through the gates" in refused("promote", "prod", new, "--ledger", vllm_site.ledger)


def test_settings_that_the_server_shows_are_pinned_with_it(vllm_site):
    _, new = pair(vllm_site, "startup")
    vllm_site.plan["server"]["start"] = PASSES_ALL_ON
    assert vllm_site.gate(new, *LAUNCH)[0] == 0
    assert vllm_site.gate(new, "--env=LMCACHE_CACHE_KEY=gated last")[0] == 0
    assert "several candidates" in refused("promote", "prod", new, "--ledger", vllm_site.ledger)
    pinned = report("promote", "prod", new, *LAUNCH, "--ledger", vllm_site.ledger)
    assert (pinned["env"], pinned["revision"]) == ({"LMCACHE_CACHE_KEY": "two words"}, "r2")


def test_a_secret_is_refused_before_production_is_stopped(vllm_site):
    _, new = pair(vllm_site, "startup")
    status, _, messages = vllm_site.gate(new, "--env", "AWS_SECRET_KEY=x")
    assert (status, starts(vllm_site, new)) == (2, "")
    assert "AWS_SECRET_KEY is a secret" in messages


def test_the_secrets_of_a_plans_commands_stay_out_of_the_evidence_whatever_prints_them(vllm_site):
    site, secrets = vllm_site, ["by-reference-1", "in-the-plan-2", "in-a-command-3"]
    _, new = pair(site, "command")
    site.plan["secrets"] = ["LOGIN"]
    site.plan["command"] = {"run": 'set -- --api-key in-the-plan-2; echo "$LOGIN, $2 and $LOGIN"'}
    site.plan["server"]["hardware"] = "MY_TOKEN=in-a-command-3; echo node $MY_TOKEN"
    assert "the variable LOGIN, which must be set" in site.gate(new)[2]
    site.environment["LOGIN"] = secrets[0]

    status, result, messages = site.gate(new)

    kept = "".join(path.read_text() for path in Path(result["folder"]).rglob("*.*")) + messages
    assert (status, [secret for secret in secrets if secret in kept]) == (0, [])
    assert "[key], [key] and [key]" in kept
    assert "command.run holds a secret" in messages


def test_a_second_run_is_refused_wherever_it_keeps_its_evidence_or_its_ledger(vllm_site, tmp_path):
    site = vllm_site
    _, new = pair(site, "command")
    site.plan["command"] = {"run": "touch begun; until [ -f go ]; do sleep 0.05; done"}
    first = site.begin_gate(new)
    wait_for((site.folder / "begun").exists)
    (tmp_path / "copy.jsonl").write_bytes(site.ledger.read_bytes())

    elsewhere = site.gate(new, "--evidence", tmp_path / "other")
    other_ledger = site.gate(new, "--ledger", tmp_path / "copy.jsonl")
    (site.folder / "go").touch()

    assert json.loads(first.communicate(timeout=300)[0])["passed"]
    assert "another `kiln gate prod` is running" in elsewhere[2]
    assert f"is using localhost:{site.port}" in other_ledger[2]
    assert starts(site, new) == "No"


def test_on_a_spare_node_nothing_of_production_is_stopped_or_started(vllm_site):
    site = vllm_site
    old, new = pair(site, "startup")
    site.plan["server"]["spare"] = True
    assert "server.identify finds a server up" in site.gate(new)[2]
    assert site.serving() == digest(old)

    site.script("stop")
    status, _, messages = site.gate(new)

    assert (status, starts(site, new), site.serving()) == (0, "N", None)
    assert "production is not touched" in messages
