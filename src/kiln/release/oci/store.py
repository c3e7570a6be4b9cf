"""A place that holds manifests and blobs. Every byte read from one is checked against its digest."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Generator, Iterator
from contextlib import closing
from pathlib import Path
from typing import IO

from kiln.errors import KilnError
from kiln.formats.oci import DIGEST, DOCUMENT_LIMIT, Descriptor, Manifest
from kiln.system import text

Chunks = Generator[bytes, None, None]
CHUNK = 2**20


class MissingBlobError(KilnError):
    def __init__(self, place: str, digest: str) -> None:
        super().__init__(f"{place}: blob {digest} is missing")


class DamagedBlobError(KilnError):
    def __init__(self, place: str, digest: str, fault: str) -> None:
        super().__init__(f"{place}: blob {digest} is damaged: {fault}")
        self.place, self.digest = place, digest


def read_chunks(file: IO[bytes]) -> Iterator[bytes]:
    return iter(lambda: file.read(CHUNK), b"")


class Store(ABC):
    name: str

    def raw_manifest(self, reference: str) -> bytes | None:
        """The bytes of the manifest with this digest or tag, if there is one."""
        return None

    @abstractmethod
    def raw_blob(self, digest: str) -> Chunks:
        """A blob's bytes, unchecked. Raises MissingBlobError."""

    def tags(self) -> list[str]:
        """The tags that it can list."""
        return []

    def file(self, digest: str) -> Path | None:
        """The blob as a local file, where it is one."""
        return None

    def lacks(self, digest: str) -> bool:
        """Whether the blob was left out on purpose, because its destination has it."""
        return False

    def can_read(self, digest: str) -> bool:
        """False only for a blob that was left out, when there is nowhere else to look for it."""
        return True

    def manifest(self, reference: str) -> Manifest | None:
        data = self.raw_manifest(reference)
        if data is None:
            return None
        if DIGEST.fullmatch(reference):
            self._compare(reference, hashlib.sha256(data).hexdigest())
        return Manifest.parse(data, f"{self.name}: manifest {reference}")

    def blob(self, blob: Descriptor) -> Chunks:
        """A blob's bytes. A wrong hash is raised after the last chunk, so read to the end."""
        sha256, seen = hashlib.sha256(), 0
        with closing(self.raw_blob(blob.digest)) as chunks:
            for chunk in chunks:
                seen += len(chunk)
                if seen > blob.size:
                    break
                sha256.update(chunk)
                yield chunk
        if seen != blob.size:
            fault = "longer than" if seen > blob.size else f"cut short at {seen} of"
            raise DamagedBlobError(self.name, blob.digest, f"it is {fault} its {blob.size} bytes")
        self._compare(blob.digest, sha256.hexdigest())

    def require_blob(self, digest: str) -> None:
        """Make sure that a blob is there, by reading only its start."""
        with closing(self.raw_blob(digest)) as chunks:
            next(chunks, None)

    def document(self, blob: Descriptor) -> bytes:
        if blob.size > DOCUMENT_LIMIT:
            raise KilnError(
                f"{self.name}: blob {blob.digest} is {text.size(blob.size)}, "
                f"past the limit of {DOCUMENT_LIMIT >> 20} MiB for a document"
            )
        return b"".join(self.blob(blob))

    def _compare(self, digest: str, found: str) -> None:
        if digest != f"sha256:{found}":
            raise DamagedBlobError(self.name, digest, f"its bytes hash to sha256:{found}")
