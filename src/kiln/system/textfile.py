"""The one place that reads the files that users write or name, however their editor saved them."""

import json
from pathlib import Path

from kiln.errors import KilnError
from kiln.system.text import size

LIMIT = 64 * 10**6
RECORDS_LIMIT = 10**9
"""For a file that grows by a line for each record, such as a ledger."""


def read_bytes(path: Path, limit: int = LIMIT) -> bytes:
    data = bytearray()
    if path.stat().st_size <= limit:
        with path.open("rb") as file:  # in blocks, since a pipe states no size
            while len(data) <= limit and (block := file.read(1 << 20)):
                data += block
        if len(data) <= limit:
            return bytes(data)
    raise KilnError(
        f"{path} is past the limit of {size(limit)} for such a file; check that it is the right one"
    )


def to_text(data: bytes, what: Path | str, errors: str = "strict") -> str:
    """UTF-8, or UTF-16 as PowerShell's `>` writes it. A byte-order mark is dropped, and line ends stay."""
    try:
        return data.decode(json.detect_encoding(data), errors)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise KilnError(f"{what}, line {line}: not UTF-8 text; save the file as UTF-8") from None


def decode(data: bytes, path: Path) -> str:
    """The text, with plain newlines."""
    return to_text(data, path).replace("\r\n", "\n").replace("\r", "\n")


def read_text(path: Path, limit: int = LIMIT) -> str:
    return decode(read_bytes(path, limit), path)
