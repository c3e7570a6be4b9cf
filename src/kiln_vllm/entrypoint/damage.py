"""Remove the cached kernels that a power cut has left unfinished, so that they are made again.

Neither DeepGEMM nor Triton looks at a file that it finds, and the driver would be handed it at every start.
"""

import json
import shutil
import struct
from collections.abc import Iterator, Mapping
from pathlib import Path

# Where the tables of segments and of sections start, and each one's size of entry and count.
_ELF_HEADER = struct.Struct("<4s28xQQ6xHHHH")


def remove(environ: Mapping[str, str]) -> list[Path]:
    """Returns the kernels' folders that are gone."""
    damaged = sorted(set(_damaged(environ)))
    for folder in damaged:
        shutil.rmtree(folder, ignore_errors=True)
    return damaged


def _damaged(environ: Mapping[str, str]) -> Iterator[Path]:
    # Each has a folder for a kernel. DeepGEMM moves it there whole, so one with no cubin has lost it.
    if deepgemm := environ.get("DG_JIT_CACHE_DIR"):
        for pattern in ("cache/*/", "strict/cache/*/"):
            yield from (each for each in Path(deepgemm).glob(pattern) if not _is_whole(each / "kernel.cubin"))
    if triton := environ.get("TRITON_CACHE_DIR"):
        files = (each for each in Path(triton).glob("*/*") if each.suffix in (".cubin", ".so", ".json"))
        yield from (each.parent for each in files if not _is_whole(each))


def _is_whole(path: Path) -> bool:
    try:
        data = path.read_bytes()
        if path.suffix == ".json":
            return bool(json.loads(data))
        magic, segments, sections, segment_size, segment_count, size, count = _ELF_HEADER.unpack_from(data)
    except (OSError, ValueError, struct.error):
        return False
    # The tables come last. A file system may also keep a file's length and lose its last blocks, as zeros.
    end, last = max((segments + segment_size * segment_count, segment_size), (sections + size * count, size))
    return bool(magic == b"\x7fELF" and end <= len(data) and any(data[end - last : end]))
