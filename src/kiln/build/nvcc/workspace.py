"""A folder in which the toolchain runs, and in which every input has a fixed relative name.

Compilers copy the paths that they are given into symbols and messages. With these names, the output
depends on what the inputs hold and not on where they are stored.
"""

import shlex
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from kiln.errors import KilnError

LOADER = "./ld.so"
SHELL = "./sh"
GLIBC = "x86_64-conda-linux-gnu/sysroot/lib64"
CUDA = "toolchain/nvidia/cu13"
CXX = "toolchain/bin/x86_64-conda-linux-gnu-g++"


def workspace(toolchain: Path, inputs: Mapping[str, str]) -> Path:
    # Line tables record the working folder, so its name is fixed too. TMPDIR is the builder's alone.
    folder = Path(tempfile.gettempdir(), "nvcc")
    (folder / "stages").mkdir(parents=True)
    links: dict[str, str | Path] = {
        **inputs,
        "toolchain": toolchain,
        LOADER: toolchain / GLIBC / "ld-linux-x86-64.so.2",
        SHELL: toolchain / "bin/bash",
    }
    for name, target in links.items():
        (folder / name).symlink_to(target)
    return folder


def run(folder: Path, command: Sequence[str]) -> None:
    environment = {
        "PATH": "toolchain/bin",
        "LD_LIBRARY_PATH": f"toolchain/{GLIBC}:toolchain/lib",
        "TMPDIR": "stages",
        "LC_ALL": "C",
        "SOURCE_DATE_EPOCH": "0",
    }
    if subprocess.run(command, cwd=folder, env=environment).returncode:
        raise KilnError(f"the compiler failed; its messages are above. The command: {shlex.join(command)}")
