"""The series and the pinned files that a checkout's flake names."""

import functools
from pathlib import Path

from kiln.build import flake, places
from kiln.build.patching.pinned import Find, Pinned
from kiln.build.pins import local, lockfile
from kiln.build.setup.pinned import path
from kiln.errors import KilnError
from kiln.formats.target import DEFAULT


def series(target: str = DEFAULT) -> dict[str, list[Path]]:
    """Each arm's patch files. Control is first, since most patches are written against its order."""
    with flake.opened() as opened:
        stored = opened.of_each_arm("map toString arm.patches", target)
    order = sorted(stored, key=lambda arm: (arm != "control", arm != "default"))
    # Nix names each in its own copy of the flake, which is /nix/store/HASH-source.
    return {arm: [places.flake().joinpath(*Path(file).parts[4:]) for file in stored[arm]] for arm in order}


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
        local.require_whole(wheel)
        found["wheel"]["vllm"] = functools.partial(Path, wheel)
    return Pinned(found["wheel"], found["sdist"].get("vllm"))
