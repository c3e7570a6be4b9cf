"""Each kind of output that was misread, through the HTTP application: whole, and streamed in any steps."""

import json

import pytest

from tests.vllm.tool_calls import agent_apis
from tests.vllm.tool_calls.glm_output import render

pytestmark = pytest.mark.patch("glm-tool-call-recovery")
STRING, INTEGER = {"type": "string"}, {"type": "integer"}
SHELL = {"shell": {"type": "object", "properties": {"line": STRING, "limit": INTEGER}}}
UPTIME = ("shell", {"line": "uptime", "limit": 2})
CLEAN = render("shell", {"line": "make clean"})
JSON_ANSWER = json.dumps({"tags": "<think>a</think>", "example": CLEAN})


def well_formed(schema, arguments):
    return (
        {"go": {"type": "object", **schema}},
        "ok</think>" + render("go", arguments),
        "ok",
        "",
        [("go", arguments)],
    )


def branch(op, **properties):
    return {"properties": {"op": {"const": op}, **properties}, "required": ["op"]}


def quoted(thinking, rest, *reply):
    return SHELL, thinking + rest, thinking, *reply


# The tools, the output, and the reasoning, content and calls that it means.
KINDS = {
    "a union at the root": well_formed(
        {"oneOf": [branch("resize", count=INTEGER, opts={"type": "object"}), branch("stop")]},
        {"op": "resize", "count": 3, "opts": {"drain": True}},
    ),
    "a later argument chooses the branch": well_formed(
        {"anyOf": [branch("count", a=INTEGER, b=STRING), branch("name", a=STRING, b=INTEGER)]},
        {"a": "3", "b": 4, "op": "name"},
    ),
    "additional properties": well_formed({"additionalProperties": INTEGER}, {"count": 3}),
    "patterns, references and constants": well_formed(
        {
            "properties": {"version": {"const": 2}, "any": True},
            "patternProperties": {"^n_": {"$ref": "#/$defs/n"}, "^s_": STRING},
            "$defs": {"n": INTEGER},
        },
        {"version": 2, "any": [1], "n_a": 3, "s_a": "3"},
    ),
    "text that only looks like a number": well_formed(
        {"properties": {key: {"type": ["string", "integer"]} for key in ("id", "zip", "n")}},
        {"id": "40_771", "zip": "00420", "n": 420},
    ),
    "a quoted call": quoted(
        f"I could send `{CLEAN}` but must not.", "</think>I ran nothing.", "I ran nothing.", []
    ),
    "a quoted call, and a real one": quoted(f"Not {CLEAN}, but:", "</think>" + render(*UPTIME), "", [UPTIME]),
    "a call that ends unclosed thinking": quoted(f"Not {CLEAN}, but:", render(*UPTIME), "", [UPTIME]),
    "no end of thinking": ({}, "The port is 8000.", "The port is 8000.", "The port is 8000.", []),
    "no end of thinking, with tools": quoted(f"Run `{CLEAN}`.", "", f"Run `{CLEAN}`.", []),
    "think tags in the answer": (
        {},
        "ok</think>Cut `<think>` to `</think>`.",
        "ok",
        "Cut `<think>` to `</think>`.",
        [],
    ),
    "tags in JSON mode": ({}, "ok</think>" + JSON_ANSWER, "ok", JSON_ANSWER, []),
    "tags in JSON mode, with tools": quoted("ok", "</think>" + JSON_ANSWER, JSON_ANSWER, []),
    "an opener in place of a key's": quoted(
        "ok", "</think>" + render(*UPTIME).replace("<arg_key>", "<tool_call>", 1), "", [UPTIME]
    ),
    "a closer in place of a key's": quoted(
        "ok", "</think>" + render(*UPTIME).replace("<arg_key>", "</tool_call>"), "", [UPTIME]
    ),
}


@pytest.mark.parametrize("api", [agent_apis.chat, agent_apis.responses, agent_apis.messages])
@pytest.mark.parametrize("kind", KINDS)
def test_the_agent_gets_what_the_model_meant(server, monkeypatch, api, kind):
    tools, output, reasoning, content, calls = KINDS[kind]
    dumped = [(name, json.dumps(arguments)) for name, arguments in calls]
    meant = (reasoning, content, dumped, "tool_calls" if calls else "stop")
    options = {"json_mode": "JSON mode" in kind}
    assert api(server, output, tools, stream=False, **options) == meant
    for size in (1, 2, 3, 4, 7, 16, 1000):
        monkeypatch.setattr(server.engine, "tokens_a_step", size)
        assert api(server, output, tools, stream=True, **options) == meant, f"steps of {size}"
