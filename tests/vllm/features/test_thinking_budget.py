import json
import shutil

import pytest

from kiln_vllm.plugin import classes
from tests.vllm.support.glm_in_vllm import engine_config
from tests.vllm.support.scripted_vllm import Server

patch = pytest.mark.patch("serving-classes")
MESSAGES = [{"role": "user", "content": "hi"}]
ENDPOINTS = {
    "chat/completions": {"messages": MESSAGES},
    "completions": {"prompt": "hi"},
    "responses": {"input": "hi"},
}
every_endpoint = pytest.mark.parametrize("path", ENDPOINTS)


def budget(server, path, **body):
    server.whole(path, "ok", **ENDPOINTS[path], **body)
    return server.engine.sampling_params.thinking_token_budget


@patch
@every_endpoint
@pytest.mark.parametrize("body", [{}, {"thinking_token_budget": None}], ids=["absent", "null"])
def test_the_default_reaches_the_engine(server, path, body):
    assert budget(server, path, **body) == 16


@every_endpoint
@pytest.mark.parametrize(("asked", "expected"), [(0, 0), (4, 4), (4096, 4096), (-1, None)])
def test_a_requests_own_value_wins(server, path, asked, expected):
    assert budget(server, path, thinking_token_budget=asked) == expected


@patch
def test_the_anthropic_endpoint_has_the_default_and_its_own_field(server):
    body = {"messages": MESSAGES, "max_tokens": 2000}
    server.whole("messages", "ok", **body)
    assert server.engine.sampling_params.thinking_token_budget == 16
    server.whole("messages", "ok", thinking={"type": "enabled", "budget_tokens": 1024}, **body)
    assert server.engine.sampling_params.thinking_token_budget == 1024


@every_endpoint
@pytest.mark.parametrize("bad", [-2, 1.5, True, "16"])
def test_a_bad_value_in_a_request_is_refused(server, path, bad):
    response = server.post(path, "ok", thinking_token_budget=bad, **ENDPOINTS[path])
    assert response.status_code == 400
    assert "thinking_token_budget" in response.text


@pytest.mark.parametrize("bad", [-2, 1.5, True, "16"])
def test_a_bad_default_is_refused_before_the_weights_load(glm, bad):
    config = engine_config(glm, "--override-generation-config", json.dumps({"thinking_token_budget": bad}))
    with pytest.raises(ValueError, match="default `thinking_token_budget` must be a non-negative integer"):
        classes.AsyncLLM(config, executor_class=None, log_stats=False)


@patch
def test_a_batch_has_the_default(server):
    server.whole("chat/completions/batch", "ok", messages=[MESSAGES])
    assert server.engine.sampling_params.thinking_token_budget == 16


@patch
def test_the_models_generation_config_can_hold_the_default(glm, tmp_path):
    model = shutil.copytree(glm, tmp_path / "model")
    (model / "generation_config.json").write_text('{"thinking_token_budget": 0}')
    assert budget(Server(model), "chat/completions") == 0


def test_there_is_no_budget_unless_one_is_set(glm):
    assert budget(Server(glm), "chat/completions") is None
