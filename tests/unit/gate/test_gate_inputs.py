"""The three files that users write for the gates: the plan, the recorded calls and the questions."""

import codecs
import json
from pathlib import Path

import pytest

from kiln.errors import KilnError
from kiln.gate.gates.accuracy import read_questions
from kiln.gate.gates.replay import read_calls
from kiln.gate.measure import agent_loop
from kiln.gate.plan import checks
from kiln.gate.plan import plan_file as plans
from kiln.gate.plan.model import DEMANDED_BY_DEFAULT, GATES, LongContext
from kiln.gate.side import Side
from tests.support.commands import kiln, refused

SAMPLES = Path(__file__).parents[2] / "samples"
SAVED_AS = {
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "bom": lambda text: codecs.BOM_UTF8 + text.encode(),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "blank lines": lambda text: ("\n" + text.replace("\n", "\n \t\n") + "\n\n").encode(),
    "no last newline": lambda text: text.rstrip().encode(),
}
READERS = {
    "plan-1.toml": plans.load,
    "calls.jsonl": lambda path: [(call.route, call.body) for call in read_calls(path)],
    "questions.jsonl": lambda path: [
        (question.text, question.expected) for question in read_questions(path, 0)
    ],
}


@pytest.mark.parametrize("sample", READERS)
@pytest.mark.parametrize("way", SAVED_AS)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, sample, way):
    (tmp_path / sample).write_bytes(SAVED_AS[way]((SAMPLES / sample).read_text(encoding="utf-8")))
    assert READERS[sample](tmp_path / sample) == READERS[sample](SAMPLES / sample)


def test_a_plan_changes_only_what_it_names():
    plan, default = plans.load(SAMPLES / "plan-1.toml"), plans.load(None)
    assert (plan.fixed_work.repetitions, plan.fixed_work.streams) == (6, 10)
    assert plan.startup.effects == default.startup.effects | {"MY_SWITCH=1": "my kernel is in use"}
    assert plan.long_context == default.long_context == LongContext(10, 140_000, 1024)
    assert plan.chosen_gates(DEMANDED_BY_DEFAULT) == list(GATES)
    assert default.chosen_gates(["command", "startup"]) == ["startup", "command"]


def test_the_printed_plan_is_the_default(tmp_path):
    (tmp_path / "plan.toml").write_text(kiln("gate", "--print-plan").out)
    assert plans.load(tmp_path / "plan.toml") == plans.load(None)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("gate --print-plan --env=A=1", "no setting of a run"),
        ("gate --recompute=folder -m why", "no setting of a run"),
        ("gate --recompute=folder --by=me", "no setting of a run"),
        ("gate --print-plan --json", "takes no --json"),
        ("gate prod --plan=a.toml --plan=b.toml", "--plan may be given only once"),
        ("promote prod --arm=a --arm=b", "--arm may be given only once"),
        ("promote prod --arm=a --evidence=a --evidence=b", "--evidence may be given only once"),
        ("promote prod 127.0.0.1:1/vllm:tag --evidence=misspelt", "there is none at misspelt"),
    ],
)
def test_an_option_that_would_be_ignored_is_refused(words, message):
    assert message in refused(*words.split(), status=2)


def test_a_plan_that_names_questions_gets_the_accuracy_gate_unless_it_lists_its_gates():
    table = {"accuracy": {"questions": "gsm8k.jsonl"}}
    assert plans.from_table(table, "plan").chosen_gates(["startup"]) == ["startup", "accuracy"]
    assert plans.from_table(table | {"gates": ["startup"]}, "plan").chosen_gates(GATES) == ["startup"]


