"""Which kiln this is, whether it runs from a checkout, an installed wheel or a kit."""

import json
import re
from contextlib import suppress
from importlib import metadata
from pathlib import Path

from kiln.build import places, source
from kiln.errors import KilnError
from kiln.formats.schema import Json, decode

_STAMP = "version.json"


def find() -> Json:
    """The `version`, the git `revision`, and whether the tree was `dirty`. What is unknown is None."""
    if (stamp := places.PACKAGE / _STAMP).exists():
        return decode(stamp.read_bytes(), str(stamp))
    root = places.flake()
    return {"version": _number(root), **_revision(root)}


def write(package: Path) -> None:
    """Stamp a copy of the package, which has neither git nor a wheel's metadata beside it."""
    (package / _STAMP).write_text(json.dumps(find()))


def describe() -> str:
    found = find()
    revision = found["revision"] or "unknown"
    changed = ", with uncommitted changes" if found["revision"] and found["dirty"] else ""
    return f"kiln {found['version'] or 'of unknown version'} (revision {revision}{changed})"


def _number(root: Path) -> str | None:
    with suppress(OSError):
        if stated := re.search(r'^version = "(.+)"', (root / "pyproject.toml").read_text(), re.MULTILINE):
            return stated[1]
    with suppress(metadata.PackageNotFoundError):
        return metadata.version("kiln")
    return None


def _revision(root: Path) -> Json:
    with suppress(KilnError, OSError):
        if (root / ".git").exists():
            return source.revision(root)
        return decode((root / "revision.json").read_bytes(), "revision.json")
    return {"revision": None, "dirty": None}
