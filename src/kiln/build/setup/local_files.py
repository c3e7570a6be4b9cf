"""Take the local files that another machine locked."""

from collections.abc import Sequence
from pathlib import Path

from kiln.build.locking import own_vllm
from kiln.build.pins import local, lockfile
from kiln.build.setup import pinned
from kiln.errors import KilnError
from kiln.system import files
from kiln.system.progress import say


def accept(paths: Sequence[Path], locks: Sequence[Path]) -> None:
    """Keep each file under the pin that has its hash. A folder is packed as `kiln lock` packs it."""
    pins = [pin for pin in lockfile.read_all(locks) if pin.local]
    for path in paths:
        with files.scratch() as scratch:
            file = path
            if path.is_dir():
                own_vllm.pack(path, file := scratch / "source.tar")
            digest = local.sha256(file)
            if not (matching := [pin for pin in pins if pin.sha256 == digest]):
                raise KilnError(
                    f"{path} has sha256 {digest}, which no local pin has. "
                    + (f"The pins are:\n{pinned.listed(pins)}" if pins else "To pin it, see `kiln lock`.")
                )
            for pin in matching:
                pinned.keep(pin, file)
                say(f"took {pin.file}")
