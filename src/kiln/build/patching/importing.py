"""Rewrite a fork's commits, which were made on upstream, as patches that follow kiln's own."""

import re
import textwrap
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, count
from pathlib import Path

from kiln.build.patching.apply import apply_series
from kiln.build.patching.commits import ForkCommit
from kiln.build.patching.destination import LeftOut, destination, is_named
from kiln.build.patching.exporting import origin
from kiln.build.patching.locate import locate
from kiln.build.patching.model import Changed, Commit, File, FileChange, Patch, is_compiled, over
from kiln.build.patching.parse import parse, read
from kiln.build.patching.pinned import Pinned
from kiln.build.patching.write import diff
from kiln.errors import KilnError
from kiln.system import files, programs
from kiln.system.progress import say


@dataclass
class Imported:
    patches: dict[str, bytes] = field(default_factory=dict)
    """By file name, in order."""
    compiled: set[str] = field(default_factory=set)
    left_out: dict[str, set[str]] = field(default_factory=lambda: defaultdict(set))
    """By reason."""


class Importer:
    def __init__(
        self,
        arm: str,
        pinned: Pinned,
        earlier: Sequence[Path],
        excluded: Sequence[str],
        taken: Collection[str],
    ) -> None:
        """`taken` holds the file names of the patches that are not this arm's."""
        self.arm, self.pinned, self.earlier, self.excluded = arm, pinned, earlier, excluded
        self.result = Imported()
        self.fork: Changed = {}
        self.series: Changed = {}
        self.taken = taken
        self.stages: list[Changed] = []  # the files after each of the earlier patches
        for path in earlier:
            self.series |= apply_series([(path.name, path.read_bytes())], over(self.series, pinned.read))
            self.stages.append(dict(self.series))

    def can_follow(self, change: FileChange) -> bool:
        """A file that moves in from a folder that is left out arrives without its contents."""
        source, path = (self._place(each) for each in (change.source or change.path, change.path))
        return isinstance(source, str) or isinstance(path, LeftOut)

    def add(self, commits: Iterable[ForkCommit]) -> Imported:
        for commit in commits:
            self._add(commit)
        for pattern in self.excluded:
            if not any(is_named(path, pattern) for path in self.result.left_out.get("excluded", ())):
                say(f"warning: --exclude {pattern} names no file that the fork changes")
        if not self.result.patches:
            said = "; ".join(f"{min(paths)}: {why}" for why, paths in self.result.left_out.items())
            raise KilnError(f"the fork changes nothing in the image{f' ({said})' if said else ''}")
        return self.result

    def _place(self, path: str) -> str | LeftOut:
        return destination(path, self.pinned, self.excluded)

    def _kept(self, change: FileChange) -> FileChange | None:
        if not self.can_follow(change):
            raise KilnError(
                f"{change.path} comes from {change.source}, which is not in the image; "
                "make the diff with --no-renames, or use --git"
            )
        source, path = self._place(change.source) if change.source else None, self._place(change.path)
        if isinstance(path, str):
            return replace(change, path=path, source=source if isinstance(source, str) else None)
        self.result.left_out[path.why].add(change.path)
        if (
            isinstance(source, str)
            and change.drops_source
            and (file := over(self.fork, self.pinned.read)(source))
        ):
            return parse(source, diff({source: file}.get, {source: None})).files[0]
        return None

    def _add(self, commit: ForkCommit) -> None:
        changes = tuple(filter(None, map(self._kept, commit.files)))
        in_fork, in_series = over(self.fork, self.pinned.read), over(self.series, self.pinned.read)
        placement = locate(Patch(commit.subject, (Commit(b"", changes),)), in_fork, self.pinned.search)
        if placement.conflicts:
            raise KilnError(
                "\n    ".join(
                    [f"{commit.subject!r} does not apply to the pinned packages:", *placement.conflicts]
                )
                + "\nIf the fork starts from another vLLM, pin it: kiln lock --vllm WHEEL --source TREE"
            )
        if placement.present:
            self.result.left_out["already upstream"].update(placement.present)
        if not self.result.patches and self.fork | placement.files in self.stages:
            self.fork.update(placement.files)  # one of the earlier patches, as `kiln patch export` gave it
            return
        sources = {change.path: change.source or change.path for change in changes}
        renamed = {
            path: source for path, source in sources.items() if is_compiled(path) == is_compiled(source)
        }
        moved = {source for path, source in sources.items() if source != path}
        merged: Changed = {}
        for path, theirs in placement.files.items():
            source = sources.get(path, path)
            if theirs is None and path in moved:
                merged[path] = None
            else:
                merged[path] = self._merge(commit, source, in_fork(source), in_series(source), theirs)
        if body := diff(in_series, merged, renamed):
            self.result.patches[self._name(commit)] = _header(commit) + body
            self.result.compiled.update(filter(is_compiled, merged))
        self.fork.update(placement.files)
        self.series.update(merged)

    def _name(self, commit: ForkCommit) -> str:
        """An exported patch gets its name back, since the image holds that."""
        words = "-".join(re.findall(r"[a-z0-9]+", commit.subject.lower()))[:48].rstrip("-") or "change"
        numbered = (f"{self.arm}-{number:02}-{words}.patch" for number in count(len(self.result.patches) + 1))
        former = [found[0]] if (found := origin(commit.body)) and found[0] not in self.taken else []
        return next(name for name in chain(former, numbered) if name not in self.result.patches)

    def _merge(
        self, commit: ForkCommit, path: str, base: File | None, ours: File | None, theirs: File | None
    ) -> File | None:
        if ours in (base, theirs):
            return theirs
        if base and ours and theirs:
            with files.scratch() as folder:
                for name, file in {"ours": ours, "base": base, "theirs": theirs}.items():
                    (folder / name).write_bytes(file.data)
                done = programs.run(
                    ["git", "merge-file", "-p", "ours", "base", "theirs"], timeout=None, cwd=folder
                )
            if done.ok:
                return File(done.stdout, ours.mode if theirs.mode == base.mode else theirs.mode)
        rivals = [
            patch.stem for patch in self.earlier if any(change.path == path for change in read(patch).files)
        ]
        raise KilnError(
            f"{commit.subject!r} and kiln's {' or '.join(rivals) or 'own patches'} change the same lines of "
            f"{path}. Change the fork, or leave kiln's patch out of the arm with --without PATCH"
        )


def _header(commit: ForkCommit) -> bytes:
    if (found := origin(commit.body)) and found[1]:
        return f"{found[1]}\n\n".encode(errors="surrogateescape")
    # Indented, so that nothing which the message quotes reads as a diff.
    why = "\n\n".join(
        filter(None, [commit.subject or "a change in the fork", textwrap.indent(commit.body, "    ")])
    )
    return f"Why: {why}\n\nDrop when: upstream has it, or the fork drops it.\n\n".encode(
        errors="surrogateescape"
    )
