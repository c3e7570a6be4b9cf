"""Recovery and cut-off calls, as the clients of each API see them."""

import json

import pytest

patch = pytest.mark.patch("glm-tool-call-recovery")
SCHEMA = {"type": "object", "properties": {"command": {"type": "string"}, "timeout": {"type": "integer"}}}
MESSAGES = [{"role": "user", "content": "hi"}]
CHAT = {
    "messages": MESSAGES,
    "tools": [{"type": "function", "function": {"name": "bash", "parameters": SCHEMA}}],
}
RESPONSES = {"input": "hi", "tools": [{"type": "function", "name": "bash", "parameters": SCHEMA}]}
ANTHROPIC = {"messages": MESSAGES, "tools": [{"name": "bash", "input_schema": SCHEMA}]}

START = "plan it</think><tool_call>bash<arg_key>command</arg_key><arg_value>rm -rf /tmp"
CALL = START + "/build</arg_value></tool_call>"
WHOLE, CUT = '{"command": "rm -rf /tmp/build"}', '{"command": "rm -rf /tmp'


def chat(server, script, **body):
    """The arguments and the finish reason, once it is known that streaming gives the same."""
    choice = server.whole("chat/completions", script, **CHAT, **body)["choices"][0]
    whole = [call["function"]["arguments"] for call in choice["message"].get("tool_calls", [])]
    chunks = [event["choices"][0] for event in server.events("chat/completions", script, **CHAT, **body)]
    deltas = [call for chunk in chunks for call in chunk["delta"].get("tool_calls", [])]
    assert "".join(delta["function"].get("arguments", "") for delta in deltas) == "".join(whole)
    assert chunks[-1]["finish_reason"] == choice["finish_reason"]
    return whole, choice["finish_reason"]


def responses(server, script, **body):
    def calls(items):
        return [(i["name"], i["arguments"], i["status"]) for i in items if i["type"] == "function_call"]

    whole = calls(server.whole("responses", script, **RESPONSES, **body)["output"])
    events = server.events("responses", script, **RESPONSES, **body)
    assert calls(event["item"] for event in events if event["type"] == "response.output_item.done") == whole
    assert calls(events[-1]["response"]["output"]) == whole
    return whole


@patch
@pytest.mark.parametrize("lost", ["<tool_call>", "<arg_value>", "</arg_value>", "</arg_value></tool_call>"])
def test_each_api_recovers_a_call(server, lost):
    script = CALL.replace(lost, "")
    assert chat(server, script) == ([WHOLE], "tool_calls")
    assert responses(server, script) == [("bash", WHOLE, "completed")]
    reply = server.whole("messages", script, max_tokens=99, **ANTHROPIC)
    assert (reply["stop_reason"], reply["content"][-1]["input"]) == ("tool_use", json.loads(WHOLE))


@patch
def test_chat_reports_the_token_limit_and_leaves_the_call_open(server):
    assert chat(server, CALL, max_tokens=len(server.engine.encode(START))) == ([CUT], "length")


@patch
def test_a_call_cut_between_its_arguments_is_left_open(server):
    start = START + "</arg_value>"
    script = start + "<arg_key>timeout</arg_key><arg_value>5</arg_value></tool_call>"
    assert chat(server, script, max_tokens=len(server.engine.encode(start))) == ([CUT], "length")


@patch
def test_responses_reports_the_call_as_incomplete(server):
    limit = len(server.engine.encode(START))
    assert responses(server, CALL, max_output_tokens=limit) == [("bash", CUT, "incomplete")]


@patch
def test_the_anthropic_api_gives_no_input_for_a_cut_call(server):
    reply = server.whole("messages", CALL, max_tokens=len(server.engine.encode(START)), **ANTHROPIC)
    assert reply["stop_reason"] == "max_tokens"
    assert [block["type"] for block in reply["content"]] == ["thinking"]


