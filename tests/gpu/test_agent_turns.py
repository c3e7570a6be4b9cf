"""Agents' turns on `default`, from an empty cache with every compiler refused, on one rank and on four."""

import pytest

from kiln.formats import server_log
from kiln.gate.measure import agent_loop
from kiln.gate.measure.api import Api
from kiln.gate.plan import plan_file
from kiln_vllm import facts
from kiln_vllm.selftest import answers, numbers
from kiln_vllm.selftest.reference import Reference
from tests.gpu.support import reported
from tests.gpu.support.gpu_server import distance, next_token, serve, small_glm, strict

pytestmark = pytest.mark.skipif(
    "KILN_GRAPH_ATTENTION" not in facts.read().env, reason="needs the default arm"
)

# Longer than the indexer's choice, and than any graph.
HISTORY = 3072


@pytest.fixture(scope="module", params=[1, 4])
def ranks(request):
    return request.param


@pytest.fixture(scope="module")
def server(ranks, tmp_path_factory):
    folder = tmp_path_factory.mktemp("turns")
    args = ["--served-model-name=glm", "--enable-prompt-tokens-details"]
    with serve(small_glm(ranks), folder / "server.log", args, strict(folder), ranks) as running:
        yield running


def test_log_probabilities_are_those_of_float32(server, ranks, record_property):
    reference = Reference(small_glm(ranks), fp8_indexer=True)
    finding = answers.check_numbers(answers.samples(server), reference, answers.BF16_ERROR)
    record_property("error", finding.detail)
    assert finding.status == "ok", finding.detail


def test_a_result_in_a_graph_among_decoding_requests_gives_the_whole_prompts_logits(server, record_property):
    # The last two are cut into two graphs and three.
    history, another, *results = numbers.prompts([HISTORY, HISTORY, 30, 200, 256, 800, 1500, 2500], seed=0)
    wholes = [next_token(server, history + result, f"whole {len(result)}")[0] for result in results]
    next_token(server, history, "turns")
    others = {"prompt": numbers.prompts([100] * 9, seed=1), "max_tokens": 4000, "ignore_eos": True}
    next(decoding := server.stream("/v1/completions", **others))
    turns = [next_token(server, history + result, "turns") for result in results]
    decoding.close()

    assert {"graph-attention", "graph-steps"} <= reported.active(server.log())
    assert min(cached for _, cached in turns) >= HISTORY - 128
    errors = [distance(turn, whole) for (turn, _), whole in zip(turns, wholes, strict=True)]
    record_property("rms", errors)
    # One token in fifty has a close choice of experts that rounding decides.
    assert numbers.rms(errors) < answers.BF16_ERROR
    # The history does matter to these logits.
    assert not distance(next_token(server, another + results[0], "turns")[0], wholes[0]) < answers.BF16_ERROR


def test_the_agent_loop_runs_no_compiler(server):
    # Four ranks on one GPU would take minutes over the benchmark's histories.
    loop = {"turns": 2, "history_tokens": [2000, 9000], "output_tokens": 24}
    plan = plan_file.from_table({"agent-loop": loop}, "plan")
    for script in agent_loop.scripts(plan):
        played = agent_loop.play(Api(server.url, 600), "glm", plan.fixed_work, script, "loop")
        assert [call for call in played["calls"] if call["error"]] == []
    assert server_log.COMPILING not in server.log()
    assert server_log.faults(server.log()) == []
