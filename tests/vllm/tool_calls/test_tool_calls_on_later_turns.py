"""An agent's later turns get the grammar of its first, which is not made or parsed again."""

import uuid

import pytest
import xgrammar
from vllm.parser.abstract_parser import DelegatingParser

HI = [{"role": "user", "content": "hi"}]


def bodies(name, kind="string"):
    schema = {"type": "object", "properties": {"a": {"type": kind}}}
    function = {"name": name, "parameters": schema}
    return {
        "chat/completions": {"messages": HI, "tools": [{"type": "function", "function": function}]},
        "responses": {"input": HI, "tools": [{"type": "function", **function}]},
        "messages": {"messages": HI, "max_tokens": 9, "tools": [{"name": name, "input_schema": schema}]},
    }


@pytest.fixture
def ask(server, monkeypatch):
    """ask(path, **body) gives what the engine gets, and which of "made" and "parsed" were done for it."""
    done = set()
    make, parse = DelegatingParser._apply_structural_tag, xgrammar.Grammar.from_structural_tag
    monkeypatch.setattr(
        DelegatingParser, "_apply_structural_tag", lambda *args: done.add("made") or make(*args)
    )

    def parsed(tag):
        done.update(["parsed"] * ("<tool_call>" in tag))
        return parse(tag)

    def ask(path, **body):
        done.clear()
        server.whole(path, **body)
        outputs = server.engine.sampling_params.structured_outputs
        return (outputs, outputs and outputs._backend), set(done)

    monkeypatch.setattr(xgrammar.Grammar, "from_structural_tag", parsed)
    return ask


@pytest.mark.parametrize("path", bodies("go"))
def test_the_same_tools_under_the_same_salt_cost_nothing_again(ask, path):
    body = bodies(uuid.uuid4().hex)[path]
    grammar, work = ask(path, **body, cache_salt="one")
    assert work == {"made", "parsed"}
    assert ask(path, **body, cache_salt="one") == (grammar, set())
    assert ask(path, **body, cache_salt="two") == ask(path, **body) == (grammar, work)


@pytest.mark.parametrize(
    "change",
    [
        {"tools": bodies("go", "integer")["chat/completions"]["tools"]},
        {"tool_choice": "required"},
        {"tool_choice": "none"},
        {"parallel_tool_calls": False},
        {"response_format": {"type": "json_object"}},
    ],
)
def test_all_that_shapes_a_grammar_keeps_it_apart(ask, change):
    body, salt = bodies("go")["chat/completions"], uuid.uuid4().hex
    first, _ = ask("chat/completions", **body, cache_salt=salt)
    changed, _ = ask("chat/completions", **body | change, cache_salt=salt)
    assert first != changed == ask("chat/completions", **body | change, cache_salt=f"{salt}2")[0]
    assert ask("chat/completions", **body, cache_salt=salt)[0] == first


def test_counting_tokens_takes_no_salt_and_keeps_no_grammar(server, ask):
    body = bodies(uuid.uuid4().hex)["messages"]
    server.whole("messages/count_tokens", **body)
    assert ask("messages", **body)[1] == {"made", "parsed"}
