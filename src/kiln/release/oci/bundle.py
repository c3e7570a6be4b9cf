"""A release as one file: an OCI layout in a plain tar. docs/operate/offline.md describes the format.

Nothing is ever unpacked by name. Members are read in place, and only under names made of a digest.
"""

import re
import tarfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, TypedDict

from kiln.errors import KilnError
from kiln.formats import oci, schema
from kiln.formats.oci import DIGEST
from kiln.release.oci.image import Image
from kiln.release.oci.names import attestation_tag, record_tag, signature_tag
from kiln.release.oci.store import CHUNK, Chunks, MissingBlobError, Store
from kiln.system import files, text

SCHEMA = 2
SIZE_LIMIT = 64 * 10**9
_MOST_MEMBERS = 10_000
_HEADER = "kiln-bundle.json"
_IMAGE = "image"
_MEMBER = re.compile(rf"blobs/sha256/[0-9a-f]{{64}}|index\.json|oci-layout|{re.escape(_HEADER)}")
_COMPRESSED = {
    b"\x1f\x8b": "gzip",
    b"\x28\xb5\x2f\xfd": "zstd",
    b"\xfd7zXZ": "xz",
    b"BZh": "bzip2",
    b"PK": "zip",
}


class _Header(TypedDict):
    digest: str
    omitted: list[str]


@dataclass(frozen=True)
class _Member:
    offset: int
    size: int


def write(image: Image, path: Path, base: Image | None = None, release: bytes | None = None) -> None:
    """Write `image`, less the layers that a site which holds `base` has. `release` is what a channel adds."""
    held = _layers(image) & _layers(base) if base else set()
    tagged = {
        _IMAGE: image.top,
        record_tag(image.digest): image.attached,
        signature_tag(image.digest): image.signatures,
        attestation_tag(image.digest): image.attestations,
    }
    named = {name: manifest for name, manifest in tagged.items() if manifest}
    header = {
        "schema": SCHEMA,
        "digest": image.digest,
        "base": base.digest if base else None,
        "omitted": sorted(held),
        **({"release": oci.digest_of(release)} if release else {}),
    }
    manifests = [*image.manifests, *named.values()]
    documents = {
        _HEADER: oci.encode(header),
        "oci-layout": oci.LAYOUT_MARKER,
        "index.json": oci.index_of(named),
    }
    documents |= {oci.blob_path(item.digest): item.data for item in manifests}
    documents |= {oci.blob_path(oci.digest_of(release)): release} if release else {}
    with files.replacing(path) as file:
        for name, data in documents.items():
            file.writelines(tar_member(name, len(data), [data]))
        for digest, blob in image.blobs.items():
            if digest not in held:
                file.writelines(tar_member(oci.blob_path(digest), blob.size, image.store.blob(blob)))
        file.write(bytes(2 * tarfile.BLOCKSIZE))


def _layers(image: Image) -> set[str]:
    return {layer.digest for item in (*image.manifests, image.attached) if item for layer in item.layers}


def tar_member(name: str, size: int, chunks: Iterable[bytes]) -> Iterator[bytes]:
    member = tarfile.TarInfo(name)
    member.size = size
    # GNU's format holds a size over 8 GiB in the header itself, so no extended headers are needed.
    yield member.tobuf(tarfile.GNU_FORMAT)
    yield from chunks
    yield bytes(-size % tarfile.BLOCKSIZE)


