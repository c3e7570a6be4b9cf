"""The statements with which a source file declares operators to torch, and binds them to functions."""

import functools
import re
from collections.abc import Iterable
from dataclasses import dataclass, field

from kiln.build.nvcc.csrc import cxx

_BLOCK = re.compile(
    r"\bSTABLE_TORCH_LIBRARY(_IMPL|_FRAGMENT)?\s*\(\s*(\w+)\s*,(?:\s*(\w+)\s*,)?\s*(\w+)\s*\)"
)
_CALL = re.compile(rf"\b(\w+)\s*\.\s*(def|impl)\s*\(\s*((?:{cxx.STRING}\s*)+)")


@dataclass(frozen=True)
class Statement:
    operator: str
    """Such as `_C::rms_norm`."""
    schema: str | None
    """None for a binding."""
    bound: str
    """A binding's dispatch key and function, as written."""
    span: tuple[int, int] = field(compare=False)


@functools.cache
def statements(source: str) -> list[Statement]:
    if "STABLE_TORCH_LIBRARY" not in source:
        return []
    text = cxx.without_comments(source)
    bare = cxx.without_literals(text)
    blocks, found = list(_BLOCK.finditer(bare)), []
    for call in _CALL.finditer(text):
        block = next((each for each in reversed(blocks) if each.start() < call.start()), None)
        end = bare.find(";", call.end())
        # A chain or a lambda is left as it is written.
        if not block or block[4] != call[1] or end < 0 or re.search(r"[{#]|\)\s*\.", bare[call.end() : end]):
            continue
        literal = "".join(part[1:-1] for part in re.findall(cxx.STRING, call[3])).replace('\\"', '"')
        operator = f"{block[2]}::{literal.partition('(')[0].strip()}"
        bound = f"{block[3]} {''.join(bare[call.end() : end].split())}" if call[2] == "impl" else ""
        found.append(Statement(operator, None if bound else literal, bound, (call.start(), end)))
    return found


def without(source: str, dropped: Iterable[Statement]) -> str:
    """The source with each statement left as a bare `;`, and every other line where it was."""
    for start, end in (statement.span for statement in dropped):
        source = source[:start] + cxx.blank(source[start:end]) + source[end:]
    return source


def as_addition(source: str) -> str:
    """Leave to upstream's library what only one may do: be the Python module, and open a namespace."""
    source = re.sub(r"(?m)^REGISTER_EXTENSION\(\w+\)", "", source)
    return re.sub(r"\bSTABLE_TORCH_LIBRARY(?=\s*\()", "STABLE_TORCH_LIBRARY_FRAGMENT", source)
