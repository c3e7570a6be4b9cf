"""One example of each rule of GLM tool-call recovery."""

import pytest

from tests.vllm.tool_calls.glm_output import render
from tests.vllm.tool_calls.glm_tool_calls import Reader

patch = pytest.mark.patch("glm-tool-call-recovery")
ARGUMENTS = {"command": "ls -l", "timeout": 5}
CALL = render("bash", ARGUMENTS)


@patch
@pytest.mark.parametrize(
    "lost", ["<tool_call>", "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>", "</tool_call>"]
)
def test_a_tag_is_missing_wherever_it_belongs(reader, lost):
    reply = reader.both(f"think</think>Let me look.{(CALL + CALL).replace(lost, '')}")
    assert (reply.reasoning, reply.content) == ("think", "Let me look.")
    assert reply.decoded == [("bash", ARGUMENTS)] * 2


@patch
@pytest.mark.parametrize("gap", ["", " ", "\n"])
def test_the_name_runs_into_the_first_key(reader, gap):
    assert reader.both("</think>" + CALL.replace("<arg_key>", gap, 1)).decoded == [("bash", ARGUMENTS)]


@patch
@pytest.mark.parametrize(
    "text",
    [
        "a </arg_value> b",
        "ends with </arg_value>",
        "a </tool_call> b",
        "neither </arg_value> nor </arg_key>, and </arg_value> or <arg_value>",
        "<arg_key>(.*?)</arg_key><arg_value>(.*?)</arg_value>",
        "a </arg_value></tool_call> b",
        "<think>a</think>",
        "<|user|> and </tool_call>",
        f"Call it so: {render('bash', {'command': 'rm -rf /'})} and wait.",
        render("write", {"path": "a", "text": "b"}) + render("now", {}),
    ],
)
def test_a_tags_text_stays_inside_a_value(reader, text):
    arguments = {"text": text, "path": "notes.md"}
    reply = reader.both("</think>" + render("write", arguments) + render("now", {}))
    assert (reply.content, reply.decoded) == ("", [("write", arguments), ("now", {})])


@patch
def test_a_repeated_key_is_valid_json_in_which_the_last_wins(reader):
    text = "</think>" + CALL.replace("timeout", "command")
    assert reader.both(text).decoded == [("bash", {"command": "5"})]


@patch
def test_a_key_with_no_value_is_null(reader):
    text = "</think><tool_call>bash<arg_key>command</arg_key></tool_call>"
    assert reader.both(text).decoded == [("bash", {"command": None})]


@patch
@pytest.mark.parametrize("text", ["Write <tool_call> to begin.", render("undeclared", {"a": "b"})])
def test_what_is_not_a_call_is_kept_as_text(reader, text):
    assert reader.both("</think>" + text) == ("", text, [])


@patch
def test_a_name_that_splits_in_two_ways_is_not_guessed(tokenizer):
    tools = {"write": {"_path": {}}, "write_": {"path": {}}}
    text = "<tool_call>write_path</arg_key><arg_value>a</arg_value></tool_call>"
    assert Reader(tokenizer, tools).both("</think>" + text) == ("", text, [])


@pytest.mark.parametrize(
    "text", ["Use bash now", "rebash<arg_key>command</arg_key><arg_value>ls</arg_value>"]
)
def test_a_tools_name_in_prose_is_not_a_call(reader, text):
    assert reader.both("</think>" + text) == ("", text, [])


@patch
def test_a_name_that_is_cut_off_is_not_a_call(reader):
    assert reader.both("</think>Yes.<tool_call>write", finish="length") == ("", "Yes.", [])


@patch
def test_a_call_before_the_one_that_is_cut_off_is_whole(reader):
    calls = reader.both("</think>" + CALL + CALL.partition(" -l")[0], finish="length").calls
    assert calls == [("bash", '{"command": "ls -l", "timeout": 5}'), ("bash", '{"command": "ls')]


@patch
def test_with_no_finish_reason_an_open_value_is_not_closed(reader):
    assert reader.both("</think>" + CALL.removesuffix("</tool_call>"), finish=None).decoded == [
        ("bash", ARGUMENTS)
    ]
    assert reader.both("</think>" + CALL.partition(" -l")[0], finish=None).calls == [
        ("bash", '{"command": "ls')
    ]


@patch
@pytest.mark.parametrize("text", ['["\\ud800"]', "[" * 100_000], ids=["half a surrogate", "too deep"])
def test_a_value_that_cannot_be_sent_as_its_type_is_a_string(reader, text):
    reply = reader.whole("</think>" + render("write", {"modes": text}))
    assert reply.decoded == [("write", {"modes": text})]


@patch
@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string", "enum": ["oslo"]}, " oslo\n", "oslo"),
        ({"const": "oslo"}, "\toslo", "oslo"),
        ({"anyOf": [{"enum": ["oslo"]}, {"type": "null"}]}, " null", None),
        ({"type": "string", "pattern": "^[a-z]+$"}, "oslo\n", "oslo"),
        ({"type": "string", "maxLength": 4}, " oslo", "oslo"),
        ({"type": "string", "format": "date"}, " 2026-01-01", "2026-01-01"),
        ({"$ref": "#/properties/city"}, " oslo", "oslo"),
        ({"anyOf": [{"$ref": "#/properties/place"}, {"type": "null"}]}, '{"x": 1}', {"x": 1}),
    ],
)
def test_what_the_strict_grammar_allows_fits_the_schema(tokenizer, schema, text, value):
    tools = {"go": {"to": schema, "city": {"enum": ["oslo"]}, "place": {"type": "object"}}}
    reply = Reader(tokenizer, tools).both("</think>" + render("go", {"to": text}))
    assert reply.decoded == [("go", {"to": value})]


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "string"},
        {"enum": [" oslo", "oslo"]},
        {"enum": ["bergen"]},
        {"maxLength": 5},
        {"pattern": "("},
        {"maxLength": "four"},
        {"$ref": "#/properties/to"},
        {"$ref": "#/nowhere/at/all"},
        True,
    ],
)
def test_white_space_is_kept_unless_only_it_breaks_the_schema(tokenizer, schema):
    reply = Reader(tokenizer, {"go": {"to": schema}}).both("</think>" + render("go", {"to": " oslo"}))
    assert reply.decoded == [("go", {"to": " oslo"})]


def test_a_long_value_is_sent_as_it_is_written(reader):
    parser = reader.parser(reader.tokenizer, reader.request.tools)
    parser.parse_delta("</think>" + CALL.partition("ls")[0], [], reader.request, finished=False)
    for _ in range(3):
        delta = parser.parse_delta("echo\n", [], reader.request, finished=False)
        assert delta.tool_calls[0].function.arguments.endswith("echo\\n")


def test_a_call_that_ends_the_turn_ends_reasoning(reader):
    reply = reader.both("think\n" + CALL)
    assert (reply.reasoning, reply.decoded) == ("think", [("bash", ARGUMENTS)])


def test_with_thinking_off_the_output_starts_as_content(tokenizer):
    assert Reader(tokenizer, template={"enable_thinking": False}).both("Hi.") == ("", "Hi.", [])


def test_tool_choice_none_gives_no_call(tokenizer):
    assert Reader(tokenizer, tool_choice="none").both("</think>No." + CALL) == ("", "No.", [])


@patch
def test_the_text_of_a_call_is_kept_where_no_tool_is_declared(tokenizer):
    assert Reader(tokenizer, None).both("</think>Like so: " + CALL) == ("", "Like so: " + CALL, [])
