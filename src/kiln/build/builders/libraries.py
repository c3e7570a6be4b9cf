"""Unpack the wheels that the other builders import."""

import zipfile
from pathlib import Path
from typing import Any


def build(spec: dict[str, Any], out: Path) -> None:
    for wheel in spec["wheels"]:
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(out)
