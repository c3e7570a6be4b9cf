"""vLLM's sources before or after the patches, as `configure` left them."""

import json
import posixpath
from collections.abc import Sequence
from pathlib import Path

from kiln.build.nvcc.csrc.units import Unit
from kiln.errors import KilnError

# The generated units. kiln's Marlin library has some of them, and refuses the types of the rest.
_MARLIN_MOE = "csrc/moe/marlin_moe_wna16/sm"


class Sources:
    def __init__(self, folder: Path, marlin: Sequence[str]) -> None:
        """`marlin` are the units of kiln's Marlin library, which stands in for those of upstream's."""
        build, self.tree = json.loads((folder / "build.json").read_bytes()), (folder / "tree").resolve()
        flags = {path: own for units in build["libraries"].values() for path, own in units.items()}
        for path in [*flags, *marlin]:
            if not path.startswith("csrc/") or not (self.tree / path).is_file():
                raise KilnError(f"the build compiles {path}, and csrc/ has no such file")
        self.libraries: dict[str, dict[str, Unit]] = {
            name: {
                path: Unit(self.tree, path, own)
                for path, own in units.items()
                if path not in marlin and not (marlin and path.startswith(_MARLIN_MOE))
            }
            for name, units in build["libraries"].items()
        }
        self.marlin = {path: Unit(self.tree, path, flags.get(path, [])) for path in marlin}
        # A generator that cannot run here stands for the units that it would write, one folder down.
        self.ungenerated = {
            path: Unit(self.tree, path, [f"-Isrc/{posixpath.dirname(path).removeprefix('csrc/')}/generated"])
            for path in build["failed"]
        }
        self.scripts: list[str] = build["scripts"]
        self.ignored: list[str] = build["ignored"]

    @property
    def units(self) -> list[Unit]:
        groups = [*self.libraries.values(), self.marlin, self.ungenerated]
        return [unit for group in groups for unit in group.values()]

    @property
    def used(self) -> set[str]:
        """Every file that the build reads, by its own name and by that of any link to it."""
        paths = {*self.scripts, *(path for unit in self.units for path in unit.files)}
        return paths | {posixpath.relpath((self.tree / path).resolve(), self.tree) for path in paths}
