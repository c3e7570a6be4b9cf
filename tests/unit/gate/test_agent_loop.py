"""The agent loop's work and figures. tests/vllm plays it against vLLM's HTTP server."""

from itertools import pairwise

from kiln.gate.evidence import Folder
from kiln.gate.measure import agent_loop
from kiln.gate.plan import plan_file


def conversations(seed=1, **loop):
    """Each agent's requests, its history first."""
    plan = plan_file.from_table({"fixed-work": {"seed": seed}, "agent-loop": loop}, "plan")
    return [history + turns for history, turns in zip(*agent_loop.scripts(plan), strict=True)]


def lengths(agents):
    return [(len(new) - len(old), reply) for agent in agents for (old, _), (new, reply) in pairwise(agent)]


def test_the_default_loop_spans_its_ranges_and_each_turn_extends_the_last():
    agents = conversations()
    results, replies = zip(*lengths(agents), strict=True)
    assert [len(agent[0][0]) for agent in agents[::9]] == [20_000, 100_000]
    assert (len(results), min(results), max(results)) == (40, 50, 4000)
    assert sum(replies) == 40 * 320
    assert all(new[: len(old)] == old for agent in agents for (old, _), (new, _) in pairwise(agent))


def test_a_seed_changes_only_the_results_tokens():
    first, again, other = (conversations(seed, history_tokens=[50, 90]) for seed in (1, 1, 2))
    assert first == again != other
    assert lengths(first) == lengths(other)
    assert [agent[0] for agent in first] == [agent[0] for agent in other]


def test_the_figures_are_medians_of_the_calls_that_have_them(tmp_path):
    counts = {"agent": 3, "prompt_tokens": 9, "cached_tokens": None, "output_tokens": 10, "error": None}
    waits = [(0.1, 0.01), (0.2, None), (0.6, 0.03)]
    calls = [counts | {"first_token_s": first, "longest_gap_s": gap} for first, gap in waits]
    folder = Folder(tmp_path)
    folder.write_json("loop.json", {"schema": 1, "seconds": 2, "calls": calls})
    for moment in ("before", "after"):
        folder.write_text(f"loop.{moment}.prom", "")
    result = agent_loop.read(folder, "loop")
    assert (result.throughput, result.ttft_ms, result.stall_ms) == (15, 200, 20)
