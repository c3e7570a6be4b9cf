"""GLM's tags, and the ways in which its output can end."""

import re
from enum import Enum, auto

THINK, THINK_END = "<think>", "</think>"
CALL, CALL_END = "<tool_call>", "</tool_call>"
KEY, KEY_END = "<arg_key>", "</arg_key>"
VALUE, VALUE_END = "<arg_value>", "</arg_value>"

CALL_TAGS = frozenset((CALL, CALL_END, KEY, KEY_END, VALUE, VALUE_END))
TAGS = CALL_TAGS | {THINK, THINK_END}

_NAME = re.compile(r"[\w.:/-]+")


def is_name(text: str) -> bool:
    """Whether the text looks like a tool's name or a key."""
    return _NAME.fullmatch(text) is not None


class Ending(Enum):
    FINISHED = auto()
    """The model ended its turn, so an open call only lacks its closing tags."""
    CUT_OFF = auto()
    """It had more to write, so an open call stays open."""
    UNKNOWN = auto()
    """An open call is closed only if its last value is."""
