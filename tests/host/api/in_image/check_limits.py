"""A request is served, or gets a 400 that names the field and its limit."""

import http.client
import urllib.error
import urllib.request
from contextlib import closing

import pytest
from apis import CHAT, COMPLETIONS, CONVERSING, MESSAGES, RESPONSES, asking, tool
from served import KEY

SIZED = {
    # The model has three stop tokens of its own, and the sampler has room for 128.
    "stop_token_ids": (125, [127, 128], lambda count: list(range(count))),
    "logit_bias": (1024, [1025], lambda count: dict.fromkeys(range(count), 1)),
    "allowed_token_ids": (1024, [1200], lambda count: list(range(count))),
}


@pytest.mark.parametrize("field", SIZED)
def test_a_list_is_served_at_its_limit_and_refused_past_it(server, field):
    limit, reported, make = SIZED[field]
    for path in (CHAT, COMPLETIONS, *[RESPONSES] * (field != "allowed_token_ids")):
        for stream in (False, True):
            body = asking(path) | {"stream": stream, "min_tokens": 1}
            for count in (*reported, limit + 1):
                status, text = server.post(path, **body, **{field: make(count)})
                assert status == 400 and f"{field} may have at most {limit}" in text
            assert "error" not in server.post(path, **body, **{field: make(limit)}).events[-1]


def test_the_last_seed_has_room_for_one_choice(server):
    for path in (CHAT, COMPLETIONS):
        for stream in (False, True):
            body = asking(path) | {"stream": stream, "seed": 2**63 - 1}
            status, text = server.post(path, **body, n=2)
            assert status == 400 and "seed must be" in text and str(2**63 - 2) in text
            assert server.post(path, **body).events


def test_logprob_token_ids_compiles_nothing(server):
    for count in (1, 15, 33, 256):
        chosen = {"logprobs": True, "logprob_token_ids": list(range(count))}
        [reply] = server.post(CHAT, **asking(CHAT), **chosen).events
        assert len(reply["choices"][0]["logprobs"]["content"]) == 2


@pytest.mark.parametrize("path", [COMPLETIONS, *CONVERSING])
def test_a_stream_is_refused_before_it_begins(server, path):
    status, text = server.post(path, **asking(path), stream=True, vllm_xargs={"kv_transfer_params": "a"})
    assert status == 400 and "kv_transfer_params" in text


@pytest.mark.parametrize("path", CONVERSING)
def test_a_schema_may_nest_sixty_deep_and_not_far_more(server, path):
    def nested(depth):
        return {"type": "object", "properties": {"a": nested(depth - 1)}} if depth else {"type": "string"}

    assert server.post(path, **asking(path), tools=[tool(path, nested(60))]).events
    status, text = server.post(path, **asking(path), tools=[tool(path, nested(70))])
    assert status == 400 and "'tools'" in text and "128" in text


def test_a_body_past_the_limit_is_refused_before_it_is_sent(server):
    headers = {"Authorization": f"Bearer {KEY}", "Content-Length": (32 << 20) + 1}
    with closing(http.client.HTTPConnection("127.0.0.1", server.port, 20)) as connection:
        connection.request("POST", MESSAGES, headers=headers)
        response = connection.getresponse()
        assert response.status == 413 and b"32 MiB" in response.read()
    # This client sends all of its body first, and asks for the connection to be closed.
    request = urllib.request.Request(server.url + CHAT, bytes(40 << 20), {"x-api-key": KEY})
    with pytest.raises(urllib.error.HTTPError, match="413"):
        urllib.request.urlopen(request)


@pytest.mark.parametrize("path", CONVERSING)
def test_a_malformed_schema_is_served_unless_it_is_strict(server, path):
    schema = {"type": "object", "properties": {"a": {"enum": "b"}}}
    assert server.post(path, **asking(path), tools=[tool(path, schema)]).events
    status, text = server.post(path, **asking(path), tools=[tool(path, schema, strict=True)], stream=True)
    assert status == 400 and "is not valid: enum must be an array" in text


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"structured_outputs": []}, "structured_outputs"),
        ({"tools": [{}], "tool_choice": {"function": {"name": "read"}}}, "tool"),
    ],
)
def test_a_field_of_the_wrong_kind_is_a_400(server, fields, named):
    for path in (CHAT, "/invocations"):
        status, text = server.post(path, **asking(CHAT), **fields)
        assert status == 400 and named in text


@pytest.mark.parametrize("field", ["background", "truncation"])
def test_null_is_the_default(server, field):
    reply = server.post(RESPONSES, **asking(RESPONSES), stream=True, **{field: None})
    assert reply.events[-1]["response"][field] in (False, "disabled")
