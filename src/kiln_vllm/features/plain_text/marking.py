"""Break the name of each control token in a client's text with a mark, which the tokenizer then deletes.

A tokenizer looks for its special tokens first, and normalises what lies between them afterwards. So it finds
no token in a marked name, and its normaliser gives the vocabulary the text as the client wrote it.
"""

import hashlib
import re
from collections.abc import Callable
from typing import Any

from tokenizers import normalizers

# Letters and digits pass through a template's `tojson` and `trim` unchanged.
_MARK = hashlib.sha256(b"kiln's mark for plain text").hexdigest()[:16]
# For a tokenizer that cannot be made to delete the mark, the model sees a space of no width.
_KEPT_MARK = "\u200b"
_SURROGATE = re.compile("[\ud800-\udfff]")


class Marker:
    def __init__(self, tokenizer: Any) -> None:
        """This adds to the tokenizer's normaliser."""
        special = [each for each in tokenizer.added_tokens_decoder.values() if each.special]
        names = {each.content for each in special if len(each.content) > 1}
        # A template may join two parts of a message, so a name's start at the end of one is broken too.
        starts = {name[:length] for name in names for length in range(1, len(name))}
        self._starts_by_end = {end: tuple(each for each in starts if each[-1] == end) for *_, end in starts}
        # A search for a pattern that begins with one fixed character is many times as fast.
        self._first_characters = {
            first: re.compile(f"{re.escape(first)}(?={_any_rest(names, first)})")
            for first, *_ in sorted(names)
        }
        backend = getattr(tokenizer, "backend_tokenizer", None)
        can_delete = hasattr(backend, "normalizer") and not any(each.normalized for each in special)
        self._mark = _MARK if can_delete else _KEPT_MARK
        if backend is not None and can_delete:
            steps = [normalizers.Replace(_MARK, ""), backend.normalizer]
            backend.normalizer = normalizers.Sequence([step for step in steps if step is not None])

    def marked(self, value: Any) -> Any:
        return _map_strings(value, self._marked)

    def unmarked(self, value: Any) -> Any:
        return _map_strings(value, lambda text: text.replace(_MARK, ""))

    def _marked(self, text: str) -> str:
        # A call's arguments are JSON within JSON, so their surrogates appear only here.
        try:
            text.encode()
        except UnicodeEncodeError:
            text = _SURROGATE.sub("\ufffd", text)
        for first, of_a_name in self._first_characters.items():
            if first in text:
                text = of_a_name.sub(lambda found: found[0] + self._mark, text)
        words = text.rstrip()
        if words.endswith(self._starts_by_end.get(words[-1:], ())):
            return words + self._mark + text[len(words) :]
        return text


def _any_rest(names: set[str], first: str) -> str:
    return "|".join(re.escape(name[1:]) for name in names if name[0] == first)


def _map_strings(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, str):
        return change(value)
    if isinstance(value, dict):
        return {_map_strings(key, change): _map_strings(each, change) for key, each in value.items()}
    if isinstance(value, list):
        return [_map_strings(each, change) for each in value]
    return value
