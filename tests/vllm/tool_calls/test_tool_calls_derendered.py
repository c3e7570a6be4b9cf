"""With --enable-scale-out, vLLM turns tokens into a reply on two more paths. Both must know how it ended."""

import pytest

from tests.vllm.support.scripted_vllm import Server

pytestmark = pytest.mark.patch("glm-tool-call-recovery")
TOOL = {"name": "bash", "parameters": {"properties": {"command": {"type": "string"}}}}
CHAT = {"messages": [{"role": "user", "content": "hi"}], "tools": [{"type": "function", "function": TOOL}]}
OPEN = "plan it</think><tool_call>bash<arg_key>command</arg_key><arg_value>rm -rf /tmp"


@pytest.fixture(scope="module")
def server(glm):
    return Server(glm, "--enable-scale-out")


def generate(server, script, body, output_mode):
    request = server.whole("chat/completions/render", **body) | {"output_mode": output_mode}
    server.engine.script = script
    response = server.client.post("/inference/v1/generate", json=request)
    assert response.status_code == 200, response.text
    return response.json()


def afterwards(server, script, body):
    tokens = generate(server, script, body, "tokens")
    return server.whole("chat/completions/derender", generate_response=tokens, chat_request=body)


def inline(server, script, body):
    return generate(server, script, body, "derender")


@pytest.mark.parametrize("derender", [afterwards, inline])
def test_an_open_call_is_closed_only_if_the_model_ended_its_turn(server, derender):
    def reply(script, **body):
        [choice] = derender(server, script, CHAT | body)["choices"]
        [call] = choice["message"]["tool_calls"]
        return call["function"]["arguments"], choice["finish_reason"]

    cut = '{"command": "rm -rf /tmp'
    assert reply(OPEN) == (cut + '"}', "tool_calls")
    assert reply(OPEN + "/build", max_tokens=len(server.engine.encode(OPEN))) == (cut, "length")
    assert reply(OPEN + "/build", stop=["/build"]) == (cut, "stop")
