"""Find the tag that ends a value. The tags before that one are the value's text."""

import itertools
from collections.abc import Callable

from kiln_vllm.features.tool_calls.lookahead import Lookahead
from kiln_vllm.features.tool_calls.markup import CALL, CALL_END, CALL_TAGS, KEY, KEY_END, VALUE_END, Ending
from kiln_vllm.features.tool_calls.pieces import END, Piece, Waits

_SECOND_LOOK = 32
"""How far past a doubtful end to search again where an earlier value has searched. No limit is quadratic."""


class ValueEnds:
    """A tag ends a value if what follows it fits: a key, a call, or the end of the turn.

    Any other might, so it is kept in case no better one comes.
    """

    def __init__(self, ahead: Lookahead) -> None:
        self._ahead, self._pieces = ahead, ahead.pieces
        self._furthest = 0

    def find(self, start: int, is_wanted: Callable[[str], bool]) -> Waits[int | None]:
        """The last piece of the value that begins with piece `start`. None if it is cut off."""
        ahead = self._ahead
        # The doubtful ends, best first: `</arg_value></tool_call>`, either tag alone, and the end of a
        # quoted call that may not have been a quote.
        both = value_end = call_end = quoted_end = None
        # Whether we are inside a call, or a value, that this value quotes.
        in_call = in_value = False
        for at in itertools.count(start):
            end = _first(both, value_end, call_end, quoted_end)
            if end is not None and end + _SECOND_LOOK < at < self._furthest:
                return end
            self._furthest = max(self._furthest, at)
            tag = (yield from self._pieces.read(at)).tag
            if tag == END:
                break
            if tag == VALUE_END:
                closes_call = yield from ahead.is_only(at + 1, CALL_END)
                if in_call and in_value:
                    quoted_end = _first(quoted_end, at if closes_call else None)
                else:
                    key = yield from ahead.argument(at + 1, is_wanted)
                    if key and (not in_value or is_wanted(key)):
                        return at
                    if (yield from ahead.starts_call(at + 1)):
                        return at
                    # Whichever tag stands between the value and the next call, it means `</tool_call>`.
                    one_tag = not in_value and (yield from ahead.is_only(at + 1, *CALL_TAGS))
                    if one_tag and (yield from ahead.ends_call(at + 2)):
                        return at
                    both = at if closes_call else both
                    value_end = value_end if in_value else at
                    in_call = False
                in_value = False
            elif tag == KEY_END:
                in_value |= yield from ahead.opens_value(at)
            elif in_call:
                in_call = in_value or tag != CALL_END
            elif tag == CALL_END:
                if (yield from ahead.ends_call(at + 1)):
                    end = _first(both, value_end)
                    return self._end_before(start, at) if end is None else end
                call_end = _first(call_end, at)
            elif tag == KEY and (key := (yield from ahead.key(at + 1))):
                if both is not None or (is_wanted(key) and (yield from ahead.opens_value(at + 1))):
                    end = _first(both, value_end)
                    return self._end_before(start, at) if end is None else end
            elif tag == CALL and (yield from ahead.quotes_call(at + 1)):
                if both is not None:
                    return both
                in_call = True
        if self._pieces.ending is Ending.CUT_OFF:
            return both
        last = at if self._pieces.ending is Ending.FINISHED else None
        return _first(both, value_end, call_end, quoted_end, last)

    def _end_before(self, start: int, at: int) -> int:
        """The end of a value that lacks `</arg_value>`: another tag in its place, or else piece `at`."""
        if at == start or not self._pieces[at].blank or self._pieces[at - 1].tag not in CALL_TAGS:
            return at
        self._pieces[at - 1] = Piece(self._pieces[at - 1].text, VALUE_END)
        return at - 1


def _first(*indices: int | None) -> int | None:
    return next((index for index in indices if index is not None), None)
