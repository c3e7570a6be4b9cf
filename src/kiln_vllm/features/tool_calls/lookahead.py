"""Judge whether what lies ahead is markup. Each method looks from piece `at` on, and consumes nothing."""

from collections.abc import Callable, Mapping

from kiln_vllm.features.tool_calls.markup import (
    CALL,
    CALL_END,
    KEY,
    KEY_END,
    TAGS,
    VALUE,
    VALUE_END,
    Ending,
    is_name,
)
from kiln_vllm.features.tool_calls.pieces import END, Pieces, Waits
from kiln_vllm.features.tool_calls.schema import ToolSchema


class Lookahead:
    def __init__(self, pieces: Pieces, tools: Mapping[str, ToolSchema]) -> None:
        self.pieces, self.tools = pieces, tools

    def is_only(self, at: int, *tags: str) -> Waits[bool]:
        """Whether one of these tags comes next, with at most white space before it."""
        return (yield from self.pieces.glance(at)).is_only(*tags)

    def name(self, at: int) -> Waits[str | None]:
        """The declared tool that the piece after a `<tool_call>` names."""
        text, tag = yield from self.pieces.glance(at)
        words = text.strip()
        if tag == END and self.pieces.ending is Ending.CUT_OFF:
            return None  # perhaps the start of a longer name
        if words in self.tools and (
            tag not in (KEY_END, VALUE)
            or (yield from self.bare_key(at + 1))
            or (yield from self.ends_call(at + 1))
        ):
            return words
        if tag not in (KEY_END, VALUE):
            return None
        # The name has run into the first key. Split it only if one way fits.
        names = [
            name
            for name, schema in self.tools.items()
            if words.startswith(name) and words[len(name) :].strip() in schema.keys
        ]
        if not names and len(parts := words.split()) == 2 and parts[0] in self.tools:
            return parts[0]
        return names[0] if len(names) == 1 else None

    def follows_name(self, at: int) -> Waits[bool]:
        """Whether the tag of this piece shows that the word before it began a call."""
        tag = self.pieces[at].tag
        return bool((yield from self.key(at + 1))) if tag == KEY else tag == CALL_END

    def ends_inside_name(self, at: int) -> Waits[bool]:
        text, tag = yield from self.pieces.glance(at)
        unfinished = tag == END and self.pieces.ending is not Ending.FINISHED
        return unfinished and len(text.split()) <= 2  # a name and a key at most

    def key(self, at: int) -> Waits[str]:
        """The text after an `<arg_key>`, if it ends as a key does."""
        text, tag = yield from self.pieces.glance(at)
        key = text.strip()
        if not key or "\n" in key or tag not in TAGS:
            return ""
        return key if tag in (KEY_END, VALUE) or (yield from self.is_only(at + 1, VALUE)) else ""

    def bare_key(self, at: int) -> Waits[str]:
        """The text, if it is a key even with no `<arg_key>` before it."""
        key = (yield from self.pieces.glance(at)).text.strip()
        return key if is_name(key) and (yield from self.opens_value(at)) else ""

    def opens_value(self, at: int) -> Waits[bool]:
        """Whether `</arg_key><arg_value>` ends this piece, which has been read."""
        return self.pieces[at].tag == KEY_END and (yield from self.is_only(at + 1, VALUE))

    def argument(self, at: int, is_wanted: Callable[[str], bool]) -> Waits[str]:
        """The key that comes next, if at most one of the three tags around it is missing or wrong."""
        piece = yield from self.pieces.glance(at)
        if piece.is_only(KEY):
            return (yield from self.key(at + 1))
        if piece.is_only(*TAGS):
            key = yield from self.bare_key(at + 1)
            return key if key and is_wanted(key) else ""
        return (yield from self.bare_key(at))

    def starts_call(self, at: int) -> Waits[bool]:
        if not (yield from self.is_only(at, CALL)) or not (yield from self.name(at + 1)):
            return False
        return self.pieces[at + 1].tag != VALUE_END or bool((yield from self.bare_key(at + 2)))

    def ends_call(self, at: int) -> Waits[bool]:
        """Whether the turn ends here or another call starts, so that the tag before ended a call."""
        if (yield from self.is_only(at, END)):
            return self.pieces.ending is not Ending.CUT_OFF
        return (yield from self.starts_call(at))

    def quotes_call(self, at: int) -> Waits[bool]:
        """Whether the piece after a `<tool_call>` goes on as a call does, to any tool."""
        text, tag = yield from self.pieces.glance(at)
        return tag in (KEY, CALL_END) and is_name(text.strip())
