"""The pinned wheels and vLLM's sdist, read as the files that patches apply to. Derivations run it."""

import functools
import tarfile
import zipfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from kiln.build.patching.model import EXECUTABLE, LINK, PLAIN, File, is_compiled
from kiln.errors import KilnError

Find = Callable[[], Path]
"""Gives a pinned file, which may mean downloading it."""


class Pinned:
    """An archive is opened only when a path may be in it. `wheels` are keyed by project, such as `vllm`."""

    def __init__(self, wheels: Mapping[str, Find], sdist: Find | None = None) -> None:
        self._wheels, self._sdist = wheels, sdist
        self._opened: dict[str, tuple[zipfile.ZipFile, dict[str, zipfile.ZipInfo]]] = {}

    def read(self, path: str) -> File | None:
        if is_compiled(path):
            return self.sources.get(path)
        for archive, members in self._candidates(path):
            if member := members.get(path):
                return File(archive.read(member), EXECUTABLE if member.external_attr >> 16 & 0o111 else PLAIN)
        return None

    def under(self, folder: str) -> Iterator[str]:
        """The paths of the files below a folder."""
        if is_compiled(folder) or is_compiled(f"{folder}/"):
            return (path for path in self.sources if path.startswith(f"{folder}/"))
        return (
            path
            for _, members in self._candidates(folder)
            for path in members
            if path.startswith(f"{folder}/")
        )

    def search(self, text: bytes) -> str | None:
        """The one Python file of vLLM that holds `text`, if there is just one."""
        found = [path for path, source in self._python.items() if text in source]
        return found[0] if len(found) == 1 else None

    @functools.cached_property
    def sources(self) -> dict[str, File]:
        return read_sources(self._sdist()) if self._sdist else {}

    @functools.cached_property
    def _python(self) -> dict[str, bytes]:
        archive, members = self._open("vllm")
        return {path: archive.read(member) for path, member in members.items() if path.endswith(".py")}

    def _candidates(self, path: str) -> Iterator[tuple[zipfile.ZipFile, dict[str, zipfile.ZipInfo]]]:
        top = path.partition("/")[0].lower().replace("_", "-")
        names = ["vllm"] if top == "vllm" else sorted(self._wheels, key=lambda name: top not in name)
        return map(self._open, names)

    def _open(self, name: str) -> tuple[zipfile.ZipFile, dict[str, zipfile.ZipInfo]]:
        if name not in self._opened:
            path = self._wheels[name]()
            try:
                archive = zipfile.ZipFile(path)
            except zipfile.BadZipFile as error:
                raise KilnError(f"{path} cannot be read as a wheel: {error}") from None
            members = {_installed(each.filename): each for each in archive.infolist() if not each.is_dir()}
            if name == "vllm" and "vllm/__init__.py" not in members:
                raise KilnError(f"{path} is not a vLLM wheel: it has no vllm/__init__.py")
            self._opened[name] = archive, members
        return self._opened[name]


def read_sources(sdist: Path) -> dict[str, File]:
    """What vLLM's libraries are compiled from."""
    files = {}
    with tarfile.open(sdist, "r|*") as archive:
        for member in archive:
            path = member.name.partition("/")[2]
            if not is_compiled(path) or ".." in path.split("/"):
                continue
            if member.issym():
                files[path] = File(member.linkname.encode(), LINK)
            elif member.isfile() and (stream := archive.extractfile(member)):
                files[path] = File(stream.read(), EXECUTABLE if member.mode & 0o100 else PLAIN)
    return files


def _installed(member: str) -> str:
    top, _, rest = member.partition("/")
    scheme, _, path = rest.partition("/")
    return path if top.endswith(".data") and scheme in ("purelib", "platlib") else member
