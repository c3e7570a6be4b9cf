"""An agent's conversation, which grows to each length that its trace gives."""

import random
from dataclasses import dataclass, replace
from string import ascii_lowercase
from typing import Any, NamedTuple

from kiln.gate.measure.traces.lengths import Turn

# Each is one token of the small GLM, wherever it stands.
WORDS = [f" {first}{second}" for first in ascii_lowercase for second in ascii_lowercase]
WORD = len(WORDS[0])

_PARAMETERS = {
    "type": "object",
    "properties": {"path": {"type": "string"}, "text": {"type": "string"}, "limit": {"type": "integer"}},
    "required": ["path"],
}
TOOLS = [
    {
        "type": "function",
        "function": {"name": name, "description": f"Runs {name}.", "parameters": _PARAMETERS},
    }
    for name in ("read", "write", "edit", "list", "find", "grep", "shell", "test", "fetch", "plan", "ask")
]
_CALL = {"name": "read", "arguments": '{"path": "a"}'}


def words(draw: random.Random, count: int) -> str:
    return "".join(draw.choices(WORDS, k=count))


class Costs(NamedTuple):
    """In the server's tokens."""

    opening: int  # a first prompt with no text, which holds the tools
    exchange: int  # a call and its result, with no text
    word: float


class Reply(NamedTuple):
    thought: str = ""
    answer: str = ""
    tokens: int = 0

    def cut(self, tokens: int) -> "Reply":
        if tokens >= self.tokens:
            return self
        thought, answer = (text[: len(text) * tokens // self.tokens] for text in (self.thought, self.answer))
        return Reply(thought, answer, tokens)


@dataclass(frozen=True)
class Part:
    """A reply and its tool's result. A history's first part has no reply, and its text is the user's."""

    reply: Reply
    text: str
    start: int = 0  # the tokens of the prompt up to here, without `text`


def chat(parts: list[Part]) -> dict[str, Any]:
    """The fields of a chat request. Each reply ends in the same call, whatever the model wrote."""
    messages: list[dict[str, Any]] = [{"role": "user", "content": parts[0].text}]
    for number, part in enumerate(parts[1:]):
        call = {"id": f"call_{number}", "type": "function", "function": _CALL}
        said = {"reasoning": part.reply.thought, "content": part.reply.answer, "tool_calls": [call]}
        messages.append({"role": "assistant", **said})
        messages.append({"role": "tool", "tool_call_id": call["id"], "content": part.text})
    return {"messages": messages, "tools": TOOLS}


class History:
    def __init__(self, costs: Costs) -> None:
        self.costs = costs
        self.parts: list[Part] = []
        self.tokens = 0  # of the prompt. This is an estimate until the server's own count is put here

    def advance(self, turn: Turn, last: Reply, filler: str) -> None:
        """Add the last reply, and as much of `filler` as brings the prompt to the turn's length."""
        if turn.rewrites:
            while len(self.parts) > 1 and self.parts[-1].start > turn.shared:
                self.parts.pop()
            part = self.parts.pop()
            self._add(part, turn.shared)
        start = self.tokens + (self.costs.exchange if self.parts else self.costs.opening)
        # Where the real prompt grew by less than the reply, its client had dropped some of that too.
        reply = last.cut(max(0, turn.prompt - start - 1))
        self._add(Part(reply, filler, start + reply.tokens), turn.prompt)

    def _add(self, part: Part, total: int) -> None:
        text = part.text[: WORD * max(1, round((total - part.start) / self.costs.word))]
        self.parts.append(replace(part, text=text))
        self.tokens = part.start + round(len(text) // WORD * self.costs.word)
