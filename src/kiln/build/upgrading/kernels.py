"""Make the default target's list of kernels, by serving its images on hollow GPUs."""

import hashlib
import json
import shutil
from collections.abc import Sequence
from itertools import product
from pathlib import Path

from kiln.build import flake, places
from kiln.build.pins import lockfile
from kiln.build.setup import podman
from kiln.errors import KilnError
from kiln.formats.target import DEFAULT
from kiln.system import files, programs, textfile
from kiln.system.progress import Steps
from kiln_vllm.jit import kernel_list

LIST = f"targets/{DEFAULT}.kernels.json"
ARMS, RANKS = ("default", "control"), (4, 1)


def _read(path: Path) -> tuple[dict[str, str], list[kernel_list.Variant]]:
    return kernel_list.parse(textfile.read_bytes(path), str(path))


def _pinned() -> dict[str, lockfile.Pin]:
    return {pin.name: pin for pin in lockfile.read(places.locks() / "wheels.json") if pin.kind == "wheel"}


def is_current() -> bool:
    pins = _pinned()
    return all(pins[name].version == version for name, version in _read(places.flake() / LIST)[0].items())


def _images(arms: Sequence[str], work: Path) -> tuple[list[Path], set[str]]:
    """Each arm's image with the listed kernels that still compile, and the labels of those that do not."""
    podman.install()
    partial = not is_current() or _pinned()["vllm"].local
    with flake.opened() as source:
        overlay = f"_: prev: {{ precompile = prev.precompile // {{ partial = {json.dumps(partial)}; }}; }}"
        derivations = [source.derivation(arms[0], "precompiled.compiled", overlay=overlay)]
        derivations += [source.derivation(arm, overlay=overlay) for arm in arms]
        compiled, *images = source.realise(derivations, work / "built")
    return images, set(json.loads((compiled / "failed.json").read_bytes()))


def _serve(image: Path, ranks: int, work: Path) -> None:
    """Add to work/out/list.json what this image's server loads or compiles."""
    runtime = podman.Podman()
    options = [
        *runtime.run_options,
        "--network=none",
        "--user=0",
        "--shm-size=2g",
        "--security-opt=label=disable",
    ]
    options += [f"--volume={work / 'out'}:/out", f"--volume={work / 'cache'}:/cache"]
    listing = ["kiln-hollow-gpu", "/cache/hollow", str(ranks), "kiln-list-kernels", "/out/list.json", "MODEL"]
    command = [*runtime.command, "run", "--rm", *options, runtime.load(image), *listing]
    if not programs.run(command, timeout=None, output="stderr").ok:
        raise KilnError(
            f"the server failed on {ranks} hollow GPUs, and would on real ones unless the fault is in "
            f"src/kiln_vllm/hollow_gpu. Its log is {work / 'cache/kiln-list-kernels.log'}"
        )


def relist(arms: Sequence[str] = ARMS, ranks: Sequence[int] = RANKS) -> dict[str, list[str]]:
    """Keep the variants that still compile, and add those in use. Returns the labels added and dropped.

    A run that has ended is not repeated if a later one fails, and the list is written only after the last.
    """
    path = places.flake() / LIST
    text, pins = textfile.read_bytes(path), _pinned()
    made_with, old = _read(path)
    key = hashlib.sha256(text + repr((places.flake(), pins)).encode()).hexdigest()[:12]
    work = places.cache() / "kernel-lists" / key
    for name in ("out", "cache"):
        (work / name).mkdir(parents=True, exist_ok=True)
    images, failed = _images(arms, work)
    if not (draft := work / "out/list.json").exists():
        kept = [each for each in old if each.label not in failed]
        files.write(draft, kernel_list.write({name: pins[name].version for name in made_with}, kept))
    steps = Steps(len(arms) * len(ranks))
    for (arm, image), count in product(zip(arms, images, strict=True), ranks):
        steps.begin(f"listing the kernels of {arm} at tensor-parallel size {count}")
        if not (done := work / f"{image.name}-{count}.done").exists():
            _serve(image, count, work)
            done.touch()
    if textfile.read_bytes(path) != text:
        raise KilnError(f"{LIST} was edited while kiln listed kernels; run the command again")
    files.write(path, draft.read_bytes())
    shutil.rmtree(work)
    before, after = ({each.label for each in variants} for variants in (old, _read(path)[1]))
    return {"added": sorted(after - before), "dropped": sorted(before - after)}
