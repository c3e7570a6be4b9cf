"""Read an image's third-party notices, from the one small layer that holds them."""

import tarfile

from kiln.errors import KilnError
from kiln.formats.notices import LAYER, NOTICES
from kiln.formats.oci import DOCUMENT_LIMIT
from kiln.release.oci import layers
from kiln.release.oci.image import Image
from kiln.release.oci.store import read_chunks


def read(image: Image) -> bytes:
    found: list[bytes] = []

    def keep(path: str, member: tarfile.TarInfo, archive: tarfile.TarFile) -> None:
        if path == f"/{NOTICES}" and member.isfile():
            if member.size > DOCUMENT_LIMIT:
                raise KilnError(f"{image.name}: {path} is past the limit of {DOCUMENT_LIMIT >> 20} MiB")
            if file := archive.extractfile(member):
                found[:] = read_chunks(file)

    named = image.record["layers"] if image.record else []
    for about, layer in zip(named, image.manifest.layers, strict=False):
        if about["name"] == LAYER:
            layers.walk(image.store, layer, keep)
    if not found:
        raise KilnError(f"{image.name} has no notices: kiln did not build it, or did before images held them")
    return b"".join(found)
