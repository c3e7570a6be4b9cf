"""Say of each patch whether it applies to a given vLLM, and renumber those that only moved."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from kiln.build.patching.locate import Placement, locate
from kiln.build.patching.model import Changed, Patch, over
from kiln.build.patching.parse import read
from kiln.build.patching.pinned import Pinned
from kiln.build.patching.write import renumbered
from kiln.system import files

Series = Mapping[str, Sequence[Path]]
"""Each arm's patch files, in the order they are applied."""

State = Literal["applies", "already upstream", "conflicts"]


@dataclass(frozen=True)
class Verdict:
    patch: str
    state: State
    moved: bool = False
    """It applies at other line numbers, so the build needs `kiln patch refresh` first."""
    where: tuple[str, ...] = ()
    """For a conflict, each file and hunk at fault."""

    @property
    def builds(self) -> bool:
        return self.state == "applies" and not self.moved


def report(series: Series, pinned: Pinned) -> list[Verdict]:
    """One verdict for each patch: its worst in any arm."""
    verdicts: dict[Path, Verdict] = {}
    for path, patch, placement in _walk(series, pinned):
        verdict = _judge(patch, placement)
        verdicts[path] = max(verdicts.get(path, verdict), verdict, key=_badness)
    return list(verdicts.values())


def refresh(series: Series, pinned: Pinned) -> list[Path]:
    """Rewrite the line numbers of each patch that has moved, and return those patches."""
    seen: set[Path] = set()
    rewritten = []
    for path, patch, placement in _walk(series, pinned):
        if path not in seen and _judge(patch, placement).moved:
            files.write(path, renumbered(path.read_bytes(), patch, placement.changes))
            rewritten.append(path)
        seen.add(path)
    return rewritten


def as_text(verdicts: Sequence[Verdict]) -> str:
    width = max((len(verdict.patch) for verdict in verdicts), default=0)
    lines = []
    for verdict in verdicts:
        lines.append(f"{verdict.patch:{width}}  {verdict.state}{', at other lines' if verdict.moved else ''}")
        lines += [f"    {place}" for place in verdict.where]
    states = {verdict.state for verdict in verdicts}
    if any(verdict.moved for verdict in verdicts):
        lines.append("To renumber the patches that moved: kiln patch refresh")
    if "already upstream" in states:
        lines.append("Take a patch that is already upstream out of its overlay, and keep its tests.")
    if "conflicts" in states:
        lines.append("To mend a conflict: kiln patch edit NAME")
    return "\n".join(lines)


def _walk(series: Series, pinned: Pinned) -> Iterator[tuple[Path, Patch, Placement]]:
    """Place each arm's patches in turn. One that does not apply whole is left out for those after it."""
    for paths in dict.fromkeys(map(tuple, series.values())):
        changed: Changed = {}
        for path in paths:
            patch = read(path)
            placement = locate(patch, over(changed, pinned.read), pinned.search)
            if not placement.conflicts and not placement.present:
                changed |= placement.files
            yield path, patch, placement


def _judge(patch: Patch, placement: Placement) -> Verdict:
    if not placement.conflicts and not placement.present:
        return Verdict(patch.name, "applies", moved=tuple(placement.changes) != patch.files)
    if not placement.conflicts and not placement.changes:
        return Verdict(patch.name, "already upstream")
    partly = (f"{place}: already upstream" for place in placement.present)
    return Verdict(patch.name, "conflicts", where=(*placement.conflicts, *partly))


def _badness(verdict: Verdict) -> tuple[bool, ...]:
    return verdict.state == "conflicts", verdict.state == "already upstream", verdict.moved
