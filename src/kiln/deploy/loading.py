"""From a bundle straight into Docker or podman, for a node with no registry."""

import tarfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from kiln.deploy.engine import Engine
from kiln.deploy.pinning import pinning
from kiln.errors import KilnError
from kiln.formats import oci
from kiln.release.oci.bundle import tar_member
from kiln.release.oci.image import Image
from kiln.release.oci.names import Reference, keep_tag
from kiln.system import files, programs
from kiln.system.progress import note


def _archive(image: Image, name: str) -> Iterator[bytes]:
    """What `docker save` writes: an OCI layout of one image, and manifest.json for the classic store."""
    manifest = image.manifest
    config, *layers = (oci.blob_path(blob.digest) for blob in manifest.blobs)
    saved = oci.encode({"Config": config, "RepoTags": [name], "Layers": layers})
    listed = {
        **manifest.descriptor.to_json(),
        "annotations": {oci.REF_NAME: name, "io.containerd.image.name": name},
    }
    documents = {
        "oci-layout": oci.LAYOUT_MARKER,
        "index.json": oci.encode({"schemaVersion": 2, "manifests": [listed]}),
        "manifest.json": b"[%s]" % saved,
        oci.blob_path(manifest.digest): manifest.data,
    }
    for path, data in documents.items():
        yield from tar_member(path, len(data), [data])
    for blob in {blob.digest: blob for blob in manifest.blobs}.values():
        yield from tar_member(oci.blob_path(blob.digest), blob.size, image.store.blob(blob))
    yield bytes(2 * tarfile.BLOCKSIZE)


def load(engine: Engine, path: Path, wanted: Reference) -> None:
    if not path.is_file():
        raise KilnError(
            f"this node has no copy of {wanted}, and there is no bundle at {path}; name it with --bundle"
        )
    image = pinning.whole_bundle(path)
    if image.digest != wanted.digest:
        raise KilnError(f"{path} holds {image.digest}, and the release is {wanted.digest}")
    note(f"loading {path} into {engine.runtime}")
    name = str(Reference(wanted.repository, tag=keep_tag(wanted.digest)))
    with files.scratch() as folder, (folder / "log").open("wb") as log:
        command = [*engine.client.command, "load", "--quiet"]
        with programs.started(command, stdin=programs.PIPE, stdout=log, stderr=log) as client:
            assert client.stdin is not None
            with suppress(BrokenPipeError):  # its own words say why
                client.stdin.writelines(_archive(image, name))
                client.stdin.close()
            status = client.wait()
        programs.Finished(engine.runtime, status, (folder / "log").read_bytes()).require(
            f"cannot load {path}"
        )
    if engine.image_id(wanted) is None:
        raise KilnError(f"{engine.runtime} loaded {path}, but has no image {name}")
