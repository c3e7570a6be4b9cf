"""Recomputing the Marlin hashes from the libraries that a container would really see."""

import hashlib
import posixpath
import tarfile
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path

from kiln.build import gpucode
from kiln.build.gpucode.library import HOPPER
from kiln.errors import KilnError
from kiln.formats import oci
from kiln.formats.record import Record
from kiln.formats.schema import Json, decode
from kiln.release.oci import attachments, layers
from kiln.release.oci.image import Image
from kiln.release.oci.store import read_chunks
from kiln.system import files

_WHITEOUT = ".wh."
_OPAQUE = ".wh..wh..opq"
_MOST_LIBRARIES = 10_000


@dataclass(frozen=True)
class _Found:
    layer: str
    sha256: str | None  # None for anything but a regular file
    copy: Path | None


class _Search:
    """Looks through layers from the top down. The first to say anything about a path decides it."""

    def __init__(self, record: Record, folder: Path) -> None:
        self.arch = record["marlin"].get("arch", HOPPER)
        self.wanted = {library["path"] for library in record["marlin"]["libraries"]}
        self.recorded = {library["path"]: library["sha256"] for library in record["gpu_code"]["libraries"]}
        self.recorded |= {library["path"]: library["sha256"] for library in record["marlin"]["libraries"]}
        self.found: dict[str, _Found] = {}
        # A layer can reach a library through a linked folder, under a path that looks unrelated.
        self.names = {posixpath.basename(path) for path in self.wanted}
        self._folder = folder
        self._seen = 0

    def look_in(self, image: Image, layer: oci.Descriptor) -> None:
        here: dict[str, _Found] = {}
        hidden: set[str] = set()
        gone = _Found(layer.digest, None, None)

        def visit(path: str, member: tarfile.TarInfo, archive: tarfile.TarFile) -> None:
            folder, name = posixpath.split(path)
            if name.startswith(_WHITEOUT):
                hidden.update(
                    self._under(folder if name == _OPAQUE else posixpath.join(folder, name[len(_WHITEOUT) :]))
                )
            elif path in self.found:
                return
            elif path in self.recorded or name in self.names or gpucode.covers(path):
                here[path] = self._read(path, layer, member, archive)
            elif not member.isdir():
                here.update(dict.fromkeys(self._under(path), gone))

        layers.walk(image.store, layer, visit)
        self.found = dict.fromkeys(hidden, gone) | here | self.found

    def _under(self, path: str) -> list[str]:
        return [wanted for wanted in self.wanted if f"{wanted}/".startswith(path.rstrip("/") + "/")]

    def _read(
        self, path: str, layer: oci.Descriptor, member: tarfile.TarInfo, archive: tarfile.TarFile
    ) -> _Found:
        self._seen += 1
        if self._seen > _MOST_LIBRARIES:
            raise tarfile.ReadError(f"it is past the limit of {_MOST_LIBRARIES:,} GPU libraries")
        source = archive.extractfile(member) if member.isreg() and not member.issparse() else None
        if source is None:
            return _Found(layer.digest, None, None)
        copy = self._folder / str(self._seen) if path in self.wanted or path not in self.recorded else None
        sha256 = hashlib.sha256()
        with copy.open("wb") if copy else nullcontext() as file:
            for chunk in read_chunks(source):
                sha256.update(chunk)
                if file:
                    file.write(chunk)
        return _Found(layer.digest, sha256.hexdigest(), copy)


def recompute(image: Image, record: Record, reading: Callable[[str], None]) -> str | None:
    """The Marlin hash, once all that the record says of it is seen to hold.

    `reading` is told of each layer that this hashes. None means that a layer is not in this bundle.
    """
    with files.scratch() as folder:
        search = _Search(record, folder)
        remaining = list(image.manifest.layers)
        while remaining and search.wanted - search.found.keys():
            layer = remaining.pop()
            if not image.store.can_read(layer.digest):
                _compare_files(image, search)
                return None
            reading(layer.digest)
            search.look_in(image, layer)
        _compare_files(image, search)
        if absent := sorted(search.wanted - search.found.keys()):
            raise KilnError(f"{image.name}: the Marlin library {absent[0]!r} is in no layer")
        scans = {
            path: gpucode.scan(copy, search.arch)
            for path in search.wanted
            if (copy := search.found[path].copy)
        }
    listing = gpucode.inventory(scans, search.arch)
    actual = gpucode.summary(listing)["marlin"]
    if actual["sha256"] != record["marlin"]["sha256"]:
        raise KilnError(
            f"{image.name}: the Marlin hash is {actual['sha256']}, "
            f"but the record says {record['marlin']['sha256']!r}"
        )
    _compare_listing(image, listing)
    return str(actual["sha256"])


def _compare_files(image: Image, search: _Search) -> None:
    for path, found in sorted(search.found.items()):
        kind = "Marlin library" if path in search.wanted else "GPU library"
        if path in search.recorded and found.sha256 != search.recorded[path]:
            holds = (
                f"has a file that hashes to {found.sha256}"
                if found.sha256
                else "removes it or makes it a link"
            )
            raise KilnError(
                f"{image.name}: the {kind} {path!r} was swapped: the record says {search.recorded[path]!r}, "
                f"but layer {found.layer} {holds}"
            )
        if path not in search.recorded and (
            posixpath.basename(path) in search.names or (found.copy and gpucode.scan(found.copy, search.arch))
        ):
            raise KilnError(
                f"{image.name}: layer {found.layer} adds {path!r}, a GPU library that the record lacks"
            )


def _compare_listing(image: Image, listing: Json) -> None:
    """`kiln diff` believes kernels.json, so its Marlin libraries are held against the bytes too."""
    blob = image.attachments.get(attachments.KERNELS)
    if blob is None or not image.store.can_read(blob.digest):
        return
    stated = decode(image.store.document(blob), f"{image.name}: {attachments.KERNELS}")
    for path, changes in gpucode.changed_kernels(stated, listing).items():
        if path in listing["libraries"]:
            name = next(name for names in changes.values() for name in names)
            raise KilnError(f"{image.name}: {attachments.KERNELS} is wrong about kernel {name!r} of {path!r}")
