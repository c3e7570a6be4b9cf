"""Cut a text into pieces whose tokens, joined, are exactly those of the whole.

A Hugging Face tokenizer first finds the added tokens that it does not normalise, leftmost and longest
first. Then it normalises, splits and merges each stretch between them with no regard to the others. So a
text may be cut just before such a token if no match can reach across the cut, and no match depends on its
neighbours. The token stays with what follows it, so a stretch is at the start of a piece only if it is at
the start of the text.
"""

import re
from itertools import pairwise
from typing import Any

from tokenizers import Tokenizer, models
from transformers import TokenizersBackend


class Cutter:
    def __init__(self, tokenizer: Any) -> None:
        """For a tokenizer of which the reasoning above is not known to hold, each text stays whole."""
        self.names = _safe_names(tokenizer) if _is_plain_bpe(tokenizer) else []
        # A search for a pattern that begins with one fixed character is many times as fast.
        self._patterns = [
            re.compile("|".join(re.escape(name) for name in self.names if name[0] == first))
            for first in {name[0] for name in self.names}
        ]

    def pieces(self, text: str) -> list[str]:
        cuts = {found.start() for pattern in self._patterns for found in pattern.finditer(text)}
        return [text[start:end] for start, end in pairwise(sorted({0, *cuts, len(text)}))]


def _is_plain_bpe(tokenizer: Any) -> bool:
    """Whether it has no Python of its own around the library, and draws no random numbers."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    return (
        isinstance(backend, Tokenizer)
        and isinstance(backend.model, models.BPE)
        and not backend.model.dropout
        and all(
            getattr(type(tokenizer), method) is getattr(TokenizersBackend, method)
            for method in ("__call__", "_encode_plus")
        )
    )


def _safe_names(tokenizer: Any) -> list[str]:
    """Only of control tokens, so that a piece is about a message."""
    added = tokenizer.backend_tokenizer.get_added_tokens_decoder()
    found_first = {number: token for number, token in added.items() if not token.normalized}
    if any(token.lstrip or token.rstrip or token.single_word for token in found_first.values()):
        return []
    tails = {token.content[at:] for token in found_first.values() for at in range(1, len(token.content))}
    tail_starts = {tail[:length] for tail in tails for length in range(1, len(tail) + 1)}

    def is_safe(number: int, name: str) -> bool:
        overlaps = name in tail_starts or any(name[:length] in tails for length in range(1, len(name)))
        return not overlaps and tokenizer(name, add_special_tokens=False)["input_ids"] == [number]

    return [
        each.content for number, each in found_first.items() if each.special and is_safe(number, each.content)
    ]
