"""The files that travel with an image, packed as one OCI artifact.

The record names the image's digest, so it cannot be inside the image. In a layout the files lie
beside index.json. In a registry or a bundle they are the layers of an artifact, found by its tag.
"""

import re

from kiln.errors import KilnError
from kiln.formats.oci import TITLE, Descriptor, Manifest
from kiln.formats.schema import Json, check_version, decode

RECORD = "record.json"
KERNELS = "kernels.json"
SBOM = "sbom.spdx.json"
PROVENANCE = "provenance.json"
MEDIA_TYPES = {
    RECORD: "application/vnd.kiln.record+json",
    KERNELS: "application/vnd.kiln.kernels+json",
    SBOM: "application/spdx+json",
    PROVENANCE: "application/vnd.in-toto+json",
}
_ARTIFACT_TYPE = "application/vnd.kiln.attachments.v1"
_VERSION_KEY = "kiln.attachments.version"
_VERSION = 1
_EMPTY = b"{}"
EMPTY_CONFIG = Descriptor.of("application/vnd.oci.empty.v1+json", _EMPTY)
# The annotation in which cosign keeps a layer's signature.
SIGNATURE = "dev.cosignproject.cosign/signature"


class MalformedError(KilnError):
    """An attached file matches its hash, but was cut or garbled before that was taken."""


def pack(files: dict[str, bytes]) -> tuple[Manifest, dict[str, bytes]]:
    """The artifact's manifest, and its blobs by digest."""
    layers = [Descriptor.of(MEDIA_TYPES[name], data, {TITLE: name}) for name, data in files.items()]
    manifest = Manifest.build(
        EMPTY_CONFIG, layers, artifactType=_ARTIFACT_TYPE, annotations={_VERSION_KEY: str(_VERSION)}
    )
    blobs = {layer.digest: data for layer, data in zip(layers, files.values(), strict=True)}
    return manifest, {EMPTY_CONFIG.digest: _EMPTY, **blobs}


def listed(manifest: Manifest, place: str) -> dict[str, Descriptor]:
    version = manifest.annotations.get(_VERSION_KEY)
    number = int(version) if re.fullmatch("[0-9]{1,9}", str(version)) and version else version
    check_version(number, _VERSION, f"{place}: the artifact of attached files", "format")
    return {layer.annotations.get(TITLE, layer.digest): layer for layer in manifest.layers}


def check(blob: Descriptor, data: bytes, place: str) -> None:
    """Make sure that a blob is whole JSON, if it is one of the attached files."""
    if (name := blob.annotations.get(TITLE)) in MEDIA_TYPES:
        try:
            decode(data, f"{place}: {name}")
        except KilnError as error:
            raise MalformedError(str(error)) from error


def source(provenance: bytes | None, place: str) -> Json:
    """The `revision` of kiln's tree, whether it was `dirty`, and the same of the user's own `flake`."""
    found = decode(provenance, f"{place}: {PROVENANCE}") if provenance else {}
    for key in ("predicate", "buildDefinition", "externalParameters", "source"):
        found = inner if isinstance(inner := found.get(key), dict) else {}
    return found
