"""The agent loop's workload and figures. tests/vllm plays it against vLLM's HTTP server."""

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
