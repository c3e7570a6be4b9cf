"""Judging what a server said: scores, tool calls and replayed calls; and when accuracy must be checked."""

import json
import socket
import threading
import time
from contextlib import suppress

import pytest

from kiln.formats.launch import Launch
from kiln.gate.gates.accuracy import compare_answers, final_number
from kiln.gate.gates.replay import summarise
from kiln.gate.gates.startup import check_tool_call
from kiln.gate.measure.api import Api, Reply, in_streams
from kiln.gate.measure.bench import split_output
from kiln.gate.measure.stream import complete
from kiln.gate.plan import plan_file as plans
from kiln.gate.run.shown import Shown, Unseen, unseen
from kiln.gate.side import Side, numeric_differences


@pytest.mark.parametrize(
    ("text", "number"),
    [
        ("3 + 4 = 7\n#### 7 apples, in 2 bags", "7"),
        ("#### $1,200.00", "1200"),
        ("So it is \\boxed{12{,}500}.", "12500"),
        ("The answer is 42.\n####", "42"),
        ("#### -3", "-3"),
        ("It is 10-3", "3"),
        ("#### .50", "0.5"),
        ("Either 1,2,30", "30"),
        ("I do not know.", None),
    ],
)
def test_the_final_number(text, number):
    assert final_number(text) == number


def answers(wrong=(), instead="0"):
    return [{"expected": "7", "text": f"#### {instead if n in wrong else 7}"} for n in range(100)]


@pytest.mark.parametrize(
    ("control", "again", "candidate", "score_ok", "greedy_ok"),
    [
        (answers(range(5)), answers(range(5)), answers(range(6)), True, True),
        (answers(range(5)), answers(range(5)), answers(range(7)), False, True),
        # As many right, but other ones: the arm computes something else.
        (answers(range(5)), answers(range(5)), answers(range(5, 10)), True, False),
        # ... unless the control wanders as much by itself.
        (answers(range(5)), answers(range(10, 15)), answers(range(5, 10)), True, True),
        (answers(range(100)), answers(range(100)), answers(range(100)), False, True),
    ],
)
def test_accuracy(control, again, candidate, score_ok, greedy_ok):
    score, greedy, _ = compare_answers(control, again, candidate, plans.load(None).accuracy)
    assert (score.ok, greedy.ok) == (score_ok, greedy_ok)


def side(launch=None, patch="a", kernels="k", **record):
    layers = [{"name": "patches", "digest": patch}, {"name": "kernels", "digest": kernels}]
    record = {
        "versions": {"torch": "2"},
        "patches": [{"name": "parser.patch", "sha256": patch}],
        "layers": layers,
    } | record
    return Side("control", "repo@sha256:0", record, Launch(**launch or {}))


@pytest.mark.parametrize(
    ("candidate", "neutral", "reasons"),
    [
        (side(arm="renamed"), [], []),
        (side(patch="b"), [], ["patch parser"]),
        (side(patch="b"), ["parser"], []),
        (side(patch="b", kernels="l"), ["parser"], ["layer kernels"]),
        (side(versions={"torch": "3"}), [], ["versions"]),
        (side(serve={"env": {"ATOMIC": "1"}}), [], ["serve"]),
        (side({"revision": "new"}), [], ["the model or the site's arguments"]),
        (Side("candidate", "repo@sha256:1"), [], ["an image has no record"]),
    ],
)
def test_what_may_change_numerics(candidate, neutral, reasons):
    assert numeric_differences(side(), candidate, neutral) == reasons


def chat(content=None, *calls):
    functions = [{"function": {"name": name, "arguments": arguments}} for name, arguments in calls]
    return Reply(
        200, json.dumps({"choices": [{"message": {"content": content, "tool_calls": functions}}]}), 0
    )


GOOD_CALL = ("get_weather", '{"city": "Paris"}')


@pytest.mark.parametrize(
    ("reply", "ok"),
    [
        (chat(None, GOOD_CALL), True),
        (chat("Let me look.", GOOD_CALL), True),
        (chat("<tool_call>get_weather<arg_key>city</arg_key>"), False),
        (chat("</tool_call>", GOOD_CALL), False),
        (chat(None, GOOD_CALL, GOOD_CALL), False),
        (chat(None, ("get_weather", '{"city": "Par')), False),
        (chat(None, ("get_weather", '{"town": "Paris"}')), False),
        (chat(None, ("get_weather\n", GOOD_CALL[1])), False),
        (Reply(400, '"auto" tool choice requires --enable-auto-tool-choice', 0), False),
        (Reply(200, "<html>", 0), False),
    ],
)
def test_a_valid_tool_call(reply, ok):
    assert check_tool_call(reply).ok is ok


def events(*parts):
    return "".join(f"data: {json.dumps(part)}\r\n\r\n" for part in parts) + "data: [DONE]\r\n\r\n"


def choice(reason):
    return {"choices": [{"finish_reason": reason, "text": "private"}]}


@pytest.mark.parametrize(
    ("status", "text", "summary"),
    [
        (
            200,
            json.dumps(choice("stop") | {"usage": {"prompt_tokens": 9}}),
            {"error": None, "prompt_tokens": 9},
        ),
        (200, events(choice(None), choice("length")), {"error": None}),
        (200, events({"response": {"object": "response", "status": "incomplete"}}), {"error": None}),
        (
            200,
            events({"response": {"object": "response", "status": "in_progress"}}),
            {"error": "the reply never finished"},
        ),
        (200, events(choice(None)), {"error": "the reply never finished"}),
        (200, events(choice(None), {"error": {"message": "private"}}), {"error": "an error in the reply"}),
        (200, json.dumps(choice("abort")), {"error": "the server gave up on it"}),
        (200, json.dumps({"type": "message", "stop_reason": "tool_use"}), {"error": None}),
        (200, events({"type": "message_delta", "delta": {"stop_reason": "end_turn"}}), {"error": None}),
        (200, events({"type": "message_start", "message": {}}), {"error": "the reply never finished"}),
        (400, "private is too long", {"error": "HTTP 400"}),
        (0, "TimeoutError", {"error": "no answer (TimeoutError)"}),
    ],
)
def test_what_is_kept_of_a_replayed_call(status, text, summary):
    assert summarise(Reply(status, text, 0)) == summary


