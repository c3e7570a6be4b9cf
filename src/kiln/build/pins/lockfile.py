"""The lock file format: what was asked for, and the files that answer it."""

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import MISSING, asdict, dataclass, fields
from pathlib import Path
from typing import Any

from kiln.errors import KilnError
from kiln.formats import schema
from kiln.system import files, textfile

# Schema 2 added `local` and `commit`.
SCHEMA = 2
_HEADER = "# wanted: "


@dataclass(frozen=True, order=True)
class Pin:
    kind: str  # "conda", "wheel", "sdist", or "marlin-source": an earlier sdist with the same Marlin
    name: str
    version: str
    file: str
    sha256: str
    size: int  # for progress messages only; 0 if the index does not say
    subdir: str = ""  # conda only: "linux-64" or "noarch"
    local: bool = False  # on no index, so each machine must be given the file
    commit: str = ""  # of a local source, if it is known


def load(path: Path) -> dict[str, Any]:
    try:
        lock = schema.decode(textfile.read_bytes(path), str(path))
    except KilnError as error:
        raise KilnError(f"{error}; restore it from git") from None
    schema.check_version(lock.get("schema"), SCHEMA, str(path))
    return lock


def read(path: Path) -> list[Pin]:
    try:
        pins = [Pin(**pin) for pin in load(path).get("pins", [])]
    except TypeError:
        needed = ", ".join(field.name for field in fields(Pin) if field.default is MISSING)
        raise KilnError(f"{path}: each pin must have just {needed}; restore it from git") from None
    for pin in pins:
        if not (is_file_name(str(pin.file)) and re.fullmatch(r"[0-9a-f]{64}", str(pin.sha256))):
            raise KilnError(f"{path}: {pin.name} needs a plain file name and a sha256; restore it from git")
    return pins


def is_file_name(name: str) -> bool:
    """Whether the Nix store takes a file of this name."""
    return bool(re.fullmatch(r"[\w+=-][\w+=.-]{0,200}", name, re.ASCII))


def read_all(folders: Iterable[Path]) -> list[Pin]:
    """The pins of every set in these folders of locks."""
    return [pin for folder in folders for path in sorted(folder.rglob("*.json")) for pin in read(path)]


def write(path: Path, wanted: Mapping[str, Any], pins: Iterable[Pin] = (), **extra: str) -> None:
    """One pin a line, so that a diff shows one package a line."""
    pins = sorted(pins)
    rows = [
        json.dumps({key: value for key, value in asdict(pin).items() if value or key == "size"})
        for pin in pins
    ]
    head = {"schema": SCHEMA, "wanted": wanted, **extra}
    parts = [f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in head.items()]
    if rows:
        parts.append('  "pins": [\n    ' + ",\n    ".join(rows) + "\n  ]")
    path.parent.mkdir(parents=True, exist_ok=True)
    files.write(path, "{\n" + ",\n".join(parts) + "\n}\n")


def write_requirements(path: Path, wanted: Mapping[str, Any], requirements: str) -> None:
    """The lock of a host environment is a requirements file, which pip installs as it is."""
    path.parent.mkdir(parents=True, exist_ok=True)
    files.write(path, f"{_HEADER}{json.dumps(wanted)}\n{requirements}")


def versions(path: Path) -> list[tuple[str, str]]:
    """The name and version of each package in a lock of either kind, or none if there is no such file."""
    if not path.exists():
        return []
    if path.suffix == ".txt":
        return re.findall(r"(?m)^([\w.-]+)===(\S+)", path.read_text())
    return [(pin.name, pin.version) for pin in read(path) if pin.kind in ("conda", "wheel")]


def request(path: Path) -> dict[str, Any]:
    """What a lock of either kind answers, or nothing if there is no such file."""
    if not path.exists():
        return {}
    if path.suffix == ".txt":
        header = path.read_bytes().partition(b"\n")[0]
        return schema.decode(header.removeprefix(_HEADER.encode()), f"the first line of {path}")
    return schema.typed(load(path).get("wanted", {}), dict[str, Any], f"{path}: wanted")


def restamp(path: Path, old: str, new: str) -> None:
    """Move a lock's as-of forward. Its pins are no less old enough for that."""
    files.write(path, path.read_text().replace(f'"as-of": "{old}"', f'"as-of": "{new}"', 1))
