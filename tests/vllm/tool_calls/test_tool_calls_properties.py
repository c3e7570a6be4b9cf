"""The parser that vLLM selects, beside the scanner alone and beside upstream's parser."""

import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from vllm.parser.abstract_parser import DelegatingParser

from tests.vllm.tool_calls.glm_output import render
from tests.vllm.tool_calls.glm_strategies import calls_with, plain, schemas_and_arguments, sizes
from tests.vllm.tool_calls.glm_tool_calls import Reader


@pytest.mark.patch("glm-tool-call-recovery")
@given(case=schemas_and_arguments(), sizes=sizes)
def test_arguments_come_back_as_they_were_written(tokenizer, case, sizes):
    schema, arguments = case
    reader = Reader(tokenizer, {"go": {}})
    reader.request.tools[0].function.parameters = schema
    reply = reader.both("</think>" + render("go", arguments), sizes)
    assert reply.calls == [("go", json.dumps(arguments, ensure_ascii=False))]


@pytest.fixture(scope="module")
def upstream(reader):
    parts = {name: getattr(reader.parser, name) for name in ("reasoning_parser_cls", "tool_parser_cls")}
    return Reader(reader.tokenizer, parser=type("Upstream", (DelegatingParser,), parts))


@given(reasoning=plain, content=plain, calls=calls_with(plain) | st.just([]), gap=st.sampled_from(["", "\n"]))
def test_well_formed_output_reads_as_upstreams_parser_reads_it(
    reader, upstream, reasoning, content, calls, gap
):
    markup = re.sub("(?=<arg_|</tool_call>)", gap, "".join(render(*call) for call in calls))
    ours, theirs = (each.whole(f"{reasoning}</think>{content}{markup}") for each in (reader, upstream))
    # Upstream strips the start of the content only when it does not stream.
    assert ours._replace(content=ours.content.lstrip() if calls else ours.content) == theirs
