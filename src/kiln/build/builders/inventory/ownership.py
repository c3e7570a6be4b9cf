"""Hold that each file of the base layers comes from a package."""

import importlib.util
import sys
from collections.abc import Collection, Mapping

from kiln.errors import KilnError


def _source(path: str) -> str:
    """Bytecode belongs with what it was compiled from."""
    is_bytecode = "/__pycache__/" in path and path.endswith(f".{sys.implementation.cache_tag}.pyc")
    return importlib.util.source_from_cache(path) if is_bytecode else path


def of_system(files: Mapping[str, str], packages: Mapping[str, Mapping[str, str]]) -> dict[str, str]:
    """Each file's conda package. Both mappings go from a path to its sha256, and `packages` by name."""
    by_path = {path: name for name, hashes in packages.items() for path in hashes}
    # glibc is copied out of the compiler's sysroot, so those files are known by their contents.
    by_hash = {sha256: name for name, hashes in packages.items() for sha256 in hashes.values()}
    found = {path: by_path.get(path) or by_hash.get(sha256) for path, sha256 in files.items()}
    return {path: owner for path, owner in found.items() if owner}


def check(layer: str, files: Mapping[str, str], owned: Collection[str]) -> None:
    """Links hold no code, and kiln itself writes the settings in /etc."""
    strays = [
        f"/{path}"
        for path, contents in files.items()
        if not (
            path in owned or _source(path) in owned or contents.startswith("-> ") or path.startswith("etc/")
        )
    ]
    if strays:
        raise KilnError(
            f"no package owns {len(strays)} of the files in the layer {layer}, so the SBOM would miss them: "
            f"{', '.join(strays[:10])}. Pin a package that holds them, or add them with `extraLayers`"
        )
