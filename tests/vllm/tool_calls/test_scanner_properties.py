"""What holds for all calls, schemas and outputs. The profile in conftest.py seeds each run alike."""

import itertools
import json
import os
import random
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jsonschema import Draft202012Validator

from kiln_vllm.features.tool_calls.pieces import Pieces
from tests.vllm.tool_calls.glm_output import CALL_TAGS, SCHEMAS, TAGS, render, scan
from tests.vllm.tool_calls.glm_strategies import calls_with, plain, schemas_and_arguments, sizes, tagged

CALL_TAG = re.compile("|".join(CALL_TAGS))
FUZZ_ROUNDS = int(os.environ.get("KILN_FUZZ_ROUNDS", "3000"))


def written(calls):
    return "think</think>Now. " + "".join(render(*call) for call in calls)


@settings(max_examples=500)
@given(case=schemas_and_arguments(), sizes=sizes)
def test_arguments_come_back_as_they_were_written(case, sizes):
    schema, arguments = case
    Draft202012Validator(schema).validate(arguments)
    # As text, since to Python 1, 1.0 and True are equal.
    reply = scan("</think>" + render("go", arguments), {"go": schema}, sizes)
    assert reply == ("", "", [("go", json.dumps(arguments, ensure_ascii=False))])


@given(calls=calls_with(plain), sizes=sizes, data=st.data())
def test_any_one_missing_tag_is_recovered(calls, sizes, data):
    text = written(calls)
    lost = data.draw(st.sampled_from(list(CALL_TAG.finditer(text))))
    reply = scan(text[: lost.start()] + text[lost.end() :], sizes=sizes)
    assert (reply.reasoning, reply.content, reply.decoded) == ("think", "Now.", calls)


@given(calls=calls_with(tagged), sizes=sizes)
def test_values_that_hold_tags_arrive_as_written(calls, sizes):
    assert scan(written(calls), sizes=sizes).decoded == calls


@given(calls=calls_with(tagged), sizes=sizes, data=st.data())
def test_a_cut_never_gives_a_call_that_was_not_written(calls, sizes, data):
    text = written(calls)
    cut = text[: data.draw(st.integers(0, len(text)))]
    given_calls = scan(cut, sizes=sizes, finish="length").calls
    finished = sum(len(written(calls[: count + 1])) <= len(cut) for count in range(len(calls)))
    assert [(name, json.loads(arguments)) for name, arguments in given_calls[:finished]] == calls[:finished]
    for _, arguments in given_calls[finished:]:
        with pytest.raises(json.JSONDecodeError):
            json.loads(arguments)


@pytest.mark.parametrize("wrong", CALL_TAGS)
def test_any_one_tag_in_place_of_another_is_recovered(wrong):
    kinds = [("bash", {"command": "ls -l", "timeout": 5}), ("write", {"text": ""}), ("now", {})]
    for calls in [[each] for each in kinds] + [[one, two] for one in kinds for two in kinds]:
        text = written(calls)
        for right in CALL_TAG.finditer(text):
            output = text[: right.start()] + wrong + text[right.end() :]
            reply = scan(output, sizes=[3])
            assert (reply.content, reply.decoded) == ("Now.", calls), output


@given(quoted=calls_with(plain), made=calls_with(plain) | st.just([]), sizes=sizes, data=st.data())
def test_no_part_of_a_call_that_the_thinking_quotes_is_a_call(quoted, made, sizes, data):
    quote = "".join(render(*call) for call in quoted)
    thinking = f"Perhaps {quote[: data.draw(st.integers(0, len(quote)))]}, but no."
    reply = scan(f"{thinking}</think>Now." + "".join(render(*call) for call in made), sizes=sizes)
    assert (reply.reasoning, reply.content, reply.decoded) == (thinking, "Now.", made)


@given(calls=calls_with(plain), sizes=sizes)
def test_calls_that_end_the_turn_need_no_end_of_thinking(calls, sizes):
    thinking = f"Not {render('now', {})}, but:"
    reply = scan(thinking + "".join(render(*call) for call in calls), sizes=sizes)
    assert (reply.reasoning, reply.content, reply.decoded) == (thinking, "", calls)


