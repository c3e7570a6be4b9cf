"""What an upgrade has done so far, and the files as they were before it. Both lie in .upgrade/."""

import hashlib
import json
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path

from kiln.build.locking.move import Change
from kiln.build.patching import folder
from kiln.build.patching.model import File
from kiln.errors import KilnError
from kiln.formats import schema
from kiln.system import files, locks, textfile

SCHEMA = 1
FOLDER = ".upgrade"
# What an upgrade writes, and where its user mends a conflict.
_PARTS = ("kernels", "nix/locks", "overlays", "patches", "src/kiln_vllm", "targets")
_TRANSIENT = re.compile(r"/(__pycache__/|\.)")


@dataclass
class Progress:
    old: str
    asked: str  # a version, or a wheel
    source: str | None
    locked: bool = False
    kernels: dict[str, list[str]] | None = None  # what the new list gained and lost, once it is made
    finished: str | None = None  # a hash of the files as the upgrade left them
    pins: list[Change] = field(default_factory=list)


def _tree(root: Path) -> dict[str, File]:
    paths = (f"{part}/{path}" for part in _PARTS for path in folder.paths(root / part))
    return {path: file for path in paths if not _TRANSIENT.search(path) and (file := folder.read(root, path))}


class Journal:
    def __init__(self, root: Path) -> None:
        self.root, self.before = root, root / FOLDER / "before"
        self._file = self.before / "progress.json"

    def read(self) -> Progress | None:
        if not self._file.exists():
            return None
        found = schema.versioned(textfile.read_bytes(self._file), str(self._file), SCHEMA)
        try:
            return Progress(**found["progress"])
        except (KeyError, TypeError):
            raise KilnError(f"{self._file} is damaged; delete {self.before}, and undo with git") from None

    def write(self, progress: Progress, into: Path | None = None) -> None:
        document = {"schema": SCHEMA, "progress": asdict(progress)}
        files.write((into or self.before) / self._file.name, json.dumps(document))

    def begin(self, progress: Progress) -> None:
        with files.new_folder(self.before, replace=True) as copy:
            folder.write(copy, _tree(self.root))
            self.write(progress, copy)

    def stamp(self) -> str:
        return hashlib.sha256(repr(sorted(_tree(self.root).items())).encode()).hexdigest()

    def undo(self) -> tuple[list[str], Path]:
        """The paths that were put back, and the folder that keeps what they held."""
        if not (progress := self.read()):
            raise KilnError("this checkout has no upgrade to undo; revert its commit with git")
        if progress.finished not in (None, self.stamp()):
            raise KilnError(
                "files have changed since the upgrade ended, and undoing it would undo that; use git"
            )
        now, before = _tree(self.root), _tree(self.before)
        paths = sorted(path for path in now.keys() | before.keys() if now.get(path) != before.get(path))
        undone = self.root / FOLDER / f"undone-{self.stamp()[:8]}"
        with files.new_folder(undone, replace=True) as copy:
            folder.write(copy, {path: now.get(path) for path in paths})
        progress.finished, progress.locked = None, False  # so that an undo which is cut short can go on
        self.write(progress)
        for path in paths:
            (self.root / path).unlink(missing_ok=True)
            folder.write(self.root, {path: before.get(path)})
        shutil.rmtree(self.before)
        return paths, undone


@contextmanager
def opened(root: Path) -> Iterator[Journal]:
    with locks.held(root / FOLDER / "lock", "upgrading this checkout", timeout=0):
        files.write(root / FOLDER / ".gitignore", "*\n")
        yield Journal(root)
