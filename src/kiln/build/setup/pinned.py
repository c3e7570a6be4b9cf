"""Get the file that a pin names: from its index, or from where a local one was put."""

import atexit
import shutil
from collections.abc import Iterable
from functools import cache
from pathlib import Path

from kiln.build import places
from kiln.build.pins import conda, local
from kiln.build.pins.lockfile import Pin
from kiln.build.pins.pypi import Indexes
from kiln.build.setup import nix, venv
from kiln.errors import KilnError
from kiln.system import files
from kiln.system.progress import say


@cache
def indexes() -> Indexes:
    """The package indexes, as the pip of kiln's own environment sees them."""
    opened = Indexes(venv.python("cli"))
    atexit.register(opened.close)
    return opened


def _place(pin: Pin) -> Path:
    """Local files lie apart, because `kiln clean` must not take what cannot be downloaded again."""
    return places.cache() / ("local" if pin.local else "files") / pin.sha256 / pin.file


def keep(pin: Pin, file: Path) -> Path:
    """Copy a local pin's file into the cache, so that a later build of it cannot replace this one."""
    if not _place(pin).exists():
        _place(pin).parent.mkdir(parents=True, exist_ok=True)
        with file.open("rb") as source, files.replacing(_place(pin)) as copy:
            shutil.copyfileobj(source, copy)
    return _place(pin)


def _at_hand(pin: Pin) -> Path | None:
    if _place(pin).exists():
        return _place(pin)
    return nix.fixed_path(pin.sha256, pin.file)


def listed(pins: Iterable[Pin]) -> str:
    return "\n".join(
        f"  {pin.file}, sha256 {pin.sha256}" + (f", the source at {pin.commit}" if pin.commit else "")
        for pin in pins
    )


def require_local(pins: Iterable[Pin], projects: Iterable[Path] = ()) -> None:
    """Name every local file that this machine lacks. One that lies in a project's folder is taken."""
    missing = [pin for pin in pins if pin.local and not _at_hand(pin)]
    for project in projects:
        for pin in missing:
            for file in project.rglob(pin.file):
                if file.is_file() and local.sha256(file) == pin.sha256:
                    keep(pin, file)
    if missing := [pin for pin in missing if not _place(pin).exists()]:
        raise KilnError(
            f"these pinned files are on no index, and this machine does not have them:\n{listed(missing)}\n"
            "The machine that locked them keeps them in ~/.cache/kiln/local. "
            "Copy them here, and run `kiln setup FILE...`"
        )


def fetch(pin: Pin, folder: Path) -> Path:
    """Leave the pin's file in `folder`, or nothing if its bytes are not the pinned ones."""
    target = folder / pin.file
    require_local([pin])
    if source := _at_hand(pin) if pin.local or _place(pin).exists() else None:
        shutil.copyfile(source, target)
    elif pin.kind == "conda":
        conda.download(pin, target)
    else:
        indexes().download(pin, target)
    if (found := local.sha256(target)) != pin.sha256:
        target.unlink()
        mend = (
            f"Delete {source}, which is damaged."
            if source
            else "Either the pin was edited (restore it from git) or the mirror serves another file."
        )
        raise KilnError(
            f"{pin.file} has the wrong hash: nix/locks pins sha256 {pin.sha256}, but the "
            f"{'copy' if source else 'download'} has {found}.\n{mend}"
        )
    return target


def path(pin: Pin) -> Path:
    """The pin's file, to read: in the Nix store if it is there, or else downloaded once to the cache."""
    require_local([pin])
    if found := _at_hand(pin):
        return found
    with files.new_folder(_place(pin).parent, replace=True) as folder:
        say(f"downloading {pin.file}")
        fetch(pin, folder)
    return _place(pin)


def under_its_name(pin: Pin) -> Path:
    """As `path`, for a program that parses the name: in the store, that has a hash in front."""
    found = path(pin)
    return found if found.name == pin.file else keep(pin, found)
