"""Nights of several arms, against a replay of a real vLLM."""

import json
import shlex
import time
from datetime import datetime
from pathlib import Path

from kiln.system import times
from tests.host.gate.gate_site import digest
from tests.host.gate.gate_site.fixtures import *  # noqa: F403
from tests.support import oci
from tests.support.commands import kiln, refused, report


def arm(name, speed, **more):
    return {"name": name, "env": {"SPEED": str(speed)}, **more}


def endings(result):
    return [(each["name"], each["status"], each["stage"]) for each in result["arms"]]


def test_five_arms_are_ranked_in_twelve_loads_and_the_winner_is_pinned_as_it_ran(vllm_site):
    site, ledger = vllm_site, ("--ledger", vllm_site.ledger)
    old, new = site.release("old"), site.release("new", moe=b"other code")
    site.pin(old, "startup,fixed-work")
    kiln("pin", "prod", old, "--env=SITE=kept", *ledger)
    site.plan["arms"] = [
        arm("slow", 0.9),
        arm("close", 1.19),
        arm("crashes", "never", image=new),
        arm("fast", 1.2, image=new),
        arm("slower", 0.8),
    ]
    assert site.gate(None, "--estimate")[1]["loads"] == 12

    status, result, messages = site.gate(None)

    assert status == 0, (result, messages)
    assert (len(site.starts()[1:]), site.serving()) == (12, digest(old))
    assert endings(result) == [
        ("fast", "won", "gates"),
        ("close", "not confirmed", "screening"),
        ("slow", "lost", "screening"),
        ("slower", "lost", "screening"),
        ("crashes", "failed", "screening"),
    ]
    assert result["reason"].endswith(
        "is better than the baseline. It cannot be told apart from the arm close"
    )
    fast, close, *_ = result["arms"]
    assert (fast["measured_in"], fast["starts"], close["measured_in"]) == ("gates", 3, "screening")
    assert fast["low"] < 0.2 < fast["high"] < close["high"]
    assert ["kernel", "marlin_moe", "changed, in _marlin_moe.so"] in fast["differences"]
    assert close["differences"] == [["variable", "SPEED", "added: 1.19"]]
    again = report("gate", "--recompute", result["folder"], *ledger)
    assert again | {"promote": ""} == result | {"promote": ""}
    assert "--arm close` gates it alone" in refused("promote", "prod", "--arm=close", *ledger)
    assert "failed at the stage screening" in refused("promote", "prod", "--arm=crashes", *ledger)
    assert "the latest has slow, close" in refused("promote", "prod", "--arm=fastest", *ledger)

    site.plan |= {"gates": ["startup"], "arms": [arm("fast", 0.9), arm("unused", 2)]}
    _, later, messages = site.gate(None, "--arm=fast")
    assert "the arm fast was tried before, in prod-arms-1 (lost)" in messages
    assert [(each["arm"], each["same_as"]) for each in later["earlier"]][1:3] == [
        ("close", None),
        ("slow", "fast"),
    ]
    assert "the name of several candidates" in refused("promote", "prod", "--arm=fast", *ledger)

    pinned = report(*shlex.split(result["promote"])[1:], "--evidence", result["folder"])
    assert (pinned["image"], pinned["env"]) == (new, {"SITE": "kept", "SPEED": "1.2"})


def test_an_arm_with_no_revision_is_not_taken_for_one_that_has_one(vllm_site):
    site, ledger = vllm_site, ("--ledger", vllm_site.ledger)
    site.pin(site.release("old"), "startup")
    site.plan["server"]["start"] = 'EXTRA="--revision=$KILN_MODEL_REVISION" sh server.sh start'
    site.plan["arms"] = [{"name": "plain"}, {"name": "revised", "model_revision": "r2"}]
    new = site.release("new")
    assert [site.gate(new, "--arm", name)[0] for name in ("plain", "revised")] == [0, 0]
    assert report("promote", "prod", "--arm=plain", *ledger)["revision"] is None

    del site.plan["arms"][0]
    assert "no arm would run on --model-revision" in site.gate(new, "--model-revision=r3")[2]


