"""The series and the pinned files that a checkout's flake names."""

import functools
import json
from pathlib import Path

from kiln.build import flake, places
from kiln.build.patching.pinned import Find, Pinned
from kiln.build.pins import lockfile
from kiln.build.setup import nix
from kiln.build.setup.pinned import path
from kiln.errors import KilnError
from kiln.formats.target import DEFAULT


def series(target: str = DEFAULT) -> dict[str, list[Path]]:
    """Each arm's patch files. Control is first, since most patches are written against its order."""
    nix.ensure()
    with flake.opened() as opened:
        opened.require_target(target)
        arms = f"(lib.forTarget {json.dumps(target)}).arms"
        names = opened.evaluate("lib", f"lib: builtins.mapAttrs (_: arm: map baseNameOf arm.patches) {arms}")
    order = sorted(names, key=lambda arm: (arm != "control", arm != "default"))
    return {arm: [places.flake() / "patches" / name for name in names[arm]] for arm in order}


def pinned(locks: Path, wheel: Path | None = None) -> Pinned:
    """The files that a locks folder pins, each downloaded on first use. `wheel` stands in for vLLM's."""
    pins = lockfile.read(locks / "wheels.json")
    found: dict[str, dict[str, Find]] = {
        kind: {pin.name: functools.partial(path, pin) for pin in pins if pin.kind == kind}
        for kind in ("wheel", "sdist")
    }
    if "vllm" not in found["wheel"]:
        raise KilnError(f"{locks / 'wheels.json'} pins no vLLM wheel; run `kiln lock --sync`")
    if wheel:
        found["wheel"]["vllm"] = functools.partial(Path, wheel)
    return Pinned(found["wheel"], found["sdist"].get("vllm"))