def test_streams_keep_the_order_and_pass_on_an_error():
    assert in_streams(lambda n: 12 // n, [1, 2, 3, 4], 3) == [12, 6, 4, 3]
    with pytest.raises(ZeroDivisionError):
        in_streams(lambda n: 12 // n, [1, 0, 3], 2)


def test_streams_that_are_cut_short_wait_for_no_open_request():
    answered, waits = threading.Event(), []

    def ask(number):
        waits.append(answered.wait(60) if number else 1 // number)

    with pytest.raises(ZeroDivisionError):
        in_streams(ask, [0, 1, 2], 3)
    assert waits == []
    answered.set()


def test_the_load_generators_result_is_found_in_mid_line():
    result = {"date": "today", "completed": 1, "duration": 2.0}
    assert split_output(f'body={{"a": 1}} Mean{json.dumps(result)} TTFT') == (
        result,
        'body={"a": 1} Mean TTFT',
    )
    assert split_output('{"completed": 1, "dura') == (None, '{"completed": 1, "dura')


DEEP = "[" * 100_000, '{"choices":' + "[" * 900 + "]" * 900 + "}"
MALFORMED = [
    *DEEP,
    '{"choices":1}',
    '{"choices":[1,null,{"finish_reason":[]}],"usage":7}',
    '{"choices":[{"message":{"tool_calls":7}}]}',
    '{"response":{"object":"response","status":{}}}',
    '{"usage":{"private words_tokens":1}}',
    "9" * 5000,
]


@pytest.mark.parametrize("text", MALFORMED, ids=range(len(MALFORMED)))
def test_a_malformed_reply_is_a_failure_and_no_traceback(text):
    for reply in (Reply(200, text, 0), Reply(200, f"data: {text}\n", 0)):
        assert summarise(reply) == {"error": "the reply never finished"}
        assert not check_tool_call(reply).ok
    assert split_output('{"completed": 1, "duration": ' + DEEP[0])[0] is None


@pytest.mark.parametrize(
    "head",
    [
        b"HTTP/1.1 200 OK\r\nX-Endless: ",
        b"HTTP/1.1 200 OK\r\nContent-Length: 9999999\r\n\r\n",
        b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\nffffff\r\n",
        b"HTTP/1.0 200 OK\r\n\r\n",
    ],
)
@pytest.mark.parametrize("streamed", [False, True])
def test_the_time_out_is_for_the_whole_call(head, streamed):
    def drip():
        with suppress(OSError), listener.accept()[0] as client:
            client.sendall(head)
            for _ in range(1000):
                client.sendall(b"x")
                time.sleep(0.02)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=drip, daemon=True).start()
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        if streamed:
            assert "time allowed" in complete(Api(url, 0.3), "/v1/completions", b"{}", 0)[0]["error"]
        else:
            assert Api(url, 0.3).call("/health").describe() == "no answer (TimeoutError)"


def seen_of(args, described="", **logged):
    record = {"serve": {"args": ["--max-num-seqs=64"]}}
    ours = Side("candidate", "repo@sha256:1", record, Launch("glm", "r1", tuple(args)))
    found = unseen(
        ours, ours, Shown(f"glm r1 {described}", "", {k.replace("_", "-"): v for k, v in logged.items()})
    )
    return [(each.what.removeprefix("the argument "), each.needed) for each in found]


def test_a_sites_arguments_must_show_in_vllms_log_or_on_the_command_line():
    assert seen_of(["--max-num-seqs", "8"], max_num_seqs="8") == []
    assert seen_of(["--max-num-seqs", "8"], "--max-num-seqs 8", max_num_seqs="64") == [
        ("--max-num-seqs 8", True)
    ]
    assert seen_of(["--seed", "0"]) == [("--seed 0", True)]
    assert seen_of(["--seed", "0"], '["--seed","0"]') == []
    # vLLM logs no default, and never --config itself.
    assert seen_of(["--seed", "0", "--max-num-seqs=8"], max_num_seqs="8") == [("--seed 0", False)]
    assert seen_of(["--config", "a.yaml"]) == [("--config a.yaml", False)]


def test_a_variable_that_the_candidate_drops_is_noted_if_its_server_still_has_it():
    old, new = (Side("candidate", "repo@sha256:1", None, Launch(env=env)) for env in ({"FAST": "1"}, {}))
    assert unseen(new, old, Shown("A=b\0FAST=1\0", "", None)) == [Unseen("the absence of FAST=1", False)]
    assert unseen(old, new, Shown("NOT_FAST=1 FAST=10", "", None)) == [Unseen("the variable FAST=1")]


def test_weights_that_both_sides_name_are_noted_if_unseen_and_others_are_needed():
    old, new = (
        Side("candidate", "repo@sha256:1", None, Launch("glm", revision)) for revision in ("r1", "r2")
    )
    assert unseen(new, old, Shown("/srv/models/glm/r2", "", None)) == []
    assert unseen(new, old, Shown("/srv/models/glm/r2.old", "", None)) == [Unseen("the revision r2", True)]
    assert unseen(old, old, Shown("", '{"id": "glm"}', None)) == [Unseen("the revision r1", False)]