def with_experts(site, name, microseconds, status=0, flags=""):
    """A release with a build of the MoE kernels of its own, and what their benchmark says in it."""
    library = {"path": f"{oci.SITE}/kiln_kernels/_moe.so", "sha256": oci.sha256(f"{microseconds}".encode())}
    image = site.release(f"{name} experts", flags, gpu_code={"libraries": [library]})
    results = [{"tokens": tokens, "us": {"kiln": microseconds, "marlin": 160.0}} for tokens in (4, 40)]
    (site.folder / "jobs").mkdir(exist_ok=True)
    written = shlex.quote(json.dumps({"schema": 1, "results": results}, indent=1))
    (site.folder / "jobs" / digest(image)).write_text(f"echo {written} > $OUT/moe.json; exit {status}")
    return image


def test_bad_kernels_cost_no_load_and_a_wrong_leader_gives_way_to_the_next(vllm_site):
    site = vllm_site
    site.pin(with_experts(site, "old", 100), "accuracy")
    site.plan["arms"] = [
        arm("slow-kernel", 2, image=with_experts(site, "slow", 120)),
        arm("inexact", 2, image=with_experts(site, "inexact", 80, status=1)),
        arm("second", 1.1, image=with_experts(site, "second", 90)),
        arm("wrong", 1.3, image=with_experts(site, "wrong", 90, flags="--wrong")),
    ]
    (site.folder / "python3").write_text('#!/bin/sh\nmkdir -p $OUT; . "./jobs/$KILN_DIGEST"')
    (site.folder / "python3").chmod(0o755)
    in_folder = 'echo "$KILN_COMMAND" | sed s,/tmp/kiln-kernels,out,g'
    site.plan["server"]["job"] = f'export OUT=out PATH=.:$PATH; eval "$({in_folder})"'

    status, result, messages = site.gate(None)

    assert status == 0, (result, messages)
    assert endings(result) == [
        ("second", "won", "gates"),
        ("wrong", "failed", "accuracy"),
        ("slow-kernel", "failed", "kernels"),
        ("inexact", "failed", "kernels"),
    ]
    assert result["arms"][2]["reason"] == "its moe kernels take 20% longer than the baseline's"
    assert messages.count("kernels/moe-") == 4  # two arms share a build
    assert not {digest(each["image"]) for each in site.plan["arms"][:2]} & set(site.starts())
    runs = (Path(result["folder"], "arms", name, "run.json") for name in ("wrong", "second"))
    assert [round(json.loads(run.read_text())["share"], 2) for run in runs] == [0.67, 0.33]


def test_a_night_stops_in_time_with_its_ranking_and_goes_on_later(vllm_site):
    site = vllm_site
    site.pin(old := site.release("old"), "command")
    site.plan |= {"arms": [arm("only", 1.1)], "command": {"run": "test -f go || exec sleep 600"}}
    assert (
        "is too soon" in site.gate(None, "--back-by", times.utc(datetime.fromtimestamp(time.time() + 60)))[2]
    )
    assert len(site.starts()) == 1

    site.plan["estimate"] = {"load_s": 0}
    # The alarm may ring in any step. On a busy machine even the set-up may outlast the first of these.
    for seconds in (9, 20, 60):
        status, result, messages = site.gate(
            None, "--back-by", times.utc(datetime.fromtimestamp(time.time() + seconds))
        )
        if result:
            break

    assert (status, result["finished"], site.serving()) == (1, False, digest(old)), messages
    assert "the run was cut short" in Path(result["report"]).read_text()
    assert "the run was cut short" in refused("promote", "prod", "--arm=only", "--ledger", site.ledger)
    (site.folder / "go").touch()
    status, resumed, _ = site.gate(None)
    assert (status, resumed["folder"], resumed["winner"]) == (0, result["folder"], "only")
