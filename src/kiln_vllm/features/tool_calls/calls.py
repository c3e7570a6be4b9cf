"""Read a call's arguments, even if one of the tags around each is missing or is the wrong one."""

from kiln_vllm.features.tool_calls.arguments import Arguments
from kiln_vllm.features.tool_calls.events import Event, Prose
from kiln_vllm.features.tool_calls.lookahead import Lookahead
from kiln_vllm.features.tool_calls.markup import CALL, CALL_END, KEY, KEY_END, TAGS, VALUE, VALUE_END, Ending
from kiln_vllm.features.tool_calls.pieces import END, Piece, Waits
from kiln_vllm.features.tool_calls.value_end import ValueEnds
from kiln_vllm.features.tool_calls.values import HEAD


class Calls:
    def __init__(self, ahead: Lookahead, events: list[Event], content: Prose) -> None:
        self._ahead, self._pieces, self._value_ends = ahead, ahead.pieces, ValueEnds(ahead)
        self._events, self._content = events, content
        self.any = False
        self.last_is_open = False

    def read(self, name: str, at: int) -> Waits[int]:
        """Read the call whose name is in piece `at`, and return the piece after it."""
        text, tag = self._pieces[at]
        self._pieces[at] = Piece(text.partition(name)[2], tag)
        self._events.append(("name", name))
        self.any = self.last_is_open = True
        arguments = Arguments(self._ahead.tools[name], self._events)
        stray: list[str] = []
        in_key = False
        while True:
            text, tag = yield from self._pieces.read(at)
            key = text.strip()
            if tag == END and self._is_left_open(in_argument=in_key):
                break
            if not key and tag in TAGS:
                tag = yield from self._meant(at, in_key, arguments)
            if tag == VALUE or (key and (in_key or tag == KEY_END)):
                after = yield from self._value(at, key, arguments)
                if after is None:
                    break
                at, in_key = after, False
                continue
            if key:
                stray.append(text)
            if tag in (CALL, CALL_END, END):
                self.last_is_open = False
                at += tag == CALL_END
                break
            at, in_key = at + 1, tag == KEY
        arguments.end(closed=not self.last_is_open)
        if not self.last_is_open:
            self._content.write("".join(stray))  # it fits nowhere in the call, but is not lost
        return at

    def _is_left_open(self, in_argument: bool) -> bool:
        ending = self._pieces.ending
        return in_argument if ending is Ending.UNKNOWN else ending is Ending.CUT_OFF

    def _meant(self, at: int, in_key: bool, arguments: Arguments) -> Waits[str]:
        """The tag that belongs where this one stands, between arguments."""
        if not in_key:
            key = yield from self._ahead.bare_key(at + 1)
            if key and (arguments.wants(key) or not (yield from self._ahead.name(at + 1))):
                return KEY
            if (yield from self._ahead.ends_call(at + 1)):
                return CALL_END
        return self._pieces[at].tag

    def _value_start(self, at: int) -> Waits[int | None]:
        """The first piece of the value whose key is piece `at`. None if the key stands alone."""
        tag = self._pieces[at].tag
        if tag == END:
            return None
        if (yield from self._ahead.is_only(at + 1, VALUE)):
            return at + 2
        if tag != KEY_END:
            return None if tag in (KEY, CALL, CALL_END) else at + 1
        after = yield from self._pieces.glance(at + 1)
        if after.is_only(*TAGS) and (yield from self._pieces.read(at + 2)).tag == VALUE_END:
            return at + 2  # another tag in place of `<arg_value>`
        return None if after.is_only(KEY, CALL, CALL_END, END) else at + 1

    def _value(self, at: int, key: str, arguments: Arguments) -> Waits[int | None]:
        """Read the value of the key in piece `at`, and return the piece to go on from. None if cut off."""
        schema = arguments.begin(key)
        start = yield from self._value_start(at)
        if start is None:
            at += self._pieces[at].tag == KEY_END
            if self._pieces[at].tag == END and self._is_left_open(in_argument=True):
                return None
            arguments.value([None])  # invent none
            self._pieces[at] = Piece("", self._pieces[at].tag)
            return at

        streams = schema.is_only_text or schema.is_text((yield from self._pieces.head(start, HEAD)))
        if streams:
            arguments.begin_string()
        # Up to its first tag a value is beyond doubt, and can be sent at once.
        first = yield from self._pieces.read(start, arguments.characters if streams else None)
        end = yield from self._value_ends.find(start, arguments.wants)
        if end is None:
            return None
        text = self._pieces.text(start, end)
        if streams:
            arguments.characters(text[len(first.text) :])
            arguments.end_string()
        else:
            arguments.value(schema.readings(text))
        self._pieces[end] = Piece("", self._pieces[end].tag)
        return end
