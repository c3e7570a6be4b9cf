"""Two layers with only the files of site-packages that the patches change.

The HTTP server's files are about half, and few patches touch both halves, so apart they halve what an edit
sends. Their layer is the folder `api`, and goes on top, where the other's whiteouts cannot hide it.
"""

import functools
import hashlib
import importlib.util
import os
import tarfile
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any

from kiln.build.builders.layer import Layer, writing
from kiln.build.builders.places import SITE_PACKAGES
from kiln.build.patching.apply import apply_series
from kiln.build.patching.model import EXECUTABLE, LINK, Changed, PatchError, is_compiled
from kiln.build.patching.parse import parse
from kiln.build.patching.pinned import Pinned

_API = ("vllm/entrypoints/", "vllm/parser/", "vllm/renderers/", "vllm/tool_parsers/")


def build(spec: dict[str, Any], out: Path) -> None:
    series = [(patch["name"], Path(patch["path"]).read_bytes()) for patch in spec["patches"]]
    for name, data in series:
        for change in parse(name, data).files:
            if problem := _out_of_reach(change.path, spec) or _out_of_reach(change.source or "", spec):
                raise PatchError(f"{name} changes {problem}")
    pinned = Pinned({wheel["name"]: functools.partial(Path, wheel["path"]) for wheel in spec["wheels"]})
    changed = apply_series(series, pinned.read, lambda path: not is_compiled(path))
    with writing("patches", out) as layer, writing("patches-api", out / "api") as api:
        for path in sorted(set(_hidden(changed, pinned))):
            _white_out(layer, f"{SITE_PACKAGES}/{path}")
        for path, file in changed.items():
            if file and (
                parent := next((p for p in PurePosixPath(path).parents if changed.get(str(p))), None)
            ):
                raise PatchError(f"{path} lies below {parent}, which is not a folder")
            into = api if path.startswith(_API) else layer
            if file and file.mode == LINK:
                into.link(f"{SITE_PACKAGES}/{path}", os.fsdecode(file.data))
            elif file:
                into.file(f"{SITE_PACKAGES}/{path}", file.data, file.mode == EXECUTABLE)
        api.facts["omitted"] = not api.files
        layer.facts["patches"] = [
            {"name": name, "sha256": hashlib.sha256(text).hexdigest()} for name, text in series
        ]


def _out_of_reach(path: str, spec: dict[str, Any]) -> str | None:
    """Why a change to this file would not reach the code that runs, or the record."""
    if is_compiled(path) and not spec["compileCsrc"]:
        return f"{path}, which has to be compiled; add `compileCsrc = true;` to the overlay"
    if path.startswith("flashinfer/data/") and spec["precompiledFlashinfer"]:
        return (
            f"{path}, which the precompiled FlashInfer modules would not follow; add "
            "`flashinferModules = [ ];` to the overlay, and FlashInfer compiles them at start-up"
        )
    if path.startswith("vllm/") and path.endswith(".so"):
        return f"the library {path}, whose hashes the record takes from the wheel; patch its source"
    return None


def _hidden(changed: Changed, pinned: Pinned) -> Iterator[str]:
    """What to remove from the layers below. A folder left empty would still import, as a namespace."""
    present = [path for path, file in changed.items() if file]

    @functools.cache
    def is_emptied(folder: str) -> bool:
        refilled = any(path.startswith(f"{folder}/") for path in present)
        return not refilled and all(path in changed for path in pinned.under(folder))

    for path, file in changed.items():
        if file is None and pinned.read(path):
            folders = [str(parent) for parent in PurePosixPath(path).parents][:-1]
            if emptied := [folder for folder in folders if is_emptied(folder)]:
                # A file of the folder's name replaces it with no whiteout.
                yield from {emptied[-1]} - set(present)
                continue
            yield path
            if path.endswith(".py"):
                yield importlib.util.cache_from_source(path)


def _white_out(layer: Layer, path: str) -> None:
    folder, _, name = path.rpartition("/")
    # Not layer.file, which would compile a whiteout that ends in .py.
    layer._header(f"{folder}/.wh.{name}", tarfile.REGTYPE, 0o644)
