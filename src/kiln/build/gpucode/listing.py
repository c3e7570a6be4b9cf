"""kernels.json: every kernel that vLLM's and kiln's libraries hold for the target's GPU."""

import re
from collections.abc import Mapping
from typing import Any

from kiln.build.gpucode.library import HOPPER, Library
from kiln.errors import KilnError
from kiln.formats.schema import check_version

SCHEMA = 1

PRECOMPILED = "usr/share/kiln/precompiled.zip"
"""Where an image keeps the kernels that would otherwise be compiled at start-up."""

_COVERED = re.compile(
    rf"(^|/)(site-packages/(vllm|kiln_kernels|flashinfer/data/aot)/.+\.so|{re.escape(PRECOMPILED)})$"
)


def covers(path: str) -> bool:
    """Whether a file of the image is one of the libraries that the record describes."""
    return _COVERED.search(path) is not None


def inventory(scans: Mapping[str, Library | None], arch: str = HOPPER) -> dict[str, Any]:
    """The contents of kernels.json, from each covered path's scan."""
    found = {"/" + path.removeprefix("./").lstrip("/"): scan for path, scan in scans.items() if scan}
    return {"schema": SCHEMA, "arch": arch, "libraries": dict(sorted(found.items()))}


def libraries(listing: Any) -> dict[str, Library]:
    found = None
    if isinstance(listing, dict) and "schema" in listing:
        check_version(listing["schema"], SCHEMA, "kernels.json")
        found = listing.get("libraries")
    if not isinstance(found, dict) or not all(
        isinstance(library, dict) and isinstance(library.get("kernels"), dict) for library in found.values()
    ):
        raise KilnError("kernels.json is not a list of kernels that kiln wrote")
    return found


def changed_kernels(old: Any, new: Any) -> dict[str, dict[str, list[str]]]:
    """For each library whose kernels differ, the names added, removed and changed."""
    before, after = ({path: lib["kernels"] for path, lib in libraries(side).items()} for side in (old, new))
    changes = {}
    for path in sorted(before.keys() | after.keys()):
        was, now = before.get(path, {}), after.get(path, {})
        if was != now:
            changes[path] = {
                "added": sorted(now.keys() - was.keys()),
                "removed": sorted(was.keys() - now.keys()),
                "changed": sorted(name for name in was.keys() & now.keys() if was[name] != now[name]),
            }
    return changes
