"""The key's guard and the reader of bodies, in vLLM's real application. tests/host/api has the rest."""

import json

import pytest

from tests.vllm.support.scripted_vllm import Server

CHAT = "/v1/chat/completions"
JSON = {"Content-Type": "application/json"}


@pytest.fixture(scope="module")
def locked(glm):
    return Server(glm, "--api-key", "first", "second", "--root-path=/glm", '--allowed-origins=["*"]').client


@pytest.mark.patch("key-guard-class")
@pytest.mark.parametrize("path", ["/version", "/glm/version", "/openapi.json", "/healthz", "/metrics/more"])
def test_a_route_needs_one_of_the_keys_in_either_header(locked, path):
    for wrong in ({}, {"x-api-key": ""}, {"x-api-key": "firs"}, {"Authorization": "first"}):
        assert locked.get(path, headers=wrong).status_code == 401
    for right in ({"x-api-key": "first"}, {"Authorization": "Bearer second"}):
        assert locked.get(path, headers=right).status_code != 401


@pytest.mark.patch("key-guard-class")
def test_only_a_browsers_preflight_passes_with_no_key(locked):
    preflight = {"Origin": "http://localhost", "Access-Control-Request-Method": "POST"}
    assert locked.options(CHAT, headers=preflight).status_code == 200
    assert locked.options(CHAT).status_code == 401


def test_a_strangers_body_is_not_read(locked):
    assert locked.post(CHAT, content=b"[" * 999, headers=JSON).status_code == 401


@pytest.mark.patch("body-middleware")
@pytest.mark.parametrize(
    ("body", "said"),
    [
        (
            b'{"tools": ' + b"[" * 128 + b"]" * 128 + b"}",
            "In 'tools', objects and arrays may nest at most 128",
        ),
        (b"[" * 100_000, "nest at most 128"),
        (b'{"messages": [' + b"{}," * 200_000 + b"{}]}", "at most 200000 objects and arrays"),
        (b"[]", "must be a JSON object"),
        (b'{"messages": ', "not JSON: Expecting value"),
    ],
    ids=["deep", "deeper", "wide", "an array", "cut short"],
)
def test_a_body_past_a_limit_is_refused_by_name(server, body, said):
    response = server.client.post(CHAT, content=body, headers=JSON)
    assert response.status_code == 400 and said in response.json()["error"]["message"]


@pytest.mark.patch("body-middleware")
def test_a_body_of_no_declared_length_is_refused_at_the_limit(server):
    response = server.client.post(CHAT, content=(b" " * 2**20 for _ in range(33)), headers=JSON)
    assert response.status_code == 413 and "32 MiB" in response.text


@pytest.mark.patch("body-middleware")
def test_half_a_character_is_replaced_and_whole_ones_stay(server):
    body = json.dumps({"prompt": "\N{FIRE} é cut \ud83d, HALF"}).encode().replace(b"HALF", "é".encode()[:1])
    response = server.client.post("/v1/completions", content=b"\xef\xbb\xbf" + body, headers=JSON)
    assert response.status_code == 200
    assert server.engine.prompt["prompt"] == "\N{FIRE} é cut \ufffd, \ufffd"


@pytest.mark.parametrize("half", ["\ud83d", "\ude00", "\ud83d\ud83d"])
def test_half_a_pair_is_replaced_in_a_body_that_is_otherwise_clean(server, half):
    for path, body in (("/v1/completions", "prompt"), (CHAT, "messages")):
        value = [{"role": "user", "content": f"a{half}b"}] if path == CHAT else f"a{half}b"
        assert server.client.post(path, content=json.dumps({body: value}), headers=JSON).status_code == 200
        assert "a" + "\ufffd" * len(half) + "b" in server.engine.prompt["prompt"]


@pytest.mark.parametrize("number", [2**64 + 1, -(10**30), 0.1, 1e22, 1.0, -0.0, 5e-324, float("inf")])
def test_a_number_reaches_the_model_as_it_was_written(server, number):
    tools = [{"type": "function", "function": {"name": "go", "parameters": {"default": number}}}]
    body = json.dumps({"messages": [{"role": "user", "content": "hi"}], "tools": tools})
    assert server.client.post(CHAT, content=body, headers=JSON).status_code == 200
    assert json.dumps({"default": number}) in server.engine.prompt["prompt"]
