"""A source file with its headers and flags: whether a patch changed it, and what links it to others."""

import posixpath
import re
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

from kiln.build.nvcc.csrc import bindings, cxx
from kiln.build.nvcc.csrc.cmake import FORCED_HEADER

# Macros that headers outside csrc/ may test too.
_FOREIGN = re.compile(r"_|CU|NDEBUG|Py|THRUST|TORCH|USE_")


def read(tree: Path, path: str) -> str:
    return (tree / path).read_bytes().decode(errors="surrogateescape")


class Unit:
    def __init__(self, tree: Path, path: str, flags: Sequence[str]) -> None:
        self.tree, self.path, self.all_flags = tree, path, flags
        self.source = read(tree, path)
        self.statements = bindings.statements(self.source)
        self.files = {path: cxx.outline(bindings.without(self.source, self.statements))}
        self._follow(path)

    def _follow(self, path: str) -> None:
        """Every #include counts, whatever #if it stands in."""
        searched = [f"csrc{flag[5:]}" for flag in self.all_flags if flag.startswith("-Isrc")]
        forced = [
            flag.removeprefix(FORCED_HEADER) for flag in self.all_flags if flag.startswith(FORCED_HEADER)
        ]
        for name in [*forced, *self.files[path].includes] if path == self.path else self.files[path].includes:
            places = (
                posixpath.normpath(f"{each}/{name}") for each in [posixpath.dirname(path), "csrc", *searched]
            )
            found = next(
                (each for each in places if each.startswith("csrc/") and (self.tree / each).is_file()), None
            )
            if found and found not in self.files:
                self.files[found] = cxx.outline(read(self.tree, found))
                self._follow(found)

    def _all(self, kind: str) -> set[str]:
        return {name for outline in self.files.values() for name in getattr(outline, kind)}

    @cached_property
    def words(self) -> set[str]:
        """The names that it uses, apart from in its bindings."""
        return self._all("words")

    @cached_property
    def defined(self) -> set[str]:
        return self._all("defined")

    @cached_property
    def provides(self) -> set[str]:
        return self._all("exported") | (self._all("instantiated") & self.defined)

    @cached_property
    def expects(self) -> set[str]:
        """What it uses and declares as perhaps defined elsewhere."""
        return self.words & (self._all("declared") | self._all("instantiated"))

    @cached_property
    def needs(self) -> set[str]:
        """Every name that could be another unit's function."""
        return (self._all("called") - self.defined) | self.expects

    def flags(self, macros: set[str]) -> list[str]:
        """Less the definitions of those of csrc's own `macros` that it never names."""

        def matters(flag: str) -> bool:
            name = flag[2:].partition("=")[0]
            return (
                not flag.startswith("-D")
                or name not in macros
                or name in self.words
                or bool(_FOREIGN.match(name))
            )

        return list(filter(matters, self.all_flags))

    def meaning(self, macros: set[str]) -> object:
        """Equal for two units only if they compile to the same code."""
        used = self.words | {word for statement in self.statements for word in cxx.words(statement.bound)}
        headers = [
            cxx.meaning(outline, used) if path.endswith((".h", ".hpp", ".cuh")) else outline.text
            for path, outline in self.files.items()
            if path != self.path
        ]
        return self.source, headers, self.flags(macros)
