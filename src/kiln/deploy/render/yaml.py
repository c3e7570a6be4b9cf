"""YAML in which every value that is text is quoted.

A general emitter leaves `1e3`, `0o7` or `y` bare, which Go's parsers then read as a number or a boolean.
"""

import json
import re
from collections.abc import Iterator

_BARE_KEY = re.compile(r"(?!(?i:y|n|yes|no|on|off|true|false|null)$)[A-Za-z][A-Za-z0-9_./-]*")


def _scalar(value: object) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return "".join(c if c.isprintable() else f"\\U{ord(c):08x}" for c in text)


def _lines(value: object) -> Iterator[str]:
    if isinstance(value, dict) and value:
        for key, item in value.items():
            name = key if _BARE_KEY.fullmatch(key) else _scalar(key)
            if isinstance(item, dict | list) and item:
                yield f"{name}:"
                yield from (f"  {line}" for line in _lines(item))
            else:
                yield f"{name}: {_scalar(item)}"
    elif isinstance(value, list) and value:
        for item in value:
            yield from (f"{'  ' if number else '- '}{line}" for number, line in enumerate(_lines(item)))
    else:
        yield _scalar(value)


def dump(*documents: object) -> str:
    return "---\n".join("".join(f"{line}\n" for line in _lines(document)) for document in documents)


def literal(text: str) -> str:
    """Compose expands $NAME and Kubernetes expands $(NAME). Both read $$ as one dollar sign."""
    return text.replace("$", "$$")
