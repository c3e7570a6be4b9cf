"""A strict server takes every sampling parameter of the API, alone and in one batch, and compiles nothing."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.entrypoints.openai.completion.protocol import CompletionRequest
from vllm.sampling_params import SamplingParams

from kiln.formats.jit_log import COMPILING
from kiln_vllm.selftest.answers import CHAT, QUESTION
from tests.gpu.support.gpu_server import serve, small_glm

TOKENS = list(range(500, 1524))
NO_THINKING = {"chat_template_kwargs": {"enable_thinking": False}}
SETTINGS = [
    *({"temperature": each} for each in (0, 1e-9, 0.5, 2)),
    *({"top_p": each} for each in (1e-300, 0.5, 1)),
    *({"top_k": each, "top_p": top_p} for each in (-1, 1, 20, 2**63 - 1) for top_p in (0.9, 1)),
    *({"min_p": each} for each in (0.1, 1)),
    *({"seed": each} for each in (0, -(2**63), 2**63 - 1)),
    *({"repetition_penalty": each} for each in (1e-6, 1.1, 1e6)),
    *({"presence_penalty": each, "frequency_penalty": -each} for each in (-2, 2)),
    *({"logprobs": True, "top_logprobs": each} for each in (0, 1, 3, 7, 15, 16, 20)),
    *({"prompt_logprobs": each} for each in (0, 1, 3, 15, 20)),
    *({"logprobs": True, "logprob_token_ids": TOKENS[:each]} for each in (1, 15, 33, 256)),
    *({"logit_bias": dict.fromkeys(TOKENS[:each], -100)} for each in (1, 1024)),
    *({"allowed_token_ids": TOKENS[:each]} for each in (1, 1024)),
    *({"thinking_token_budget": each} for each in (0, 2, 2**40)),
    {"n": 3, "seed": 2**63 - 3},
    {"stop": ["zz"], "include_stop_str_in_output": True},
    {"stop_token_ids": TOKENS[:125], "min_tokens": 2},
    {"bad_words": ["the", "two words"]},
    {"ignore_eos": True, "skip_special_tokens": False, "spaces_between_special_tokens": False},
    {"repetition_detection": {"max_pattern_size": 2, "min_pattern_size": 1, "min_count": 2}},
    {"structured_outputs": {"regex": "[a-z]+"}, "min_tokens": 2, **NO_THINKING},
    {"response_format": {"type": "json_object"}, **NO_THINKING},
    {"use_beam_search": True, "n": 2, "length_penalty": 2},
    {"stream_interval": 2, "routed_experts_prompt_start": 0, "watermarking": False, "max_tokens": 9},
]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sampling")
    with serve(small_glm(1), folder / "server.log", env={"KILN_STRICT_KERNELS": "1"}) as running:
        yield running


def ask(server, **settings):
    body = {"messages": QUESTION, "max_tokens": 6, "return_token_ids": True} | settings
    return server.post(CHAT, **body)["choices"][0]


def test_the_settings_name_every_parameter():
    of_the_api = {*ChatCompletionRequest.model_fields, *CompletionRequest.model_fields}
    assert of_the_api & set(SamplingParams.__struct_fields__) <= {name for each in SETTINGS for name in each}


@pytest.mark.parametrize("at_once", [1, 7, len(SETTINGS)])
def test_each_is_served_with_no_compiler(server, at_once):
    with ThreadPoolExecutor(at_once) as pool:
        reasons = set(pool.map(lambda each: ask(server, **each)["finish_reason"], SETTINGS))
    assert reasons <= {"stop", "length", "repetition"}
    assert COMPILING not in server.log()


def test_the_allowed_and_the_favoured_token_are_what_is_written(server):
    assert set(ask(server, allowed_token_ids=[500])["token_ids"]) == {500}
    assert set(ask(server, logit_bias={501: 100})["token_ids"]) == {501}


def test_chosen_tokens_have_the_logprobs_that_they_have_as_the_likeliest(server):
    def rows(**settings):
        fixed = {"temperature": 0, "logprobs": True, "return_tokens_as_token_ids": True}
        content = ask(server, **fixed, **settings)["logprobs"]["content"]
        return [{int(e["token"].split(":")[1]): e["logprob"] for e in row["top_logprobs"]} for row in content]

    # Each has its own salt, so that neither prompt comes from the cache.
    likeliest = rows(top_logprobs=5, cache_salt="a")
    # The rows after the first come from verified drafts.
    chosen = rows(logprob_token_ids=list({*likeliest[0], *likeliest[1]}), cache_salt="b")
    for ours, theirs in zip(chosen[:2], likeliest, strict=False):
        assert {token: ours[token] for token in theirs} == pytest.approx(theirs, abs=0.1)
