"""What the engine lets the model write: a request's grammar, run token by token as the scheduler runs it."""

import pytest
from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager

from tests.vllm.support.glm_in_vllm import engine_config
from tests.vllm.tool_calls.glm_output import TAGS, render

patch = pytest.mark.patch("glm-tool-call-recovery")
PROPERTIES = {"text": {"type": "string"}, "size": {"type": "integer"}, "mode": {"enum": ["new", "add"]}}
FLAT = {"type": "object", "properties": PROPERTIES}
CALL = render("write", {"text": "a", "size": 1})


@pytest.fixture(scope="module")
def manager(glm):
    manager = StructuredOutputManager(engine_config(glm))
    yield manager
    manager.clear_backend()


@pytest.fixture
def can_write(server, manager, tokenizer):
    def can_write(output, schema=FLAT, strict=False, **body):
        tool = {"type": "function", "function": {"name": "write", "parameters": schema, "strict": strict}}
        server.whole(
            "chat/completions", "ok", messages=[{"role": "user", "content": "hi"}], tools=[tool], **body
        )
        params = server.engine.sampling_params
        params.structured_outputs._backend = "xgrammar"
        params.update_from_generation_config({}, tokenizer.eos_token_id)
        request = Request("r", server.engine.encode("<think>"), params, None)
        manager.grammar_init(request)
        request.structured_output_request._grammar.result(timeout=300)
        for token in [*server.engine.encode(output), tokenizer.eos_token_id]:
            row = manager.grammar_bitmask({"r": request}, ["r"], {})[0]
            if not row[token // 32] >> token % 32 & 1:
                return False
            request.append_output_token_ids([token])
            assert manager.accept_tokens(request, [token])
        return True

    return can_write


@patch
@pytest.mark.parametrize("schema", [FLAT, {"anyOf": [FLAT]}], ids=["flat", "union"])
def test_a_string_may_hold_any_tag_and_a_whole_call(can_write, reader, schema):
    text = " and ".join(reversed(TAGS)) + f"\nSo: {CALL}{CALL}\n</arg_value>"
    output = "</think>" + render(
        "write", {"text": text, "path": "a"} if "anyOf" in schema else {"text": text}
    )
    assert can_write(output, schema)
    assert reader.both(output).decoded[0][1]["text"] == text


@patch
def test_a_model_that_forgets_to_close_its_last_value_can_stop(can_write):
    assert can_write("</think>" + render("write", {"text": "a"}).replace("</arg_value>", ""))


@patch
def test_the_answer_may_hold_think_tags(can_write):
    assert can_write("</think>From <think> to </think>." + CALL)


@patch
@pytest.mark.parametrize("more", [{"additionalProperties": {"type": "integer"}}, {"properties": {"n": True}}])
def test_any_key_that_the_schema_provides_for_may_be_written(can_write, more):
    assert can_write("</think>" + render("write", {"n": 1}), FLAT | more)


@pytest.mark.parametrize(
    "call",
    [
        render("erase", {}),
        render("write", {"path": "a"}),
        render("write", {"text": "a", "path": "a"}),
        render("write", {"text": "a", "size": "big"}),
        render("write", {"text": "a", "mode": "old"}),
        CALL.partition("</arg_value>")[0],
    ],
)
def test_names_keys_scalars_and_enums_stay_bound(can_write, call):
    assert can_write("</think>" + CALL)
    assert not can_write("</think>" + call)


@pytest.mark.parametrize("body", [{}, {"parallel_tool_calls": False}])
def test_thinking_may_mention_or_quote_a_call_and_go_on(can_write, body):
    thinking = f"Calls start with <tool_call>. I will not send {CALL} yet."
    assert can_write(f"{thinking}</think>{CALL}", **body)
    assert can_write(thinking + CALL, **body)
    assert not can_write(f"{thinking}</think>{render('erase', {})}", **body)


@patch
@pytest.mark.parametrize("promise", [{"strict": True}, {"tool_choice": "required"}])
def test_a_call_that_is_promised_to_fit_cannot_start_in_the_thinking(can_write, promise):
    assert can_write("hm</think>" + CALL, **promise)
    assert not can_write("hm" + CALL, **promise)


@patch
@pytest.mark.parametrize("strict", [False, True])
def test_an_empty_enum_binds_nothing(can_write, strict):
    schema = {"type": "object", "properties": {"text": {"type": "string", "enum": []}}}
    assert can_write("</think>" + render("write", {"text": "a"}), schema, strict)


def test_a_clients_own_grammar_is_left_alone(server):
    tag = '{"type": "structural_tag", "format": {"type": "any_text", "excludes": ["</think>"]}}'
    body = {"messages": [{"role": "user", "content": "hi"}], "structured_outputs": {"structural_tag": tag}}
    server.whole("chat/completions", "ok", **body)
    assert server.engine.sampling_params.structured_outputs.structural_tag == tag
