"""Gate, promote and roll back: a real registry, llama.cpp with a small model, and vLLM's load generator."""

import json
import os
import signal
import subprocess
from pathlib import Path

import pytest

from kiln.build.setup import tools
from tests.host.gate.gate_site import CALLS, Site, digest, json_lines, wait_for
from tests.host.gate.gate_site.fixtures import *  # noqa: F403
from tests.support.commands import kiln, refused, report


def statuses(result):
    return {gate["gate"]: gate["status"] for gate in result["gates"]}


def pinned(site):
    return [json.loads(line) for line in site.ledger.read_text().splitlines() if '"image"' in line][-1]


def everything_in(folder):
    return "".join(path.read_text() for path in Path(folder).rglob("*") if path.is_file())


def test_a_faster_candidate_passes_every_gate_is_promoted_and_is_rolled_back(site):
    old, new = site.release("old", quirk="slow"), site.release("new")
    site.pin(old, "startup,fixed-work,accuracy,replay,long-context,command")
    # Margins so wide that the outcome does not hang on how quiet this machine is.
    site.plan["fixed-work"] |= {"starts": 7, "streams": 4, "margin": 0.99, "ttft_margin": 0.99}
    site.plan["agent-loop"] = {
        "agents": 2,
        "turns": 1,
        "history_tokens": [4, 8],
        "result_tokens": [2, 4],
        "output_tokens": 4,
    }
    site.plan["replay"] = {"calls": "calls.jsonl"}
    site.plan["command"] = {"run": 'echo "$KILN_MODEL at $OPENAI_BASE_URL"'}
    ledger = ("--ledger", site.ledger)
    assert "has not been through the gates" in refused("promote", "prod", new, *ledger)

    status, result, messages = site.gate(new)

    assert status == 0, (result, messages)
    assert list(statuses(result).values()) == ["passed"] * 6
    assert site.serving() == digest(old)
    order = "".join("N" if start == digest(new) else "o" for start in site.starts())
    assert order == "o" + "NoNoNoN" + "o"  # deployed; every gate on these starts; restored
    assert "agent loop" in [row["series"]["workload"] for row in result["gates"][1]["rows"]]
    folder = Path(result["folder"])
    assert (
        folder / "command/candidate/output.log"
    ).read_text() == f"small at http://127.0.0.1:{site.port}/v1\n"
    assert (folder / "commands.jsonl").read_text().count("--max-concurrency=4") == 7 * 2
    subprocess.run(["sha256sum", "--check", "--quiet", "SHA256SUMS"], cwd=folder, check=True)
    assert report("gate", "--recompute", folder) == result

    kiln("promote", "prod", new, *ledger)
    assert (pinned(site)["image"], pinned(site)["evidence"]["evidence"]) == (new, result["evidence"])
    history = site.ledger.read_text()
    kiln("promote", "prod", new, *ledger)
    assert site.ledger.read_text() == history
    site.deploy(new)

    kiln("rollback", "prod", *ledger)
    assert pinned(site)["image"] == old
    assert "was rolled back" in refused("promote", "prod", new, *ledger)
    assert "ungated" in kiln("status", "prod", *ledger).out
    site.deploy(pinned(site)["image"])
    assert site.serving() == digest(old)


def test_a_slowed_candidate_is_refused(site):
    old, slow = site.release("old"), site.release("slow", quirk="very_slow")
    site.pin(old, "fixed-work,long-context")
    site.plan["fixed-work"] |= {"streams": 4, "first_token_requests": 0}

    status, result, _ = site.gate(slow)

    assert status == 1
    assert list(statuses(result).values()) == ["failed", "not run"]
    assert result["gates"][0]["rows"][0]["change"] < -0.5  # it runs for an eighth of the time
    assert site.serving() == digest(old)
    assert "failed the fixed-work gate" in refused("promote", "prod", slow, "--ledger", site.ledger)
    assert pinned(site)["image"] == old