@patch
def test_a_stop_string_inside_a_value_cuts_the_call_off(server):
    assert chat(server, CALL, stop=["/build"]) == ([CUT], "stop")
    reply = server.whole("messages", CALL, max_tokens=99, stop_sequences=["/build"], **ANTHROPIC)
    assert "tool_use" not in [reply["stop_reason"], *(block["type"] for block in reply["content"])]


@patch
def test_responses_reports_a_call_that_a_stop_string_cut_as_incomplete(server):
    assert responses(server, CALL, stop=["/build"]) == [("bash", CUT, "incomplete")]
    whole = server.whole("responses", CALL, stop=["/build"], **RESPONSES)
    assert (whole["status"], whole["incomplete_details"]) == ("incomplete", None)
    assert server.events("responses", CALL, stop=["/build"], **RESPONSES)[-1]["type"] == "response.incomplete"


@patch
def test_a_stop_string_does_not_make_a_quote_a_call(server):
    assert chat(server, CALL.replace("</think>", "") + " is wrong.", stop=["</tool_call>"]) == ([], "stop")


@pytest.mark.parametrize("stop", ["</tool_call>", "never written"])
def test_a_stop_string_that_cuts_nothing_off(server, stop):
    assert chat(server, CALL, stop=[stop]) == ([WHOLE], "tool_calls")


def test_text_after_a_call_does_not_split_the_call(server):
    assert responses(server, CALL + "Done.") == [("bash", WHOLE, "completed")]


@pytest.mark.parametrize(
    ("thinking", "rest"),
    [
        ("plan it", CALL.removeprefix("plan it")),
        pytest.param("not <tool_call>bash</tool_call> yet", "</think>a <think> b", marks=patch),
        pytest.param("not <tool_call>bash</tool_call> but", "<tool_call>bash</tool_call>", marks=patch),
    ],
)
def test_reasoning_tokens_are_counted(server, thinking, rest):
    usage = server.whole("chat/completions", thinking + rest, **CHAT)["usage"]
    events = server.events(
        "chat/completions", thinking + rest, stream_options={"include_usage": True}, **CHAT
    )
    counts = [each["completion_tokens_details"]["reasoning_tokens"] for each in (usage, events[-1]["usage"])]
    assert counts == [len(server.engine.encode(thinking))] * 2


def test_the_grammar_still_constrains_calls(server):
    server.whole("chat/completions", CALL, **CHAT)
    assert "<tool_call>bash" in server.engine.sampling_params.structured_outputs.structural_tag


def test_a_deferred_anthropic_tool_needs_no_schema(server):
    body = {"messages": MESSAGES, "max_tokens": 99}
    script = CALL.replace("</tool_call>", "<arg_key>timeout</arg_key><arg_value>5</arg_value></tool_call>")
    reply = server.whole("messages", script, tools=[{"name": "bash", "defer_loading": True}], **body)
    assert reply["content"][-1]["input"] == {"command": "rm -rf /tmp/build", "timeout": 5}
    refused = server.post("messages", script, tools=[{"name": "bash"}], **body)
    assert refused.status_code == 400 and "input_schema" in refused.text


def test_unfinished_arguments_in_the_history_are_rendered_as_none(server):
    def prompt(arguments):
        call = {"id": "1", "type": "function", "function": {"name": "bash", "arguments": arguments}}
        messages = [*MESSAGES, {"role": "assistant", "tool_calls": [call]}, *MESSAGES]
        return server.whole("chat/completions", "ok", messages=messages, return_token_ids=True)

    assert prompt(CUT)["prompt_token_ids"] == prompt("{}")["prompt_token_ids"]


@patch
def test_a_batch_gets_the_answer_of_a_turn_that_never_closed_its_thinking(server):
    [choice] = server.whole("chat/completions/batch", "It is 8000.", messages=[MESSAGES])["choices"]
    assert choice["message"]["content"] == "It is 8000."
