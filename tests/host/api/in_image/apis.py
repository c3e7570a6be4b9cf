"""One conversation in the words of each API."""

CHAT, COMPLETIONS, RESPONSES, MESSAGES = (
    f"/v1/{name}" for name in ("chat/completions", "completions", "responses", "messages")
)
CONVERSING = [CHAT, RESPONSES, MESSAGES]
OBJECT = {"type": "object"}


def asking(path, content="hi", tokens=2):
    if path == COMPLETIONS:
        return {"prompt": content, "max_tokens": tokens}
    turns = [{"role": "user", "content": content}]
    if path == RESPONSES:
        return {"input": turns, "max_output_tokens": tokens}
    return {"messages": turns, "max_tokens": tokens}


def tool(path, schema=OBJECT, **more):
    function = {"name": "read", "input_schema" if path == MESSAGES else "parameters": schema, **more}
    return {
        CHAT: {"type": "function", "function": function},
        RESPONSES: {"type": "function", **function},
        MESSAGES: function,
    }[path]


def after_a_call(path, result):
    call = {"name": "read", "arguments": "{}"}
    turns = {
        CHAT: [
            {"role": "assistant", "tool_calls": [{"id": "1", "type": "function", "function": call}]},
            {"role": "tool", "tool_call_id": "1", "content": result},
        ],
        RESPONSES: [
            {"type": "function_call", "call_id": "1", **call},
            {"type": "function_call_output", "call_id": "1", "output": result},
        ],
        MESSAGES: [
            {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "read", "input": {}}]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": result}]},
        ],
    }[path]
    body = asking(path)
    body["input" if path == RESPONSES else "messages"] += turns
    return body


def answer_of(path, reply):
    """The content, without the thinking."""
    events = reply.events
    if path == CHAT:
        choices = [event["choices"][0] for event in events]
        return "".join(each.get("delta", each.get("message")).get("content") or "" for each in choices)
    if path == RESPONSES:
        items = events[-1].get("response", events[-1])["output"]
        return "".join(item["content"][0]["text"] for item in items if item["type"] == "message")
    parts = [part for event in events for part in event.get("content") or [event.get("delta", {})]]
    return "".join(part.get("text", "") for part in parts)
