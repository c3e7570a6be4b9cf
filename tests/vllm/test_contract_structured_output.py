"""Under MTP, `</think>` can fall anywhere in a step. The schema must bind from the next token."""

import pytest
from vllm.sampling_params import SamplingParams, StructuredOutputsParams
from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager

from tests.vllm.support.glm_in_vllm import engine_config


@pytest.fixture(scope="module")
def manager(glm):
    manager = StructuredOutputManager(engine_config(glm))
    yield manager
    manager.clear_backend()


@pytest.mark.parametrize("position", [0, 1, 2])
def test_reasoning_ends_inside_a_draft(manager, tokenizer, position):
    think, end, word, *answer = tokenizer.convert_tokens_to_ids(["<think>", "</think>", "abc", "[", "1", "]"])
    schema = StructuredOutputsParams(json='{"type": "array", "items": {"type": "integer"}}')
    schema._backend = "xgrammar"
    params = SamplingParams(structured_outputs=schema)
    params.update_from_generation_config({}, tokenizer.eos_token_id)
    request = Request("r", [think], params, None)
    manager.grammar_init(request)
    request.structured_output_request._grammar.result(timeout=120)

    def allowed(token, draft):
        rows = manager.grammar_bitmask({"r": request}, ["r"], {"r": draft})
        return [bool(row[token // 32] >> token % 32 & 1) for row in rows.tolist()]

    draft = [*[word] * position, end, *answer][:3]
    assert allowed(word, draft) == [row <= position for row in range(4)]
    assert allowed(answer[0], draft)[position + 1]

    # Once the step is accepted, the grammar has taken only the tokens after the marker.
    accepted = [*[word] * position, end, answer[0]]
    request.append_output_token_ids(accepted)
    assert manager.accept_tokens(request, accepted)
    assert [allowed(token, [])[0] for token in (word, *answer)] == [False, False, True, True]
