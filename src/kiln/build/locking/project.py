"""Whose locks are moved: those of kiln's checkout, or those that a user's flake lays over them."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kiln.build.pins import lockfile, wanted
from kiln.build.pins.lockfile import Pin


@dataclass(frozen=True)
class Project:
    root: Path  # a local wheel's path in wanted.toml starts here
    locks: Path
    kiln: Path | None = None  # under a user's flake: the root of the kiln that it builds on

    def wanted(self) -> dict[str, Any]:
        own = self.locks / "wanted.toml"
        if self.kiln:
            return wanted.load_over(wanted.load(self.kiln / "nix/locks/wanted.toml"), own)
        return wanted.load(own)

    def own_lock(self, name: str) -> Path:
        return self.locks / (name + (".txt" if name.startswith("host/") else ".json"))

    def kilns_lock(self, name: str) -> Path | None:
        return self.kiln / f"nix/locks/{name}.json" if self.kiln else None

    def lock(self, name: str) -> Path:
        """The lock of a set that a build would read."""
        own = self.own_lock(name)
        return own if own.exists() else self.kilns_lock(name) or own

    def pins(self, name: str) -> list[Pin]:
        return lockfile.read(self.lock(name)) if self.lock(name).exists() else []

    def is_locked(self) -> bool:
        """Whether the locks that an image is built from answer wanted.toml."""
        requests = wanted.requests(self.wanted(), [])
        for name in requests.keys() & wanted.IMAGE_SETS:
            locked = lockfile.request(self.lock(name))
            # A user's flake may keep kiln's lock under a later as-of of its own.
            is_dated = self.kiln or locked.get("as-of") == requests[name]["as-of"]
            if not (is_dated and wanted.is_answered(requests[name], locked)):
                return False
        return True

    def sets(self) -> list[str]:
        if self.kiln:
            return list(wanted.OWN_SETS)
        paths = [*self.locks.rglob("*.json"), *self.locks.glob("host/*.txt")]
        return sorted(path.relative_to(self.locks).with_suffix("").as_posix() for path in paths)
