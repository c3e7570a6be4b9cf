"""The official clients, as the image pins them, each through a streamed conversation with two calls."""

import json

import anthropic
import openai
from apis import CHAT, MESSAGES, RESPONSES, tool
from served import KEY

SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}, "lines": {"type": "integer"}}}
READ = (
    "<tool_call>read<arg_key>path</arg_key><arg_value>{}</arg_value>"
    "<arg_key>lines</arg_key><arg_value>3</arg_value></tool_call>"
)
TURNS = [f"first a</think>{READ.format('a')}", f"now b</think>{READ.format('b')}", "done</think>They agree."]


def converse(server, turn):
    """`turn` adds a reply and its calls' results to the history, and returns the calls and the answer."""
    history, replies = [{"role": "user", "content": "compare"}], []
    for text in TURNS:
        fields = server.script(text)
        fields["vllm_xargs"]["show_prompt"] = 1
        replies.append(turn(history, fields))
    assert replies == [
        ([{"path": "a", "lines": 3}], ""),
        ([{"path": "b", "lines": 3}], ""),
        ([], "They agree."),
    ]
    last = server.tokenizer.decode(json.loads(server.prompts()[-1]), skip_special_tokens=False)
    result = "<|observation|><tool_response>text</tool_response><|assistant|><think>"
    assert last.endswith(f"compare<|assistant|><think>{TURNS[0]}{result}{TURNS[1]}{result}")


def test_openais_chat_completions(server):
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key=KEY, max_retries=0)

    def turn(history, fields):
        asked = {"model": "glm", "messages": history, "tools": [tool(CHAT, SCHEMA)], "max_tokens": 99}
        with client.chat.completions.stream(**asked, extra_body=fields) as stream:
            message = stream.get_final_completion().choices[0].message
        calls = message.tool_calls or []
        history.append(message.model_dump(exclude_none=True))
        history.extend({"role": "tool", "tool_call_id": call.id, "content": "text"} for call in calls)
        return [json.loads(call.function.arguments) for call in calls], message.content or ""

    converse(server, turn)


def test_openais_responses(server):
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key=KEY, max_retries=0)

    def turn(history, fields):
        asked = {
            "model": "glm",
            "input": history,
            "tools": [tool(RESPONSES, SCHEMA)],
            "max_output_tokens": 99,
        }
        with client.responses.stream(**asked, extra_body=fields) as stream:
            response = stream.get_final_response()
        calls = [item for item in response.output if item.type == "function_call"]
        history.extend(response.output)
        history.extend(
            {"type": "function_call_output", "call_id": c.call_id, "output": "text"} for c in calls
        )
        return [json.loads(call.arguments) for call in calls], response.output_text

    converse(server, turn)


def test_anthropics_messages(server):
    client = anthropic.Anthropic(base_url=server.url, api_key=KEY, max_retries=0)

    def turn(history, fields):
        asked = {"model": "glm", "messages": history, "tools": [tool(MESSAGES, SCHEMA)], "max_tokens": 99}
        with client.messages.stream(**asked, extra_body=fields) as stream:
            blocks = stream.get_final_message().content
        calls = [block for block in blocks if block.type == "tool_use"]
        results = [{"type": "tool_result", "tool_use_id": call.id, "content": "text"} for call in calls]
        history.extend([{"role": "assistant", "content": blocks}, {"role": "user", "content": results}])
        return [call.input for call in calls], "".join(block.text for block in blocks if block.type == "text")

    converse(server, turn)
