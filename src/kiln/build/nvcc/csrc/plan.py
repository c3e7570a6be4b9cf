"""Compare the patched sources with upstream's, and lay out each unit that has to be compiled.

Every changed file must be accounted for: by a unit that is compiled, by having no effect on any unit that
includes it, or by the overlay's `csrcSkip`. Otherwise the build stops here.
"""

import json
import posixpath
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from kiln.build.nvcc.csrc import cxx
from kiln.build.nvcc.csrc.library import OWN_WHEEL, Library
from kiln.build.nvcc.csrc.sources import Sources
from kiln.build.nvcc.csrc.units import Unit
from kiln.errors import KilnError
from kiln.formats.record import Csrc

_NOTES = (".md", ".gitignore")


def build(spec: dict[str, Any], out: Path) -> None:
    (out / "report").mkdir(parents=True)
    planner = _Planner(spec, out)
    planner.account_for_files()
    libraries = {name: found for name in planner.new.libraries if (found := planner.library(name))}
    marlin = planner.marlin()
    (out / "plan.json").write_text(json.dumps({"libraries": libraries, "marlin": marlin}))
    units = [*(unit for library in libraries.values() for unit in library["units"]), *marlin]
    record = Csrc(
        units={f"csrc/{unit['source']}": unit.get("flags", []) for unit in units},
        operators=sorted(name for library in libraries.values() for name in library["operators"]),
        skipped=sorted(planner.skipped),
    )
    (out / "report/record.json").write_text(json.dumps({"csrc": record}))


class _Planner:
    def __init__(self, spec: Mapping[str, Any], out: Path) -> None:
        marlin = [f"csrc/{source}" for source in spec["marlin"]]
        self.old, self.new = (Sources(Path(spec[side]), marlin) for side in ("old", "new"))
        self.paths: list[str] = json.loads(Path(spec["changes"], "paths.json").read_bytes())
        self.schemas = json.loads(Path(spec["upstream"], "schemas.json").read_bytes())
        self.skip, self.out = [posixpath.normpath(each) for each in spec["skip"]], out
        self.macros = {word for unit in self.old.units + self.new.units for word in unit.words}
        self.skipped: set[str] = set()

    def is_skipped(self, path: str) -> bool:
        return any(f"{path}/".startswith(f"{each}/") for each in self.skip)

    def refuse(self, path: str, problem: str) -> None:
        if not self.is_skipped(path):
            raise KilnError(
                f'{problem}. To go on without that change, add "{path}" to the overlay\'s csrcSkip.'
            )
        self.skipped.add(path)

    def changed(self, old: Mapping[str, Unit], new: Mapping[str, Unit]) -> list[str]:
        differ = [
            path
            for path, unit in new.items()
            if path not in old or unit.meaning(self.macros) != old[path].meaning(self.macros)
        ]
        self.skipped |= set(filter(self.is_skipped, differ))
        return [path for path in differ if not self.is_skipped(path)]

    def cause(self, unit: Unit) -> str:
        return next((path for path in unit.files if path in self.paths), "CMakeLists.txt")

    def account_for_files(self) -> None:
        used = self.new.used
        for path in self.paths:
            if path not in used and (self.new.tree / path).exists() and not path.endswith(_NOTES):
                advice = (
                    "List it in CMakeLists.txt" if path.endswith((".cu", ".cpp")) else "Nothing includes it"
                )
                self.refuse(
                    path, f"{path} is changed, but is no part of vLLM's libraries on this GPU. {advice}"
                )
        if calls := sorted(set(self.old.ignored) ^ set(self.new.ignored)):
            self.refuse(
                "CMakeLists.txt", f"CMakeLists.txt changes {calls[0]}, which kiln cannot follow; {OWN_WHEEL}"
            )
        for path in self.changed(self.old.ungenerated, self.new.ungenerated):
            cause = self.cause(self.new.ungenerated[path])
            problem = f"{cause} changes the kernels of {path}, which kiln cannot run; {OWN_WHEEL}"
            self.refuse(posixpath.dirname(path), problem)

    def lay_out(self, unit: Unit, source: str) -> dict[str, Any]:
        """A folder with the unit and its headers alone, so that no other edit compiles it again."""
        folder = self.out / "units" / str(len(list(self.out.glob("units/*"))))
        for path in unit.files:
            target = folder / path.removeprefix("csrc/")
            target.parent.mkdir(parents=True, exist_ok=True)
            own = source.encode(errors="surrogateescape")
            target.write_bytes(own if path == unit.path else (unit.tree / path).read_bytes())
        return {"source": unit.path.removeprefix("csrc/"), "folder": f"units/{folder.name}"}

    def marlin(self) -> list[dict[str, Any]]:
        units = [self.new.marlin[path] for path in self.changed(self.old.marlin, self.new.marlin)]
        for unit in units:
            if unit.flags(self.macros) != self.old.marlin[unit.path].flags(self.macros):
                self.refuse(
                    "CMakeLists.txt",
                    f"CMakeLists.txt changes the flags of {unit.path}, which come from marlin.flags",
                )
        return [self.lay_out(unit, unit.source) for unit in units]

    def library(self, name: str) -> dict[str, Any] | None:
        old, new = (side.libraries.get(name, {}) for side in (self.old, self.new))
        changed = self.changed(old, new)
        if not any(unit.statements for unit in old.values()) or name not in self.schemas:
            for path in changed:
                cause = self.cause(new[path])
                self.refuse(
                    path, f"{cause} changes vllm.{name}, which is no library of operators; {OWN_WHEEL}"
                )
            return None
        elsewhere = {
            each.operator for unit in self.new.marlin.values() for each in unit.statements if each.bound
        }
        library = Library(old, new, self.schemas[name], elsewhere)
        library.check()
        skipped = set(filter(self.is_skipped, new))
        stale = library.stale(changed, skipped)
        if not (chosen := library.select(stale)):
            return None
        for script in self.new.ungenerated:
            for path in (path for path in stale if posixpath.dirname(path) == posixpath.dirname(script)):
                cause = self.cause(new[path if path in changed else changed[0]])
                self.refuse(
                    path, f"{cause} may change {path}, which needs {script}, and kiln cannot run that"
                )
        linked = {name for path in chosen for name in new[path].defined}
        units = [
            self.lay_out(new[path], library.source(path, dropped))
            | {"flags": new[path].flags(self.macros), "stale": path in stale}
            for path, dropped in chosen.items()
        ]
        left = {path: unit for path, unit in new.items() if path not in stale | skipped}
        calls = {
            path: cxx.words(" ".join(each.bound for each in chosen.get(path, unit.statements)))
            | (unit.needs if path in left else set())
            for path, unit in new.items()
        }
        kept = [each for path in chosen for each in new[path].statements if each not in chosen[path]]
        return {
            "units": units,
            "operators": sorted({each.operator for each in kept if cxx.words(each.bound) & linked}),
            # For link_check: what the code that stays upstream's may call, by the unit that would.
            "needs": {word: path for path, words in calls.items() for word in sorted(words)},
            "expects": {word: path for path, unit in left.items() for word in sorted(unit.expects)},
        }