class Bundle(Store):
    def __init__(self, path: Path, limit: int = SIZE_LIMIT) -> None:
        self.name = str(path)
        self._path = path
        self._rest: Store | None = None
        with path.open("rb") as file:
            self._members = self._scan(file, limit)
        what = f"{path}: {_HEADER}"
        document = schema.versioned(self._document(_HEADER), what, SCHEMA)
        header = schema.typed(document, _Header, what)
        # Schema 1 names the attestations here, and not in index.json.
        attested = [str(document["attestations"])] if "attestations" in document else []
        if not all(map(DIGEST.fullmatch, [header["digest"], *header["omitted"], *attested])):
            raise KilnError(f"{what} is damaged: it holds something that is not a digest")
        self.digest: str = header["digest"]
        self.base = text.printable(document.get("base"))
        self._release = str(document.get("release", ""))
        self.omitted = frozenset(header["omitted"])
        index = oci.Manifest.parse(self._document("index.json"), f"{path}: index.json")
        self._tags = {child.annotations.get(oci.REF_NAME): child.digest for child in index.children}
        if self._tags.get(_IMAGE) != self.digest:
            raise KilnError(f"{path} is damaged: index.json and {_HEADER} name different images")
        # Or a flipped byte in the index could make the record or the signatures silently vanish.
        known = {_IMAGE, *(tag(self.digest) for tag in (record_tag, signature_tag, attestation_tag))}
        if unknown := self._tags.keys() - known:
            raise KilnError(f"{path} is damaged: index.json lists {unknown.pop()!r}")
        self._tags |= {attestation_tag(self.digest): digest for digest in attested}

    def _scan(self, file: BinaryIO, limit: int) -> dict[str, _Member]:
        """Read the headers one by one. TarFile would load an extended header of any size into memory."""
        start = file.read(8)
        for magic, kind in _COMPRESSED.items():
            if start.startswith(magic):
                raise KilnError(
                    f"{self.name} is compressed with {kind}, and a bundle is a plain tar; unpack it once"
                )
        members: dict[str, _Member] = {}
        length, offset, total = file.seek(0, 2), 0, 0
        for _ in range(_MOST_MEMBERS):
            file.seek(offset)
            block = file.read(tarfile.BLOCKSIZE)
            if block == bytes(tarfile.BLOCKSIZE):
                return members
            member = self._parse(block, offset)
            name = member.name.removeprefix("./")
            offset += tarfile.BLOCKSIZE
            total += member.size
            if total > limit:
                raise KilnError(
                    f"{self.name} expands to at least {text.size(total)}, past the limit of "
                    f"{text.size(limit)}; `kiln import --max-size` raises it"
                )
            if offset + member.size > length:
                raise KilnError(f"{self.name} is cut short in {name!r}; copy it again")
            # Other tar programs add folders and headers that hold times. Neither is ever used.
            if not (member.isdir() or member.type in (tarfile.XHDTYPE, tarfile.XGLTYPE)):
                self._admit(member, name, members)
                members[name] = _Member(offset, member.size)
            offset += member.size + -member.size % tarfile.BLOCKSIZE
        raise KilnError(f"{self.name} is past the limit of {_MOST_MEMBERS} members")

    def _parse(self, block: bytes, offset: int) -> tarfile.TarInfo:
        try:
            member = tarfile.TarInfo.frombuf(block, "utf-8", "replace")
            if member.size < 0:
                raise tarfile.HeaderError("negative size")
        except tarfile.HeaderError as error:
            fault = (
                f"is cut short or damaged at byte {offset}; copy it again"
                if offset
                else "is not a kiln bundle"
            )
            raise KilnError(f"{self.name} {fault}") from error
        if member.name.startswith("/") or ".." in member.name.split("/"):
            raise KilnError(f"{self.name} is refused: the path {member.name!r} escapes the bundle")
        return member

    def _admit(self, member: tarfile.TarInfo, name: str, members: dict[str, _Member]) -> None:
        if member.issym() or member.islnk():
            raise KilnError(f"{self.name} is refused: {name!r} is a link, which could escape the bundle")
        if member.type == tarfile.GNUTYPE_SPARSE:
            raise KilnError(f"{self.name} is refused: {name!r} is sparse, and could expand past any limit")
        if member.type not in (tarfile.REGTYPE, tarfile.AREGTYPE) or not _MEMBER.fullmatch(name):
            raise KilnError(f"{self.name} is refused: {name!r} does not belong in a kiln bundle")
        if name in members:
            raise KilnError(f"{self.name} is refused: it holds {name!r} twice")

    def _read(self, member: _Member) -> Chunks:
        with self._path.open("rb") as file:
            file.seek(member.offset)
            for done in range(0, member.size, CHUNK):
                yield file.read(min(CHUNK, member.size - done))

    def _document(self, name: str) -> bytes:
        if name not in self._members:
            raise KilnError(f"{self.name} is not a whole kiln bundle: {name} is missing")
        if self._members[name].size > oci.DOCUMENT_LIMIT:
            raise KilnError(
                f"{self.name}: {name} is past the limit of {oci.DOCUMENT_LIMIT >> 20} MiB for a document"
            )
        return b"".join(self._read(self._members[name]))

    def manifest(self, reference: str) -> oci.Manifest | None:
        return super().manifest(self._tags.get(reference, reference))

    def raw_manifest(self, reference: str) -> bytes | None:
        return self._document(oci.blob_path(reference)) if DIGEST.fullmatch(reference) else None

    def raw_blob(self, digest: str) -> Chunks:
        if member := self._members.get(oci.blob_path(digest)):
            yield from self._read(member)
            return
        if digest not in self.omitted or self._rest is None:
            raise MissingBlobError(self.name, digest)
        yield from self._rest.raw_blob(digest)

    def release(self) -> bytes | None:
        """The settings, weights and evidence of the channel that it was exported from, if it was."""
        if not self._release:
            return None
        data = self._document(oci.blob_path(self._release))
        if oci.digest_of(data) != self._release:
            raise KilnError(f"{self.name} is damaged in the release that it carries; copy it again")
        return data

    def complete_from(self, store: Store) -> None:
        """Take the blobs that were left out from the site's registry, which must have them all."""
        try:
            for digest in sorted(self.omitted):
                store.require_blob(digest)
        except MissingBlobError as error:
            raise KilnError(
                f"{error}, and {self.name} leaves it out: it is for a site that holds {self.base}. "
                "Import that release first, or export this one without --base"
            ) from error
        self._rest = store

    def lacks(self, digest: str) -> bool:
        return digest in self.omitted and oci.blob_path(digest) not in self._members

    def can_read(self, digest: str) -> bool:
        return self._rest is not None or not self.lacks(digest)
