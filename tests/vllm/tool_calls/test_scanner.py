"""One example of each rule for thinking, answers and types. None of them needs vLLM."""

import json

import pytest

from kiln_vllm.features.tool_calls.scanner import Scanner
from tests.vllm.tool_calls.glm_output import SCHEMAS, render, scan

LS, RM = ("bash", {"command": "ls"}), ("bash", {"command": "rm -r build"})
HALF = render(*RM).partition("</arg_value>")[0]


@pytest.mark.parametrize(
    "thinking",
    [
        f"I could send `{render(*RM)}` but was told not to.",
        f"Not this:\n{render(*RM)}",
        f"{render(*RM)}\n{render(*RM)} No.",
        f"Not {HALF}, I think.",
        "It starts with <tool_call>bash or with <think>.",
        f"Not {render('write', {'text': 'a</think>' + render(*RM)})}, I think.",
    ],
)
@pytest.mark.parametrize("made", [[], [LS]])
def test_a_call_in_closed_thinking_is_reasoning(thinking, made):
    reply = scan(f"{thinking}</think>Done." + "".join(render(*call) for call in made))
    assert (reply.reasoning, reply.content, reply.decoded) == (thinking, "Done.", made)


@pytest.mark.parametrize("text", ["The port is 8000.", f"Send `{render(*RM)}` yourself.", f"Not {HALF}, no."])
def test_a_turn_that_ends_inside_its_thinking_is_the_answer(text):
    assert scan(text) == (text, text, [])


@pytest.mark.parametrize("finish", ["length", None])
@pytest.mark.parametrize("text", ["Let me see.", f"Maybe {HALF}", f"Maybe {HALF}</arg_value>"])
def test_thinking_that_is_cut_off_is_only_reasoning(text, finish):
    assert scan(text, finish=finish) == (text, "", [])


@pytest.mark.parametrize("text", [render(*RM), f"{HALF}</think>{render(*RM)}"])
def test_a_whole_call_in_thinking_that_is_cut_off_may_be_a_quote(text):
    assert scan(text, finish="length") == (text, "", [])


@pytest.mark.parametrize("text", ["<think>a</think>b", f"So: {render(*RM)}.", "a </tool_call> b", "x" * 3000])
@pytest.mark.parametrize("end", ["", "\n", "<|observation|>"])
def test_a_call_that_ends_the_turn_keeps_the_tags_in_its_values(text, end):
    reply = scan("Save it." + render("write", {"text": text}) + end)
    assert (reply.reasoning, reply.content, reply.decoded) == ("Save it.", "", [("write", {"text": text})])


@pytest.mark.parametrize("lost", ["<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>", "</tool_call>"])
def test_a_call_that_ends_the_turn_may_lack_a_tag(lost):
    assert scan("Look." + render(*LS).replace(lost, "")).decoded == [LS]


@pytest.mark.parametrize("answer", ["Strip `<think>` first.", "a</think>b", "<think>a</think>b", "a <think>"])
def test_think_tags_in_the_answer_are_text(answer):
    assert scan("ok</think>" + answer) == ("ok", answer, [])
    assert scan(answer, in_thinking=False) == ("", answer, [])


def test_the_model_may_open_its_thinking_and_close_it_twice():
    assert scan("<think>ok</think></think>Yes.") == ("ok", "Yes.", [])


def test_a_call_inside_a_json_answer_is_text():
    answer = json.dumps({"example": render(*RM)})
    assert scan("</think>" + answer, answers_in_json=True) == ("", answer, [])
    assert scan("</think>" + render(*LS), answers_in_json=True).decoded == [LS]


def test_text_that_fits_nowhere_in_a_call_is_not_lost():
    reply = scan("</think>" + render(*LS).replace("</tool_call>", "timeout=5</tool_call>"))
    assert (reply.content, reply.decoded) == ("timeout=5", [LS])


