"""The small GLM, served over HTTP by the image's entry point with its profile at TP1."""

import json
import re
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from kiln_vllm.selftest.answers import CHAT, QUESTION, WEATHER, fits_schema
from kiln_vllm.small_glm.design import SHAPES
from kiln_vllm.small_glm.tokenizer import build_tokenizer
from tests.gpu.support.gpu_server import serve, small_glm

DESIGN = SHAPES["nvfp4"].cut(1, of=4)
DEFAULT_BUDGET = 21
THINK_END, VALUE_END = map(build_tokenizer(DESIGN.vocabulary).token_to_id, ["</think>", "</arg_value>"])


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("serving")
    args = [f"--override-generation-config={json.dumps({'thinking_token_budget': DEFAULT_BUDGET})}"]
    # Only at this level does vLLM name each graph. test_draft_arms.py has the quantized draft.
    env = {"VLLM_LOGGING_LEVEL": "DEBUG", "KILN_DRAFT_NVFP4": "0"}
    with serve(small_glm(1), folder / "server.log", args, env) as running:
        yield running


def test_attention_is_sparse_flash_attention(server):
    layers = re.findall(r"attention +\| +(\d+) \| FLASH_ATTN_MLA_SPARSE ", server.log())
    assert layers == [str(DESIGN.layers), "1"]  # the target's, then the draft's


def test_experts_load_through_our_marlin(server):
    # kiln's decode kernel is a subclass of Marlin's experts, and leaves prefill to them.
    assert len(re.findall(r"moe +\| +\d+ \| (?:Marlin|Sm90\w*)Experts \[w=nvfp4", server.log())) == 1
    assert "Using Marlin compiled for sm_90" in server.log()


def test_the_drafts_bf16_experts_run_on_triton_with_our_tiles(server):
    assert re.search(r"moe +\| +1 \| TritonExperts", server.log())
    assert "Using kiln's Triton tiles for 168 BF16 experts of width 512" in server.log()


def test_target_and_draft_graphs_cover_every_count_to_ten_requests(server):
    target, _, draft = server.log().partition("Capturing autoregressive speculator")
    for log in (target, draft):
        sizes = {int(size) for size in re.findall(r"CG Capture: mode=FULL,.*?num_tokens=(\d+)", log)}
        assert sizes >= set(range(4, 41, 4))


def test_ten_requests_generate_and_some_drafts_are_accepted(server):
    names = ["spec_decode_num_accepted_tokens", "spec_decode_num_draft_tokens"]
    before = [server.counter(name) for name in names]
    prompts = [list(range(1000 + 200 * number, 1200 + 200 * number)) for number in range(10)]
    reply = server.post(
        "/v1/completions", prompt=prompts, max_tokens=64, temperature=0, return_token_ids=True
    )
    accepted, drafted = (server.counter(name) - start for name, start in zip(names, before, strict=True))

    assert [len(choice["token_ids"]) for choice in reply["choices"]] == [64] * 10
    # Chance agreement is one in 38,720, so either model going wrong brings this to nothing.
    assert 0.005 < accepted / drafted < 0.98


@pytest.mark.parametrize("budget", [None, 0, 1, 6, 7, 8, 9, 40])
def test_thinking_stops_at_the_budget(server, budget):
    own = {} if budget is None else {"thinking_token_budget": budget}
    reply = server.post(
        CHAT, messages=QUESTION, max_tokens=60, top_p=0.95, seed=0, return_token_ids=True, **own
    )
    [choice] = reply["choices"]
    assert choice["token_ids"].index(THINK_END) == (DEFAULT_BUDGET if budget is None else budget)
    assert choice["message"]["content"]


def test_responses_take_the_default_budget(server):
    reply = server.post("/v1/responses", input="what is the weather", max_output_tokens=60)
    assert reply["usage"]["output_tokens_details"]["reasoning_tokens"] == DEFAULT_BUDGET


