"""The traces' sample, plan keys and report. tests/vllm plays them against vLLM's HTTP server."""

import importlib
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from kiln.errors import KilnError
from kiln.gate.evidence import Evidence
from kiln.gate.gates import replay
from kiln.gate.measure.metrics import Gain
from kiln.gate.measure.traces import lengths
from kiln.gate.plan import plan_file

ROOT = Path(__file__).parents[3]


def test_the_sample_is_like_the_whole_and_overflows_the_real_cache():
    agents, whole = lengths.sample(10), [turn for trace in lengths.traces() for turn in trace[1:]]
    found = lengths.statistics([turn for agent in agents for turn in agent.turns])
    assert found == pytest.approx(lengths.statistics(whole), rel=0.06)
    assert sum(agent.past[-1].prompt for agent in agents) > 800_000


def test_more_agents_than_there_are_traces_are_refused():
    with pytest.raises(KilnError, match="traces write 2,500 tokens"):
        lengths.sample(84)


def test_the_sample_of_a_plan_with_traces_still_reads():
    plan = plan_file.load(ROOT / "tests/samples/plan-3.toml")
    assert (plan.chosen_gates([]), plan.replay.trace_scale, plan.replay.streams) == (["replay"], 0.5, 6)


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({"traces": True, "calls": "calls.jsonl"}, "not both"),
        ({"traces": True, "trace_scale": 0}, "above 0"),
        ({"trace_scale": 0.5}, "has no use"),
    ],
)
def test_keys_that_disagree_are_refused(table, message):
    with pytest.raises(KilnError, match=message):
        plan_file.from_table({"replay": table}, "plan")


def test_on_the_traces_an_error_fails_the_gate_and_a_preemption_does_not(tmp_path):
    folder = Path(shutil.copytree(ROOT / "tests/samples/evidence-2", tmp_path / "copy"))
    run, step = json.loads((folder / "run.json").read_text()), folder / "replay/candidate"
    run["plan"]["replay"] = {"traces": True}
    (folder / "run.json").write_text(json.dumps(run))
    for name, count in (("before", 0), ("after", 3)):
        (step / f"replay.{name}.prom").write_text(f"vllm:num_preemptions_total {count}\n")
    for error, status in ((None, "passed"), ("HTTP 500", "failed")):
        (step / "calls.json").write_text(json.dumps([{"agent": 4, "error": error}]))
        assert replay.judge(Evidence(folder)).status == status
    assert "agent 4, HTTP 500" in replay.judge(Evidence(folder)).summary


def test_the_benchmark_compares_arms_and_ways_and_tells_where_the_time_went(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    turns = importlib.import_module("decode.turns")

    def figures(seconds, metrics):
        call = {"error": None, "asked_tokens": 30, "output_tokens": 30, "prompt_tokens": 900}
        call |= {"cached_tokens": 800, "longest_gap_s": 0.1, "paused_s": 0.5, "seconds": 3}
        run = {"seconds": seconds, "calls": [call | {"first_token_s": first} for first in (1, 1, 2, 4)]}
        after = {f"vllm:request_{phase}_time_seconds_sum": value for phase, value in metrics.items()}
        return turns.figures(run, Gain(dict.fromkeys(after, 0), after))

    chat = {"peer": figures(12, {}), "ours": figures(6, {"queue": 2, "prefill": 5})}
    report = turns.markdown({"room": {"chat:0": chat, "tokens:0": {"ours": figures(3, {})}}}, 4)
    assert "| ours | 40 (2.00x) | 20 (2.00x) | 1,000 (1.00x) | 4,000 (1.00x) |" in report
    assert "| room, tokens:0, ours | 0.500 |" in report
    assert "| room, chat:0, ours | 500 | 2,000 | 500 | 1,250 | 250 | 1,000 |" in report
    assert "| room, chat:0, peer | 4 | 3,600 | 400 | unknown |" in report
    assert "| peer, cut off at --limit |" in turns.markdown({"room": {"chat:0": chat}}, 5)


def test_the_benchmark_goes_on_past_a_server_that_does_not_start(tmp_path):
    arms = [
        f"{name}={sys.executable} -c 'import sys; print(*sys.argv)' {{{name}}}" for name in ("vllm", "sglang")
    ]
    command = [sys.executable, ROOT / "benchmarks/traces.py", f"--out={tmp_path}", *arms]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 1 and done.stderr.count("failed: it exited while starting") == 2
    assert f"--num-gpu-blocks-override={550_000 // 64} " in (tmp_path / "vllm.overflow.log").read_text()
    assert "--max-total-tokens=550000 " in (tmp_path / "sglang.overflow.log").read_text()
