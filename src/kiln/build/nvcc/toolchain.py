"""gcc and nvcc, made to run in Nix's sandbox, which has no /lib64 and no /bin/sh.

Each program names its loader by an absolute path, and glibc's system(), through which nvcc runs its
stages, names the shell by one. Both are overwritten with relative paths, which `workspace` provides.
No byte moves, no privilege is needed, and no store path can reach the compiled code.
"""

import shutil
from pathlib import Path
from typing import Any

from rattler.package_streaming import extract

from kiln.build.nvcc.unpack import unpack
from kiln.build.nvcc.workspace import GLIBC, LOADER, SHELL
from kiln.errors import KilnError

_SYSTEM_LOADER = "/lib64/ld-linux-x86-64.so.2"
_CUDA = ("bin/", "include/", "nvvm/", "lib/libcudart.so")


def build(spec: dict[str, Any], out: Path) -> None:
    for package in spec["packages"]:
        extract(Path(package), out)
    shutil.rmtree(out / "info")  # each package's metadata, written over the last one's
    unpack(map(Path, spec["wheels"]), [f"nvidia/cu13/{folder}" for folder in _CUDA], out)
    # conda's specs would add its own prefix to every library's run path.
    for specs in out.glob("lib/gcc/*/*/specs"):
        specs.unlink()
    for path in out.rglob("*"):
        if {"bin", "libexec"} & set(path.relative_to(out).parts) and path.is_file() and not path.is_symlink():
            _rename(path, _SYSTEM_LOADER, LOADER)
    if not _rename((out / GLIBC / "libc.so.6").resolve(), "/bin/sh", SHELL):
        raise KilnError("the pinned glibc does not name /bin/sh, so nvcc cannot be given another shell")


def _rename(path: Path, old: str, new: str) -> bool:
    """Overwrite the first C string `old`. In a program, that is the loader's name, just after the header."""
    with path.open("rb") as file:
        head = file.read(4 << 20)
    offset = head.find(old.encode() + b"\0")
    if offset < 0 or not head.startswith(b"\x7fELF"):
        return False
    path.chmod(0o755)
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(new.encode().ljust(len(old), b"\0"))
    return True
