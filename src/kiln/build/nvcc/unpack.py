"""Take the few folders that a compiler needs out of wheels."""

import shutil
import zipfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from kiln.errors import KilnError


def build(spec: dict[str, Any], out: Path) -> None:
    unpack(map(Path, spec["wheels"]), spec["prefixes"], out)


def unpack(wheels: Iterable[Path], prefixes: Sequence[str], out: Path) -> None:
    missing = set(prefixes)
    for wheel in wheels:
        with zipfile.ZipFile(wheel) as archive:
            for member in archive.infolist():
                matched = {prefix for prefix in prefixes if member.filename.startswith(prefix)}
                if not matched or member.is_dir() or ".." in member.filename.split("/"):
                    continue
                missing -= matched
                target = out / member.filename
                target.parent.mkdir(parents=True, exist_ok=True)
                with archive.open(member) as source, target.open("wb") as file:
                    shutil.copyfileobj(source, file)
                target.chmod(0o755 if member.external_attr >> 16 & 0o100 else 0o644)
    if missing:
        raise KilnError(f"the pinned wheels no longer hold {', '.join(sorted(missing))}; see nix/nvcc/")
