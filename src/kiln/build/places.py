"""Where kiln keeps things on the host."""

import os
from pathlib import Path

PACKAGE = Path(__file__).resolve().parents[1]


def flake() -> Path:
    """The folder with flake.nix: the checkout, or the copy that an installed kiln carries."""
    installed = PACKAGE / "flake"
    return installed if installed.is_dir() else PACKAGE.parents[1]


def is_checkout(root: Path | None = None) -> bool:
    """Whether kiln may change its own files. `nix run` starts it from the Nix store, where nothing may."""
    root = root or flake()
    return (root / "pyproject.toml").exists() and not root.is_relative_to("/nix/store")


def locks() -> Path:
    return flake() / "nix" / "locks"


def cache() -> Path:
    """Pinned programs, Nix garbage-collector roots and downloads in progress."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "kiln"
    folder = Path(os.environ.get("KILN_CACHE") or default).absolute()
    folder.mkdir(parents=True, exist_ok=True)
    return folder
