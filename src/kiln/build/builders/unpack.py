"""Unpack layers, in order, into one folder."""

import shutil
import tarfile
from pathlib import Path
from typing import Any

import zstandard


def build(spec: dict[str, Any], out: Path) -> None:
    out.mkdir()
    for layer in spec["layers"]:
        with (
            zstandard.open(Path(layer, "blob")) as stream,
            tarfile.open(fileobj=stream, mode="r|", bufsize=1 << 16) as archive,
        ):
            # kiln wrote it, and it has absolute links.
            archive.extractall(out, filter=lambda member, _: _make_way(member, out))


def _make_way(member: tarfile.TarInfo, out: Path) -> tarfile.TarInfo | None:
    """Remove what an entry replaces or whites out. A whiteout itself is not unpacked."""
    path = out / member.name
    below = path.with_name(path.name.removeprefix(".wh."))
    if below.is_symlink() or below.is_file():
        if not (member.isdir() and below.is_dir()):
            below.unlink()
    elif below.is_dir() and not member.isdir():
        shutil.rmtree(below)
    return member if below == path else None
