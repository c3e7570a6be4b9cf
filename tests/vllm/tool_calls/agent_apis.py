"""Ask each of vLLM's three APIs, whole or streamed, and put the reply together as its clients do."""

import json
from typing import NamedTuple

MESSAGES = [{"role": "user", "content": "hi"}]


class Turn(NamedTuple):
    reasoning: str
    content: str
    calls: list[tuple[str, str]]
    """Each name, and its arguments as `json.dumps` writes them, which tells 1 from 1.0 and from true."""
    finish: str
    """In the words of chat completions."""


def _turn(reasoning, content, calls, finish):
    return Turn(reasoning, content, [(name, json.dumps(json.loads(text))) for name, text in calls], finish)


def chat(server, script, schemas, stream, json_mode=False):
    tools = [{"type": "function", "function": {"name": n, "parameters": s}} for n, s in schemas.items()]
    body = {"messages": MESSAGES} | ({"tools": tools} if tools else {})
    body |= {"response_format": {"type": "json_object"}} if json_mode else {}
    replies = (
        server.events("chat/completions", script, **body)
        if stream
        else [server.whole("chat/completions", script, **body)]
    )
    parts = [reply["choices"][0]["delta" if stream else "message"] for reply in replies]
    calls = []
    for call in (call["function"] for part in parts for call in part.get("tool_calls") or []):
        calls += [[call["name"], ""]] if call.get("name") else []
        calls[-1][1] += call["arguments"]
    texts = ("".join(part.get(key) or "" for part in parts) for key in ("reasoning", "content"))
    return _turn(*texts, calls, replies[-1]["choices"][0]["finish_reason"])


def responses(server, script, schemas, stream, json_mode=False):
    tools = [{"type": "function", "name": name, "parameters": each} for name, each in schemas.items()]
    body = {"input": "hi", "tools": tools} | (
        {"text": {"format": {"type": "json_object"}}} if json_mode else {}
    )
    events = server.events("responses", script, **body) if stream else []
    response = events[-1]["response"] if stream else server.whole("responses", script, **body)
    items = response["output"]
    reasoning, content = (
        "".join(part["text"] for item in items if item["type"] == kind for part in item["content"])
        for kind in ("reasoning", "message")
    )
    calls = [(item["name"], item["arguments"]) for item in items if item["type"] == "function_call"]
    if stream:
        sent = [
            "".join(event["delta"] for event in events if event["type"] == f"response.{kind}.delta")
            for kind in ("reasoning_text", "output_text", "function_call_arguments")
        ]
        assert sent == [reasoning, content, "".join(arguments for _, arguments in calls)]
    finish = {"completed": "tool_calls" if calls else "stop"}[response["status"]]
    return _turn(reasoning, content, calls, finish)


def messages(server, script, schemas, stream, json_mode=False):
    tools = [{"name": name, "input_schema": each} for name, each in schemas.items()]
    body = {"messages": MESSAGES, "max_tokens": 999} | ({"tools": tools} if tools else {})
    if json_mode:
        body["output_config"] = {"format": {"type": "json_schema", "schema": {"type": "object"}}}
    if stream:
        blocks = []
        for event in server.events("messages", script, **body):
            if event["type"] == "content_block_start":
                blocks.append(event["content_block"])
            elif event["type"] == "content_block_delta":
                for key in event["delta"].keys() & {"thinking", "text", "partial_json"}:
                    blocks[event["index"]][key] = blocks[event["index"]].get(key, "") + event["delta"][key]
            elif event["type"] == "message_delta":
                reason = event["delta"]["stop_reason"]
    else:
        reply = server.whole("messages", script, **body)
        blocks, reason = reply["content"], reply["stop_reason"]
    texts = ("".join(block.get(key, "") for block in blocks) for key in ("thinking", "text"))
    uses = (block for block in blocks if block["type"] == "tool_use")
    calls = [(use["name"], use["partial_json"] if stream else json.dumps(use["input"])) for use in uses]
    return _turn(*texts, calls, {"end_turn": "stop", "tool_use": "tool_calls"}[reason])
