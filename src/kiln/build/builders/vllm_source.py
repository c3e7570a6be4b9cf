"""vLLM's Python as an arm's patches leave it. The build reads it, and never imports it."""

import ast
import functools
import re
import tarfile
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import zstandard

from kiln.build.builders.places import SITE_PACKAGES
from kiln.errors import KilnError


class Source:
    def __init__(self, wheel: zipfile.ZipFile, patched: dict[str, str]) -> None:
        """`patched` holds the files of the patches' layers, with their whiteouts."""
        hidden = tuple(f"{path.replace('/.wh.', '/')}/" for path in patched if "/.wh." in path)
        kept = (path for path in wheel.namelist() if not f"{path}/".startswith(hidden))
        self._wheel = wheel
        self.patched = {path: text for path, text in patched.items() if "/.wh." not in path}
        self.paths = {path for path in (*kept, *self.patched) if path.endswith(".py")}
        self.tree = functools.cache(self._tree)

    def text(self, path: str) -> str:
        if path in self.patched:
            return self.patched[path]
        return self._wheel.read(path).decode() if path in self.paths else ""

    def path_of(self, module: str) -> str | None:
        stem = module.replace(".", "/")
        return next((path for path in (f"{stem}.py", f"{stem}/__init__.py") if path in self.paths), None)

    def _tree(self, path: str) -> ast.Module:
        try:
            return ast.parse(self.text(path), path)
        except SyntaxError as error:
            raise KilnError(f"{path}, line {error.lineno}, as the patches leave it: {error.msg}") from None


def _files(layer: Path) -> dict[str, str]:
    with zstandard.open(layer / "blob") as stream, tarfile.open(fileobj=stream, mode="r|") as archive:
        return {
            member.name.removeprefix(f"{SITE_PACKAGES}/"): file.read().decode(errors="replace")
            for member in archive
            if member.isreg()
            and re.search(r"\.py$|/\.wh\.", member.name)
            and (file := archive.extractfile(member))
        }


@contextmanager
def opened(wheel: Path, patch_layers: Iterable[Path]) -> Iterator[Source]:
    with zipfile.ZipFile(wheel) as archive:
        yield Source(archive, {path: text for layer in patch_layers for path, text in _files(layer).items()})
