"""What vLLM's sources need beyond the wheels: Python's headers, and the driver's stub to link against."""

import shutil
from pathlib import Path
from typing import Any

from rattler.package_streaming import extract

from kiln.build.builders.places import PYTHON


def build(spec: dict[str, Any], out: Path) -> None:
    for name in ("python", "driver"):
        extract(Path(spec[name]), Path(name).absolute())
    shutil.copytree(Path("python/include", PYTHON), out / "python")
    shutil.copy(next(Path("driver").rglob("libcuda.so")), out)