@pytest.mark.parametrize(
    ("fault", "gate", "reason"),
    [
        ({"flags": "--no-such-flag"}, "startup", "exited while starting"),
        ({"quirk": "dies_under_load"}, "fixed-work", "warm-up"),
    ],
)
def test_a_candidate_that_dies_is_refused(site, fault, gate, reason):
    old, dying = site.release("old"), site.release("dying", **fault)
    site.pin(old)

    status, result, _ = site.gate(dying)

    [failed] = [each for each in result["gates"] if each["status"] == "failed"]
    assert (status, failed["gate"]) == (1, gate)
    assert reason in failed["summary"]
    assert site.serving() == digest(old)
    assert f"failed the {gate} gate" in refused("promote", "prod", dying, "--ledger", site.ledger)


def test_the_images_python_load_generator_is_driven_and_read_too(site, podman, image, chat_model):
    old, new = site.release("old"), site.release("new")
    site.pin(old, "long-context")
    run = [
        *podman.command,
        "run",
        "--rm",
        *podman.run_options,
        "--network=host",
        "--http-proxy=false",
        "--env=VLLM_NO_USAGE_STATS",
    ]
    run += [f"--volume={chat_model}:{chat_model}:ro", "--entrypoint=vllm", podman.load(image())]
    site.plan["server"]["bench"] = [*run, "bench", "serve"]

    status, result, messages = site.gate(new)

    assert status == 0, (result, messages)
    raw = json.loads(Path(result["folder"], "long-context/candidate/long-context.json").read_text())
    assert raw["output_lens"] == [2] * 10


def test_an_interrupted_run_brings_the_pinned_release_back_and_resumes(site):
    old, new = site.release("old"), site.release("new")
    site.pin(old, "replay,command")
    site.plan["replay"] = {"calls": "calls.jsonl"}
    site.plan["command"] = {
        "run": "test -f go || { echo $$ > agent.new; mv agent.new agent; exec sleep 600; }"
    }
    replays = set()
    for ending in (signal.SIGINT, signal.SIGTERM, signal.SIGKILL):
        process = site.begin_gate(new)
        wait_for((site.folder / "agent").exists)
        assert site.serving() == digest(new)
        [folder] = (site.folder / "evidence").glob("prod-*")
        replays.add((folder / "replay/candidate/calls.json").stat().st_mtime_ns)

        os.killpg(process.pid, ending)  # the whole group, as a terminal does
        _, messages = process.communicate(timeout=300)  # its pipes close when the guard has finished

        assert process.returncode != 0
        assert "the pinned release is running again" in messages
        assert site.serving() == digest(old)
        agent = Path("/proc", (site.folder / "agent").read_text().strip(), "cmdline")
        assert not agent.exists() or not agent.read_text()
        (site.folder / "agent").unlink()
    promote = ("promote", "prod", new, "--ledger", site.ledger)
    assert "has not finished" in refused(*promote, "--evidence", folder)

    (site.folder / "go").touch()
    status, result, _ = site.gate(new)
    assert (status, result["folder"]) == (0, str(folder))
    assert replays == {(folder / "replay/candidate/calls.json").stat().st_mtime_ns}
    kiln(*promote)


def test_prompts_and_keys_stay_out_of_the_evidence_of_a_server_that_logs_them(site):
    key = "sk-the-sites-own-key"
    old, new = site.release("old"), site.release("new", flags=f"--verbose --api-key {key}")
    site.pin(old, "replay,long-context,command")
    site.environment["VLLM_API_KEY"] = key
    refused_call = {"messages": [{"role": "user", "content": {"zebra-quartz": 1}}]}
    (site.folder / "calls.jsonl").write_text(json_lines([*CALLS, refused_call]))
    site.plan["replay"] = {"calls": "calls.jsonl"}
    site.plan["command"] = {"run": 'echo "$OPENAI_API_KEY"; cp server.log seen.log; exit 3'}

    status, result, messages = site.gate(new)
    assert (status, result["gates"][0]["summary"]) == (1, "errors: 1 in 3 calls (line 3, HTTP 400)")

    (site.folder / "calls.jsonl").write_text(json_lines(CALLS))
    status, result, more = site.gate(new)
    assert list(statuses(result).values()) == ["passed", "passed", "failed"]
    assert result["gates"][2]["summary"].startswith("exit status: 3")

    assert "zebra-quartz" in (site.folder / "seen.log").read_text()
    kept = everything_in(site.folder / "evidence") + messages + more
    assert "server is listening" in kept
    assert [secret for secret in ("zebra", "sk-recorded-key", key) if secret in kept] == []


