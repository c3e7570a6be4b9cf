"""Check a structural tag only once. vLLM parses it in the event loop, and an agent sends it on each turn."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from kiln_vllm.plugin.salted_cache import SaltedCache
from kiln_vllm.upstream import VLLMValidationError

_MIB = 32
_LEAST = '{"type": "structural_tag", "format": {"type": "const_string", "value": "a"}}'


class Grammars:
    def __init__(self) -> None:
        self._valid = SaltedCache[bool](_MIB)

    @contextmanager
    def checking(self, outputs: Any, salt: str | None) -> Iterator[None]:
        """Put this around vLLM's checks. They all run, but on a small tag in place of one that has passed."""
        if not (tag := getattr(outputs, "structural_tag", None)):
            yield
            return
        if self._valid.get(salt, tag):
            outputs.structural_tag = _LEAST
        try:
            yield
        except VLLMValidationError as error:
            _name_the_fault(error)
            raise
        finally:
            outputs.structural_tag = tag
        if outputs._backend == "xgrammar":
            self._valid.put(salt, tag, True)


def _name_the_fault(error: BaseException) -> None:
    """vLLM tries a second compiler after xgrammar, and reports only that it lacks a key named 'triggers'."""
    while error.__context__:
        error = error.__context__
    if isinstance(error, RuntimeError):
        cause = re.sub(r"^\[.*?\] \S+: ", "", str(error)).strip()  # without xgrammar's time and source line
        raise VLLMValidationError(
            f"A strict tool's schema or a structural tag is not valid: {cause}"
        ) from None
