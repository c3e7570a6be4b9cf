"""Unpack an sdist, without its top folder."""

import shutil
import tarfile
from pathlib import Path
from typing import Any


def build(spec: dict[str, Any], out: Path) -> None:
    with tarfile.open(spec["archive"]) as archive:
        archive.extractall("unpacked", filter="data")
    (top,) = Path("unpacked").iterdir()
    shutil.move(top, out)
