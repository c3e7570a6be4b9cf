"""Python environments from nix/locks/host. Standard library only: ./kiln uses this first."""

import hashlib
import importlib.util
import os
import sys
from pathlib import Path

from kiln.build import places
from kiln.build.setup import apt
from kiln.errors import KilnError
from kiln.system import locks, programs
from kiln.system.progress import say


def _create(folder: Path, requirements: Path) -> None:
    if not importlib.util.find_spec("ensurepip"):
        apt.install(
            "python3-venv", elsewhere="this Python cannot make a virtual environment; install its venv module"
        )
    say(f"installing the Python packages of {requirements.name}")
    # pip keeps the site's index, proxy and certificates, but nothing that chooses files or their place.
    env = {**os.environ, "PIP_CONSTRAINT": os.devnull, "PIP_FIND_LINKS": str(folder), "PIP_USER": "0"}
    env.pop("PYTHONPATH", None)
    pip = [str(folder / "bin/python"), "-m", "pip", "--disable-pip-version-check", "install", "-qq"]
    pip += ["--require-hashes", "--no-deps", "--only-binary=:all:", "--requirement", str(requirements)]
    for command in ([sys.executable, "-m", "venv", "--clear", str(folder)], pip):
        done = programs.run(command, env=env, timeout=None)
        if not done.ok:
            raise KilnError(
                f"cannot install kiln's Python packages:\n{(done.errors or done.output).strip()}\n"
                "check the disk, and that pip reaches its package index (`pip config debug`)"
            )


def folder_of(name: str) -> Path:
    pins = (places.locks() / "host" / f"{name}.txt").read_bytes().partition(b"\n")[2]  # less the request
    key = hashlib.sha256(pins + f"{sys.base_prefix} {sys.version}".encode()).hexdigest()
    return places.cache() / "python" / f"{name}-{key[:12]}"


def python(name: str) -> Path:
    """The interpreter of the environment that nix/locks/host/NAME.txt pins, made on first use."""
    folder = folder_of(name)
    if not (folder / "complete").exists():
        with locks.held(folder.parent / f".{name}.lock", "installing its Python packages", timeout=None):
            if not (folder / "complete").exists():
                _create(folder, places.locks() / "host" / f"{name}.txt")
                (folder / "complete").touch()
    return folder / "bin/python"
