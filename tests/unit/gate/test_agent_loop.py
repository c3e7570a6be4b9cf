"""The agent loop's workload and figures. tests/vllm plays it against vLLM's HTTP server."""

import importlib
import runpy
import subprocess
import sys
from collections import Counter
from pathlib import Path
from unittest import mock

import pytest

from kiln.errors import KilnError
from kiln.gate.measure.agent_loop import Workload, summary


def lengths(agents):
    return [[(len(turn.result), turn.output_tokens) for turn in agent.turns] for agent in agents]


def test_the_default_workload_spans_its_ranges():
    agents = Workload().script()
    results, replies = zip(*(turn for turns in lengths(agents) for turn in turns), strict=True)
    assert [len(agent.history) for agent in agents[::9]] == [20_000, 100_000]
    assert (len(results), min(results), max(results)) == (40, 50, 4000)
    assert sum(replies) == 40 * 320


def test_a_seed_changes_only_the_results_tokens():
    first, again, other = (Workload(max_history=20_000, seed=seed).script() for seed in (1, 1, 2))
    assert first == again
    assert lengths(first) == lengths(other)
    assert [agent.history for agent in first] == [agent.history for agent in other]
    assert first[0].turns[0].result != other[0].turns[0].result


def test_a_short_warm_up_has_the_same_histories_and_so_evicts_none():
    whole, brief = (Workload(max_history=20_000, turns=turns).script() for turns in (4, 1))
    assert [agent.history for agent in whole] == [agent.history for agent in brief]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"agents": 0}, "agents must be at least 1, not 0"),
        ({"max_history": 5}, "min_history, 20000, is over max_history, 5"),
        ({"temperature": float("nan")}, "temperature must be 0 or more"),
        ({"top_p": 0}, "top_p must be over 0"),
    ],
)
def test_a_workload_that_cannot_run_is_refused(changes, message):
    with pytest.raises(KilnError, match=message):
        Workload(**changes)


def test_failed_calls_are_named_and_enter_no_figure():
    def call(first, gap, error=None):
        return {"agent": 3, "output_tokens": 10, "first_token_s": first, "longest_gap_s": gap, "error": error}

    calls = [call(0.1, 0.01), call(0.2, None), call(0.6, 0.03), call(9, 9, "the reply broke off")]
    assert summary({"schema": 1, "seconds": 2, "calls": calls}) == {
        "errors": ["agent 3: the reply broke off"],
        "output_tokens": 30,
        "tokens_per_s": 15,
        "median_first_token_ms": 200,
        "longest_first_token_ms": 600,
        "median_stall_ms": 20,
        "longest_stall_ms": 30,
    }


def test_the_benchmark_names_a_bad_size():
    script = Path(__file__).parents[3] / "benchmarks/agent_loop.py"
    command = [sys.executable, script, "a=http://127.0.0.1:1", "--max-result=5"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 2 and "min_result, 50, is over max_result, 5" in done.stderr


def test_the_benchmark_tells_tokens_loaded_from_the_host_from_those_computed(monkeypatch):
    benchmarks = Path(__file__).parents[3] / "benchmarks"
    monkeypatch.syspath_prepend(benchmarks)
    script = runpy.run_path(str(benchmarks / "agent_loop.py"))
    agents, server = script["agents"], mock.Mock()
    hits = Counter(prefix_cache_hits_total=300, external_prefix_cache_hits_total=600, num_requests_running=9)
    server.metrics.side_effect = [Counter(), hits, hits]
    monkeypatch.setattr(agents.agent_loop, "run", lambda *_, **__: {"calls": [{"prompt_tokens": 1000}]})
    monkeypatch.setattr(agents, "checked", lambda *_: dict.fromkeys([*script["SPEEDS"], "output_tokens"], 1))
    monkeypatch.setattr(agents, "first_token_ms", lambda *_: 1)
    monkeypatch.setattr(agents.timing, "decoding", mock.MagicMock())
    report = script["markdown"](
        {"baseline": "a", "arms": {"a": [agents.measure(server, script["Workload"]())]}}
    )
    assert "| prompt tokens computed | prompt tokens loaded from the host |" in report
    assert "| a | 1 | 1 | 100 | 600 | 0 |" in report


def test_the_benchmark_gathers_arms_that_ran_one_after_another(monkeypatch, capsys, tmp_path):
    monkeypatch.syspath_prepend(Path(__file__).parents[3] / "benchmarks")
    script, keep = importlib.import_module("agent_loop"), tmp_path / "kept.json"
    monkeypatch.setattr(script.agents, "prepare", mock.Mock())

    def run(name, figure, *options):
        figures = dict.fromkeys([*script.SPEEDS, *script.WORK], figure)
        monkeypatch.setattr(script.agents, "measure", lambda *_: figures)
        monkeypatch.setattr(sys, "argv", ["", f"{name}=http://127.0.0.1:1", f"--keep={keep}", *options])
        script.main()
        return capsys.readouterr().out

    run("stock", 200)
    assert "| default | 300 (1.50x) | 300 (0.67x) |" in run("default", 300)
    before = keep.read_bytes()
    with pytest.raises(SystemExit, match="another model, GPU or options"):
        run("other", 400, "--turns=1")
    assert keep.read_bytes() == before
