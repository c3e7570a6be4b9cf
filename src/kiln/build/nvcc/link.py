"""Link compiled units into one shared library."""

import shutil
from pathlib import Path
from typing import Any

from kiln.build.nvcc.workspace import CUDA, CXX, run, workspace
from kiln.errors import KilnError


def build(spec: dict[str, Any], out: Path) -> None:
    objects = {f"unit{index}.o": unit for index, unit in enumerate(spec["units"])}
    folder = workspace(Path(spec["toolchain"]), spec["inputs"] | objects)
    # For --version-script. A library that only registers operators exports nothing, so none of its
    # symbols can be taken for upstream's of the same name.
    (folder / "private.map").write_text("{ local: *; };\n")
    run(folder, [CXX, "-shared", *objects, f"-L{CUDA}/lib", *spec["flags"], "-o", "library.so"])
    if bytes(out.parent) in (folder / "library.so").read_bytes():
        raise KilnError(
            f"the library names a path in {out.parent}, so its hash would follow its inputs' names"
        )
    shutil.copy(folder / "library.so", out)
