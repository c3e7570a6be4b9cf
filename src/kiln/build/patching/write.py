"""Write unified diffs, in the one form that the series is kept in."""

import difflib
import re
from collections.abc import Iterator, Mapping, Sequence

from kiln.build.patching import binary
from kiln.build.patching.apply import find
from kiln.build.patching.model import LINK, PLAIN, File, FileChange, Hunk, Patch, Read, split_lines
from kiln.build.patching.names import quote
from kiln.build.patching.parse import HUNK_LINE, normalise

_LEAST_CONTEXT = 2
_MOST_CONTEXT = 30


def diff(before: Read, after: Mapping[str, File | None], renamed: Mapping[str, str] | None = None) -> bytes:
    """The diff of each file in `after`. `renamed` gives the old path of a new one."""
    moves = {
        source: path
        for path, source in (renamed or {}).items()
        if after.get(path) and not before(path) and before(source) and not after.get(source, True)
    }
    sources = {path: path for path in after if path not in moves} | {new: old for old, new in moves.items()}
    return b"".join(
        line
        for path, source in sorted(sources.items())
        for line in _file(source, path, before(source), after[path])
    )


def renumbered(data: bytes, patch: Patch, files: Sequence[FileChange]) -> bytes:
    """`data`, the text of `patch`, with its hunks where `files` has them and nothing else changed."""
    lines = (line for change in files for line in _hunk_lines(change.hunks))
    rest, done = normalise(data, patch.name), b""
    for commit in patch.commits:
        end = rest.index(commit.header) + len(commit.header)
        done, rest = done + rest[:end], rest[end:]
        for _ in range(sum(len(change.hunks) for change in commit.files)):
            match = next(re.finditer(b"(?m)^" + HUNK_LINE.pattern, rest))
            done, rest = done + rest[: match.start()] + next(lines), rest[match.end() :]
    return done + rest


def _file(source: str, path: str, before: File | None, after: File | None) -> Iterator[bytes]:
    if before == after and source == path:
        return
    if before and after and (before.mode == LINK) != (after.mode == LINK):
        yield from _file(source, source, before, None)
        yield from _file(path, path, None, after)
        return
    old, new = (file.data if file else None for file in (before, after))
    is_binary = old != new and b"\0" in (old or b"") + (new or b"")
    facts = []
    if before and after:
        if before.mode != after.mode:
            facts += [f"old mode {before.mode}".encode(), f"new mode {after.mode}".encode()]
        if source != path:
            facts += [b"rename from " + quote(source), b"rename to " + quote(path)]
    elif before:
        facts.append(f"deleted file mode {before.mode}".encode())
    elif after and (after.mode != PLAIN or is_binary or not new):
        facts.append(f"new file mode {after.mode}".encode())
    if is_binary:
        facts += [f"index {binary.blob_id(old)}..{binary.blob_id(new)}".encode(), b"GIT binary patch"]
    old_name, new_name = quote(f"a/{source}"), quote(f"b/{path}")
    if facts:
        yield b"diff --git %s %s\n%s\n" % (old_name, new_name, b"\n".join(facts))
    if is_binary:
        yield from binary.encode(new or b"")
    elif (old or b"") != (new or b""):
        yield b"--- %s\n+++ %s\n" % (
            old_name if before else b"/dev/null",
            new_name if after else b"/dev/null",
        )
        yield from _hunks(split_lines(old or b""), split_lines(new or b""))
    else:
        yield b"\n"  # or the next file's --- line would be read as this one's


def _hunks(old: Sequence[bytes], new: Sequence[bytes]) -> Iterator[bytes]:
    # Enough context to find each hunk in only one place, so that it can follow its code to a new vLLM.
    for context in range(_LEAST_CONTEXT, _MOST_CONTEXT + 1):
        groups = list(difflib.SequenceMatcher(None, old, new, autojunk=False).get_grouped_opcodes(context))
        hunks = [
            Hunk(g[0][1], tuple(old[g[0][1] : g[-1][2]]), tuple(new[g[0][3] : g[-1][4]])) for g in groups
        ]
        if all(len(find(hunk.old, old)) <= 1 for hunk in hunks):
            break
    for group, hunk_line in zip(groups, _hunk_lines(hunks), strict=True):
        yield hunk_line + b"\n"
        for kind, old_start, old_end, new_start, new_end in group:
            yield from _marked(b" " if kind == "equal" else b"-", old[old_start:old_end])
            if kind != "equal":
                yield from _marked(b"+", new[new_start:new_end])


def _marked(mark: bytes, lines: Sequence[bytes]) -> Iterator[bytes]:
    for line in lines:
        yield mark + line + (b"" if line.endswith(b"\n") else b"\n\\ No newline at end of file\n")


def _hunk_lines(hunks: Sequence[Hunk]) -> Iterator[bytes]:
    grown = 0
    for hunk in hunks:
        old, new = len(hunk.old), len(hunk.new)
        yield b"@@ -%d,%d +%d,%d @@" % (hunk.start + bool(old), old, hunk.start + grown + bool(new), new)
        grown += new - old
