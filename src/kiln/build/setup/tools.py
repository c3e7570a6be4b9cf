"""Pinned host programs, such as crane and cosign. They need no Nix."""

import hashlib
import shlex
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from kiln.build import places
from kiln.build.pins import lockfile
from kiln.build.pins.lockfile import Pin
from kiln.system import files, locks, programs
from kiln.system.progress import say

_LOADER = Path("/lib64/ld-linux-x86-64.so.2")
_GLIBC = "sysroot_linux-64"


def _folder(name: str, pins: Sequence[Pin]) -> Path:
    key = hashlib.sha256("".join(pin.sha256 for pin in pins).encode()).hexdigest()[:12]
    return places.cache() / "tools" / f"{name}-{key}"


def _pins(program: str, folder: Path | None = None) -> list[Pin]:
    if program == "glibc":
        return [pin for pin in lockfile.read(places.locks() / "system.json") if pin.name == _GLIBC]
    return lockfile.read((folder or places.locks()) / "tools" / f"{program}.json")


def folders() -> list[Path]:
    """Where this kiln's programs are, or would be once they were used."""
    names = ["glibc", *(path.stem for path in (places.locks() / "tools").glob("*.json"))]
    return [_folder(name, _pins(name)) for name in names]


def _install(name: str, pins: Sequence[Pin]) -> Path:
    folder = _folder(name, pins)
    if folder.exists():
        return folder
    # Imported here because rattler takes longer to load than a rollback takes to run.
    from kiln.build.pins import prefix
    from kiln.build.setup import pinned

    with locks.held(folder.parent / f".{name}.lock", f"installing {name}", timeout=None):
        if not folder.exists():
            say(f"installing {name}")
            with files.scratch() as scratch, files.new_folder(folder) as unpacked:
                prefix.install([pinned.fetch(pin, scratch) for pin in pins], unpacked, runs_at=folder)
    return folder


@cache
def _host_loads_them() -> bool:
    """NixOS has no loader where other Linux programs look for one, or a stub that only says so."""
    try:
        return programs.run([_LOADER, "--verify", _LOADER], timeout=None).status != 127
    except programs.CannotRun:
        return False


def installed(program: str, folder: Path | None = None) -> Path:
    """The file of a program from the [tools] table of wanted.toml, installed on first use."""
    return _install(program, _pins(program, folder)) / "bin" / program


def loader() -> Path:
    """The dynamic loader of the image's glibc."""
    return _install("glibc", _pins("glibc")) / "x86_64-conda-linux-gnu/sysroot/lib64" / _LOADER.name


def find(program: str, folder: Path | None = None) -> Path:
    """What to run for a pinned program: its file, or a script that starts it with the image's glibc."""
    file = installed(program, folder)
    if _host_loads_them():
        return file
    with file.open("rb") as stream:
        if bytes(_LOADER) not in stream.read(1 << 16):  # it is static
            return file
    glibc = loader().parent
    start = [glibc / _LOADER.name, "--library-path", f"{glibc}:{file.parents[1]}/lib", file]
    script = file.parents[1] / glibc.parents[2].name / program
    if not script.exists():
        with files.new_folder(script.parent, replace=True) as fresh:
            (fresh / program).write_text(f'#!/bin/sh\nexec {shlex.join(map(str, start))} "$@"\n')
            (fresh / program).chmod(0o755)
    return script
