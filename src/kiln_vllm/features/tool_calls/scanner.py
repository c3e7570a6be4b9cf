"""Turn one generation into events: its thinking, and then an answer with calls in it."""

import string
from collections.abc import Iterable, Mapping
from typing import Any

from kiln_vllm.features.tool_calls.calls import Calls
from kiln_vllm.features.tool_calls.events import Event, Prose
from kiln_vllm.features.tool_calls.lookahead import Lookahead
from kiln_vllm.features.tool_calls.markup import CALL, CALL_TAGS, TAGS, THINK_END, Ending
from kiln_vllm.features.tool_calls.pieces import END, GLANCE, Pieces, Waits
from kiln_vllm.features.tool_calls.schema import ToolSchema
from kiln_vllm.features.tool_calls.thinking import Thinking

_WORD = frozenset(string.ascii_letters + string.digits + "_-")


class Scanner:
    def __init__(
        self,
        tools: Mapping[str, Any],
        *,
        in_thinking: bool = True,
        answers_in_json: bool = False,
        special_tokens: Iterable[str] = (),
    ) -> None:
        """
        tools: each tool's JSON schema, by name.
        in_thinking: whether the prompt left a think block open.
        answers_in_json: whether the answer is either calls or JSON, whose strings may hold anything.
        special_tokens: dropped from reasoning and content, kept in values.
        """
        self._dropped = frozenset(special_tokens) - TAGS - {""}
        self._pieces = Pieces(TAGS | self._dropped)
        self._ahead = Lookahead(self._pieces, {name: ToolSchema(each) for name, each in tools.items()})
        self._events: list[Event] = []
        self._content = Prose("content", self._events)
        self._calls = Calls(self._ahead, self._events, self._content)
        self._last_word = _LastWord(tools, self._content)
        self.thinking = Thinking(self._ahead, Prose("reasoning", self._events), self._dropped)
        self._steps = self._output(in_thinking, answers_in_json)

    def feed(self, text: str, ending: Ending | None = None) -> list[Event]:
        """Take the next chunk. The last one says how the generation ended."""
        self._pieces.feed(text, ending)
        next(self._steps, None)
        events = self._events.copy()
        self._events.clear()
        return events

    @property
    def call_is_open(self) -> bool:
        return self._calls.last_is_open

    def _output(self, in_thinking: bool, answers_in_json: bool) -> Waits[None]:
        at = 0
        if in_thinking:
            at = yield from self.thinking.read()
            if self.thinking.answer.strip():
                self._content.write(self.thinking.answer)
            # A thinking budget writes `</think>` for the model, which may then write its own.
            while not (yield from self._pieces.head(at, 1)) and self._pieces[at].tag == THINK_END:
                at += 1
        if answers_in_json and not (yield from self._ahead.starts_call(at)):
            yield from self._text(at)
        else:
            yield from self._answer(at)
        if not self._calls.any:
            self._content.flush()

    def _text(self, at: int) -> Waits[None]:
        while (tag := (yield from self._pieces.read(at, self._content.write)).tag) != END:
            self._write_tag(tag)
            at += 1

    def _answer(self, at: int) -> Waits[None]:
        ahead = self._ahead
        while not self._calls.last_is_open:
            tag = (yield from self._pieces.read(at, self._last_word.write)).tag
            word = self._last_word.take()
            if word.strip() in ahead.tools and (yield from ahead.follows_name(at)):
                self._pieces[at] = self._pieces[at]._replace(text=word)
                at = yield from self._calls.read(word.strip(), at)
                continue
            self._content.write(word)
            at += 1
            if tag == END:
                return
            if name := (yield from self._opens_call(tag, at)):
                at = yield from self._calls.read(name, at)
            elif tag == CALL and (yield from ahead.ends_inside_name(at)):
                return
            else:
                self._write_tag(tag)

    def _opens_call(self, tag: str, at: int) -> Waits[str | None]:
        """The name in piece `at`, if the tag before it is `<tool_call>` or stands in for it."""
        if tag not in CALL_TAGS or not (name := (yield from self._ahead.name(at))):
            return None
        return name if tag == CALL or (yield from self._ahead.follows_name(at)) else None

    def _write_tag(self, tag: str) -> None:
        if tag not in self._dropped:
            self._content.write(tag)


class _LastWord:
    """Passes content on, but holds back a last word that may begin a call with no `<tool_call>`."""

    def __init__(self, names: Iterable[str], content: Prose) -> None:
        self._prefixes = {name[: i + 1] for name in names for i in range(len(name))}
        self._longest = max(map(len, self._prefixes), default=0)
        self._content = content
        self._held = self._before = ""

    def write(self, text: str) -> None:
        text = self._held + text
        body = text.rstrip()
        cut = len(text)
        for i in range(max(len(body) - self._longest, len(text) - GLANCE, 0), len(body)):
            if (body[i - 1] if i else self._before) not in _WORD and body[i:] in self._prefixes:
                cut = i
                break
        self._before = text[cut - 1] if cut else self._before
        self._content.write(text[:cut])
        self._held = text[cut:]

    def take(self) -> str:
        word, self._held, self._before = self._held, "", ""
        return word
