"""Which kernels differ between two images, and what to call them."""

import re
from typing import Any

from kiln.build import gpucode
from kiln.build.gpucode.listing import libraries

# A library compiled from a patched csrc/ has this ending, and takes operators over from its `.abi3.so`.
_PATCHED = re.compile(r"\.cpython-[\w-]+\.so$")
_NAME = re.compile(r"L?(\d+)")


def changed(old: Any, new: Any) -> dict[str, dict[str, list[str]]]:
    """As `gpucode.changed_kernels`, but a recompiled kernel is a change to the one that it replaces."""
    return gpucode.changed_kernels(_as_run(old), _as_run(new))


def readable(symbol: str) -> str:
    """A kernel's name in its source, without template arguments."""
    start = re.match(r"_ZN?", symbol)
    parts, at = [], start.end() if start else len(symbol)
    while length := _NAME.match(symbol, at):
        at = length.end() + int(length[1])
        parts.append(symbol[length.end() : at])
        if not symbol.startswith("_ZN"):
            break
    return "::".join(part for part in parts if not part.startswith(("_GLOBAL__N_", "_INTERNAL_"))) or symbol


def _as_run(listing: Any) -> Any:
    found = {path: dict(library["kernels"]) for path, library in libraries(listing).items()}
    for path in list(found):
        if (upstream := _PATCHED.sub(".abi3.so", path)) != path and upstream in found:
            names = {_portable(name): name for name in found[upstream]}
            found[upstream] |= {
                names.get(_portable(name), name): own for name, own in found.pop(path).items()
            }
    return {**listing, "libraries": {path: {"kernels": kernels} for path, kernels in found.items()}}


def _portable(symbol: str) -> str:
    """nvcc names an anonymous namespace for its file, between two hashes that differ from build to build."""
    if not (part := re.search(r"(\d+)(?=_GLOBAL__N_|_INTERNAL_)", symbol)):
        return symbol
    end = part.end() + int(part[1])
    file = re.sub(r"_[0-9a-f]{8}(_\d+)?", "", symbol[part.end() : end])
    return symbol[: part.start()] + file + _portable(symbol[end:])
