"""What a patch is, once read. Standard library only, because derivations run it."""

import re
from collections.abc import Callable
from dataclasses import dataclass

from kiln.errors import KilnError

# Git's modes.
PLAIN, EXECUTABLE, LINK = "100644", "100755", "120000"


class PatchError(KilnError):
    """A patch is malformed or does not apply."""


@dataclass(frozen=True)
class File:
    data: bytes
    """For a link, its target."""
    mode: str = PLAIN


Read = Callable[[str], File | None]
"""Gives a file by its path, or None if there is no such file."""

Changed = dict[str, File | None]
"""Files by path. None is a deletion."""


@dataclass(frozen=True)
class Hunk:
    start: int
    """How many lines of the unpatched file come before `old`."""
    old: tuple[bytes, ...]
    new: tuple[bytes, ...]
    context: tuple[bool, bool] = (False, False)
    """Whether it has unchanged lines above its changes, and below them."""


@dataclass(frozen=True)
class Binary:
    data: bytes | None
    """None if the diff says only that the files differ."""
    is_delta: bool = False
    old_id: str = ""
    """Git's name for the contents that it replaces."""


@dataclass(frozen=True)
class FileChange:
    path: str
    source: str | None
    """The file that it starts from: `path` itself, another for a rename or copy, or None for a new file."""
    hunks: tuple[Hunk, ...] = ()
    mode: str | None = None
    """None keeps the source's."""
    drops_source: bool = False
    """True for a deletion, where `source` is `path`, and for a rename."""
    binary: Binary | None = None

    @property
    def deletes(self) -> bool:
        return self.drops_source and self.source == self.path


@dataclass(frozen=True)
class Commit:
    header: bytes
    """The prose above the diff."""
    files: tuple[FileChange, ...]


@dataclass(frozen=True)
class Patch:
    name: str
    commits: tuple[Commit, ...]

    @property
    def header(self) -> bytes:
        return self.commits[0].header

    @property
    def files(self) -> tuple[FileChange, ...]:
        return tuple(change for commit in self.commits for change in commit.files)


def split_lines(data: bytes) -> list[bytes]:
    """Lines with their ends. Unlike `splitlines`, and like diff, only a line feed ends one."""
    return re.findall(rb"[^\n]*\n|[^\n]+", data)


def over(changed: Changed, read: Read) -> Read:
    """Read from `changed`, as it is at the time of each call, and then from `read`."""
    return lambda path: changed[path] if path in changed else read(path)


def is_compiled(path: str) -> bool:
    """Whether a path names one of vLLM's sources, which are compiled. Any other lies in site-packages."""
    return path == "CMakeLists.txt" or path.startswith(("csrc/", "cmake/"))
