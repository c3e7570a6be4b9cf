"""Git's binary patches. Standard library only, because derivations run it."""

import base64
import hashlib
import io
import string
import zlib
from collections.abc import Iterable, Iterator

from kiln.build.patching.model import Binary, PatchError

_LENGTHS = (
    string.ascii_uppercase + string.ascii_lowercase
).encode()  # a line's first letter counts its bytes


def decode(lines: Iterable[bytes]) -> bytes:
    """Raises ValueError if the lines are damaged."""
    try:
        return zlib.decompress(
            b"".join(base64.b85decode(line[1:].strip())[: _LENGTHS.index(line[0]) + 1] for line in lines)
        )
    except zlib.error as error:
        raise ValueError(error) from None


def encode(data: bytes) -> Iterator[bytes]:
    yield b"literal %d\n" % len(data)
    packed = zlib.compress(data)
    for start in range(0, len(packed), len(_LENGTHS)):
        part = packed[start : start + len(_LENGTHS)]
        yield b"%c%s\n" % (_LENGTHS[len(part) - 1], base64.b85encode(part, pad=True))
    yield b"\n"


def blob_id(data: bytes | None, algorithm: str = "sha1") -> str:
    return (
        "0" * 40 if data is None else hashlib.new(algorithm, b"blob %d\0%s" % (len(data), data)).hexdigest()
    )


def apply(path: str, binary: Binary, before: bytes | None) -> bytes:
    if binary.data is None:
        raise PatchError(f"{path} is binary, and the diff leaves out its contents; use `git diff --binary`")
    algorithm = "sha256" if len(binary.old_id) == 64 else "sha1"
    if before is not None and not blob_id(before, algorithm).startswith(binary.old_id):
        raise PatchError(f"{path} is binary, and is not the file that the patch was made from")
    return _apply_delta(binary.data, before or b"") if binary.is_delta else binary.data


def _apply_delta(delta: bytes, before: bytes) -> bytes:
    stream, after = io.BytesIO(delta), bytearray()
    for _size in ("before", "after"):
        while stream.read(1) >= b"\x80":
            pass
    while step := stream.read(1):
        if step[0] & 0x80:  # copy; the other bits say which bytes of the offset and the size follow
            fields = b"".join(stream.read(1) if step[0] >> bit & 1 else b"\0" for bit in range(7))
            offset, size = int.from_bytes(fields[:4], "little"), int.from_bytes(fields[4:], "little")
            after += before[offset : offset + (size or 0x10000)]
        else:
            after += stream.read(step[0])
    return bytes(after)
