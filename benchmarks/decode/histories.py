"""A coding agent's history, as each API takes it."""

import json
from dataclasses import dataclass

_KINDS = {"path": "string", "text": "string", "limit": "integer", "all": "boolean", "names": "array"}
_PARAMETERS = {
    "type": "object",
    "properties": {key: {"type": kind, "description": f"The {key} to use."} for key, kind in _KINDS.items()},
    "required": ["path"],
}


@dataclass(frozen=True)
class Turn:
    id: str
    thought: str
    arguments: dict
    result: str


@dataclass(frozen=True)
class History:
    tools: dict
    """Each tool's description, by its name. Every turn calls the first."""
    task: str
    turns: list

    def _functions(self, key):
        return [{"name": name, "description": text, key: _PARAMETERS} for name, text in self.tools.items()]

    def _call(self, turn):
        return {"name": next(iter(self.tools)), "arguments": json.dumps(turn.arguments)}

    def chat(self):
        messages = [{"role": "user", "content": self.task}]
        for turn in self.turns:
            call = {"id": turn.id, "type": "function", "function": self._call(turn)}
            messages += [
                {"role": "assistant", "content": "", "reasoning": turn.thought, "tool_calls": [call]},
                {"role": "tool", "tool_call_id": turn.id, "content": turn.result},
            ]
        tools = [{"type": "function", "function": each} for each in self._functions("parameters")]
        return {"messages": messages, "tools": tools}

    def responses(self):
        items = [{"role": "user", "content": self.task}]
        for turn in self.turns:
            thought = {"type": "reasoning_text", "text": turn.thought}
            items += [
                {"type": "reasoning", "id": f"rs_{turn.id}", "summary": [], "content": [thought]},
                {"type": "function_call", "call_id": turn.id, **self._call(turn)},
                {"type": "function_call_output", "call_id": turn.id, "output": turn.result},
            ]
        tools = [{"type": "function", "strict": False, **each} for each in self._functions("parameters")]
        return {"input": items, "tools": tools}

    def messages(self):
        messages = [{"role": "user", "content": self.task}]
        for turn in self.turns:
            thought = {"type": "thinking", "thinking": turn.thought, "signature": ""}
            call = {
                "type": "tool_use",
                "id": turn.id,
                "name": next(iter(self.tools)),
                "input": turn.arguments,
            }
            result = {"type": "tool_result", "tool_use_id": turn.id, "content": turn.result}
            messages += [
                {"role": "assistant", "content": [thought, call]},
                {"role": "user", "content": [result]},
            ]
        return {"messages": messages, "tools": self._functions("input_schema")}
