"""The record's list of patched files that precompiled kernels were made from. Theirs compile at start-up."""

import hashlib
import json
from pathlib import Path
from typing import Any

from kiln.build.builders import unpack
from kiln.build.builders.places import SITE_PACKAGES


def first_lines(text: bytes, count: int) -> str:
    """Their hash. Lines above a Triton kernel count, since its own line number is in its key."""
    return hashlib.sha256(b"".join(text.splitlines(keepends=True)[:count])).hexdigest()


def changed(sources: dict[str, tuple[int, str]], patched: Path) -> list[str]:
    return [
        name
        for name, (lines, digest) in sources.items()
        if (patched / name).is_file() and first_lines((patched / name).read_bytes(), lines) != digest
    ]


def build(spec: dict[str, Any], out: Path) -> None:
    unpack.build(spec, root := Path("patched").absolute())
    names = changed(json.loads(Path(spec["sources"]).read_bytes()), root / SITE_PACKAGES)
    out.mkdir()
    (out / "record.json").write_text(json.dumps({"not_precompiled": names} if names else {}))
