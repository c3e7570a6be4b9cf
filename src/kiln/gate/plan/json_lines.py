"""The files of questions and of recorded calls: one JSON object a line."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from kiln.errors import KilnError
from kiln.gate import nesting
from kiln.system.textfile import RECORDS_LIMIT, read_text


def read_json_lines(path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each object with its line number. Errors never quote the line, which may hold a prompt."""
    found = False
    # Not splitlines(): JSON strings may hold U+2028 and its kin unescaped.
    for number, line in enumerate(read_text(path, RECORDS_LIMIT).split("\n"), 1):
        line = line.lstrip("\ufeff")  # files joined with `cat` keep a mark each
        if not line.strip():
            continue
        try:
            value = nesting.loads(line)
        except json.JSONDecodeError as error:
            raise KilnError(
                f"{path}, line {number}, column {error.colno}: not JSON ({error.msg}); "
                "each line must be one whole JSON object"
            ) from None
        except ValueError:
            raise KilnError(f"{path}, line {number}: JSON nested too deeply, or a number too long") from None
        if not isinstance(value, dict):
            raise KilnError(f"{path}, line {number}: each line must be one JSON object, {{...}}")
        found = True
        yield number, value
    if not found:
        raise KilnError(f"{path} is empty")
