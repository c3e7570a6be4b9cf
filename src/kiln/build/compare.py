"""Name the first file that differs between two builds."""

import filecmp
import hashlib
import itertools
import json
import tarfile
from collections.abc import Iterator
from pathlib import Path

import zstandard

from kiln.errors import KilnError
from kiln.formats.oci import blob_path


def _entries(blob: Path) -> Iterator[tuple[str, dict[str, object]]]:
    with zstandard.open(blob) as stream, tarfile.open(fileobj=stream, mode="r|") as archive:
        for member in archive:
            digest = hashlib.sha256()
            if member.isfile() and (contents := archive.extractfile(member)):
                while block := contents.read(1 << 20):
                    digest.update(block)
            about = {"contents": digest.digest(), "link": member.linkname, "mode": member.mode}
            yield member.name, {**about, "time": member.mtime, "owner": (member.uid, member.gid)}


def layers(first: Path, second: Path) -> str:
    """Why two layer blobs that differ do so."""
    try:
        for one, other in itertools.zip_longest(_entries(first), _entries(second), fillvalue=None):
            if one is None or other is None:
                return f"/{(one or other or ('', {}))[0]} is in only one"
            if one[0] != other[0]:
                return f"one has /{one[0]} where the other has /{other[0]}"
            if unlike := [key for key in one[1] if one[1][key] != other[1][key]]:
                return f"/{one[0]} differs in {', '.join(unlike)}"
    except (zstandard.ZstdError, tarfile.TarError) as error:
        return f"one of the blobs cannot be unpacked ({error})"
    return "the files are the same, but their compression is not"


def trees(first: Path, second: Path, name: str = ".") -> str | None:
    """The first difference between two store paths, or None."""
    if first.is_symlink() or second.is_symlink():
        same = first.is_symlink() and second.is_symlink() and first.readlink() == second.readlink()
        return None if same else f"the link {name} differs"
    if first.is_dir() and second.is_dir():
        children = sorted({child.name for folder in (first, second) for child in folder.iterdir()})
        return next(
            filter(None, (trees(first / each, second / each, str(Path(name, each))) for each in children)),
            None,
        )
    if not (first.is_file() and second.is_file()):
        return f"{name} is in only one"
    if not filecmp.cmp(first, second, shallow=False):
        return layers(first, second) if name == "blob" else f"{name} differs"
    return None if (first.stat().st_mode ^ second.stat().st_mode) & 0o100 == 0 else f"{name} differs in mode"


def _read(layout: Path) -> tuple[str, list[str]]:
    try:
        digest = json.loads((layout / "index.json").read_bytes())["manifests"][0]["digest"]
        manifest = json.loads((layout / blob_path(digest)).read_bytes())
        return digest, [layer["digest"] for layer in manifest["layers"]]
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise KilnError(f"{layout} is not an OCI layout: {error}") from None


def layouts(first: Path, second: Path) -> str | None:
    """The first difference between two images, or None."""
    (one_digest, one), (other_digest, other) = _read(first), _read(second)
    if one_digest == other_digest:
        return None
    for number, (mine, theirs) in enumerate(zip(one, other, strict=False), 1):
        if mine != theirs:
            return f"layer {number}: {layers(first / blob_path(mine), second / blob_path(theirs))}"
    if len(one) != len(other):
        return f"one has {len(one)} layers and the other {len(other)}"
    return "the layers are the same, but the configuration is not"