@pytest.mark.parametrize(
    ("table", "gates", "warnings"),
    [
        ({"screening": {"spread": 0.02}}, GATES, ["[screening] has no use without [[arms]]"]),
        ({"screening": {"spread": 0.02}, "arms": [{"name": "a"}]}, GATES, []),
        ({"long-context": {"prompts": 2}}, ["startup"], ["[long-context] has no use without its gate"]),
        ({"fixed-work": {"seed": 2}}, ["startup"], ["[fixed-work] has no use without its gate"]),
        ({"fixed-work": {"seed": 2}, "startup": {"forbid": ["x"]}}, ["long-context"], []),
        ({"startup": {"expect": ["x"]}}, ["replay"], ["startup.expect has no use without the startup gate"]),
        ({"agent-loop": {"turns": 1}}, ["replay"], ["[agent-loop] has no use without the fixed-work gate"]),
        (
            {"startup": {"moe_backend": "marlin"}, "server": {"vllm": False}},
            GATES,
            ["startup.moe_backend has no use with server.vllm = false"],
        ),
    ],
)
def test_a_key_that_the_run_will_not_read_is_named(table, gates, warnings):
    assert list(checks.idle_keys(plans.from_table(table, "plan"), plans.load(None), gates)) == warnings


def test_hyphens_and_underscores_are_alike_in_keys():
    assert plans.from_table({"fixed_work": {"input-tokens": 7}}, "plan").fixed_work.input_tokens == 7


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[fixed-work]\nrepititions = 5", "unknown key fixed-work.repititions; did you mean repetitions?"),
        ("[sever]", "unknown key sever; did you mean server?"),
        ("repetitions = 5", "unknown key repetitions; it belongs under [fixed-work]"),
        ("[fixed-work]\n[fixed_work]", "one key twice"),
        ("[fixed-work]\nrepetitions = 2", "fixed-work.repetitions must be at least 3, not 2"),
        ("[fixed-work]\nrepetitions = true", "fixed-work.repetitions must be a whole number"),
        ("[fixed-work]\nmargin = 2", "fixed-work.margin is a fraction below 1"),
        ("[fixed-work]\nmargin = nan", "fixed-work.margin must be a number"),
        ("[fixed-work]\nsteps = [2, '1']", "fixed-work.steps[1] must be a whole number"),
        ("[fixed-work]\nsteps = [2, 2]", "names a concurrency twice"),
        ("[fixed-work]\nextra_body = {day = 2026-01-01}", "cannot be sent as JSON"),
        ("[fixed-work]\nstarts = 4", "fixed-work.starts must be at least 5"),
        ("[fixed-work]\nstarts = 7\nrepetitions = 3", "not both"),
        ("[server]\nwork_timeout_s = 1e300", "server.work_timeout_s must be at most"),
        ("[agent-loop]\nhistory_tokens = [9, 3]", "must be [least, most]"),
        ("[agent-loop]\nhistory_tokens = [9, 9_000_000_000]", "from 1 to 2,000,000"),
        pytest.param("[fixed-work]\nmargin = " + "9" * 400, "is a fraction below 1", id="huge"),
        ("[fixed-work]\nsteps = [0]", "each of fixed-work.steps must be at least 1, not 0"),
        ("[long-context]\noutput_tokens = 1", "long-context.output_tokens must be at least 2, not 1"),
        pytest.param("gates = " + "[" * 5000, "not valid TOML", id="deep"),
        ("server = 3", "server must be a table"),
        ("gates = ['start-up']", "unknown gate 'start-up'"),
        ("version = 4\nnew = 1", "has version 4, and this kiln reads up to 3; upgrade kiln"),
        ("[server]\nruntime = 'commands'", 'runtime = "commands" needs server.start'),
        ("[server]\nstart = 'go'", 'server.start has no use with runtime = "docker"'),
        ("[server]\nurl = 'http://host:8000/v1'", "server.url must look like"),
        ("[server]\nurl = 'host:8000'", "server.url must look like"),
        ("[server]\nurl = 'http://host:port'", "server.url must look like"),
        ("[startup]\nexpect = ['(']", "'(' is not a regular expression"),
        ("\n[replay]\ncalls = calls.jsonl", "line 3"),
    ],
)
def test_a_mistake_in_a_plan_is_named(tmp_path, text, message):
    (tmp_path / "plan.toml").write_text(text)
    said = refused(
        "gate",
        "prod",
        "127.0.0.1:1/vllm:tag",
        "--plan",
        tmp_path / "plan.toml",
        "--ledger",
        tmp_path / "none",
    )
    assert "plan.toml" in said
    assert message in said


