"""Walking the files of a layer as it streams by, in little memory."""

import gzip
import posixpath
import tarfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import closing
from itertools import chain
from typing import IO, cast

import zstandard

from kiln.errors import KilnError
from kiln.formats.oci import Descriptor
from kiln.release.oci.store import CHUNK, Store, read_chunks
from kiln.system import text

# The whole image unpacks to about 10 GB.
EXPANDED_LIMIT = 32 * 10**9
# kiln's layers have under 100,000.
MOST_MEMBERS = 500_000
_LONGEST_PATH = 4096
_MOST_SHARED_HEADERS = 64

Visitor = Callable[[str, tarfile.TarInfo, tarfile.TarFile], None]


class _Stream:
    """Chunks as a file that seeks forward only. TarFile's own stream mode copies far more."""

    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks = chunks
        self._buffer = memoryview(b"")
        self._position = 0

    def _take(self, size: int) -> Iterator[memoryview]:
        while size > 0:
            self._buffer = self._buffer or memoryview(next(self._chunks, b""))
            if not self._buffer:
                return
            piece, self._buffer = self._buffer[:size], self._buffer[size:]
            size -= len(piece)
            self._position += len(piece)
            if self._position > EXPANDED_LIMIT:
                raise tarfile.ReadError(f"it expands past the limit of {text.size(EXPANDED_LIMIT)}")
            yield piece

    def read(self, size: int) -> bytes:
        if size > 2 * CHUNK:
            raise tarfile.ReadError(f"it has a header of {text.size(size)}")
        return b"".join(self._take(size))

    def seek(self, position: int) -> int:
        if position < self._position:
            raise tarfile.ReadError("its headers point backwards")
        for _ in self._take(position - self._position):
            pass
        return self._position

    def tell(self) -> int:
        return self._position

    def seekable(self) -> bool:
        return True


def _unpacked(chunks: Iterator[bytes]) -> Iterator[bytes]:
    """Runtimes go by the magic number and not by the media type, so we do too."""
    first = next(chunks, b"")
    whole = chain([first], chunks)
    packed = cast(IO[bytes], _Stream(whole))
    if first.startswith(zstandard.FRAME_HEADER):
        return read_chunks(zstandard.ZstdDecompressor().stream_reader(packed, read_across_frames=True))
    if first.startswith(b"\x1f\x8b"):
        return read_chunks(cast(IO[bytes], gzip.GzipFile(fileobj=packed, mode="rb")))
    return whole


def _members(archive: tarfile.TarFile) -> Iterator[tarfile.TarInfo]:
    """TarFile keeps every member that it has read, and a small layer can hold millions."""
    for count, member in enumerate(iter(archive.next, None)):
        if count == MOST_MEMBERS:
            raise tarfile.ReadError(f"it is past the limit of {MOST_MEMBERS:,} members")
        if len(member.name) > _LONGEST_PATH or len(archive.pax_headers) > _MOST_SHARED_HEADERS:
            raise tarfile.ReadError("its headers are longer than any real file needs")
        vars(archive)["members"].clear()
        yield member


def walk(store: Store, layer: Descriptor, visit: Visitor) -> None:
    """Call `visit` with each member's absolute path, and check the layer's hash on the way."""
    fault: Exception | None = None
    with closing(store.blob(layer)) as chunks:
        try:
            with tarfile.open(fileobj=cast(IO[bytes], _Stream(_unpacked(chunks))), mode="r:") as archive:
                for member in _members(archive):
                    visit(posixpath.normpath("/" + member.name.lstrip("/")), member, archive)
        except (
            tarfile.TarError,
            zstandard.ZstdError,
            zlib.error,
            gzip.BadGzipFile,
            EOFError,
            RecursionError,
            ValueError,
        ) as error:
            fault = error
        # A wrong hash is the better explanation of whatever else went wrong, and shows only at the end.
        for _ in chunks:
            pass
    if fault:
        raise KilnError(f"{store.name}: layer {layer.digest} cannot be unpacked: {fault}") from fault
