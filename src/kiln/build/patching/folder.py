"""Patched files on disk. Standard library only, because derivations run it."""

import os
from collections.abc import Mapping
from pathlib import Path

from kiln.build.patching.model import EXECUTABLE, LINK, PLAIN, File, PatchError


def write(root: Path, files: Mapping[str, File | None]) -> None:
    for path, file in files.items():
        if file is None:
            continue
        if link := next((parent for parent in map(str, Path(path).parents) if files.get(parent)), None):
            raise PatchError(f"{path} lies below {link}, which is not a folder")
        target = root / path
        target.parent.mkdir(parents=True, exist_ok=True)
        if file.mode == LINK:
            target.symlink_to(os.fsdecode(file.data))
        else:
            target.write_bytes(file.data)
            target.chmod(0o755 if file.mode == EXECUTABLE else 0o644)


def read(root: Path, path: str) -> File | None:
    file = root / path
    if file.is_symlink():
        return File(os.fsencode(file.readlink()), LINK)
    if not file.is_file():
        return None
    return File(file.read_bytes(), EXECUTABLE if file.stat().st_mode & 0o100 else PLAIN)


def paths(root: Path) -> list[str]:
    found = (file for file in root.rglob("*") if file.is_symlink() or file.is_file())
    return sorted(file.relative_to(root).as_posix() for file in found)
