"""The one tar writer. Owners, times and modes are fixed here, and nowhere else."""

import hashlib
import io
import json
import os
import tarfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, cast

import zstandard

from kiln.build.builders import bytecode
from kiln.build.builders.places import STANDARD_LIBRARY
from kiln.errors import KilnError

_LEVEL = 3
_CHUNK = 1 << 20
_MOST_THREADS = 8  # each holds about 50 MB


class _Hashed:
    def __init__(self, target: IO[bytes]) -> None:
        self.target, self.hash, self.size = target, hashlib.sha256(), 0

    def write(self, data: bytes) -> int:
        self.hash.update(data)
        self.size += len(data)
        self.target.write(data)
        return len(data)


class Layer:
    """Entries are written in the order given, each after its parent folders. Paths have no leading slash."""

    def __init__(self, tar: _Hashed) -> None:
        self._tar = tar
        self._folders = {""}
        self.files: dict[str, str] = {}  # path to sha256, or to "-> target"
        self.facts: dict[str, Any] = {}  # goes into layer.json

    def _header(self, path: str, kind: bytes, mode: int, size: int = 0, target: str = "") -> None:
        if {"", ".", ".."} & set(path.split("/")):
            raise KilnError(f"{path!r} is not a plain path inside the image")
        self.folder(path.rpartition("/")[0])
        info = tarfile.TarInfo(path)
        info.type, info.mode, info.size, info.linkname, info.mtime = kind, mode, size, target, 1
        self._tar.write(info.tobuf(tarfile.PAX_FORMAT))

    def folder(self, path: str, mode: int = 0o755) -> None:
        if path not in self._folders:
            self._header(path, tarfile.DIRTYPE, mode)
            self._folders.add(path)

    def link(self, path: str, target: str) -> None:
        self._header(path, tarfile.SYMTYPE, 0o777, target=target)
        self.files[path] = f"-> {target}"

    def stream(self, path: str, source: IO[bytes], size: int, executable: bool = False) -> str:
        """Add a file, with bytecode if it is an importable source. Returns its sha256."""
        self._header(path, tarfile.REGTYPE, 0o755 if executable else 0o644, size)
        is_source = path.endswith(".py") and path.startswith(f"{STANDARD_LIBRARY}/")
        digest, kept, start = hashlib.sha256(), [], self._tar.size
        while block := source.read(_CHUNK):
            digest.update(block)
            self._tar.write(block)
            if is_source:
                kept.append(block)
        if self._tar.size - start != size:
            raise KilnError(
                f"{path} has {self._tar.size - start} bytes, not the {size} that its source states"
            )
        self._tar.write(bytes(-size % tarfile.BLOCKSIZE))
        self.files[path] = digest.hexdigest()
        if is_source and (pyc := bytecode.compiled(path, b"".join(kept))):
            self.file(*pyc)
        return self.files[path]

    def file(self, path: str, data: bytes, executable: bool = False) -> str:
        return self.stream(path, io.BytesIO(data), len(data), executable)


@contextmanager
def writing(name: str, out: Path) -> Iterator[Layer]:
    """Make the folder `out`: the compressed layer as `blob`, with `layer.json` and `files.json` about it."""
    out.mkdir()
    # zstd gives the same bytes with any number of worker threads, but other bytes with none.
    threads = min(int(os.environ.get("NIX_BUILD_CORES", "1")) or _MOST_THREADS, _MOST_THREADS)
    compressor = zstandard.ZstdCompressor(level=_LEVEL, threads=threads)
    with (out / "blob").open("wb") as file:
        blob = _Hashed(file)
        with compressor.stream_writer(cast(IO[bytes], blob), write_size=_CHUNK, closefd=False) as zstd:
            tar = _Hashed(zstd)
            layer = Layer(tar)
            yield layer
            tar.write(bytes(2 * tarfile.BLOCKSIZE))
    about = {
        "name": name,
        "digest": f"sha256:{blob.hash.hexdigest()}",
        "size": blob.size,
        "diff_id": f"sha256:{tar.hash.hexdigest()}",
        **layer.facts,
    }
    (out / "layer.json").write_text(json.dumps(about))
    (out / "files.json").write_text(json.dumps(layer.files))
