"""An OCI image layout in a folder, such as the `result` of a build."""

from pathlib import Path

from kiln.errors import KilnError
from kiln.formats.oci import DIGEST, DOCUMENT_LIMIT, Manifest, blob_path
from kiln.release.oci import attachments
from kiln.release.oci.names import record_tag
from kiln.release.oci.store import Chunks, MissingBlobError, Store, read_chunks


def _read(path: Path) -> bytes | None:
    if not path.is_file():
        return None
    if path.stat().st_size > DOCUMENT_LIMIT:
        raise KilnError(f"{path} is past the limit of {DOCUMENT_LIMIT >> 20} MiB for a document")
    return path.read_bytes()


class Layout(Store):
    def __init__(self, path: Path) -> None:
        self.name = str(path)
        # A build may repoint `result` while we read.
        self._root = path.resolve()
        index = _read(self._root / "index.json")
        if index is None:
            raise KilnError(f"{path} is not an OCI image layout: it has no index.json")
        digests = {child.digest for child in Manifest.parse(index, f"{path}/index.json").children}
        if len(digests) != 1:
            raise KilnError(f"{path}/index.json lists {len(digests)} images, and kiln needs exactly one")
        self.digest = digests.pop()
        beside = {name: _read(self._root / name) for name in attachments.MEDIA_TYPES}
        files = {name: data for name, data in beside.items() if data is not None}
        attached, self._blobs = attachments.pack(files)
        self._attached = attached if attachments.RECORD in files else None

    def raw_manifest(self, reference: str) -> bytes | None:
        if DIGEST.fullmatch(reference):
            return _read(self._root / blob_path(reference))
        return self._attached.data if self._attached and reference == record_tag(self.digest) else None

    def raw_blob(self, digest: str) -> Chunks:
        if digest in self._blobs:
            yield self._blobs[digest]
            return
        path = self.file(digest)
        if path is None:
            raise MissingBlobError(self.name, digest)
        with path.open("rb") as file:
            yield from read_chunks(file)

    def file(self, digest: str) -> Path | None:
        path = self._root / blob_path(digest)
        return path if path.is_file() else None