def test_with_the_budget_lifted_the_model_thinks_on(server):
    reply = server.post(
        CHAT, messages=QUESTION, max_tokens=60, thinking_token_budget=-1, return_token_ids=True
    )
    assert THINK_END not in reply["choices"][0]["token_ids"]


@pytest.mark.parametrize("tool_choice", ["required", {"type": "function", "function": {"name": "weather"}}])
def test_tool_calls_fit_their_schema_wherever_in_a_draft_thinking_ends(server, tool_choice):
    def call(budget):
        options = {"tools": [WEATHER], "tool_choice": tool_choice, "thinking_token_budget": budget}
        return server.post(CHAT, messages=QUESTION, max_tokens=300, top_p=0.95, seed=budget, **options)

    drafts = server.counter("spec_decode_num_drafts")
    with ThreadPoolExecutor(10) as pool:
        replies = list(pool.map(call, range(4, 14)))

    assert server.counter("spec_decode_num_drafts") > drafts
    for reply in replies:
        [choice] = reply["choices"]
        assert choice["finish_reason"] != "length"
        assert choice["message"]["tool_calls"]
        for tool_call in choice["message"]["tool_calls"]:
            assert fits_schema(**tool_call["function"])


def test_a_streamed_tool_call_fits_its_schema(server):
    options = {"tools": [WEATHER], "tool_choice": "required", "temperature": 0}
    choices = [
        chunk["choices"][0] for chunk in server.stream(CHAT, messages=QUESTION, max_tokens=300, **options)
    ]
    parts = [call["function"] for choice in choices for call in choice["delta"].get("tool_calls") or []]

    assert choices[-1]["finish_reason"] == "tool_calls"
    assert fits_schema(*("".join(part.get(key) or "" for part in parts) for key in ("name", "arguments")))


def test_a_tool_call_cut_off_by_the_token_limit_is_not_completed(server):
    options = {"messages": QUESTION, "tools": [WEATHER], "tool_choice": "required", "temperature": 0}
    options["thinking_token_budget"] = 0
    [whole] = server.post(CHAT, max_tokens=300, return_token_ids=True, **options)["choices"]
    limit = whole["token_ids"].index(VALUE_END) + 1  # the first of two arguments, and no more

    [cut] = server.post(CHAT, max_tokens=limit, **options)["choices"]
    assert cut["finish_reason"] == "length"
    [call] = cut["message"]["tool_calls"]
    with pytest.raises(json.JSONDecodeError):
        json.loads(call["function"]["arguments"])
    *_, last = server.stream(CHAT, max_tokens=limit, **options)
    assert last["choices"][0]["finish_reason"] == "length"


def test_the_decode_benchmark_finds_a_server_in_agreement_with_itself(server):
    script = Path(__file__).parents[2] / "benchmarks/decode_step.py"
    arms = [f"one={server.url}", f"other={server.url}"]
    command = [
        sys.executable,
        script,
        *arms,
        "--requests",
        "4",
        "--rounds",
        "1",
        "--context",
        "256",
        "--json",
    ]
    other = json.loads(subprocess.check_output(command))["arms"]["other"]

    [[milliseconds]], [error] = other["step_ms"], other["logit_error"]
    assert milliseconds > 0
    assert error["positions"] > 50
    assert error["rms"] < 0.2  # the logits' spread is 4


def test_a_long_streamed_reply_finishes_across_sigterm(server):
    """It ends the server, so it comes last."""
    options = {"max_tokens": 3000, "ignore_eos": True, "stream_options": {"include_usage": True}}
    chunks = server.stream("/v1/completions", prompt=[1000, 1001], **options)
    next(chunks)
    server.process.send_signal(signal.SIGTERM)
    *_, last, usage = chunks
    assert last["choices"][0]["finish_reason"] == "length"
    assert usage["usage"]["completion_tokens"] == 3000
    assert server.process.wait(60) == 0
