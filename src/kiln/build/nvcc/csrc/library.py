"""What to compile so that a second library can take over the operators that a patch changed in the first.

Functions that take tensors are hidden in upstream's library, so no call crosses between the two. The second
holds the changed units, all that call them, and all that those call.
"""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass

from kiln.build.nvcc.csrc import bindings, cxx
from kiln.build.nvcc.csrc.bindings import Statement
from kiln.build.nvcc.csrc.units import Unit
from kiln.errors import KilnError

OWN_WHEEL = "build a wheel from the fork and pin it with `kiln lock --vllm WHEEL --source TREE`"


@dataclass
class Library:
    old: Mapping[str, Unit]
    new: Mapping[str, Unit]
    schemas: Collection[str]
    """Those in the wheel's library. A schema under an #if may be in the source and not there."""
    elsewhere: Collection[str]
    """Operators that kiln's Marlin library declares for itself."""

    def __post_init__(self) -> None:
        self.before = {statement: unit for unit in self.old.values() for statement in unit.statements}
        self.declared = {each.operator for each in self.before if self._is_in_wheel(each)}

    def _is_in_wheel(self, statement: Statement) -> bool:
        return statement.schema is not None and any(text.endswith(statement.schema) for text in self.schemas)

    def check(self) -> None:
        """torch can replace an operator's code, but cannot withdraw what the wheel has told it."""
        now = {statement for unit in self.new.values() for statement in unit.statements}
        bound = {(each.operator, each.bound.partition(" ")[0]) for each in now if each.bound}
        for each, unit in self.before.items():
            if each in now or each.operator in self.elsewhere or each.operator not in self.declared:
                continue
            if self._is_in_wheel(each):
                raise KilnError(
                    f"{unit.path} changes or removes the schema of {each.operator}, which the wheel "
                    f"still declares. Leave it, and declare the new form under another name, or {OWN_WHEEL}"
                )
            if each.bound and (each.operator, each.bound.partition(" ")[0]) not in bound:
                raise KilnError(
                    f"{unit.path} removes a binding of {each.operator}, which the wheel would still "
                    f"make. Leave it, or {OWN_WHEEL}"
                )

    def stale(self, changed: Iterable[str], skipped: Collection[str]) -> set[str]:
        """The units whose copy in the wheel no longer does what the source says."""
        stale = set(changed)
        while True:
            fresh = self.provided(stale)
            if not (
                callers := {path for path, unit in self.new.items() if unit.needs & fresh}
                - {*stale, *skipped}
            ):
                return stale
            stale |= callers

    def select(self, stale: set[str]) -> dict[str, list[Statement]]:
        """The units to compile, each with the statements to leave out because the wheel's serve."""
        fresh = self.provided(stale)
        chosen = stale | {
            path
            for path, unit in self.new.items()
            if any(cxx.words(each.bound) & fresh for each in unit.statements)
        }
        dropped: dict[str, list[Statement]] = {}
        while pending := sorted(chosen - dropped.keys()):
            for path in pending:
                unit = self.new[path]
                own = fresh | unit.defined if path in stale else fresh
                dropped[path] = [each for each in unit.statements if self._wheel_serves(each, own)]
                kept = (each for each in unit.statements if each not in dropped[path])
                needs = unit.needs | {word for each in kept for word in cxx.words(each.bound)}
                chosen |= {other for other, callee in self.new.items() if callee.provides & needs}
        return dict(sorted(dropped.items()))

    def provided(self, paths: Iterable[str]) -> set[str]:
        return {name for path in paths for name in self.new[path].provides}

    def _wheel_serves(self, statement: Statement, fresh: set[str]) -> bool:
        if statement.schema is not None:
            return statement.operator in self.declared or statement.operator in self.elsewhere
        is_same = statement in self.before and statement.operator in self.declared
        return is_same and not cxx.words(statement.bound) & fresh

    def source(self, path: str, dropped: Iterable[Statement]) -> str:
        source = bindings.without(self.new[path].source, dropped)
        return bindings.as_addition(source) if path in self.old else source