WORDS = [*TAGS, *CALL_TAGS, *SCHEMAS, "command", "timeout", "text", "modes", "<|user|>", "</arg_", "<", " "]
WORDS += ["\n", '"', "\\", "\x00", "\U0001f525", "5", "1e999", "NaN", "null", "[", "]", "{}", '["\\ud800"]']
KEYWORDS = [
    "type",
    "enum",
    "const",
    "$ref",
    "$id",
    "$schema",
    "$anchor",
    "allOf",
    "anyOf",
    "oneOf",
    "not",
    "if",
]
KEYWORDS += ["then", "properties", "patternProperties", "additionalProperties", "unevaluatedProperties"]
KEYWORDS += ["dependencies", "required", "items", "pattern", "maxLength", "command", "timeout", "text", "("]
LEAVES = [None, True, False, 3, "string", "integer", "array", "#", "#/properties/command", "#/allOf/x", "("]


def any_schema(chance, depth=4):
    """Mostly malformed."""
    shape = chance.random() if depth else 1
    if shape < 0.6:
        return {word: any_schema(chance, depth - 1) for word in chance.sample(KEYWORDS, chance.randrange(5))}
    return [any_schema(chance, depth - 1) for _ in range(2)] if shape < 0.75 else chance.choice(LEAVES)


def any_output(chance):
    """Well-formed output, with some of its parts lost, replaced or added to."""
    calls = [
        render(chance.choice(list(SCHEMAS)), dict(zip(keys, chance.choices(WORDS, k=3), strict=False)))
        for keys in (chance.sample(["command", "timeout", "text"], chance.randrange(4)) for _ in range(3))
    ]
    parts = re.split("(<[^<>]*>)", "".join(chance.sample(["hm", "</think>", "</think>", *calls], 4)))
    for _ in range(chance.choice([0, 1, 2, 5, 20])):
        at = chance.randrange(len(parts) + 1)
        parts[at : at + chance.randrange(3)] = chance.choices(WORDS, k=chance.randrange(3))
    text = "".join(parts)
    return text[: chance.choice([None, chance.randrange(len(text) + 1)])]


def test_fuzzed_output_reads_the_same_at_any_chunk_size_and_gives_json():
    finished = 0
    for seed in range(FUZZ_ROUNDS):
        chance = random.Random(seed)
        odd = {"properties": {key: any_schema(chance) for key in ("command", "text")}}
        schemas = SCHEMAS | {"now": any_schema(chance), "write_": chance.choice([odd, {"anyOf": [odd, {}]}])}
        finish = chance.choice(["stop", "stop", "length", None])
        reply = scan(any_output(chance), schemas, [1, chance.randrange(2, 40)], finish)
        for name, arguments in reply._replace(calls=reply.calls[: None if finish == "stop" else -1]).decoded:
            assert name in schemas and isinstance(arguments, dict), seed
            json.dumps(arguments, ensure_ascii=False).encode()
            finished += 1
    assert finished > FUZZ_ROUNDS / 4


def test_the_work_grows_linearly_whatever_the_model_repeats(monkeypatch):
    """Counts looks at the text, not seconds."""
    looks, look = itertools.count(), Pieces.__getitem__
    monkeypatch.setattr(Pieces, "__getitem__", lambda *arguments: (next(looks), look(*arguments))[1])

    def work(text, finish):
        before = next(looks)
        scan(text, sizes=(), finish=finish)
        return next(looks) - before

    for seed in range(FUZZ_ROUNDS // 20):
        chance = random.Random(seed)
        start, finish = chance.choice(["", "</think>"]), chance.choice(["stop", "length", None])
        repeated = any_output(chance).replace("</think>", chance.choice(["", "</think>"]))
        assert work(start + repeated * 40, finish) < 6 * work(start + repeated * 10, finish), repeated
