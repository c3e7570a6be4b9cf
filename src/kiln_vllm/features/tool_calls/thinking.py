"""Read the model's thinking, and find where it ends.

A call in the thinking is a quote if the thinking goes on or is closed, and a call if it ends the turn. A
stream cannot take a call back, so text that may be one is held until that is known.
"""

import itertools

from kiln_vllm.features.tool_calls.events import Prose
from kiln_vllm.features.tool_calls.lookahead import Lookahead
from kiln_vllm.features.tool_calls.markup import (
    CALL,
    CALL_END,
    KEY_END,
    THINK,
    THINK_END,
    VALUE,
    VALUE_END,
    Ending,
)
from kiln_vllm.features.tool_calls.pieces import END, Piece, Waits


class Thinking:
    def __init__(self, ahead: Lookahead, reasoning: Prose, dropped: frozenset[str]) -> None:
        self._ahead, self._pieces = ahead, ahead.pieces
        self._reasoning, self._dropped = reasoning, dropped
        self._written: list[str] = []
        self.ended_by: tuple[str, int] | None = None
        """The tag that ended the thinking, and how many of its kind came before it."""
        self.answer = ""
        """The text, if the model ended its turn inside it: then it was no thinking, but the answer."""

    def read(self) -> Waits[int]:
        """Read from the start, and return the first piece of what follows the thinking."""
        at = 0
        while True:
            piece = yield from self._pieces.read(at, self._write)
            if piece.tag == CALL and (yield from self._ahead.name(at + 1)):
                end = yield from self._quote_end(at)
                if (call := (yield from self._last_calls(at, end))) is not None:
                    return self._end_with_calls(at, call)
                self._write_held(at, end)
                at, piece = end, self._pieces[end]
            if piece.tag == THINK_END:
                self._end(at)
                return at + 1
            if piece.tag == END:
                if self._pieces.ending is Ending.FINISHED:
                    self.answer = "".join(self._written)
                return at + 1
            if at or not piece.is_only(THINK):  # some templates leave it to the model to open its thinking
                self._write_tag(piece.tag)
            at += 1

    def _write(self, text: str) -> None:
        self._written.append(text)
        self._reasoning.write(text)

    def _write_tag(self, tag: str) -> None:
        if tag not in self._dropped:
            self._write(tag)

    def _write_held(self, start: int, end: int) -> None:
        for at in range(start, end):
            self._write_tag(self._pieces[at].tag)
            self._write(self._pieces[at + 1].text)

    def _end(self, at: int) -> None:
        tag = self._pieces[at].tag
        self.ended_by = tag, sum(self._pieces[before].tag == tag for before in range(at))

    def _end_with_calls(self, held: int, call: int) -> int:
        self._write_held(held, call)
        self._end(call)
        self._pieces[call] = Piece("", CALL)
        return call

    def _quote_end(self, start: int) -> Waits[int]:
        """The piece whose tag ends the thinking, the output, or calls that are followed by more thinking."""
        open_values = 0
        # A `</think>` in a value is the value's text, unless the value turns out never to be closed.
        in_value: int | None = None
        call_since = False
        for at in itertools.count(start + 1):
            tag = (yield from self._pieces.read(at)).tag
            if tag == END:
                break
            if tag == VALUE or (tag == KEY_END and not (yield from self._ahead.opens_value(at))):
                open_values += 1
            elif tag == VALUE_END and open_values:
                open_values -= 1
                in_value = in_value if open_values else None
            elif tag == THINK_END:
                if not open_values:
                    return at
                if in_value is None:
                    in_value, call_since = at, False
            elif tag == CALL:
                call_since = True
            elif tag == CALL_END and not open_values and not (yield from self._may_end_turn(at + 1)):
                return at
        # A value that was cut off might have been closed, and a call that it quotes must not run.
        doubtful = call_since and self._pieces.ending is Ending.CUT_OFF
        return at if in_value is None or doubtful else in_value

    def _may_end_turn(self, at: int) -> Waits[bool]:
        return (yield from self._ahead.is_only(at, CALL, END, *self._dropped))

    def _last_calls(self, start: int, end: int) -> Waits[int | None]:
        """Where the calls begin with which the turn ends, if it does. Works back from the end."""
        if self._pieces[end].tag != END or self._pieces.ending is Ending.CUT_OFF:
            return None
        while self._pieces[end].blank and self._pieces[end - 1].tag in self._dropped:
            end -= 1
        closers = (CALL_END, VALUE_END) if self._pieces.ending is Ending.FINISHED else (CALL_END,)
        first = None
        while end > start and self._pieces[end].blank and self._pieces[end - 1].tag in closers:
            if (opener := (yield from self._opener(start, end - 1))) is None:
                break
            first = end = opener
        return first

    def _opener(self, start: int, closer: int) -> Waits[int | None]:
        """The `<tool_call>` of the call that ends here, passing over the calls that its values quote."""
        quoted = 0
        for at in range(closer - 1, start - 1, -1):
            piece = self._pieces[at]
            if piece.tag == CALL_END:
                before = self._pieces[at - 1].tag
                quoted += (before == VALUE_END and piece.blank) or (
                    before == CALL and (yield from self._ahead.quotes_call(at))
                )
            elif piece.tag == CALL and quoted:
                quoted -= yield from self._ahead.quotes_call(at + 1)
            elif piece.tag == CALL and (yield from self._ahead.name(at + 1)):
                return at
        return None
