"""Apply a series exactly, in memory. Standard library only, because derivations run it.

There is no fuzz and no offset: a hunk that lands somewhere its author never saw can still import
and run, and would be found only in production.
"""

from collections.abc import Callable, Iterable, Sequence

from kiln.build.patching import binary
from kiln.build.patching.model import (
    EXECUTABLE,
    LINK,
    PLAIN,
    Changed,
    File,
    FileChange,
    Hunk,
    PatchError,
    Read,
    over,
    split_lines,
)
from kiln.build.patching.parse import parse


def apply_series(
    patches: Iterable[tuple[str, bytes]], read: Read, wanted: Callable[[str], bool] = lambda path: True
) -> Changed:
    """Apply (name, contents) patches in order to the paths that are `wanted`. Returns what has changed."""
    changed: Changed = {}
    for name, data in patches:
        for commit in parse(name, data).commits:
            parent = over(dict(changed), read)
            for change in commit.files:
                try:
                    if change.source and wanted(change.source) != wanted(change.path):
                        raise PatchError(
                            f"{change.source} and {change.path} go to different parts of the build; "
                            "write the move as a deletion and a new file, with `git diff --no-renames`"
                        )
                    if wanted(change.path):
                        changed |= apply_change(change, over(changed, read), parent)
                except PatchError as error:
                    raise PatchError(f"{name} does not apply: {error}") from None
    return dict(sorted(changed.items()))


def source_of(change: FileChange, read: Read, parent: Read) -> File | None:
    """A rename or a copy starts from the file as it was before its commit."""
    if change.source is None:
        return None
    return (read if change.source == change.path else parent)(change.source)


def apply_change(change: FileChange, read: Read, parent: Read) -> Changed:
    before = source_of(change, read, parent)
    if change.source and before is None:
        raise PatchError(f"there is no file {change.source}")
    if change.source != change.path and read(change.path) is not None:
        raise PatchError(f"it adds {change.path}, which already exists")
    after = result_of(change, before)
    if change.deletes and after.data:
        raise PatchError(f"it deletes {change.path}, which holds more than the patch removes")
    changed: Changed = {change.path: after}
    if change.source and change.drops_source:
        changed[change.source] = None
    return changed


def result_of(change: FileChange, before: File | None) -> File:
    mode = change.mode or (before.mode if before else PLAIN)
    if mode not in (PLAIN, EXECUTABLE, LINK):
        raise PatchError(f"{change.path} is a submodule or has an unknown mode ({mode}); commit its files")
    if change.binary and change.binary.data is None and change.deletes:
        return File(b"")
    if change.binary:
        return File(binary.apply(change.path, change.binary, before.data if before else None), mode)
    lines = split_lines(before.data if before else b"")
    after: list[bytes] = []
    done = 0
    for number, hunk in enumerate(change.hunks, 1):
        if not fits(hunk, lines):
            raise PatchError(f"{change.path}, hunk {number}: {_why_not(hunk, lines)}")
        after += [*lines[done : hunk.start], *hunk.new]
        done = hunk.start + len(hunk.old)
    return File(b"".join(after + lines[done:]), mode)


def fits(hunk: Hunk, lines: Sequence[bytes]) -> bool:
    return hunk.start <= len(lines) and tuple(lines[hunk.start : hunk.start + len(hunk.old)]) == hunk.old


def find(block: tuple[bytes, ...], lines: Sequence[bytes]) -> list[int]:
    """Every index at which `block` stands in `lines`."""
    starts = (i for i, line in enumerate(lines) if block and line == block[0])
    return [i for i in starts if tuple(lines[i : i + len(block)]) == block]


def first_difference(block: Sequence[bytes], lines: Sequence[bytes], start: int) -> str:
    for index, expected in enumerate(block, start):
        if index >= len(lines):
            break
        if lines[index] != expected:
            return f"line {index + 1} is {_show(lines[index])}, expected {_show(expected)}"
    return f"the file ends at line {len(lines)}"


def _why_not(hunk: Hunk, lines: Sequence[bytes]) -> str:
    places = find(hunk.old, lines)
    if len(places) == 1:
        return (
            f"its lines are at {places[0] + 1}, not {hunk.start + 1}; "
            "`kiln patch refresh` renumbers the series"
        )
    return first_difference(hunk.old, lines, hunk.start)


def _show(line: bytes) -> str:
    return repr(line.decode(errors="replace").removesuffix("\n"))
