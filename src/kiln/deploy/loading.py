"""From a bundle or a layout straight into Docker or podman, with no registry."""

import re
import tarfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from kiln.deploy.engine import Engine
from kiln.deploy.pinning import pinning
from kiln.errors import KilnError
from kiln.formats import oci
from kiln.formats.schema import decode
from kiln.release.oci.bundle import tar_member
from kiln.release.oci.image import Image
from kiln.release.oci.names import Reference
from kiln.system import files, programs
from kiln.system.progress import note


def _archive(image: Image, name: str, held: int) -> Iterator[bytes]:
    """What `docker save` writes: an OCI layout of one image, and manifest.json for the classic store.

    The lowest `held` layers are left out. A runtime does not open the file of a layer that it has.
    """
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
    for blob in {blob.digest: blob for blob in (manifest.blobs[0], *manifest.blobs[1 + held :])}.values():
        yield from tar_member(oci.blob_path(blob.digest), blob.size, image.store.blob(blob))
    yield bytes(2 * tarfile.BLOCKSIZE)


def _held_layers(engine: Engine, image: Image, repository: str) -> int:
    """How many of the image's lowest layers came to the runtime with an earlier image."""
    listed = engine.client.call("images", "--quiet", "--no-trunc", repository, record=False).output
    if not (ids := sorted(set(re.findall(r"\b[0-9a-f]{64}\b", listed)))):
        return 0
    said = engine.client.call("image", "inspect", *ids, record=False)
    config = decode(image.store.document(image.manifest.blobs[0]), f"{image.name}: the config")
    wanted = config.get("rootfs", {}).get("diff_ids", [])
    stacks = [each["RootFS"].get("Layers") or [] for each in engine.client.document(said)] if said.ok else []
    return sum(any(stack[:n] == wanted[:n] for stack in stacks) for n in range(1, len(wanted) + 1))


def _send(engine: Engine, archive: Iterator[bytes]) -> programs.Finished:
    with files.scratch() as folder, (folder / "log").open("wb") as log:
        command = [*engine.client.command, "load", "--quiet"]
        with programs.started(command, stdin=programs.PIPE, stdout=log, stderr=log) as client:
            assert client.stdin is not None
            with suppress(BrokenPipeError):  # its own words say why
                client.stdin.writelines(archive)
                client.stdin.close()
            status = client.wait()
        return programs.Finished(engine.runtime, status, (folder / "log").read_bytes())


def _load(engine: Engine, path: Path, image: Image, wanted: Reference) -> None:
    name, held = wanted.loaded_name, _held_layers(engine, image, wanted.repository)
    # A runtime may have the same layer under another compression, and then wants the file after all.
    if not (held and _send(engine, _archive(image, name, held)).ok):
        _send(engine, _archive(image, name, 0)).require(f"cannot load {path}")
    if engine.image_id(wanted) is None:
        raise KilnError(f"{engine.runtime} loaded {path}, but has no image {name}")


def load(engine: Engine, path: Path, wanted: Reference) -> None:
    if not path.is_file():
        raise KilnError(
            f"this node has no copy of {wanted}, and there is no bundle at {path}; name it with --bundle"
        )
    image = pinning.whole_bundle(path)
    if image.digest != wanted.digest:
        raise KilnError(f"{path} holds {image.digest}, and the release is {wanted.digest}")
    note(f"loading {path} into {engine.runtime}")
    _load(engine, path, image, wanted)


def load_proxy(engine: Engine, image: Image) -> str:
    """Unless the runtime has it. Returns its id."""
    wanted = Reference("localhost/kiln-proxy", image.digest)
    # An image's id is its config's digest, or in Docker's containerd store its manifest's.
    ids = (image.manifest.blobs[0].digest, image.digest)
    if f"sha256:{(found := engine.image_id(wanted))}" not in ids:
        _send(engine, _archive(image, wanted.loaded_name, 0)).require("cannot load the proxy's image")
        found = engine.image_id(wanted)
    if found is None or f"sha256:{found}" not in ids:
        raise KilnError(f"{engine.runtime} loaded the proxy's image, but {wanted.loaded_name} is another")
    return found


def load_layout(engine: Engine, layout: Path, image: Image, wanted: Reference) -> None:
    """Unless the runtime has the image. Only the layers that it lacks are read."""
    if engine.image_id(wanted):
        return
    note(f"loading the image into {engine.runtime}; its base layers take minutes, the first time")
    if engine.runtime == "docker":
        _load(engine, layout, image, wanted)
        return
    # podman reads a layout in place, where `load` would copy it twice. It names the image for the path.
    with files.scratch() as folder:
        (folder / "kiln-run").symlink_to(layout)
        pull = [*engine.client.command, "pull", "--quiet", "oci:kiln-run"]
        programs.run(pull, cwd=folder, timeout=None).require(f"cannot load {layout}")
    engine.client.must("tag", image.manifest.blobs[0].digest.removeprefix("sha256:"), wanted.loaded_name)
