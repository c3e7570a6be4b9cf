"""Cut a stream of text at its tags, in the same way at any chunk size."""

import functools
import re
from collections.abc import Callable, Generator
from typing import NamedTuple, TypeVar

from kiln_vllm.features.tool_calls.markup import Ending

END = ""
"""The tag of the last piece."""

GLANCE = 1024
"""No name, key or gap between tags is this many characters long."""

_T = TypeVar("_T")
Waits = Generator[None, None, _T]
"""A step that yields whenever it needs more text, and then returns a `_T`."""


class Piece(NamedTuple):
    """Text, and the tag that ends it."""

    text: str
    tag: str

    @property
    def blank(self) -> bool:
        return not self.text or self.text.isspace()

    def is_only(self, *tags: str) -> bool:
        return self.tag in tags and self.blank


_PROSE = Piece("(too long to be markup)", "(not known yet)")


@functools.lru_cache
def _compile(tags: frozenset[str]) -> tuple[re.Pattern[str], frozenset[str], int]:
    pattern = re.compile("(" + "|".join(map(re.escape, sorted(tags))) + ")")
    prefixes = frozenset(tag[:size] for tag in tags for size in range(1, len(tag)))
    return pattern, prefixes, max(map(len, tags))


class Pieces:
    def __init__(self, tags: frozenset[str]) -> None:
        self._pattern, self._prefixes, self._longest = _compile(tags)
        self._closed: list[Piece] = []
        self._open: list[str] = []
        self._open_size = 0
        self._maybe_tag = ""
        self.ending: Ending | None = None
        """Set with the last chunk. Consult it only on meeting `END`, or chunk size would matter."""

    def feed(self, text: str, ending: Ending | None) -> None:
        self.ending = ending
        *parts, rest = self._pattern.split(self._maybe_tag + text)
        for before, tag in zip(parts[::2], parts[1::2], strict=True):
            self._close(before, tag)
        if ending is not None:
            self._close(rest, END)
            return
        starts = range(max(len(rest) - self._longest, 0), len(rest))
        cut = next((i for i in starts if rest[i:] in self._prefixes), len(rest))
        self._open.append(rest[:cut])
        self._open_size += cut
        self._maybe_tag = rest[cut:]

    def _close(self, text: str, tag: str) -> None:
        self._closed.append(Piece("".join(self._open) + text, tag))
        self._open, self._open_size = [], 0

    def __getitem__(self, index: int) -> Piece:
        """A piece that has been read already."""
        return self._closed[index] if index < len(self._closed) else Piece("", END)

    def __setitem__(self, index: int, piece: Piece) -> None:
        """Leave what remains of a piece that has been partly used."""
        self._closed[index] = piece

    def _is_pending(self, index: int) -> bool:
        return index >= len(self._closed) and self.ending is None

    def read(self, index: int, sink: Callable[[str], None] | None = None) -> Waits[Piece]:
        """Wait for a piece. `sink` is given its text as that arrives."""
        parts = sent = 0
        while self._is_pending(index):
            if sink and index == len(self._closed):
                new = "".join(self._open[parts:])
                parts, sent = len(self._open), sent + len(new)
                sink(new)
            yield
        if sink:
            sink(self[index].text[sent:])
        return self[index]

    def head(self, index: int, size: int) -> Waits[str]:
        """Wait for no more than the first characters of a piece."""
        while self._is_pending(index):
            if index == len(self._closed) and self._open_size >= size:
                return "".join(self._open)[:size]
            yield
        return self[index].text[:size]

    def glance(self, index: int) -> Waits[Piece]:
        """Wait for a piece that may be markup. A long one matches nothing, and holds up no stream."""
        return _PROSE if len((yield from self.head(index, GLANCE))) == GLANCE else self[index]

    def text(self, start: int, end: int) -> str:
        """All from the start of one piece up to the tag of another."""
        return "".join(text + tag for text, tag in self._closed[start:end]) + self[end].text