@pytest.mark.parametrize(
    ("start", "kind"),
    [
        ("Of <tool_call> I say ", "reasoning"),
        (f"Not {render(*RM)} since ", "reasoning"),
        ("</think>Of <tool_call> I say ", "content"),
        ("</think><tool_call>any<arg_key>a</arg_key><arg_value>", "arguments"),
    ],
)
def test_a_long_text_is_sent_as_it_is_written(start, kind):
    scanner = Scanner(SCHEMAS | {"any": {}})
    scanner.feed(start + "words " * 200 + "and")
    assert scanner.feed(" more") == [(kind, " more")]


def typed(schema, **texts):
    [(_, arguments)] = scan("</think>" + render("go", texts), {"go": schema}).calls
    return arguments


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": ["string", "integer"]}, "420", 420),
        ({"type": ["string", "integer"]}, "00420", "00420"),
        ({"type": ["string", "integer"]}, "12e3", "12e3"),
        ({"type": ["string", "number"]}, "1.10", "1.10"),
        ({"type": ["string", "boolean"]}, "1", "1"),
        ({"type": ["string", "null"]}, "NULL", "NULL"),
        ({"type": ["string", "object"]}, "[1]", "[1]"),
        ({"type": ["string", "object"]}, '{"a":1}', {"a": 1}),
        ({"type": "string", "nullable": True}, "null", None),
        ({"anyOf": [{"type": "integer", "maximum": 9}, {"type": "string"}]}, "10", "10"),
        ({"enum": ["1", 2]}, "1", "1"),
        ({"not": {"type": "integer"}}, "1", "1"),
        ({"pattern": "^[0-9]+$"}, "1", "1"),
        ({"type": "string", "format": "markdown"}, "    code\n", "    code\n"),
        ({"type": "string", "format": "uri"}, " a:b\n", "a:b"),
        ({"type": ["string", "null"]}, "None", "None"),
        ({}, "1", 1),
        ({}, '"a"', '"a"'),
        # No string is allowed, so there is no doubt what these mean.
        ({"type": "integer"}, "007", 7),
        ({"type": "int"}, " 7\n", 7),
        ({"type": "number"}, ".5", 0.5),
        ({"type": "boolean"}, "True", True),
        ({"type": "boolean"}, "0", False),
        ({"type": ["integer", "null"]}, "None", None),
        # Nothing fits.
        ({"type": "integer"}, "[1]", [1]),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": "array"}, "[1e999]", "[1e999]"),
    ],
)
def test_a_value_takes_the_type_that_its_schema_allows(schema, text, value):
    assert typed({"properties": {"a": schema}}, a=text) == json.dumps({"a": value})


@pytest.mark.parametrize(
    "schema",
    [
        {"$ref": "#/definitions/x", "definitions": {"x": {"properties": {"a": {"type": "string"}}}}},
        {"allOf": [{"properties": {"b": {}}}], "unevaluatedProperties": {"type": "string"}},
        {"dependentSchemas": {"b": {"properties": {"a": {"type": "string"}}}}},
        {"properties": {"a": {}}, "dependencies": {"b": {"properties": {"a": {"type": "string"}}}}},
        {"oneOf": [{"properties": {"a": {"type": "string"}}}, {"required": ["c"]}]},
        {"anyOf": [{"$ref": "#"}, {"properties": {"a": {"type": "string"}}}]},
    ],
)
def test_a_keys_type_is_found_wherever_the_schema_gives_it(schema):
    assert json.loads(typed(schema, a="3", b="x"))["a"] == "3"


def test_a_schema_that_would_take_for_ever_is_given_up_on():
    steps = {str(n): {"allOf": [{"$ref": f"#/$defs/{n + 1}"}] * 2} for n in range(60)} | {"60": {}}
    assert typed({"$defs": steps, "properties": {"a": {"$ref": "#/$defs/0"}}}, a="3") == '{"a": 3}'
    slow = {"properties": {"a": {"pattern": "^(a|a)+$"}}}
    assert typed(slow, a="a" * 60 + "b ") == json.dumps({"a": "a" * 60 + "b "})
