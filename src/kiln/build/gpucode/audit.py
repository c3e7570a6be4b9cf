"""What the record says of the GPU code: the Marlin hash, and what is left to the driver's PTX compiler."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from kiln.build.gpucode.library import HOPPER, Library, hash_lines, scan
from kiln.build.gpucode.listing import inventory, libraries
from kiln.errors import KilnError

# The first Linux driver of each major version runs machine code from all of its minor versions.
_FIRST_DRIVER = {12: "525.60.13", 13: "580.65.06"}

# Marlin's first two template arguments are vLLM's numbers for the activation and weight types.
_TYPED_KERNEL = re.compile(r"_ZN\d+(marlin|marlin_moe_wna16)6MarlinILl(\d+)ELl(\d+)E")
_FLOAT16, _BFLOAT16, _FLOAT4 = "1125899906910725", "1125899906909960", "562949953487106"


def summary(listing: Any) -> dict[str, Any]:
    """The `marlin` and `gpu_code` keys of record.json."""
    found, arch = libraries(listing), listing.get("arch", HOPPER)
    major = max((library["cuda_major"] or 0 for library in found.values()), default=0)
    return {
        "marlin": _marlin(found, arch),
        "gpu_code": {
            "arch": arch,
            "libraries": [
                {
                    "path": path,
                    "sha256": library["sha256"],
                    "machine_code": library["machine_code"],
                    "ptx": library["ptx"],
                    "kernels": len(library["kernels"]),
                }
                for path, library in found.items()
            ],
            "needs_ptx": [_ptx_row(path, names, found) for path, names in needs_ptx(found, arch).items()],
            "oldest_driver": {"cuda": f"{major}.0" if major else None, "version": _FIRST_DRIVER.get(major)},
        },
    }


def marlin_of(files: Mapping[str, Path], arch: str = HOPPER) -> dict[str, Any]:
    """The `marlin` key of record.json, from local copies of the libraries, keyed by path in the image."""
    return _marlin(libraries(inventory({path: scan(file, arch) for path, file in files.items()})), arch)


def needs_ptx(found: Mapping[str, Library], arch: str = HOPPER) -> dict[str, list[str]]:
    """Each library's kernels that a model could reach, and the driver would have to compile."""
    compiled = {name for library in found.values() for name in library["kernels"] if _is_marlin(name)}
    # The patch that keeps PTX out of reach acts only on Hopper.
    types = {kind for name in compiled if arch == HOPPER and (kind := _types(name))}
    left = {
        path: [name for name in library["needs_ptx"] if not _out_of_reach(name, compiled, types)]
        for path, library in found.items()
    }
    return {path: names for path, names in left.items() if names}


def require_marlin(listing: Any) -> None:
    """Fail unless all Marlin code that can run on Hopper is machine code in the image."""
    found = libraries(listing)
    for path, names in needs_ptx(found).items():
        if marlin := [name for name in names if _is_marlin(name)]:
            raise KilnError(
                f"{path} leaves {len(marlin)} Marlin kernels to the driver's PTX compiler on {HOPPER}, "
                f"such as {marlin[0]}. The image would not fix the code that runs. Keep bfloat16_fe2m1f in "
                "marlin.types and an sm_90 -gencode in marlin.flags; a new upstream source file goes in "
                "nix/nvcc/marlin.nix."
            )
    if not _marlin(found, HOPPER)["kernels"]:
        raise KilnError(f"the image holds no Marlin machine code for {HOPPER}")


def _is_marlin(name: str) -> bool:
    return "marlin" in name.lower()


def _types(name: str) -> tuple[str, ...] | None:
    match = _TYPED_KERNEL.match(name)
    return match.groups() if match else None


def _out_of_reach(name: str, compiled: set[str], types: set[tuple[str, ...]]) -> bool:
    """Whether the Marlin patch keeps this PTX from being loaded, by using our copy or refusing the type."""
    if ("marlin_moe_wna16", _BFLOAT16, _FLOAT4) not in types:
        return False
    # MarlinDefault only marks "no kernel found". It is never launched.
    if name in compiled or "13MarlinDefault" in name:
        return True
    kind = _types(name)
    return kind is not None and kind not in types and (kind[0] == "marlin_moe_wna16" or kind[1] == _FLOAT16)


def _marlin(found: Mapping[str, Library], arch: str) -> dict[str, Any]:
    lines = {
        path: [f"{name} {digest}" for name, digest in library["kernels"].items() if _is_marlin(name)]
        for path, library in found.items()
    }
    return {
        "sha256": hash_lines(line for own in lines.values() for line in own),
        "arch": arch,
        "kernels": sum(map(len, lines.values())),
        "libraries": [
            {"path": path, "sha256": found[path]["sha256"], "kernels": len(own)}
            for path, own in lines.items()
            if own
        ],
    }


def _ptx_row(path: str, names: list[str], found: Mapping[str, Library]) -> dict[str, Any]:
    major, minor = max(tuple(map(int, found[path]["needs_ptx"][name].split("."))) for name in names)
    # PTX 9.N came with CUDA 13.N, and every CUDA 13 driver compiles older PTX.
    cuda = f"{major + 4}.{minor}" if major >= 9 else "13.0"
    return {"path": path, "kernels": len(names), "ptx_version": f"{major}.{minor}", "cuda": cuda}
