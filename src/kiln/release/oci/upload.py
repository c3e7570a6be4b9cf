"""Handing a manifest and its blobs to crane, which takes them only as a layout in a folder."""

import re
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path

from kiln.errors import KilnError
from kiln.formats import oci
from kiln.formats.oci import Manifest
from kiln.release.oci.image import Image
from kiln.release.oci.registry import Registry
from kiln.system import files
from kiln.system.progress import note

_LINK_REFUSED = re.compile(r"symlink|symbolic link|regular file")


def upload(
    image: Image, manifests: Sequence[Manifest], registry: Registry, tag: str, made: Mapping[str, bytes] = {}
) -> None:
    """Push the first manifest and all that it needs. A blob is `made`, the image's, or there already."""
    with files.scratch() as folder:
        (folder / "blobs/sha256").mkdir(parents=True)
        (folder / "oci-layout").write_bytes(oci.LAYOUT_MARKER)
        (folder / "index.json").write_bytes(oci.index_of({tag: manifests[0]}))
        for digest, data in {**made, **{manifest.digest: manifest.data for manifest in manifests}}.items():
            (folder / oci.blob_path(digest)).write_bytes(data)
        needed = {blob.digest for manifest in manifests for blob in manifest.blobs}
        for digest, blob in image.blobs.items():
            path = folder / oci.blob_path(digest)
            if digest not in needed or image.store.lacks(digest) or path.exists():
                continue
            if source := image.store.file(digest):
                path.symlink_to(source)
            else:
                with path.open("wb") as file:
                    file.writelines(image.store.blob(blob))
        try:
            registry.upload(folder, tag)
        except KilnError as error:
            if not _LINK_REFUSED.search(str(error)):
                raise
            note("this crane refuses linked blobs, as all do from 0.21.7, so it is given copies")
            for path in [path for path in folder.glob("blobs/*/*") if path.is_symlink()]:
                _make_regular(path)
            registry.upload(folder, tag)


def _make_regular(link: Path) -> None:
    source = link.resolve()
    link.unlink()
    try:
        link.hardlink_to(source)
    except OSError:  # another file system, or another user's file
        shutil.copyfile(source, link)
