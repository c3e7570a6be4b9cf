"""The image of a channel's proxy: the pinned Caddy and the loader that starts it, always the same bytes.

It is no part of a release, so that it serves every release and outlives each.
"""

import io
import os
import struct
import tarfile
from pathlib import Path

from kiln.build.setup import tools
from kiln.errors import KilnError
from kiln.formats import oci
from kiln.release.oci.image import Image
from kiln.release.oci.layout import Layout
from kiln.system import files

FOLDER = "proxy"  # among a kit's tools
STATE = "/state"  # holds Caddy's config
_LAYER = "application/vnd.oci.image.layer.v1.tar"  # No compressor's version may change the digest.
_CONFIG = {
    "Entrypoint": ["/caddy", "run", f"--config={STATE}/config.json"],
    "Env": ["HOME=/tmp"],
    "Labels": {"org.opencontainers.image.licenses": "Apache-2.0 AND LGPL-2.1-or-later"},
}


def layout() -> Path:
    """The one in KILN_TOOLS. Otherwise it is made on first use, which downloads Caddy."""
    if given := os.environ.get("KILN_TOOLS"):
        if not (path := Path(given, FOLDER)).is_dir():
            raise KilnError(f"KILN_TOOLS is set, but has no folder {FOLDER}; copy it from a kit's tools")
        return path
    caddy, loader = tools.installed("caddy"), tools.loader()
    key = oci.short(oci.digest_of(loader.read_bytes() + Path(__file__).read_bytes()))
    path = caddy.parents[1] / f"image-{key}"
    if not path.exists():
        with files.new_folder(path, replace=True) as fresh:
            programs = {"caddy": _scannable(caddy.read_bytes()), f"lib64/{loader.name}": loader.read_bytes()}
            _write(fresh, _layer(programs))
    return path


def image() -> Image:
    store = Layout(layout())
    return Image(store, store.digest)


def _scannable(elf: bytes) -> bytes:
    """Undo two effects of conda-forge's packaging on the ELF headers. Neither matters to a loader.

    With either, Go cannot read the list of modules, and so Grype finds none and calls the image clean.
    """
    # e_phoff, e_shoff, e_phentsize, e_phnum, e_shentsize and e_shnum
    start, table, size, count, entry, entries = struct.unpack_from("<QQ6xHHHH", elf, 0x20)
    # An empty segment must come last, because Go takes it to hold every address.
    end = start + size * count
    segments = [elf[at : at + size] for at in range(start, end, size)]
    segments.sort(key=lambda header: not any(header[0x20:0x28]))  # p_filesz
    # The last of those headers lies over the first section's, which must be zeros. So that table moves.
    sections = bytes(entry) + elf[table + entry : table + entry * entries]
    header = elf[:0x28] + struct.pack("<Q", len(elf)) + elf[0x30:start]
    return header + b"".join(segments) + elf[end:] + sections


def _layer(programs: dict[str, bytes]) -> bytes:
    data = io.BytesIO()
    with tarfile.open(fileobj=data, mode="w", format=tarfile.USTAR_FORMAT) as archive:
        for name in ("lib64", STATE[1:], "tmp"):
            folder = tarfile.TarInfo(name)
            folder.type, folder.mode = tarfile.DIRTYPE, 0o1777 if name == "tmp" else 0o755
            archive.addfile(folder)
        for name, program in programs.items():
            member = tarfile.TarInfo(name)
            member.size, member.mode = len(program), 0o755
            archive.addfile(member, io.BytesIO(program))
    return data.getvalue()


def _write(folder: Path, layer: bytes) -> None:
    rootfs = {"type": "layers", "diff_ids": [oci.digest_of(layer)]}
    config = oci.encode({"os": "linux", "architecture": "amd64", "config": _CONFIG, "rootfs": rootfs})
    manifest = oci.Manifest.build(oci.Descriptor.of(oci.CONFIG, config), [oci.Descriptor.of(_LAYER, layer)])
    (folder / "blobs/sha256").mkdir(parents=True)
    for blob in (layer, config, manifest.data):
        (folder / oci.blob_path(oci.digest_of(blob))).write_bytes(blob)
    (folder / "oci-layout").write_bytes(oci.LAYOUT_MARKER)
    (folder / "index.json").write_bytes(oci.index_of({FOLDER: manifest}))
