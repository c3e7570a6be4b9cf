"""Package metadata in the forms that Syft, Grype and Trivy look for in an image, with no option given.

None of it lies where a program looks. In /usr/conda-meta, for one, it would make Numba expect conda's CUDA.
"""

import json
import struct
import zlib
from collections.abc import Iterator, Sequence

from kiln.build.builders.inventory.package import Package

FOLDER = "var/lib/kiln"
_FDO_PACKAGING_METADATA = 0xCAFE1A7E
_PROGBITS, _STRTAB, _NOTE = 1, 3, 7


def _elf(section: str, kind: int, data: bytes) -> bytes:
    """An x86-64 ELF file with no code, and one section besides the names."""
    names = f"\0.shstrtab\0{section}\0".encode()
    body = data + names
    body += bytes(-len(body) % 8)
    header = struct.pack(
        "<4s3B9xHHIQQQI6H", b"\x7fELF", 2, 1, 1, 3, 62, 1, 0, 0, 64 + len(body), 0, 64, 0, 0, 64, 3, 2
    )
    entry = struct.Struct("<II16xQQ8xQ8x")  # name, type, offset, size and alignment
    table = entry.pack(11, kind, 64, len(data), 4) + entry.pack(1, _STRTAB, 64 + len(data), len(names), 1)
    return header + body + bytes(entry.size) + table


def _note(package: Package, cpe: str) -> bytes:
    """systemd's "ELF package metadata". Syft passes over conda-meta in an image, but reads this."""
    # Syft 1.44 and earlier ignore `appCpe`, and guess a CPE from the name. They know glibc's vendor only
    # for the type apk, and with any other type Grype would pass over every advisory for glibc.
    product = cpe.split(":")[4].replace("\\", "")
    kind = "apk" if product == "glibc" else package.kind
    fields = {"type": kind, "name": product, "version": package.version, "license": package.licence}
    text = json.dumps(fields | {"appCpe": cpe}).encode() + b"\0"
    note = struct.pack("<III4s", 4, len(text), _FDO_PACKAGING_METADATA, b"FDO") + text
    return _elf(".note.package", _NOTE, note + bytes(-len(note) % 4))


def _crates(crates: Sequence[Package]) -> bytes:
    """The list that `cargo auditable` would have linked into each extension."""
    listed = [{"name": crate.name, "version": crate.version, "source": "registry"} for crate in crates]
    # Stored, not deflated, so that the bytes do not depend on the version of zlib.
    return _elf(".dep-v0", _PROGBITS, zlib.compress(json.dumps({"packages": listed}).encode(), 0))


def files(packages: Sequence[Package]) -> Iterator[tuple[str, bytes, bool]]:
    """Each file's path, its contents, and whether it is marked executable."""
    for package in packages:
        stem = f"{package.name}-{package.version}".replace("/", "-")
        if package.kind == "conda":
            record = {"name": package.name, "version": package.version, "license": package.licence}
            listed = {"channel": "conda-forge", "depends": package.depends, "files": package.files}
            # Trivy reads a conda-meta only below `envs`, and only names of three parts.
            yield (
                f"{FOLDER}/envs/system/conda-meta/{stem}-0.json",
                json.dumps(record | listed).encode(),
                False,
            )
        # What pip vendors has no dist-info, and so no licence texts of its own either.
        if package.kind == "pypi" and package.inside and not package.texts:
            fields = f"Name: {package.name}\nVersion: {package.version}\nLicense: {package.licence}\n"
            yield (
                f"{FOLDER}/vendored/{stem}.dist-info/METADATA",
                f"Metadata-Version: 2.1\n{fields}".encode(),
                False,
            )
        for number, cpe in enumerate(package.cpes):
            yield f"{FOLDER}/notes/{package.kind}/{stem}.{number}", _note(package, cpe), False
    # Trivy reads only executables.
    yield f"{FOLDER}/crates", _crates([package for package in packages if package.kind == "cargo"]), True
