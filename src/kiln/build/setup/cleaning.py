"""Free the disk that kiln has used, and nothing that is another program's or cannot be had again."""

import re
import shutil
import time
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from kiln.build import places
from kiln.build.setup import nix, podman, seed, store, tools, venv


@dataclass(frozen=True)
class Freed:
    store_paths: int
    store_bytes: int
    cache_folders: list[str]
    cache_bytes: int


def _query(paths: Collection[str], *what: str) -> set[str]:
    return set(nix.query(paths, *what))


def _kept_by(roots: Collection[str]) -> set[str]:
    derivations = _query(roots, "--deriver") - {"unknown-deriver"}
    return _query([*roots, *(path for path in derivations if Path(path).exists())], "--requisites")


def _is_staged_flake(path: Path) -> bool:
    return path.name.endswith("-source") and all((path / f).exists() for f in ("flake.nix", "revision.json"))


def _unused_in_store(everything: bool, also_dead: set[str]) -> set[str]:
    """Of the paths that no root keeps, those that kiln made. Each of its steps is run by the seed."""
    valid = set(nix.run("nix", "path-info", "--all").split())
    steps = _query([path for path in valid if path.endswith(f"-{seed.NAME}.drv")], "--referrers")
    ours = steps | _query(steps, "--references")
    ours |= _query([path for path in ours if path.endswith(".drv")], "--outputs") & valid
    ours |= {
        path for path in valid if _is_staged_flake(Path(path)) or path.endswith("-kiln-sandbox-probe.drv")
    }
    dead = set(nix.run("nix-store", "--gc", "--print-dead").split()) | also_dead
    unused = ours & dead
    if not everything:  # a root keeps an image's layers, but not the compiled parts that an edit reuses
        unused -= _query(steps - dead, "--requisites", "--include-outputs")
    others = _query(unused, "--referrers-closure") - unused
    return unused - _query(others, "--requisites", "--include-outputs")


def _unused_in_cache(everything: bool) -> list[Path]:
    cache = places.cache()
    current = {venv.folder_of("cli"), *([] if everything else [venv.folder_of("tests"), *tools.folders()])}
    installed = [path for kind in ("python", "tools") for path in sorted((cache / kind).glob("[!.]*"))]
    old = [path for path in installed if everything or re.search(r"-[0-9a-f]{12}$", path.name)]
    downloads = [
        cache / name for name in ("files", "kernel-lists", "uv", "vllm", *(["roots"] if everything else []))
    ]
    return [path for path in old + downloads if path.is_dir() and path not in current]


def _bytes_in(folder: Path) -> int:
    return sum(path.lstat().st_size for path in folder.rglob("*"))


def clean(*, everything: bool, dry_run: bool) -> Freed:
    """Keep the images that a link such as ./result names, and, but for `everything`, what rebuilds them."""
    with store.downloads():  # a file that is being added has no root yet
        folders = _unused_in_cache(everything)
        cache_bytes = sum(map(_bytes_in, folders))
        roots = [str(link.resolve()) for link in (places.cache() / "roots").glob("*") if link.exists()]
        for folder in [] if dry_run else folders:
            shutil.rmtree(folder)
        if (images := places.cache() / "podman").exists():
            cache_bytes += _bytes_in(images)
            folders.append(images)
            if not dry_run:  # only podman can remove files that belong to a container's users
                podman.Podman().drop_unused(time.time())
        paths: set[str] = set()
        if shutil.which("nix") and Path("/nix").exists():
            paths = _unused_in_store(everything, _kept_by(roots) if everything and dry_run else set())
        sizes = nix.query(paths, "--size")
        if paths and not dry_run:
            nix.run("nix-store", "--delete", *paths)
    return Freed(len(paths), sum(map(int, sizes)), list(map(str, folders)), cache_bytes)
