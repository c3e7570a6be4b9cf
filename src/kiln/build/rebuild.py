"""Build every derivation a second time, and compare."""

import os
import re
from multiprocessing.pool import ThreadPool
from pathlib import Path

from kiln.build import compare
from kiln.build.pins import lockfile
from kiln.build.setup import nix, seed
from kiln.errors import KilnError
from kiln.system.progress import say


def name(derivation: str) -> str:
    return Path(derivation).stem.partition("-")[2]


def steps(derivation: str, *locks: Path) -> list[str]:
    """The derivations behind one, bar the pins, each after those that it needs."""
    pinned = {seed.NAME, *(pin.file for pin in lockfile.read_all(locks))}
    closure = nix.query([derivation], "--requisites")
    return [path for path in closure if path.endswith(".drv") and name(path) not in pinned]


def again(derivation: str) -> None:
    """Raise, naming the first file that differs, unless a rebuild gives the same output."""
    output = Path(nix.run("nix-store", "--query", "--outputs", derivation).strip())
    cores = str((os.cpu_count() or 1) + 1)  # never the count of the first build
    try:
        nix.run("nix-store", "--realise", "--check", "--keep-failed", "--cores", cores, derivation)
    except KilnError as error:
        if not re.search("may not be deterministic", str(error)):
            raise
        second = output.with_name(f"{output.name}.check")
        raise KilnError(
            f"{name(derivation)} is not reproducible: {compare.trees(output, second)}.\n"
            f"Compare {output} with {second}."
        ) from None


def all_again(derivations: list[str]) -> None:
    """Results are taken in order, so a failure names the earliest step that differs."""
    say(f"building {len(derivations)} steps again")
    umask = os.umask(0o077)
    try:
        with ThreadPool(nix.jobs()) as pool:
            for number, _ in enumerate(pool.imap(again, derivations)):
                say(f"[{number + 1}/{len(derivations)}] {name(derivations[number])} is the same")
    finally:
        os.umask(umask)
