"""The seed: the one program in the store that no derivation built.

It is conda-forge's Python and the glibc that loads it, unpacked with no path rewritten.
"""

import shutil
from collections.abc import Sequence
from pathlib import Path

from rattler.package_streaming import extract

from kiln.build.pins.lockfile import Pin
from kiln.build.setup import nix, pinned

NAME = "kiln-seed"


def assemble(pins: Sequence[Pin], scratch: Path) -> Path:
    unpacked, seed = scratch / "unpacked", scratch / NAME
    for pin in pins:
        extract(pinned.fetch(pin, scratch), unpacked)
    unused = shutil.ignore_patterns("*.a", "pkgconfig", "cmake", "test", "idlelib", "ensurepip", "config-3*")
    shutil.copytree(unpacked / "lib", seed / "lib", symlinks=True, ignore=unused)
    shutil.copytree(unpacked / "x86_64-conda-linux-gnu/sysroot/lib64", seed / "glibc", symlinks=True)
    (seed / "bin").mkdir()
    shutil.copy(unpacked / "bin/python3", seed / "bin/python3")
    return seed


def nar_hash(folder: Path) -> str:
    nix.ensure()
    return nix.run("nix-hash", "--type", "sha256", folder).strip()
