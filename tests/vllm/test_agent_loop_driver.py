"""The agent loop and the traces against vLLM's real HTTP application, on loopback."""

import asyncio
import importlib
import socket
import threading
from itertools import pairwise
from pathlib import Path
from unittest import mock

import pytest
import uvicorn

from kiln.gate.evidence import Folder
from kiln.gate.gates import replay
from kiln.gate.measure import agent_loop
from kiln.gate.measure.api import Api
from kiln.gate.measure.traces.history import WORDS
from kiln.gate.measure.traces.lengths import Agent, Turn
from kiln.gate.measure.traces.player import Player
from kiln.gate.plan import inputs, plan_file
from kiln.gate.run.steps import Step

LOOP = {"agents": 3, "turns": 2, "history_tokens": [100, 300], "result_tokens": [5, 50], "output_tokens": 12}
PLAN = plan_file.from_table({"agent-loop": LOOP}, "plan")


@pytest.fixture(scope="module")
def url(server):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        http = uvicorn.Server(uvicorn.Config(server.client.app, lifespan="off", log_level="error"))
        thread = threading.Thread(target=http.run, args=([listener],))
        thread.start()
        yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        http.should_exit = True
        thread.join()


@pytest.fixture
def engine(server, monkeypatch):
    """Writes without end. `after_first` runs once a reply's first tokens are out."""
    engine, generate = server.engine, server.engine.generate
    monkeypatch.setattr(engine, "script", "one more word " * 50)
    monkeypatch.setattr(engine, "prompts", [], raising=False)
    monkeypatch.setattr(engine, "after_first", lambda: asyncio.sleep(0), raising=False)
    monkeypatch.setattr("kiln.gate.measure.agent_loop.TOKEN_IDS", range(10, 200))

    async def recording(prompt, *args, **kwargs):
        engine.prompts.append(prompt)
        outputs = generate(prompt, *args, **kwargs)
        yield await anext(outputs)
        await engine.after_first()
        async for output in outputs:
            yield output

    monkeypatch.setattr(engine, "generate", recording)
    return engine


def play(url, script, model="glm", timeout_s=300):
    return agent_loop.play(Api(url, timeout_s), model, PLAN.fixed_work, script, "run-1")["calls"]


def test_each_turn_extends_what_was_cached(url, engine):
    histories, turns = agent_loop.scripts(PLAN)
    assert [call["prompt_tokens"] for call in play(url, histories)] == [100, 200, 300]
    calls = play(url, turns)
    assert [call["error"] for call in calls] == [None] * 6
    assert sum(call["output_tokens"] for call in calls) == 6 * 12
    expected = [prompt for agent in histories + turns for prompt, _ in agent]
    assert sorted(prompt["prompt_token_ids"] for prompt in engine.prompts) == sorted(expected)
    assert {prompt["cache_salt"] for prompt in engine.prompts} == {"run-1"}
    sampling = engine.sampling_params
    assert (sampling.temperature, sampling.top_p, sampling.ignore_eos) == (1, 0.95, True)


def test_a_pause_in_a_reply_is_a_stall(url, engine):
    engine.after_first = lambda: asyncio.sleep(2)
    [call] = play(url, [[([10, 11], 12)]])
    assert call["first_token_s"] + call["longest_gap_s"] >= 2


def errors(url, model="glm", timeout_s=300):
    calls = play(url, agent_loop.scripts(PLAN)[1], model, timeout_s)
    assert [call["agent"] for call in calls] == [0, 1, 2]  # each stops at its first
    return [call["error"] for call in calls]


def test_a_refusal_is_quoted(url, engine):
    assert all("HTTP 404" in error and "other" in error for error in errors(url, "other"))


def test_a_short_reply_is_an_error(url, engine):
    engine.script = ""
    assert all(error.endswith("and the server counted 1") for error in errors(url))


def test_an_engine_that_dies_is_an_error(url, engine):
    async def die():
        raise RuntimeError("out of memory")

    engine.after_first = die
    assert all(error.startswith("the reply broke off: ") for error in errors(url))


def test_a_reply_that_hangs_ends_at_the_time_limit(url, engine):
    engine.after_first = lambda: asyncio.sleep(60)
    assert set(errors(url, timeout_s=1)) == {"no whole answer in the time allowed"}


# The third turn's client has rewritten its history, and the fourth's has dropped most of a reply.
TRACE = Agent(
    [Turn(3000, 0, 30, 0, False), Turn(3500, 2944, 20, 5, False)],
    [
        Turn(4000, 3456, 50, 9, False),
        Turn(4300, 3968, 200, 9, False),
        Turn(3900, 3200, 200, 9, True),
        Turn(4000, 3840, 10, 9, False),
    ],
)


def test_a_trace_has_its_lengths_and_its_replies_as_a_chat_and_as_token_numbers(url, engine, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    engine.script = "".join(WORDS)
    reply, player = engine.encode(engine.script), Player(Api(url, 300), "glm", [TRACE])

    def prompts(**how):
        engine.prompts.clear()
        calls = player.play("seed", **how)["calls"]
        assert [(call["error"], call["output_tokens"]) for call in calls] == [
            (None, turn.reply) for turn in TRACE.turns
        ]
        return [list(prompt["prompt_token_ids"]) for prompt in engine.prompts]

    chats = prompts()
    assert engine.sampling_params.structured_outputs.structural_tag
    assert [len(prompt) for prompt in chats] == [turn.prompt for turn in TRACE.turns]
    cached = [
        next(at for at, (old, new) in enumerate(zip(last + reply, prompt, strict=False)) if old != new)
        for last, prompt in pairwise(chats)
    ]
    # A random word may happen to be the one that it replaces.
    assert cached == pytest.approx([4000 + 50, 3200, 3980], abs=5) and cached[0] == 4000 + 50
    assert prompts(form=importlib.import_module("decode.numbers").as_numbers(player.api, "glm")) == chats


def test_the_replay_gate_keeps_the_traces_counts(url, engine, tmp_path):
    plan = plan_file.from_table({"replay": {"traces": True, "trace_scale": 0.01, "streams": 1}}, "plan")
    items = inputs.read(plan, ["replay"], [], tmp_path, "prod").items
    run = mock.Mock(plan=plan, inputs=items, **{"servers.launcher.url.return_value": url})
    run.do = lambda task: task.work(Step(task.side, Folder(tmp_path), plan, run.servers))
    replay.collect(run)
    [agent], calls = items["replay"], Folder(tmp_path).json("calls.json")
    assert [(call["error"], call["output_tokens"]) for call in calls] == [
        (None, tokens) for tokens in (1, *(turn.reply for turn in agent.turns))
    ]
