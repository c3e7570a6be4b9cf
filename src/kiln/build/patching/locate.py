"""Find where a patch belongs in files that it was not written against."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from kiln.build.patching.apply import apply_change, find, first_difference, fits, result_of, source_of
from kiln.build.patching.model import Changed, FileChange, Hunk, Patch, PatchError, Read, over, split_lines


@dataclass
class Placement:
    changes: list[FileChange] = field(default_factory=list)
    """The hunks that have a place, numbered for it."""
    files: Changed = field(default_factory=dict)
    """The files with those hunks applied."""
    present: list[str] = field(default_factory=list)
    """Each hunk whose result is there already."""
    conflicts: list[str] = field(default_factory=list)
    """Each other hunk, and what stands in its way."""


Search = Callable[[bytes], str | None]
"""Names the one file that holds some text, if there is just one."""


def locate(patch: Patch, read: Read, search: Search = lambda text: None) -> Placement:
    placement = Placement()
    for commit in patch.commits:
        parent = over(dict(placement.files), read)
        for change in commit.files:
            try:
                _place(change, over(placement.files, read), parent, placement, search)
            except PatchError as error:
                placement.conflicts.append(str(error))
    return placement


def _place(change: FileChange, read: Read, parent: Read, placement: Placement, search: Search) -> None:
    before, existing = source_of(change, read, parent), read(change.path)
    if change.source is None and existing is not None:
        if existing.data != result_of(change, None).data:
            raise PatchError(f"{change.path}: the patch adds it, and a different one exists")
        placement.present.append(change.path)
    elif change.source and before is None:
        if not (change.deletes or (existing and not change.hunks)):
            hint = next(filter(None, (_moved_to(hunk, search) for hunk in change.hunks)), None)
            raise PatchError(f"{change.source}: there is no such file{f'; {hint}' if hint else ''}")
        placement.present.append(change.path)
    else:
        hunks = _place_hunks(change, split_lines(before.data if before else b""), placement, search)
        if hunks or not change.hunks:
            placed = replace(change, hunks=hunks)
            placement.files |= apply_change(placed, read, parent)
            placement.changes.append(placed)


def _place_hunks(
    change: FileChange, lines: Sequence[bytes], placement: Placement, search: Search
) -> tuple[Hunk, ...]:
    placed: list[Hunk] = []
    for number, hunk in enumerate(change.hunks, 1):
        where = f"{change.path}, hunk {number}"
        starts = [hunk.start] if fits(hunk, lines) else find(hunk.old, lines)
        if _is_present(hunk, lines, starts):
            placement.present.append(where)
        elif len(starts) > 1:
            places = ", ".join(str(start + 1) for start in starts)
            placement.conflicts.append(f"{where}: it fits in more than one place, at lines {places}")
        elif not starts:
            why = _nearest_miss(hunk, lines) or _moved_to(hunk, search)
            placement.conflicts.append(f"{where}: {why or 'none of its distinctive lines is in the file'}")
        elif placed and starts[0] < placed[-1].start + len(placed[-1].old):
            placement.conflicts.append(f"{where}: its lines have moved above the hunk before it")
        else:
            placed.append(replace(hunk, start=starts[0]))
    return tuple(placed)


def _is_present(hunk: Hunk, lines: Sequence[bytes], starts: Sequence[int]) -> bool:
    """Whether the hunk's result is there already. Its old lines stand at `starts`."""
    results = find(hunk.new, lines)
    if not starts:
        return len(results) == 1
    # Lines added on a side with no context, as at a file's edge, leave the old ones intact. Where both sides
    # have context, a result that seems to be there is only a run of equal lines, and the hunk adds one more.
    above, below = hunk.context
    grown = len(hunk.new) - len(hunk.old)
    return grown > 0 and any(
        0 <= (added_above := start - result) <= grown
        and not (above and added_above)
        and not (below and grown - added_above)
        for start in starts
        for result in results
    )


def _moved_to(hunk: Hunk, search: Search) -> str | None:
    path = search(b"".join(hunk.old))
    return f"its lines are in {path}" if path else None


def _nearest_miss(hunk: Hunk, lines: Sequence[bytes]) -> str | None:
    """Say what differs at the place where most of the hunk's text still stands."""
    weights: Counter[int] = Counter()
    for offset, line in enumerate(hunk.old):
        places = find((line,), lines)
        # A line such as "else:" is everywhere, and says nothing of where this hunk went.
        if len(places) <= 3 and len(line.strip()) > 8:
            weights.update({place - offset: len(line.strip()) for place in places if place >= offset})
    return first_difference(hunk.old, lines, weights.most_common(1)[0][0]) if weights else None
