"""Put pinned files into the Nix store. This is the only step of a build that uses the network."""

import re
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from multiprocessing.pool import ThreadPool
from pathlib import Path

from kiln.build import places
from kiln.build.pins import lockfile
from kiln.build.pins.lockfile import Pin
from kiln.build.setup import nix, pinned, seed
from kiln.errors import KilnError
from kiln.system import locks as lock_files
from kiln.system.progress import Steps, say
from kiln.system.text import size

_PARALLEL_DOWNLOADS = 4


@contextmanager
def downloads() -> Iterator[Path]:
    """An empty folder, held by one kiln at a time. What a killed run left there is dropped."""
    folder = places.cache() / "downloads"
    with lock_files.held(places.cache() / "downloads.lock", "downloading", timeout=None):
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)


def _unbuilt(derivations: Sequence[str]) -> dict[str, str]:
    """The derivations whose outputs neither the store nor a binary cache has, with their names."""
    plan = nix.capture("nix-store", "--realise", "--dry-run", *derivations).errors
    return dict(re.findall(r"(?m)^\s+(/nix/store/\w+-(.+)\.drv)$", plan))


def _pins_among(unbuilt: Mapping[str, str], folders: Sequence[Path]) -> list[Pin]:
    """A wheel of one's own may have the name of a published one, so the hash must match too."""
    pins = {(pin.file, pin.sha256): pin for pin in lockfile.read_all(folders)}
    names = {file for file, _ in pins}
    named = {path: name for path, name in unbuilt.items() if name in names}
    hashes = nix.query(named, "--binding", "outputHash")
    return sorted(pins[key] for key in zip(named.values(), hashes, strict=True) if key in pins)


def _add_seed(locks: Path, scratch: Path) -> None:
    say("adding the seed")
    lock = lockfile.load(locks / "seed.json")
    pins = [pin for pin in lockfile.read(locks / "system.json") if pin.file in lock["wanted"]["files"]]
    folder = seed.assemble(pins, scratch)
    if (found := seed.nar_hash(folder)) != lock["sha256"]:
        raise KilnError(
            f"the seed has the wrong hash: seed.json pins {lock['sha256']}, but its packages give {found}. "
            "Restore nix/locks from git, or delete seed.json and run `kiln lock --sync`."
        )
    nix.run("nix-store", "--add-fixed", "--recursive", "sha256", folder)


def _add_pins(pins: list[Pin], scratch: Path) -> None:
    def add(pin: Pin) -> Pin:
        (folder := scratch / pin.sha256).mkdir(exist_ok=True)
        nix.run("nix-store", "--add-fixed", "sha256", file := pinned.fetch(pin, folder))
        file.unlink()
        return pin

    total = sum(pin.size for pin in pins)
    verb = "adding" if all(pin.local for pin in pins) else "downloading"
    say(f"{verb} {len(pins)} pinned files" + (f" ({size(total)})" if total else ""))
    steps = Steps(len(pins))
    # Unlike an executor, this pool does not wait for running downloads after a failure or Ctrl-C.
    with ThreadPool(_PARALLEL_DOWNLOADS) as pool:
        for pin in pool.imap_unordered(add, pins):
            steps.begin(f"added {pin.file}")


def provide(derivations: Sequence[str], locks: Sequence[Path]) -> None:
    """Add every pinned file that building these derivations needs and that Nix has no other way to get.

    `locks` holds kiln's folder of locks, and then that of a user's flake.
    """
    if not (unbuilt := _unbuilt(derivations)):
        return
    pins = _pins_among(unbuilt, locks)
    pinned.require_local(pins, [folder.parents[1] for folder in locks])
    nix.require_sandbox()
    if pins or seed.NAME in unbuilt.values():
        with downloads() as scratch:
            if seed.NAME in unbuilt.values():
                _add_seed(locks[0], scratch)
            if pins:
                _add_pins(pins, scratch)
