"""A layer of wheels, installed straight from their zip files into the tar."""

import base64
import email
import hashlib
import json
import os
import posixpath
import warnings
import zipfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any, BinaryIO, Literal

import installer
from installer.destinations import WheelDestination
from installer.records import Hash, RecordEntry
from installer.scripts import Script
from installer.sources import WheelFile
from installer.utils import Scheme, construct_record_file, fix_shebang
from isal import isal_zlib
from packaging.utils import canonicalize_name

from kiln.build.builders.conflicts import conflict
from kiln.build.builders.layer import Layer, writing
from kiln.build.builders.places import PYTHON, SITE_PACKAGES

_INTERPRETER = "/usr/bin/python3"


class _IntoLayer(WheelDestination):
    def __init__(
        self, layer: Layer, archive: zipfile.ZipFile, name: str, owners: dict[str, str], lost: set[str]
    ):
        self.layer, self.archive, self.name, self.owners, self.lost = layer, archive, name, owners, lost
        self.roots = {
            "purelib": SITE_PACKAGES,
            "platlib": SITE_PACKAGES,
            "scripts": "usr/bin",
            "headers": f"usr/include/{PYTHON}/{name}",
            "data": "usr",
        }

    def _record(self, scheme: str, path: str, source: bytes | BinaryIO, executable: bool) -> RecordEntry:
        place = posixpath.normpath(f"{self.roots[scheme]}/{path}")
        if place in self.lost:
            return RecordEntry(path, None, None)
        size = len(source) if isinstance(source, bytes) else self.archive.getinfo(source.name).file_size
        if place in self.owners:
            digest = hashlib.sha256(source if isinstance(source, bytes) else source.read()).hexdigest()
            if digest != self.layer.files[place]:
                raise conflict(place, self.owners[place], self.name)
        elif isinstance(source, bytes):
            digest = self.layer.file(place, source, executable)
        else:
            digest = self.layer.stream(place, source, size, executable)
        self.owners.setdefault(place, self.name)
        encoded = base64.urlsafe_b64encode(bytes.fromhex(digest)).decode().rstrip("=")
        return RecordEntry(path, Hash("sha256", encoded), size)

    def write_script(
        self, name: str, module: str, attr: str, section: Literal["console", "gui"]
    ) -> RecordEntry:
        file, data = Script(name, module, attr, section).generate(_INTERPRETER, "posix")
        return self._record("scripts", file, data, True)

    def write_file(
        self, scheme: Scheme, path: str | os.PathLike[str], stream: BinaryIO, is_executable: bool
    ) -> RecordEntry:
        if scheme == "scripts":
            with fix_shebang(stream, _INTERPRETER) as script:
                return self._record(scheme, os.fspath(path), script.read(), True)
        return self._record(scheme, os.fspath(path), stream, is_executable)

    def finalize_installation(
        self, scheme: Scheme, record_file_path: str, records: Iterable[tuple[Scheme, RecordEntry]]
    ) -> None:
        def prefix(other: Scheme) -> str | None:
            relative = posixpath.relpath(f"/{self.roots[other]}", f"/{self.roots[scheme]}")
            return None if relative == "." else f"{relative}/"

        kept = [(where, entry) for where, entry in records if entry.hash_ or entry.path == record_file_path]
        self._record(scheme, record_file_path, construct_record_file(kept, prefix).read(), False)


def _describe(wheel: WheelFile, pin: dict[str, str]) -> dict[str, str]:
    metadata = email.message_from_string(wheel.read_dist_info("METADATA"))
    licence = metadata.get("License-Expression") or str(metadata.get("License", "")).partition("\n")[0]
    return {
        "kind": "pypi",
        "name": canonicalize_name(metadata["Name"]),
        "version": metadata["Version"],
        "license": licence.strip(),
        "file": pin["file"],
        "sha256": pin["sha256"],
    }


def build(spec: dict[str, Any], out: Path) -> None:
    vars(zipfile).update(zlib=isal_zlib, crc32=isal_zlib.crc32)  # inflates over twice as fast as zlib
    warnings.simplefilter("ignore", RuntimeWarning)  # installer skips a wheel's own bytecode, and says so
    owners: dict[str, str] = {}
    packages = []
    with writing(spec["name"], out) as layer:
        for pin in spec["wheels"]:
            lost = {each["path"] for each in spec["conflicts"] if each["loser"] == pin["name"]}
            with zipfile.ZipFile(pin["path"]) as archive:
                archive.filename = pin[
                    "file"
                ]  # installer parses the name, and a store path has a hash in front
                wheel = WheelFile(archive)
                installer.install(wheel, _IntoLayer(layer, archive, pin["name"], owners, lost), {})
                packages.append(_describe(wheel, pin))
        layer.facts["packages"] = packages
    (out / "owners.json").write_text(json.dumps(owners))
