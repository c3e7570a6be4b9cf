"""Compile one source file."""

import shutil
from pathlib import Path
from typing import Any

from kiln.build.nvcc.workspace import CUDA, CXX, run, workspace


def build(spec: dict[str, Any], out: Path) -> None:
    folder = workspace(Path(spec["toolchain"]), spec["inputs"])
    source = spec["source"]
    reproducible = [
        # Otherwise the stages' files are named for the process id, and those names become symbols.
        "--keep",
        "--keep-dir=stages",
        # Otherwise the symbols of anonymous namespaces are random, and hash the source's store path.
        f"--frandom-seed={source}",
        f"-Xcicc=--orig_src_path_name,{source}",
        f"-Xcudafe=--orig_src_path_name,{source}",
    ]
    run(
        folder,
        [f"{CUDA}/bin/nvcc", "-ccbin", CXX, *reproducible, *spec["flags"], "-c", source, "-o", "unit.o"],
    )
    shutil.copyfile(folder / "unit.o", out)
