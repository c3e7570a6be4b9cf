"""Write an OCI image layout."""

import re
from pathlib import Path

from kiln.formats import oci
from kiln.formats.schema import Json

_PLATFORM = {"architecture": "amd64", "os": "linux"}


def write(out: Path, name: str, layers: dict[Path, Json], config: Json, created: str) -> str:
    """`layers` maps each layer's folder to its layer.json. Returns the image's digest."""
    (out / "blobs/sha256").mkdir(parents=True)
    for digest, folder in {about["digest"]: folder for folder, about in layers.items()}.items():
        # A link, so that arms and rebuilds share the gigabytes instead of copying and hashing them.
        (out / oci.blob_path(digest)).symlink_to(folder / "blob")
    image = oci.encode(
        {
            **_PLATFORM,
            "created": created,
            "config": config,
            "rootfs": {"type": "layers", "diff_ids": [about["diff_id"] for about in layers.values()]},
            "history": [
                {"created": created, "created_by": f"kiln: {about['name']}"} for about in layers.values()
            ],
        }
    )
    manifest = oci.Manifest.build(
        oci.Descriptor.of(oci.CONFIG, image),
        [oci.Descriptor(oci.ZSTD_LAYER, about["digest"], about["size"]) for about in layers.values()],
    )
    for data in (image, manifest.data):
        (out / oci.blob_path(oci.digest_of(data))).write_bytes(data)
    tag = re.sub(r"[^a-z0-9]+", "-", name.lower()).strip("-")
    (out / "index.json").write_bytes(oci.index_of({tag: manifest}, platform=_PLATFORM))
    (out / "oci-layout").write_bytes(oci.LAYOUT_MARKER)
    return manifest.digest
