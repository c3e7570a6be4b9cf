"""The small GLM's chat template lays a conversation out as the real one does."""

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from kiln_vllm.small_glm.chat_template import CHAT_TEMPLATE

CALL = {"function": {"name": "read", "arguments": {"path": "é", "lines": [1]}}}
TURNS = [
    {"role": "user", "content": "one"},
    {"role": "assistant", "content": "<think>old</think> yes "},
    {"role": "developer", "content": "dropped"},
    {"role": "system", "content": "late"},
    {
        "role": "user",
        "content": [{"type": "text", "text": "two"}, {"type": "image"}, {"type": "input_audio"}],
    },
    {"role": "assistant", "content": "", "reasoning_content": "new", "tool_calls": [CALL]},
    {"role": "tool", "content": "a"},
    {"role": "tool", "content": [{"type": "text", "text": "b"}]},
]


def render(messages, **options):
    options |= {"chat_template": CHAT_TEMPLATE, "add_generation_prompt": True}
    return render_jinja_template([messages], **options)[0][0].removeprefix("[gMASK]<sop>")


def test_each_role_keeps_its_place():
    assert render(TURNS, enable_thinking=False) == (
        "<|user|>one<|assistant|><think></think>yes<|system|>late"
        "<|user|>two<|begin_of_image|><|image|><|end_of_image|>"
        "<reminder>You cannot read this audio.</reminder>"
        "<|assistant|><think>new</think><tool_call>read<arg_key>path</arg_key><arg_value>é</arg_value>"
        "<arg_key>lines</arg_key><arg_value>[1]</arg_value></tool_call>"
        "<|observation|><tool_response>a</tool_response><tool_response>b</tool_response>"
        "<|assistant|><think></think>"
    )
    assert "<think>old</think>yes" in render(TURNS, clear_thinking=False)


@pytest.mark.parametrize(("effort", "line"), [("high", "High"), ("low", "Max"), (None, "Max")])
def test_it_knows_two_efforts(effort, line):
    expected = f"<|system|>Reasoning Effort: {line}<|user|>one<|assistant|><think>"
    assert render(TURNS[:1], reasoning_effort=effort) == expected


def test_a_deferred_tool_is_listed_where_a_result_names_it():
    tools = [{"function": {"name": "now", "strict": True}}, {"name": "later", "defer_loading": True}]
    text = render([{"role": "tool", "content": [{"type": "tool_reference", "name": "later"}]}], tools=tools)
    assert '<tools>\n{"name": "now"}\n</tools>' in text
    assert '<tool_response><tools>\n{"name": "later"}\n</tools></tool_response>' in text
