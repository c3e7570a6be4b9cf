"""A copy of the flake for Nix to read, with its git revision."""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from kiln.build import places
from kiln.build.setup import apt
from kiln.system import files, programs
from kiln.system.progress import say

# What an image is built from. hatch_build.py puts the same into kiln's wheel.
IMAGE_SOURCES = ("flake.nix", "flake.lock", "nix", "overlays", "patches", "kernels", "targets")


def _git(root: Path, *arguments: str) -> programs.Finished:
    if not shutil.which("git"):
        apt.install("git", elsewhere="git is missing; install it")
    return programs.run(["git", "-C", root, *arguments], timeout=None)


def files_in(root: Path, *options: str) -> list[str]:
    """Those that git tracks, or that these options of `git ls-files` choose."""
    names = _git(root, "ls-files", "-z", *options).require(f"cannot list the files of {root}").stdout
    return sorted({os.fsdecode(name) for name in names.split(b"\0") if name})


def name_untracked(root: Path, *parts: str) -> None:
    names = files_in(root, "--others", "--exclude-standard", "--", *parts)
    if names := [name for name in names if not (name.startswith("result") and (root / name).is_symlink())]:
        more = f" and {len(names) - 10} more" if len(names) > 10 else ""
        say(f"left out until you `git add` them: {', '.join(names[:10])}{more}")


def in_git(root: Path) -> bool:
    return _git(root, "rev-parse", "--show-toplevel").ok or (root / ".git").exists()


def revision(root: Path) -> dict[str, Any]:
    """The revision is None before the first commit."""
    status = _git(root, "status", "--porcelain", "--untracked-files=no", "--", ".")
    head = _git(root, "rev-parse", "--verify", "--quiet", "HEAD").output.strip()
    return {"revision": head or None, "dirty": bool(status.require(f"cannot read {root}").stdout) or not head}


def copy_checkout(root: Path, copy: Path, *parts: str) -> None:
    """Copy what git tracks, and name what it does not in these parts, or in any."""
    copy.mkdir()
    for name in files_in(root):
        if (root / name).is_symlink() or (root / name).is_file():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(root / name, copy / name, follow_symlinks=False)
    name_untracked(root, *parts)
    (copy / "revision.json").write_text(json.dumps(revision(root)))


def copy_flake(root: Path, copy: Path) -> None:
    if (root / ".git").exists():
        copy_checkout(root, copy, *IMAGE_SOURCES, "src", "tests")
        return
    shutil.copytree(root, copy, ignore=shutil.ignore_patterns("__pycache__", ".*", "result", "result-*"))
    for folder, _, _ in os.walk(copy):  # those of the Nix store are read-only
        Path(folder).chmod(0o755)
    if not (copy / "src").exists():  # an installed kiln, whose source is the package itself
        for package in ("kiln", "kiln_vllm"):
            unwanted = shutil.ignore_patterns("__pycache__", "flake")
            shutil.copytree(places.PACKAGE.with_name(package), copy / "src" / package, ignore=unwanted)
    if not (copy / "revision.json").exists():
        (copy / "revision.json").write_text(json.dumps({"revision": None, "dirty": True}))


@contextmanager
def staged() -> Iterator[Path]:
    """Nix 2.8 drops the revision of a dirty tree, and an installed kiln has no tree: a copy serves both."""
    with files.scratch() as scratch:
        copy = scratch.resolve() / "source"
        copy_flake(places.flake(), copy)
        yield copy
