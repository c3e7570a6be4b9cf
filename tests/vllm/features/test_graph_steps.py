"""The steps that vLLM's scheduler makes of prompts in `default`, whose largest graph has 1,008 tokens."""

import random

import pytest

from tests.vllm.support import stamping_engine

DECODING, BLOCKS = 2, 400
ROOM = 1008 - 4 * DECODING
DRAW = random.Random(0)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return stamping_engine.describe(tmp_path_factory.mktemp("glm"), layers=1)


@pytest.fixture
def start(model):
    def start(*flags, decoding=DECODING, env=None):
        flags = "-tp=1", "--max-model-len=8192", *flags
        engine, ranks = stamping_engine.start(model, "default", BLOCKS, *flags, env=env)
        for agent in range(decoding):
            stamping_engine.ask(engine, f"agent {agent}", words(20), 1000)
        for _ in range(4):
            engine.step_fn()

        def steps(*prompts):
            """The prompts' tokens in each step that holds any."""
            for prompt in prompts:
                stamping_engine.ask(engine, f"prompt {prompt[-9:]}", prompt, 1)
            sizes = []
            for _ in range(8):
                ranks.step = None
                engine.step_fn()
                counts = dict(ranks.step.num_scheduled_tokens) if ranks.step else {}
                assert [counts.pop(f"agent {agent}") for agent in range(decoding)] == [4] * decoding
                sizes += [sum(counts.values())] if counts else []
            assert len(engine.scheduler.requests) == decoding and ranks.wrong == 0
            return sizes

        return steps

    return start


def words(count):
    return DRAW.choices(range(1000), k=count)


@pytest.mark.patch("graph-steps")
@pytest.mark.parametrize(
    ("lengths", "sizes"),
    [
        ([ROOM + 1], [ROOM, 1]),
        ([3 * ROOM], [ROOM] * 3),
        ([700, 700], [ROOM, 1400 - ROOM]),
        ([8000, 1876], [8384 - 4 * DECODING, ROOM, 500]),
    ],
)
def test_prompts_that_fit_three_graphs_are_cut_to_them_and_others_decode_meanwhile(start, lengths, sizes):
    assert start()(*map(words, lengths)) == sizes


@pytest.mark.patch("graph-steps")
def test_a_cached_history_does_not_count(start):
    steps, history = start(), words(5000)
    assert steps(history) == [5000]
    *full, rest = steps(history + words(1200))
    assert full == [ROOM] and 1200 <= ROOM + rest <= 1200 + 128


@pytest.mark.parametrize("lengths", [[ROOM], [3 * ROOM + 1], [900] * 4])
def test_less_work_or_more_takes_one_step(start, lengths):
    assert start()(*map(words, lengths)) == [sum(lengths)]


@pytest.mark.patch("graph-steps")
def test_prompts_that_must_wait_for_a_place_do_not_count(start):
    assert start(f"--max-num-seqs={DECODING + 1}")(words(1500), words(4000)) == [ROOM, 500, 4000]


def test_wide_graphs_do_not_cut_what_keeps_the_gpu_busy(start):
    steps = start("--compilation-config.prefill_cudagraph_capture_token_sizes=[4096]")
    assert steps(words(6000)) == [6000]


@pytest.mark.parametrize("how", [{"decoding": 0}, {"env": {"KILN_GRAPH_STEPS": "0"}}])
def test_nothing_is_cut_on_an_idle_server_or_with_the_switch_off(start, how):
    assert start(**how)(words(1500)) == [1500]


@pytest.mark.patch("graph-steps")
@pytest.mark.parametrize(
    ("flag", "reason"),
    [
        ("--compilation-config.cudagraph_mode=FULL_DECODE_ONLY", "have no graphs"),
        ("--enforce-eager", "have no graphs"),
        ("--no-enable-chunked-prefill", "chunked prefill is off"),
    ],
)
def test_a_server_that_cannot_gain_says_why_and_takes_the_prompt_whole(start, reports, flag, reason):
    assert start(flag)(words(1500)) == [1500]
    assert [(active, reason in why) for active, why in reports("graph-steps")] == [(False, True)]
