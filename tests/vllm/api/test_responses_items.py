"""The shortcut gives what pydantic gives when it tries every type."""

import copy

import pytest
from pydantic import TypeAdapter, ValidationError
from vllm.entrypoints.openai.responses.protocol import ResponsesRequest

from kiln_vllm.features.responses_items import shortcut

RESULT = {"type": "function_call_output", "call_id": "1", "output": "done"}
CALL = {"type": "function_call", "call_id": "1", "name": "go", "arguments": "{}"}
THOUGHT = {"type": "reasoning", "id": "rs_1", "content": [{"type": "reasoning_text", "text": "hm"}]}
ANSWER = {"role": "assistant", "id": "msg_1", "content": [{"type": "output_text", "text": "yes"}]}
USUAL = [
    RESULT,
    RESULT | {"call_id": "", "output": ""},
    CALL,
    CALL | {"id": "fc_1", "more": 1},
    THOUGHT,
    ANSWER,
]
OTHERS = [
    RESULT | {"output": 1},
    RESULT | {"type": "other"},
    CALL | {"name": None},
    RESULT | {"id": "1"},
    "hi",
]


def read(item):
    try:  # as FastAPI does
        request = TypeAdapter(ResponsesRequest).validate_python(
            {"input": [copy.deepcopy(item)]}, from_attributes=True
        )
    except ValidationError as error:
        return [each["msg"] for each in error.errors()]
    return request.input


@pytest.mark.patch("responses-items")
@pytest.mark.parametrize("item", USUAL + OTHERS)
def test_an_item_is_read_as_without_the_shortcut(item, monkeypatch):
    short, stays, verdicts = read(item), shortcut._stays_as_it_is, []
    monkeypatch.setattr(shortcut, "_stays_as_it_is", lambda each: verdicts.append(stays(each)))
    assert read(item) == short
    assert verdicts == [item in USUAL]