def test_a_server_of_another_digest_is_never_measured(site):
    old, new = site.release("old"), site.release("new")
    site.pin(old, "startup")
    site.plan["server"]["start"] = f"KILN_DIGEST={digest(old)} sh server.sh start"

    status, result, messages = site.gate(new)

    assert (status, result) == (1, None)
    assert f"should be the candidate, {digest(new)}, but is {digest(old)}" in messages
    assert site.serving() == digest(old)


def test_a_server_that_outlives_its_stop_command_is_never_measured(site):
    old, new = site.release("old"), site.release("new")
    site.pin(old, "startup")
    site.plan["server"] |= {"stop": "true", "start_timeout_s": 1}

    status, result, messages = site.gate(new)

    assert (status, result) == (1, None)
    assert "a server still answers at" in messages
    assert site.starts() == [digest(old)]


def test_servers_that_run_side_by_side_are_neither_started_nor_stopped(site, gate_registry, chat_model):
    beside = Site(site.folder / "candidate", gate_registry, tools.find("llama-server"), chat_model, [])
    old, new = site.release("old"), beside.release("new")
    site.pin(old, "command")
    there = 'if [ "$KILN_ROLE" = candidate ]; then cd candidate; fi; '
    site.plan["command"] = {"run": 'echo "$OPENAI_BASE_URL"'}
    site.plan["server"] = {
        "runtime": "running",
        "url": site.plan["server"]["url"],
        "candidate_url": beside.plan["server"]["url"],
        "identify": there + "sh server.sh identify",
        "logs": there + "cat server.log",
    }
    assert "server.identify finds no candidate" in site.gate(new)[2]

    try:
        beside.deploy(new)
        status, result, _ = site.gate(new)
    finally:
        beside.script("stop")

    assert status == 0
    assert f":{beside.port}/v1" in Path(result["folder"], "command/candidate/output.log").read_text()
    assert (site.starts(), beside.starts()) == ([digest(old)], [digest(new)])


def test_a_failure_to_bring_the_pinned_release_back_fails_the_command(site):
    old, new = site.release("old"), site.release("new")
    site.pin(old, "command")
    site.plan["command"] = {"run": "true"}
    site.plan["server"]["restore"] = "echo no GPU left; exit 1"

    status, result, messages = site.gate(new)

    assert (status, result["passed"]) == (1, True)
    assert (
        "COULD NOT BRING THE PINNED RELEASE BACK: server.restore exited with status 1: no GPU left"
        in messages
    )


def test_bad_input_is_named_before_the_pinned_release_is_stopped(site):
    old, new = site.release("old"), site.release("new")
    site.pin(old)
    good = site.plan
    for change, message in [
        ({"accuracy": {}}, "the accuracy gate needs accuracy.questions"),
        ({"replay": {"calls": "questions.jsonl"}}, 'questions.jsonl, line 1: a call needs "messages"'),
        ({"replay": {"calls": "absent.jsonl"}}, "absent.jsonl: No such file"),
        (
            {"arms": [{"name": "a"}, {"name": "b"}]},
            "the arms a and b have the same image, settings and weights",
        ),
    ]:
        site.plan = good | change
        status, _, messages = site.gate(new)
        assert (status, message in messages) == (1, True), messages
    assert site.starts() == [digest(old)]