def with_context(tokens):
    return [Side("candidate", "repo@sha256:0", {"serve": {"args": [f"--max-model-len={tokens}"]}})]


def test_the_agent_loop_runs_where_it_fits_and_an_old_plan_for_a_small_model_does_without():
    default, own = plans.load(None), plans.from_table({"agent-loop": {"turns": 2}}, "plan")
    assert agent_loop.fitted(default, with_context("196k")) == default
    assert agent_loop.fitted(default, with_context(8192)).agent_loop.turns == 0
    with pytest.raises(KilnError, match="--max-model-len is 8,192"):
        agent_loop.fitted(own, with_context(8192))


def test_calls_go_to_their_own_routes():
    assert [(call.line, call.route) for call in read_calls(SAMPLES / "calls.jsonl")] == [
        (1, "/v1/chat/completions"),
        (2, "/v1/chat/completions"),
        (3, "/v1/completions"),
        (4, "/v1/responses"),
    ]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"prompt": "private', "line 3, column 12: not JSON"),
        (b'["private"]', "line 3: each line must be one JSON object"),
        (b'{"mesages": ["private"]}', 'line 3: a call needs "messages"'),
        (b'{"messages": "private"}', 'line 3: "messages" must be a list'),
        (b'{"url": "/v1/embeddings", "body": {"input": "private"}}', "line 3: a call with"),
        (b'{"prompt": "private \xe9"}', "line 3: not UTF-8"),
        (b"[" * 100_000, "line 3: JSON nested too deeply"),
        (b'{"prompt":' + b"[" * 900 + b"]" * 900 + b"}", "line 3: JSON nested too deeply"),
    ],
    ids=range(8),
)
def test_a_bad_call_is_named_by_its_line_and_not_quoted(tmp_path, line, message):
    (tmp_path / "calls.jsonl").write_bytes(b'{"prompt": "fine"}\r\n\r\n' + line)
    with pytest.raises(KilnError) as error:
        read_calls(tmp_path / "calls.jsonl")
    assert message in str(error.value)
    assert "private" not in str(error.value)


def test_a_file_with_no_calls_is_refused(tmp_path):
    (tmp_path / "calls.jsonl").write_text("\n\n")
    with pytest.raises(KilnError, match="is empty"):
        read_calls(tmp_path / "calls.jsonl")


def test_expected_answers_are_numbers():
    assert [question.expected for question in read_questions(SAMPLES / "questions.jsonl", 0)] == [
        "18",
        "1200",
        "-2.5",
    ]
    assert len(read_questions(SAMPLES / "questions.jsonl", 2)) == 2


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"question": "How many?"}', 'line 1: it needs a "question" and an "answer"'),
        ('{"question": "How many?", "answer": "#### many"}', "line 1: the answer must end with"),
        ('{"question": "How many?", "answer": "#### 1,5"}', "line 1: the answer must end with"),
    ],
)
def test_a_bad_question_is_named(tmp_path, line, message):
    (tmp_path / "questions.jsonl").write_text(line)
    with pytest.raises(KilnError, match=message):
        read_questions(tmp_path / "questions.jsonl", 0)


@pytest.mark.parametrize(
    ("call", "route"),
    [
        ({"system": "Be brief.", "messages": [{}]}, "/v1/messages"),
        ({"tools": [{"name": "ls", "input_schema": {}}], "messages": [{}]}, "/v1/messages"),
        ({"url": "/v1/messages?beta=true", "body": {"messages": [{}]}}, "/v1/messages"),
        ({"tools": [{"type": "function"}], "messages": [{}]}, "/v1/chat/completions"),
    ],
)
def test_anthropics_calls_are_not_replayed_as_chats(tmp_path, call, route):
    (tmp_path / "calls.jsonl").write_text(json.dumps(call))
    assert [each.route for each in read_calls(tmp_path / "calls.jsonl")] == [route]
