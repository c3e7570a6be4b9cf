"""The engine's client as the server builds it, over an engine that answers what a test tells it to."""

import asyncio
from contextlib import asynccontextmanager
from types import SimpleNamespace
from unittest import mock

import pytest
from fastapi import FastAPI
from vllm.entrypoints.launchers.api_server.entry import build_async_engine_client_from_engine_args
from vllm.entrypoints.launchers.launcher import serve_http
from vllm.exceptions import GenerationError, GracefulHTTPError
from vllm.inputs import tokens_input
from vllm.sampling_params import SamplingParams
from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs, FinishReason
from vllm.v1.engine.core_client import EngineCoreClient
from vllm.v1.engine.exceptions import EngineDeadError
from vllm.v1.worker.gpu.sample import logit_bias

from kiln_vllm.features.request_errors import bounds
from kiln_vllm.plugin.feature import logger
from tests.vllm.support.glm_in_vllm import engine_config

patch = pytest.mark.patch("engine-client-classes")


@pytest.fixture(scope="module")
def started(glm):
    config = engine_config(glm)

    @asynccontextmanager
    async def start():
        core = mock.AsyncMock(resources=SimpleNamespace(engine_dead=False, stop_requested=False))
        core.outputs, core.shutdown, core.engine_ranks_managed = asyncio.Queue(), mock.Mock(), [0]
        core.get_output_async = core.outputs.get
        core.get_supported_tasks_async.return_value = ("generate",)
        arguments = mock.Mock(create_engine_config=lambda **_: config, disable_log_stats=True)
        with (
            mock.patch.object(EngineCoreClient, "make_async_mp_client", return_value=core),
            mock.patch("vllm.v1.engine.async_llm.load_stat_logger_plugin_factories", list),
        ):
            async with asyncio.timeout(60), build_async_engine_client_from_engine_args(arguments) as client:
                yield client

    return start


def ask(client, name, prompt="a", stop=None, **options):
    tokens = tokens_input(client.renderer.tokenizer.encode(prompt))
    return client.add_request(name, tokens, SamplingParams(max_tokens=99, stop=stop), **options)


@patch
def test_a_stopping_engine_admits_nothing(started):
    async def run():
        async with started() as client:
            client.check_admission()
            client.engine_core.resources.stop_requested = True
            with pytest.raises(GracefulHTTPError, match="stopping"):
                client.check_admission()
            with pytest.raises(EngineDeadError):
                await client.check_health()

    asyncio.run(run())


@patch
def test_only_an_error_that_vllm_does_not_expect_is_logged(started):
    async def run():
        async with started() as client:
            for error, is_logged in ((KeyError("a bug"), True), (GenerationError("known"), False)):
                client.engine_core.add_request_async.side_effect = error
                with mock.patch.object(logger, "exception") as logged, pytest.raises(type(error)):
                    await ask(client, repr(error))
                assert logged.called == is_logged

    asyncio.run(run())


@patch
def test_a_reply_that_cannot_be_decoded_fails_alone(started):
    async def run():
        async with started() as client:
            bad, good = await ask(client, "bad"), await ask(client, "good")
            client.output_processor.request_states[bad.request_id].detokenizer.update = lambda *_: 1 / 0
            outputs = [
                EngineCoreOutput(each.request_id, [500], finish_reason=FinishReason.LENGTH)
                for each in (bad, good)
            ]
            client.engine_core.outputs.put_nowait(EngineCoreOutputs(outputs=outputs))
            assert (await good.get()).outputs[0].token_ids == [500]
            with pytest.raises(GenerationError):
                await bad.get()
            await client.check_health()
            assert client.get_num_unfinished_requests() == 0

    asyncio.run(run())


@patch
@pytest.mark.parametrize("step", [1, 3, 99])
@pytest.mark.parametrize(
    ("prompt", "opening", "stop", "kept"),
    [
        ("<think>", "", "END", "an END</think>yes "),
        ("<|assistant|>", "<think>", "END", "<think>an END</think>yes "),
        ("<think>", "", ">", "an END</think>yes END no"),
    ],
)
def test_a_stop_string_counts_only_after_the_thinking(started, step, prompt, opening, stop, kept):
    async def run():
        async with started() as client:
            reply = await ask(client, "r", prompt, stop, reasoning_parser_kwargs={})
            tokens = client.renderer.tokenizer.encode(f"{opening}an END</think>yes END no")
            for at in range(0, len(tokens), step):
                reason = FinishReason.LENGTH if at + step >= len(tokens) else None
                output = EngineCoreOutput(reply.request_id, tokens[at : at + step], finish_reason=reason)
                client.output_processor.process_outputs([output])
            assert (await reply.get()).outputs[0].text == kept

    asyncio.run(run())


@patch
def test_an_engine_that_stays_silent_is_unhealthy_and_then_dead(started, monkeypatch):
    monkeypatch.setenv("KILN_ENGINE_STALL_SECONDS", "1")

    async def run():
        async with started() as client:
            client.engine_core.is_scheduler_paused_async = asyncio.Event().wait
            waiting = await ask(client, "r")
            with pytest.raises(EngineDeadError):
                for _ in range(80):
                    await asyncio.sleep(0.05)
                    await client.check_health()
            assert not client.errored
            with pytest.raises(EngineDeadError):
                await waiting.get()
            await asyncio.sleep(0)
            assert client.errored and not client.is_running

    asyncio.run(run())


@pytest.mark.patch("exit-status")
def test_the_server_exits_with_an_error_once_its_engine_is_dead(tmp_path):
    async def run():
        app = FastAPI()
        app.state.engine_client = mock.Mock(errored=True)
        asyncio.get_running_loop().call_soon(lambda: app.state.server.request_exit())
        with pytest.raises(SystemExit, match="engine died"):
            await (await serve_http(app, None, uds=str(tmp_path / "socket"), port=0))

    asyncio.run(run())


def test_the_bounds_are_the_samplers():
    assert (bounds.LOGIT_BIASES, bounds.ALLOWED_TOKENS, bounds.STOP_TOKENS) == (
        logit_bias.MAX_NUM_LOGIT_BIAS_TOKENS,
        logit_bias.MAX_NUM_ALLOWED_TOKEN_IDS,
        logit_bias.MAX_NUM_STOP_TOKEN_IDS,
    )
